"""Compares a result with plain JAX in float32."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn import _reference
from jax_attn._band import band
from jax_attn._cli.workloads import Workload
from jax_attn._options import Options

Attention = Callable[[Array, Array, Array], Array]

# A few times the rounding error of a right answer, and far below that of any wrong one.
LARGEST_ERROR = {"bfloat16": 8e-3, "float16": 1e-3, "float32": 1e-5}


def training_step(attention: Attention, *inputs: Array) -> tuple[Array, ...]:
    """The output, and the gradients of query, key and value."""
    query, key, value, d_out = inputs
    out, pull_back = jax.vjp(attention, query, key, value)
    return out, *pull_back(d_out)


def sample(array: Any, workload: Workload) -> Any:
    """The last key head of the last sequence, which does not depend on the others."""
    return array[-1:, :, -(array.shape[2] // workload.key_heads) :]


@functools.partial(jax.jit, static_argnums=0)
def expected_sample(workload: Workload, *inputs: Array) -> tuple[Array, ...]:
    lower, upper = band(1, workload.causal, workload.window, 0)
    options = Options(workload.head_size**-0.5, int(lower), int(upper))
    with jax.default_matmul_precision("highest"):
        return training_step(
            lambda *arrays: _reference.chunked_attention(options, *arrays)[0],
            *(sample(array, workload).astype(jnp.float32) for array in inputs),
        )


def relative_errors(samples: Sequence[Any], expected: Sequence[Array]) -> list[float]:
    """One for each of `samples`, which may be just the output. NaN counts as infinitely wrong."""
    pairs = zip(samples, expected, strict=False)
    errors = [
        np.linalg.norm(np.asarray(got, np.float64) - np.asarray(want)) / np.linalg.norm(want)
        for got, want in pairs
    ]
    return [float(np.nan_to_num(error, nan=np.inf, posinf=np.inf)) for error in errors]
