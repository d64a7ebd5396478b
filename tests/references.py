"""The oracle's and the baseline's results, kept while one back end after another meets a case."""

import hashlib

import jax
import numpy as np

from tests import baseline, oracle

_MOST_KEPT = 4
_kept = {}


def of(arguments, **arithmetic):
    device = jax.config.jax_default_device or jax.devices()[0]
    key = _digest(arguments), *arithmetic.values(), device
    if key not in _kept:
        if len(_kept) == _MOST_KEPT:
            del _kept[next(iter(_kept))]
        plain = jax.device_get(baseline.attention(*arguments, **arithmetic))
        _kept[key] = oracle.attention(*arguments), plain
    return _kept[key]


def _digest(arguments):
    leaves, structure = jax.tree.flatten(arguments)
    digest = hashlib.sha1(str(structure).encode())
    for leaf in map(np.asarray, leaves):
        digest.update(f"{leaf.dtype} {leaf.shape}".encode() + leaf.tobytes())
    return digest.digest()
