"""Every instruction set that this processor has, not only its best."""

import functools
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn._backends import native
from tests import toolchain
from tests.cases import Case, assert_right


@pytest.fixture(params=native.cpu.instruction_sets())
def _instruction_set(request):
    native.cpu.use_instruction_set(request.param)
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    native.cpu.use_instruction_set(native.cpu.instruction_sets()[0])


@pytest.mark.usefixtures("_instruction_set")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_right(dtype):
    options = {"local_window_size": (200, 9), "key_value_seq_lengths": np.array([290, 101])}
    assert_right(Case.draw(2, 277, 301, 2, 1, 77, 300, dtype, **options))


@pytest.mark.usefixtures("_instruction_set")
@pytest.mark.parametrize("queries", [1, 3, 11])
def test_decoding_with_rows_that_fill_the_lanes_or_not(queries):
    case = Case.draw(2, queries, 1300, 2, 2, 77, 35, "float32", is_causal=True, query_offset=1111)
    assert_right(case, case.run_forward())


@pytest.mark.usefixtures("_instruction_set")
@pytest.mark.parametrize("selects_keys", [False, True])
def test_an_outlier_channel_does_not_swallow_the_rest_of_delta(selects_keys):
    """One key shares the weight evenly with a sink, whose gradient is then -sum(value) / 4."""
    value = np.float32([2**24, *[1] * 15]).reshape(1, 1, 1, 16)
    inputs = np.zeros_like(value), np.zeros_like(value), value
    attention = jax_attn.dot_product_attention
    if selects_keys:
        attention = functools.partial(jax_attn.topk_attention, indices=np.int32([[[[0]]]]))
    (gradient,) = jax.grad(lambda x: attention(*inputs, sinks=x, implementation="fused").sum())(
        np.zeros(1, np.float32)
    )
    # Added to the outlier one after the other, all fifteen would be lost.
    assert abs(-4 * float(gradient) - (2**24 + 15)) <= 5


@pytest.mark.usefixtures("_instruction_set")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_conversions_of_every_value(dtype):
    """With equal logits the output is the mean of two values, and that of neighbours is a tie."""
    values = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))
    with np.errstate(invalid="ignore"):
        size = np.abs(values.astype(np.float64))
    values = values[~((size > 0) & (size < 2.0**-120)) & ~(np.isfinite(size) & (size > 2.0**126))]
    pairs = np.stack([np.stack([values, values]), np.stack([values, np.roll(values, 1)])])
    zeros = np.zeros((2, 2, 1, 1), values.dtype)
    out = jax_attn.dot_product_attention(
        zeros[:, :1], zeros, pairs[:, :, None], implementation="fused"
    )
    with np.errstate(invalid="ignore"):
        expected = (pairs.astype(np.float32).sum(axis=1) / 2).astype(values.dtype)
        np.testing.assert_array_equal(
            np.asarray(out)[:, 0, 0].astype(np.float32), expected.astype(np.float32)
        )


def test_gradients_are_the_same_on_every_run():
    case = Case.draw(1, 700, 900, 2, 1, dtype="float32")
    with jax.default_device(jax.devices("cpu")[0]):
        first, second = case.run(), case.run()
    for a, b in zip(first, second, strict=True):
        np.testing.assert_array_equal(a, b)


def test_kernels_share_no_function_between_instruction_sets(tmp_path):
    """The linker keeps one copy of a shared inline function, which might be the AVX-512 one."""
    source, target = toolchain.ROOT / "cpp/cpu/kernels.cc", tmp_path / "kernels.o"
    define = "-DJAX_ATTN_INSTRUCTION_SET=baseline"
    subprocess.run([*toolchain.cxx(), "-O1", define, "-c", source, "-o", target], check=True)
    symbols = subprocess.check_output([toolchain.require_program("nm"), "-C", target], text=True)
    assert "baseline_kernels" in symbols
    assert [line for line in symbols.splitlines() if " W " in line] == []
