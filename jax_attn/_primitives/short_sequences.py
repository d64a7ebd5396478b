"""Packs of many tiny sequences, which have kernels of their own if the device finds none long."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._backends import Backend, convention
from jax_attn._spec.operands import Arrays, packed_sequences

_BOUNDS = (32, 64)  # on the longest sequence, each with a call of its own

# The choice can make the host wait for the device, so only a pack that is likely to gain has it.
_LEAST_SEQUENCES, _MOST_MEAN_LENGTH = 256, 48


def bind(
    backend: Backend, call: convention.Call, workspace_bound: Callable[[], Any], operands: Arrays
) -> Sequence[Array]:
    """`operands` are those of the call, by name."""
    bounded = _bounded_calls(backend, call, operands)
    if not bounded:
        return backend.bind(call, workspace_bound)
    lengths = jnp.diff(jnp.stack([operands["query_offsets"], operands["key_offsets"]]))
    exceeded = jnp.sum(lengths.max() > np.array(list(bounded), np.int32))
    calls = (*bounded.values(), call)
    return jax.lax.switch(
        exceeded, [functools.partial(backend.bind, own, workspace_bound) for own in calls]
    )


def _bounded_calls(
    backend: Backend, call: convention.Call, operands: Arrays
) -> dict[int, convention.Call]:
    """Those for which a bound on the lengths changes the kernel."""
    sequences = packed_sequences(operands)
    if call.is_symbolic() or sequences < _LEAST_SEQUENCES or call.attributes.get("reproducible"):
        return {}
    if max(operands[name].shape[1] for name in ("query", "key")) > _MOST_MEAN_LENGTH * sequences:
        return {}

    def kernels_of(own: convention.Call) -> list[str]:
        devices = backend.present_devices() or backend.usual_devices()
        return [plan.kernel for plan in backend.plans(own, devices)]

    calls = {
        bound: call._replace(attributes=call.attributes | {"longest_sequence": np.int32(bound)})
        for bound in _BOUNDS
    }
    return {bound: own for bound, own in calls.items() if kernels_of(own) != kernels_of(call)}
