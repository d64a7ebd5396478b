"""Compares a result with plain JAX in float32."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api import functions
from jax_attn._cli.bench.workloads import Inputs, Workload
from jax_attn._spec import dropout, reference
from jax_attn._spec.band import band
from jax_attn._spec.operands import Arrays, axes
from jax_attn._spec.options import Options

# The order in which errors are reported: the output's, and then the gradients'.
RESULTS = ("out", "query", "key", "value", "bias", "sinks", "table")


# For a reference, which runs once.
UNTUNED = {"xla_gpu_autotune_level": 0}


def largest_error(dtype: str) -> float:
    """A few times the rounding error of a right answer, and far below that of any wrong one."""
    if dtype == "float32":
        return 3e-3 if jax.default_backend() == "gpu" else 1e-5  # a GPU multiplies in TF32
    return {"bfloat16": 8e-3, "float16": 1e-3, "fp8": 8e-2}[dtype]


def training_step(attention: Callable[[Arrays], Array], trained: Arrays, d_out: Array) -> Arrays:
    """The output, and each gradient under its input's name."""
    out, pull_back = jax.vjp(attention, trained)
    return {"out": out} | pull_back(d_out)[0]


def sample(name: str, array: Any, workload: Workload) -> Any:
    """The last key head, which does not depend on the others. Of the batch it has the last entry,
    unless a gradient is summed over them all."""
    group = workload.heads // workload.key_heads
    entries = (
        slice(None)
        if workload.bias or workload.sinks or workload.pattern == "table"
        else slice(-1, None)
    )
    kept = {"b": entries, "n": slice(-group, None), "k": slice(-1, None)}
    letters = "n" if name in ("sinks", "table", "slopes") else f"b{axes(name).lower()}"
    return array[tuple(kept.get(letter, slice(None)) for letter in letters)]


@functools.partial(jax.jit, static_argnums=(0, 2), compiler_options=UNTUNED)
def expected_sample(workload: Workload, inputs: Inputs, mode: str = "step") -> Arrays:
    lower, upper = band(workload.causal, workload.window, 0)
    options = Options(
        *(workload.head_size**-0.5, int(lower), int(upper)),
        soft_cap=workload.soft_cap,
        dropout_rate=workload.dropout_rate,
        precision=jax.lax.Precision.HIGHEST,
    )
    fixed: Arrays = {}
    if workload.sequences:
        fixed = dict.fromkeys(("query_segments", "key_segments"), inputs.given["segments"])
    if workload.dropout_rate:
        logits = (workload.batch, workload.heads, workload.length, workload.length)
        fixed |= dropout.draw_words(inputs.given["dropout_rng"], logits, broadcast=False)

    def attention(trained: Arrays) -> Array:
        operands = trained | {name: sample(name, x, workload) for name, x in fixed.items()}
        if "sinks" in trained:
            operands["sinks"] = trained["sinks"][None]
        own = (
            _with_pattern(workload, inputs, operands, options)
            if workload.pattern
            else (operands, options)
        )
        return reference.chunked_attention(*own)[0]

    def wide(name: str, array: Array) -> Array:
        return sample(name, array, workload).astype(jnp.float32)

    trained = {name: wide(name, x) for name, x in inputs.trained.items()}
    if mode != "step":
        return {"out": attention(trained)}
    return training_step(attention, trained, wide("out", inputs.d_out))


def _with_pattern(
    workload: Workload, inputs: Inputs, operands: Arrays, options: Options
) -> tuple[Arrays, Options]:
    """For the sample, whose heads count from 0, as do the rows of its arrays."""
    batch, length, heads, _ = operands["query"].shape
    arrays = {
        "slopes": sample("slopes", inputs.given["slopes"], workload),
        "table": operands.pop("table", None),
    }
    mask_mod, score_mod = workload.functions(jnp, arrays)
    shape = batch, heads, length, length
    if score_mod:
        return functions.with_score(operands, options, score_mod, shape, 0, jnp.float32)

    def of_sample(b: Array, *indices: Array) -> Array:
        return mask_mod(b + workload.batch - batch, *indices)

    traced = functions.block_mask(of_sample, shape)
    return functions.with_pattern(operands, options, traced, shape, 0)[:2]


def relative_errors(samples: dict[str, Any], expected: dict[str, Any]) -> list[float]:
    """One for each of `samples`, which may be just the output. NaN counts as infinitely wrong."""
    pairs = [(samples[name], np.asarray(expected[name])) for name in RESULTS if name in samples]
    errors = [
        np.linalg.norm(np.asarray(got, np.float64) - want) / np.linalg.norm(want)
        for got, want in pairs
    ]
    return [float(np.nan_to_num(error, nan=np.inf, posinf=np.inf)) for error in errors]
