"""Turns arguments into arrays, with errors that name the argument."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._options import INT32_MAX


def wide_dtype(array: Array) -> Any:
    """The dtype of logits and sums: float32, unless the array has more."""
    return jnp.float64 if array.dtype == jnp.float64 else jnp.float32


def as_array(value: Any, name: str) -> Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must be an array, got {type(value).__name__}: {error}") from None


def as_int32(value: Any, name: str) -> Array:
    """Clips what is out of range: once wrapped, a huge length would act as a small one."""
    # Without jax_enable_x64, JAX would wrap a NumPy int64 on the way in.
    array = value if isinstance(value, np.ndarray | np.generic) else as_array(value, name)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype, got {array.dtype}")
    limits = jnp.iinfo(array.dtype)
    clipped = array.clip(max(limits.min, -INT32_MAX), min(limits.max, INT32_MAX))
    return jnp.asarray(clipped.astype(jnp.int32))
