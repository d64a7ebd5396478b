"""Which attention calls run in FP8. Any other runs in its own dtype, and says so once."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._backends import warn_once
from jax_attn._operands import Arrays
from jax_attn._options import Options
from jax_attn._workspace import FP8_HEAD_SIZE_BUCKETS, MAX_DECODING_QUERIES

Quantize = Literal["fp8"] | None

_UNSERVED_OPERANDS = {
    "bias": "a bias",
    "mask": "a mask",
    "query_segments": "segment_ids (varlen_attention has one)",
    "query_words": "dropout",
    "score_scales": "a scale that varies within a sequence",
}

# Each packed sequence pads its keys to whole tiles. So many may, besides one for so many keys.
_FREE_SEQUENCES, _KEYS_OF_A_SEQUENCE = 32, 512


def checked(quantize: Any) -> Quantize:
    if quantize is not None and not (isinstance(quantize, str) and quantize == "fp8"):
        raise ValueError(f"quantize must be 'fp8' or None, got {quantize!r}")
    return "fp8" if quantize else None


def unless_refused(options: Options, reason: str | None) -> Options:
    if options.quantize is None or reason is None:
        return options
    warn_once(f"jax_attn is not quantising to FP8, because {reason}")
    return dataclasses.replace(options, quantize=None)


def refusal(operands: Arrays, options: Options) -> str | None:
    """Why no platform has an FP8 kernel for the call, if none has."""
    query = operands["query"]
    if query.dtype.itemsize != 2:
        return f"its kernels take bfloat16 and float16, not {query.dtype}"
    widest = max(query.shape[-1], operands["value"].shape[-1])
    if widest > (largest := FP8_HEAD_SIZE_BUCKETS[-1]):
        return f"its kernels take head sizes up to {largest}, not {widest}"
    for name, feature in _UNSERVED_OPERANDS.items():
        if name in operands:
            return f"there is no such kernel for {feature}"
    if options.soft_cap is not None:
        return "there is no such kernel for a soft cap"
    if isinstance(query.shape[1], int) and query.shape[1] <= MAX_DECODING_QUERIES:
        return f"up to {MAX_DECODING_QUERIES} queries take less time than quantising their keys"
    return None


def in_bounded_memory(
    attend: Callable[[Arrays, Options], Arrays], operands: Arrays, options: Options
) -> Arrays:
    """Runs a call in FP8 with scratch that follows its tokens, however many offsets it has.

    Empty sequences are dropped. If too many are left, they are so short that 16 bits are faster.
    """
    names = ("query_offsets", "key_offsets")
    if names[0] not in operands:
        return attend(operands, options)
    room = _FREE_SEQUENCES + operands["key"].shape[-3] // _KEYS_OF_A_SEQUENCE
    excess = operands[names[0]].shape[-1] - 1 - room
    if not isinstance(excess, int) or excess <= 0:
        return attend(operands, options)

    def without_empty(queries: Array, keys: Array) -> tuple[Array, Array, Array]:
        is_used = jnp.diff(queries + keys, prepend=-1) > 0
        (kept,) = jnp.nonzero(is_used, size=room + 1, fill_value=is_used.size - 1)
        return queries[kept], keys[kept], is_used.sum() <= room + 1

    compact = jnp.vectorize(without_empty, signature="(o),(o)->(r),(r),()")
    *offsets, fits = compact(*(operands[name] for name in names))
    return jax.lax.cond(
        fits.all(),
        lambda: attend(operands | dict(zip(names, offsets, strict=True)), options),
        lambda: attend(operands, dataclasses.replace(options, quantize=None)),
    )
