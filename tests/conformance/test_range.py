"""Numbers near the ends of their dtype, infinite ones, and sums of very many."""

import jax
import numpy as np
import pytest

import jax_attn
from tests import oracle
from tests.cases import Case, assert_close, normal


def scaled(case, **factors):
    return case.replace(**{x: getattr(case, x).astype(np.float32) * f for x, f in factors.items()})


def assert_accurate_in_float16(case):
    """Plain JAX leaves float16's range on these inputs, and so cannot set the bar."""
    results = case.run()
    expected = oracle.attention(*case.inputs, case.d_out, case.d_lse, case.rules)[0]
    assert_close(results, expected, "float16")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reproducible": True},
        {"logits_soft_cap": 20.0},
        {"sinks": np.float32([0, 1]), "bias": normal(7, (128, 128), "float32")},
        {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0)},
    ],
    ids=lambda options: " ".join(options),
)
def test_float16_score_gradients_that_overflow(backend, options):
    case = Case.draw(1, 128, 128, 2, 2, 128, dtype="float16", is_causal=True, **options)
    assert_accurate_in_float16(scaled(case, query=0.25, key=0.25, value=16, d_out=2048))


def test_float16_score_gradients_that_underflow(backend):
    """Each entry of the batch has a range of its own, which its padding does not change."""
    lengths = np.int32([900, 1000])
    case = Case.draw(2, 64, 1000, 1, dtype="float16", key_value_seq_lengths=lengths)
    sizes = np.float32([2**-11, 8])[:, None, None, None]
    case = scaled(case, query=2**-6, key=64, value=2**-4, d_out=sizes, d_lse=0)
    case.value[0, 900:] = 60_000
    want = oracle.attention(*case.inputs, case.d_out, case.d_lse, case.rules)[0]
    assert_close(case.run().d_query[0], want.d_query[0], "float16")


def test_float16_with_a_traced_scale(backend):
    case = Case.draw(1, 64, 64, 1, 1, 128, dtype="float16")
    case = scaled(case, query=0.05, key=20, d_out=400)
    traced = case.with_options(scale=np.float32(case.scale))
    assert_accurate_in_float16(traced)
    assert_close(traced.run(), case.run(), "float16")


@pytest.mark.parametrize("queries", [3, 70])
@pytest.mark.parametrize("options", [{}, {"bias": np.zeros(200, np.float32)}], ids=["", "bias"])
def test_infinite_sink_takes_all_weight(backend, queries, options):
    case = Case.draw(1, queries, 200, sinks=np.float32([np.inf, 1]), **options)
    assert_first_head_has_an_infinite_sink(case, case.run())


def assert_first_head_has_an_infinite_sink(case, results):
    assert (results.lse[..., 0] == np.inf).all()
    assert results.d_sinks[0] == 0
    for x in (results.out, results.d_query, results.d_key, results.d_value):
        assert not x[:, :, 0].any()
    finite = case.with_options(sinks=np.float32([100, 1])).run()
    assert_close(results.d_query, finite.d_query)


@pytest.mark.parametrize(("queries", "keys"), [(1, 3000), (100, 4096), (100, 200)])
@pytest.mark.parametrize("place", [0, -1])
def test_infinite_value_stays_infinite(backend, queries, keys, place):
    """The first two shapes have their keys split."""
    case = Case.draw(1, queries, keys, 1)
    case.value[0, place, 0, :2] = np.inf, -np.inf
    out, _ = case.run_forward()
    assert (out[..., :2] == np.array([np.inf, -np.inf])).all()
    assert np.isfinite(out[..., 2:].astype(np.float32)).all()


def drift(got, want):
    """How much smaller it is, in float16's rounding errors, which by themselves average out."""
    got, want = (np.asarray(x, np.float64).ravel() for x in (got, want))
    return (1 - got @ want / (want @ want)) * 2**11


# One sum of so many terms would shrink by about 0.6 rounding errors.
LONG, MOST_DRIFT = 75_000, 0.15


def spread_out(shape, seed):
    """A mean for each channel, so that sums pull one way, and yet do not all round alike."""
    return normal(seed, shape, "float32") + 2 + np.random.default_rng(seed).random(shape[-1])


@pytest.mark.truncates_sums
@pytest.mark.parametrize(("batch", "queries"), [(1, 40), (3, 1)])
def test_long_sum_of_values_does_not_drift(backend, batch, queries):
    case = Case.draw(batch, queries, LONG, 1, dtype="float16", reproducible=queries > 1)
    spread = np.linspace(2, 0.5, LONG)[:, None, None]  # kernels begin at the end, and must rescale
    case = case.replace(value=spread_out(case.value.shape, 1), key=case.key * spread)
    want = oracle.attention(*case.inputs, None, None, case.rules)[0].out
    out, _ = case.run_forward()
    assert_close(out, want, "float16")
    assert abs(drift(out, want)) < MOST_DRIFT


@pytest.mark.truncates_sums
@pytest.mark.parametrize("reproducible", [False, True])
def test_long_sum_over_queries_does_not_drift(backend, reproducible):
    case = Case.draw(1, LONG // 3, 40, 3, 1, dtype="float16", reproducible=reproducible)
    case = case.replace(d_out=spread_out(case.d_out.shape, 1))
    want = oracle.attention(*case.inputs, case.d_out, case.d_lse, case.rules)[0]
    results = case.run()
    assert_close(results, want, "float16")
    assert abs(drift(results.d_value, want.d_value)) < MOST_DRIFT


@pytest.mark.large
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_million_keys_do_not_drift(backend, dtype):
    case = Case.draw(1, 130, 2**20, 1, dtype=dtype, reproducible=True)
    case = case.replace(value=spread_out(case.value.shape, 1) + 0.5)
    query, key, value = (x[0, :, 0].astype(np.float64) for x in case.inputs)
    weights = np.exp(case.scale * query[::10] @ key.T)
    want = weights @ value / weights.sum(-1, keepdims=True)
    out = jax_attn.dot_product_attention(*case.inputs, reproducible=True, implementation="fused")
    assert abs(drift(out[0, ::10, 0], want)) < {"bfloat16": 1.5, "float16": MOST_DRIFT}[dtype]
