"""Inputs that have broken other attention kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from tests.cases import Case, assert_close, assert_right, normal

fused = functools.partial(jax_attn.dot_product_attention, implementation="fused")

EDGES = [1, 63, 65, 129, 192, 257, 1500]
HEAD_SIZES = [64, 128, 256]
INT32 = np.iinfo(np.int32)


@pytest.mark.parametrize("keys", EDGES)
@pytest.mark.parametrize("queries", EDGES)
def test_off_a_tiles_edge(backend, queries, keys):
    # Every length meets every head size, both with causality and without.
    turn = EDGES.index(queries) + EDGES.index(keys)
    head_size = min(HEAD_SIZES[turn % 3], backend.largest_head_size)
    assert_right(Case.draw(1, queries, keys, 1, 1, head_size, is_causal=turn % 2 == 0))


@pytest.mark.parametrize("head_size", [64, 96, 128, 256])
@pytest.mark.parametrize("is_causal", [False, True])
def test_tiles_with_few_queries_among_full_ones(backend, is_causal, head_size):
    """On Hopper, one or two consumers have no rows there, and still keep in step."""
    lengths = np.int32([384, 193, 0, 1, 270])
    options = {"query_seq_lengths": lengths, "is_causal": is_causal, "query_offset": 140}
    case = Case.draw(5, 384, 530, 1, 1, head_size, **options)
    assert_right(case, case.run_forward())


def test_key_lengths_alone_are_as_sliced_keys(backend):
    lengths = np.array([24, 125])
    case = Case.draw(2, 128, 128, 4, head_size=16, key_value_seq_lengths=lengths)
    results = case.run()
    assert_right(case, results)
    for index, length in enumerate(lengths):
        sliced = fused(case.query[index], case.key[index, :length], case.value[index, :length])
        assert_close(results.out[index], sliced)


def test_query_lengths_alone(backend):
    assert_right(Case.draw(2, 128, 128, 4, head_size=16, query_seq_lengths=np.array([24, 125])))


@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_empty_sequences_first_between_and_last(backend, head_size):
    case = Case.draw(
        *(9, 130, 130, 1, 1, head_size),
        query_seq_lengths=np.array([0, 130, 130, 5, 0, 0, 130, 130, 130]),
        key_value_seq_lengths=np.array([130, 0, 130, 0, 0, 9, 0, 70, 0]),
    )
    assert_right(case)


def test_cotangents_of_empty_rows_reach_nothing(backend):
    case = Case.draw(1, 200, 200, is_causal=True, query_offset=-70)
    d_lse = case.d_lse.copy()
    d_lse[:, :70] = np.nan
    assert_right(case, case.replace(d_lse=d_lse).run())


@pytest.mark.parametrize("head_size", HEAD_SIZES)
@pytest.mark.parametrize("dirt", [np.nan, np.inf, 1e30])
def test_dirty_padding(backend, head_size, dirt):
    query_lengths, key_lengths = np.array([100, 60, 256]), np.array([160, 255, 1])
    case = Case.draw(
        *(3, 256, 256, 2, 1, head_size),
        query_seq_lengths=query_lengths,
        key_value_seq_lengths=key_lengths,
    )

    def soil(name, lengths):
        array = getattr(case, name).copy()
        array[np.arange(256) >= lengths[:, None]] = dirt
        return array

    dirty = case.replace(
        **{name: soil(name, query_lengths) for name in ("query", "d_out", "d_lse")},
        **{name: soil(name, key_lengths) for name in ("key", "value")},
    ).run()
    assert_right(case, dirty)
    np.testing.assert_array_equal(dirty.out, case.run().out)


def with_logit_offsets(case, offsets, query_channel=32):
    """Adds `offsets[j]` to every logit of key j, through the first channel."""
    query, key = case.query.copy(), case.key.copy()
    query[..., 0] = query_channel
    key[..., 0] = np.asarray(offsets)[:, None] / (query_channel * case.scale)
    return case.replace(query=query, key=key)


KEYS = 600
LOGIT_OFFSETS = {
    "all very large": np.full(KEYS, 3000.0),
    "all very negative": np.full(KEYS, -3000.0),
    "growing": np.linspace(0, 400, KEYS),
    "shrinking": np.linspace(400, 0, KEYS),
    "slowly shrinking": np.linspace(12, 0, KEYS),
    "late spike": 300.0 * (np.arange(KEYS) == KEYS - 3),
    "early spike": 300.0 * (np.arange(KEYS) == 2),
    "small early spike": 11.0 * (np.arange(KEYS) == 2),
}


@pytest.mark.parametrize(
    ("head_size", "dtype"), [(64, "float16"), (128, "bfloat16"), (256, "bfloat16")]
)
@pytest.mark.parametrize("kind", LOGIT_OFFSETS)
def test_extreme_logits(backend, kind, head_size, dtype):
    case = Case.draw(1, 70, KEYS, 1, 1, head_size, dtype=dtype)
    assert_right(with_logit_offsets(case, LOGIT_OFFSETS[kind]))


@pytest.mark.parametrize("queries", [3, 70])
@pytest.mark.parametrize("place", [0, -1])
def test_dominant_key_among_large_logits_gives_exactly_its_value(backend, place, queries):
    """An error of one unit there is a large one in the gradient of the keys."""
    offsets = np.full(300, 9e4)
    offsets[place] = 1e5
    case = with_logit_offsets(Case.draw(1, queries, 300, 1), offsets, 1024)
    out, _ = case.run_forward()
    np.testing.assert_array_equal(out, np.broadcast_to(case.value[:, [place]], out.shape))


@pytest.mark.parametrize("size", [1e6, -1e6])
def test_logits_of_a_million_stay_finite(backend, size):
    for dtype in backend.dtypes:
        case = Case.draw(1, 70, 300, 1, dtype=dtype, scale=1.0, is_causal=True, query_offset=200)
        results = with_logit_offsets(case, size * np.linspace(1, 0.5, 300), 1024).run()
        assert all(np.isfinite(x.astype(np.float32)).all() for x in jax.tree.leaves(results))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("scale", [0.0, -0.3, 1e-42, 2.0])
def test_odd_scales(backend, scale, traced):
    scale = np.float32(scale) if traced else scale
    assert_right(Case.draw(1, 200, 400, scale=scale, is_causal=True, query_offset=150))


@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_hostile_lengths_and_offsets(backend, head_size):
    case = Case.draw(
        *(6, 130, 140, 1, 1, head_size),
        is_causal=True,
        query_seq_lengths=np.array([-1, INT32.min, INT32.max, 131, 130, 50], np.int32),
        key_value_seq_lengths=np.array([140, 141, INT32.max, 10**6, -7, 140], np.int32),
        query_offset=np.array([0, 5, INT32.max, INT32.min, 0, 10**9], np.int32),
    )
    assert_right(case)


@pytest.mark.parametrize(
    "window", [(INT32.max, INT32.max), (INT32.min, INT32.max), (INT32.max, INT32.min), (-50, -50)]
)
def test_hostile_windows(backend, window):
    offsets = np.array([0, 2 * 10**9, -2 * 10**9], np.int32)
    window = tuple(map(np.int32, window))
    assert_right(Case.draw(3, 70, 70, 1, local_window_size=window, query_offset=offsets))


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads"), [(0, 5, 5, 2), (2, 0, 5, 2), (2, 5, 0, 2), (2, 5, 5, 0)]
)
@pytest.mark.launches_nothing
def test_empty_axes(backend, batch, queries, keys, heads):
    case = Case.draw(batch, queries, keys, heads, 1, is_causal=True)
    out, lse, *gradients = jax.tree.leaves(case.run())
    assert out.shape == case.query.shape
    assert [x.shape for x in gradients] == [x.shape for x in case.inputs]
    assert not any(x.any() for x in (out, *gradients))
    assert lse.shape == (batch, queries, heads)
    assert (lse == -np.inf).all()


@pytest.mark.parametrize(("batch", "heads"), [(66_000, 1), (1_100, 60)])
@pytest.mark.large
def test_more_sequences_than_a_grid_axis_holds(backend, batch, heads):
    assert_right(Case.draw(batch, 2, 3, heads, head_size=8))


def gradients_of_sum(*inputs):
    return jax.grad(lambda *x: fused(*x).astype(jnp.float32).sum(), argnums=(0, 1, 2))(*inputs)


def ending_with(last, batch):
    """A batch of zeros, but for its last sequence."""
    return jax.jit(lambda x: jnp.pad(x, ((batch - 1, 0), (0, 0), (0, 0), (0, 0))))(last)


@pytest.mark.large
def test_keys_past_32_bits(backend):
    query, key = normal(0, (1, 1, 8, 128), "bfloat16"), normal(1, (1, 2048, 8, 128), "bfloat16")
    queries, keys = ending_with(query, 1025), ending_with(key, 1025)
    assert keys.size > 2**31
    alone = fused(query, key, key, reproducible=True)
    np.testing.assert_array_equal(fused(queries, keys, keys, reproducible=True)[-1:], alone)
    assert_close(fused(queries, keys, keys)[-1:], alone)  # by the decoding kernel
    if backend.is_gpu:  # two more such arrays are too much to ask of a host
        last = jax.jit(lambda *x: [g[-1:] for g in gradients_of_sum(*x)])(queries, keys, keys)
        assert_close(last, gradients_of_sum(query, key, key))


@pytest.mark.large
def test_workspace_past_32_bits(backend):
    if not backend.is_gpu:
        pytest.skip("only a GPU sums dQ in its workspace")
    case = Case.draw(1, 15, 5, 8, 4, 8)  # its heads are padded to 64 there
    last = gradients_of_sum(*(ending_with(x, 290_000) for x in case.inputs))
    assert_close([x[-1:] for x in last], gradients_of_sum(*case.inputs))


@pytest.mark.large
def test_256k_tokens_train(backend):
    if not backend.is_gpu:
        pytest.skip("takes a GPU's speed")
    tokens, tail = 2**18, 128
    query, key, value = (
        jax.random.normal(jax.random.key(heads + seed), (1, tokens, heads, 128)).astype("bfloat16")
        for seed, heads in enumerate((8, 2, 2))
    )

    def step(attention, *inputs):
        out, pull_back = jax.vjp(functools.partial(attention, is_causal=True), *inputs)
        return [x[:, -tail:] for x in (out, *pull_back(out))]

    # The last queries are the only ones to see the last keys, so they determine all four tails.
    plain = functools.partial(
        jax_attn.dot_product_attention, implementation="xla", query_offset=tokens - tail
    )
    assert_close(
        jax.jit(functools.partial(step, fused))(query, key, value),
        jax.jit(functools.partial(step, plain))(query[:, -tail:], key, value),
    )
