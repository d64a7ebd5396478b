"""What `jax_debug_nans` and `jax_debug_infs` see of a call."""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._spec.operands import Arrays, wide_dtype


@contextlib.contextmanager
def expecting_infinities() -> Iterator[None]:
    """For a public function. Hidden logits, and the log-sum-exp of an empty row, are -inf."""
    with jax.debug_infs(False):
        yield


def as_bits(lse: Array) -> Array:
    """How a residual keeps the log-sum-exp, as it may become a checked result of a user's `jit`."""
    return jax.lax.stop_gradient(lse).view(f"int{8 * lse.dtype.itemsize}")


def from_bits(operands: Arrays) -> Arrays:
    return operands | {"lse": operands["lse"].view(wide_dtype(operands["query"]))}


def check(results: Arrays, primitive: str) -> None:
    """What JAX does after each of its own operations outside `jit`."""
    for name, x in results.items():
        if jax.config.jax_debug_nans and jnp.isnan(x).any():
            raise FloatingPointError(f"invalid value (nan) encountered in {name} of {primitive}")
        if jax.config.jax_debug_infs and name not in ("lse", "max_logits") and jnp.isinf(x).any():
            raise FloatingPointError(f"invalid value (inf) encountered in {name} of {primitive}")
