"""The FP8 quantiser in plain JAX. cpp/cuda/device/swiglu/row.h gives the same bits."""

import jax
import jax.numpy as jnp
from jax import Array

DTYPE = jnp.float8_e4m3fn

LARGEST, SMALLEST_AMAX = 448.0, 1e-12


def quotients(rows: Array, scales: Array) -> Array:
    """About one quotient of bfloat16 numbers in 150 lies exactly between two E4M3 values. Without
    its last bits it goes to the even one, however a device divides."""
    return jax.lax.reduce_precision(rows / scales, exponent_bits=8, mantissa_bits=15)


def quantise(rows: Array) -> tuple[Array, Array]:
    """Returns E4M3 values, and a scale for each row, which keeps its last axis."""
    scales = jnp.abs(rows).max(-1, keepdims=True, initial=SMALLEST_AMAX) / LARGEST
    # XLA may drop a conversion that is undone later.
    return jax.lax.optimization_barrier(quotients(rows, scales).astype(DTYPE)), scales
