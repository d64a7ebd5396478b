"""What acts on single logits and weights: a bias, a soft cap, sinks, dropout and precision."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from tests.cases import Case, assert_close, assert_right, normal

HEAD_SIZES = [(32, 32), (64, 64), (128, 128), (192, 128), (256, 256)]
B, N, T, S = 2, 2, 136, 264

fused = functools.partial(jax_attn.dot_product_attention, implementation="fused")


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 1, T, S), "float32"),
        ((1, N, T, S), "bfloat16"),
        ((B, N, T, S), "float16"),
        ((B, N, T, S), "float32"),
        ((B, 1, 1, S), "bfloat16"),
        ((N, T, 1), "float32"),
        ((), "float32"),
    ],
    ids=str,
)
def test_bias_and_its_gradient(backend, shape, dtype):
    assert_right(Case.draw(B, T, S, N, 1, bias=normal(7, shape, dtype)))


@pytest.mark.parametrize("head_size", [32, 64, 128])
@pytest.mark.parametrize("planes", [(1, 3), (2, 1)], ids=["of heads", "of entries"])
def test_bias_that_is_copied_in_tiles(backend, head_size, planes):
    """Its rows are aligned. What lies in a tile but is hidden reaches nothing."""
    batch = 88 if backend.is_gpu else 2
    bias = normal(7, (batch if planes[0] > 1 else 1, planes[1], 380, 264), "bfloat16")
    options = {"is_causal": True, "query_offset": -20, "bias": bias}
    case = Case.draw(batch, 380, 264, 3, 1, head_size, **options)
    dirty = np.where(np.tri(380, 264, -20, bool), bias, np.nan).astype(bias.dtype)
    assert_right(case, case.with_options(bias=dirty).run())


def test_bias_in_a_dtype_that_no_kernel_reads(backend):
    case = Case.draw(1, 70, 90, bias=normal(7, (70, 90), "float8_e4m3fn"))
    wide = case.with_options(bias=case.options["bias"].astype(np.float32)).run()
    assert_close(case.run(), wide._replace(d_bias=wide.d_bias.astype(jnp.float8_e4m3fn)))


def test_gradient_of_a_small_bias_is_summed_in_parts(backend):
    lengths = np.random.default_rng(0).integers(0, 40, 67)
    assert_right(
        Case.draw(
            67,
            24,
            40,
            1,
            1,
            32,
            bias=normal(7, (24, 40), "bfloat16"),
            key_value_seq_lengths=lengths,
        )
    )


def test_bias_past_the_lengths_reaches_nothing(backend):
    lengths = {"query_seq_lengths": np.array([100]), "key_value_seq_lengths": np.array([150])}
    case = Case.draw(1, T, S, bias=normal(7, (T, S), "float32"), **lengths)
    dirty = case.options["bias"].copy()
    dirty[100:] = dirty[:, 150:] = np.nan
    assert_right(case, case.with_options(bias=dirty).run())


def test_bias_of_minus_infinity(backend):
    bias = normal(7, (T, S), "float32")
    bias[3] = bias[:, 130:] = -np.inf
    assert_right(Case.draw(1, T, S, bias=bias))


@pytest.mark.parametrize("hidden", [-1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize("reproducible", [False, True])
def test_additive_mask_on_keys_and_on_whole_rows(backend, hidden, reproducible):
    """In float32 the bias swallows the scores, which the float64 oracle would not show."""
    bias = np.zeros((T, S), np.float32)
    bias[:, 170:] = bias[3] = bias[100:] = hidden
    case = Case.draw(1, T, S)

    def step(attention, dtype):
        out, pull_back = jax.vjp(attention, *(x.astype(dtype) for x in case.inputs), bias)
        return out, pull_back(case.d_out.astype(dtype))

    got = jax.jit(lambda: step(functools.partial(fused, reproducible=reproducible), "bfloat16"))()
    with jax.default_matmul_precision("highest"):
        assert_close(got, jax.jit(lambda: step(jax.nn.dot_product_attention, "float32"))())


@pytest.mark.parametrize("sizes", HEAD_SIZES, ids=str)
@pytest.mark.parametrize("reproducible", [False, True])
def test_everything_at_once(backend, sizes, reproducible):
    ids = np.arange(S, dtype=np.int32)[None] // 150
    case = Case.draw(
        *(1, 200, S, N, 1, *sizes),
        bias=normal(7, (N, 200, S), "bfloat16"),
        mask=np.random.default_rng(0).random((200, S)) < 0.9,
        segment_ids=(ids[:, 64:], ids),
        is_causal=True,
        query_offset=64,
        logits_soft_cap=3.0,
        sinks=np.array([0.5, -1.0], np.float32),
        dropout_rate=0.25,
        dropout_rng=jax.random.key(1),
        reproducible=reproducible,
    )
    assert_right(case)


@pytest.mark.parametrize("cap", [0.01, 2.0, 8.0, 50.0, 1e30])
def test_soft_cap(backend, cap):
    assert_right(Case.draw(1, T, S, 1, dtype="float16", logits_soft_cap=cap))


@pytest.mark.parametrize("scale", [0.0, -0.3, np.float32(0), np.float32(-0.3)], ids=repr)
@pytest.mark.parametrize("with_bias", [False, True])
def test_odd_scales_with_a_cap_and_a_mask(backend, scale, with_bias):
    bias = normal(7, S, "float32") if with_bias else None
    assert_right(
        Case.draw(1, 70, S, 1, scale=scale, logits_soft_cap=4.0, mask=np.arange(S) < 200, bias=bias)
    )


def test_sinks_scale_the_plain_output(backend):
    case, sinks = Case.draw(1, 8, 8, 2, head_size=16), np.array([0, 2], np.float32)
    plain = case.run()
    share = jax.nn.sigmoid(plain.lse - sinks)[..., None]
    assert_close(case.with_options(sinks=sinks).run().out, plain.out.astype(np.float32) * share)


def test_sinks_of_every_size_on_rows_full_and_empty(backend):
    sinks = np.array([0.3, 6, 80, -80], np.float32)
    assert_right(
        Case.draw(
            2,
            T,
            T,
            4,
            2,
            sinks=sinks,
            is_causal=True,
            query_offset=-9,
            query_seq_lengths=np.array([T, 50]),
        )
    )


def test_a_sink_of_minus_infinity_is_none(backend):
    case = Case.draw(1, 70, 70, is_causal=True, query_offset=-9)
    results = case.with_options(sinks=np.full(2, -np.inf, np.float32)).run()
    assert not results.d_sinks.any()
    assert_right(case, results._replace(d_sinks=None))


@pytest.mark.parametrize("broadcast", [False, True])
def test_dropout_has_the_documented_pattern(backend, broadcast):
    """With equal logits and the identity for values, the output is the pattern itself."""
    dropout = {
        "dropout_rate": 0.5,
        "dropout_rng": jax.random.key(3),
        "broadcast_dropout": broadcast,
    }
    case = Case.draw(B, T, 200, N, value_head_size=200, scale=0.0, **dropout)
    identity = np.broadcast_to(np.eye(200)[:, None], case.value.shape)
    out = case.replace(value=identity).run().out
    np.testing.assert_array_equal(out.swapaxes(1, 2) != 0, case.rules.dropout != 0)


def test_dropout_of_everything(backend):
    results = Case.draw(1, 70, 70, dropout_rate=1.0, dropout_rng=jax.random.key(0)).run()
    assert not results.out.any()
    assert not results.d_value.any()
    assert np.isfinite(results.d_query.astype(np.float32)).all()


@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_float32_at_the_highest_precision(backend, head_size):
    assert_right(Case.draw(1, 100, 150, 1, 1, head_size, dtype="float32", precision="highest"))


def test_default_matmul_precision_is_honoured(backend):
    case = Case.draw(1, 70, 70, 1, dtype="float32")
    with jax.default_matmul_precision("highest"):
        results = case.run()
    assert_right(case.with_options(precision="highest"), results)


@pytest.mark.parametrize("sizes", HEAD_SIZES[1:], ids=str)
def test_reproducible_gradients_repeat_bit_for_bit(backend, sizes):
    """The simulator's blocks and warps run in another order at each launch."""
    tokens = 1500 if backend.is_gpu else 400
    case = Case.draw(1, tokens, tokens, 2, 1, *sizes, is_causal=True, reproducible=True)
    first = case.run()
    assert_right(case, first)
    jax.tree.map(np.testing.assert_array_equal, case.run(), first)
