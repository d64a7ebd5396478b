"""Turns arguments into arrays, with errors that name the argument."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

INT32_MAX = 2**31 - 1


def as_array(value: Any, name: str) -> Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must be an array, got {type(value).__name__}: {error}") from None


def as_floats(value: Any, name: str) -> Array:
    array = as_array(float(value) if isinstance(value, int) else value, name)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must have a floating-point dtype, got {array.dtype}")
    return array


def _unwrapped(value: Any, name: str) -> Any:
    """A NumPy array if possible, as without jax_enable_x64 JAX would wrap an int64."""
    leaves = jax.tree.leaves(value)
    if leaves and all(isinstance(x, np.ndarray | np.generic | int) for x in leaves):
        with contextlib.suppress(ValueError):  # a ragged list, which `as_array` reports
            return np.asarray(value)
    return as_array(value, name)


def as_int32(value: Any, name: str) -> Array:
    """Clips what is out of range: once wrapped, a huge length would act as a small one."""
    return as_two_int32(value, name)[0]


def as_two_int32(value: Any, name: str) -> tuple[Array, Array]:
    """The clipped integers, and as much of what that cut off as int32 can hold."""
    array = _unwrapped(value, name)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype, got {array.dtype}")
    limits = jnp.iinfo(array.dtype)
    bounds = max(limits.min, -INT32_MAX), min(limits.max, INT32_MAX)
    first = array.clip(*bounds)
    second = (array - first).clip(*bounds)
    return jnp.asarray(first.astype(jnp.int32)), jnp.asarray(second.astype(jnp.int32))


def as_ids(values: Sequence[Any], name: str) -> list[Array]:
    """Arrays whose elements are equal exactly where those of `values` are.

    They are int32, or under jax_enable_x64 perhaps int64.
    """
    arrays = [_unwrapped(x, name) for x in values]
    for array in arrays:
        if not (jnp.issubdtype(array.dtype, jnp.integer) or array.dtype == jnp.bool_):
            raise TypeError(f"{name} must have an integer dtype, got {array.dtype}")
    if all(_fits_int32(array) for array in arrays) or {x.dtype.name for x in arrays} == {"uint32"}:
        return [jnp.asarray(array.astype(jnp.int32)) for array in arrays]
    if jax.config.jax_enable_x64:
        return [jnp.asarray(array.astype(jnp.int64)) for array in arrays]
    if not all(isinstance(array, np.ndarray) for array in arrays):
        raise TypeError(f"{name} must fit int32, or have one dtype for queries and keys")

    # Wrapping would merge ids such as 0 and 2^32, so each is replaced by its rank among all.
    wide = [array.astype(np.int64) for array in arrays]
    ordered = np.unique(np.concatenate([array.ravel() for array in wide]))
    return [jnp.asarray(np.searchsorted(ordered, x).astype(np.int32)) for x in wide]


def _fits_int32(array: Any) -> bool:
    if np.can_cast(array.dtype, np.int32):
        return True
    return isinstance(array, np.ndarray) and np.array_equal(array, array.astype(np.int32))


def static_flag(value: Any, name: str) -> bool:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be a Python bool, got a traced value; make it static")
    if jnp.size(value) != 1 if hasattr(value, "shape") else not isinstance(value, int | None):
        raise TypeError(f"{name} must be a bool, got {value!r}")
    return bool(value)
