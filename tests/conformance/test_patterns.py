"""Segment ids, boolean masks and packed sequences: what decides which tiles are visited."""

import functools

import jax
import numpy as np
import pytest

import jax_attn
from tests.cases import Case, assert_close, assert_right

HEAD_SIZES = [64, 128, 256]
INT32 = np.iinfo(np.int32)


def runs(*lengths_and_ids):
    lengths, ids = zip(*lengths_and_ids, strict=True)
    return np.repeat(np.array(ids, np.int32), lengths)[None]


SEGMENTS = {
    "sorted": runs((300, 0), (17, 1), (1, 2), (282, 3)),
    "shuffled": runs((140, 9), (150, -4), (160, 2), (150, 9)),
    "alike modulo 64": runs((200, 1), (200, 129), (200, 65)),
    "extreme": runs((290, INT32.min), (20, 0), (290, INT32.max)),
    "all different": np.arange(600, dtype=np.int32)[None, ::-1],
    "interleaved": np.arange(600, dtype=np.int32)[None] % 3,
}


@pytest.mark.parametrize("name", SEGMENTS)
def test_segment_ids(backend, name):
    turn = list(SEGMENTS).index(name)
    options = {"segment_ids": SEGMENTS[name], "is_causal": turn % 2 == 0}
    head_size = min(HEAD_SIZES[turn % 3], backend.largest_head_size)
    assert_right(Case.draw(1, 600, 600, 1, 1, head_size, **options))


def test_segment_ids_of_each_side_with_lengths(backend):
    queries = np.concatenate([runs((100, 1), (200, 5)), runs((299, 2), (1, 7))])
    keys = np.concatenate([runs((270, 5), (150, 3)), runs((20, 7), (400, 2))])
    lengths = {
        "query_seq_lengths": np.array([250, 300]),
        "key_value_seq_lengths": np.array([420, 161]),
    }
    assert_right(Case.draw(2, 300, 420, 2, 1, segment_ids=(queries, keys), **lengths))


IN_RUNS = runs((100, 7), (1, -2), (300, 3), (111, 0))
LAST_ENTRIES = {
    "runs": (IN_RUNS[:, ::-1],) * 2,
    "an id that returns": (np.where(IN_RUNS == 0, 7, IN_RUNS),) * 2,
    "too many runs": (np.arange(512, dtype=np.int32)[None] // 90,) * 2,
    "other ids for the keys": (IN_RUNS, IN_RUNS[:, ::-1]),
}


def batch_of_runs(name):
    """Large enough for a GPU to look for runs. Only its last entry may not have them."""
    ids = tuple(np.concatenate([IN_RUNS.repeat(15, 0), x]) for x in LAST_ENTRIES[name])
    return Case.draw(16, 512, 512, 1, 1, 16, segment_ids=ids, local_window_size=(90, 5))


@pytest.mark.parametrize("name", LAST_ENTRIES)
def test_segment_ids_that_may_be_packed_sequences(backend, name):
    assert_right(batch_of_runs(name))


def test_more_tiles_than_one_word_of_the_map(backend):
    """A few queries each see keys at both ends of a long sequence, and nothing between."""
    ids = runs((70, 1), (8500, 2), (70, 1))
    assert_right(Case.draw(1, 3, 8640, 1, 1, 32, segment_ids=(ids[:, :3], ids)))
    assert_right(Case.draw(1, 8640, 3, 1, 1, 32, segment_ids=(ids, ids[:, :3])))


@pytest.mark.parametrize("is_causal", [False, True])
def test_segments_that_return_after_many_words_of_the_map(backend, is_causal):
    """Planning skips whole words of tiles by their summaries."""
    ids = np.arange(42_000, dtype=np.int32)[None] // 130
    ids[0, [5, 4100, 4200, 20_000, 41_999]] = 170
    wanted = np.int32([[170, 170, 0, 31, 32, 300, 9999, 322]])
    options = {"is_causal": is_causal, "query_offset": 30_000}
    assert_right(
        Case.draw(1, 24, 42_000, 1, 1, 8, segment_ids=(wanted.repeat(3, 1), ids), **options)
    )
    assert_right(Case.draw(1, 42_000, 8, 1, 1, 8, segment_ids=(ids, wanted)))


@pytest.mark.parametrize(
    "shape",
    [(), (270,), (200, 1), (2, 200, 270), (2, 1, 1, 270), (2, 2, 1, 1), (2, 2, 200, 270)],
    ids=str,
)
def test_mask_of_any_shape(backend, shape):
    mask = np.random.default_rng(0).random(shape) < 0.7
    assert_right(Case.draw(2, 200, 270, 2, 1, mask=np.asarray(mask)))


@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_block_sparse_mask_for_each_head(backend, head_size):
    blocks = np.array([[[1, 0, 0], [0, 0, 0], [1, 0, 1]], [[0, 0, 1], [0, 1, 0], [0, 0, 0]]], bool)
    assert_right(
        Case.draw(1, 384, 384, 2, 1, head_size, mask=np.kron(blocks, np.ones((128, 128), bool)))
    )


def test_one_hidden_and_one_shown_element_are_found(backend):
    mask = np.zeros((1, 2, 260, 260), bool)
    mask[0, 0] = True
    mask[0, :, 131, 259] ^= True
    assert_right(Case.draw(1, 260, 260, 2, mask=mask, scale=1.0))


def test_mask_that_shows_only_a_corner(backend):
    corner = np.zeros((300, 300), bool)
    corner[:2, :3] = True
    assert_right(Case.draw(1, 300, 300, mask=corner))


def test_key_mask_is_as_lengths(backend):
    lengths = np.array([32, 1, 17, 0])
    masked = Case.draw(
        4, 32, 32, 4, head_size=16, mask=np.arange(32) < lengths[:, None, None, None]
    )
    assert_close(
        masked.run(), Case.draw(4, 32, 32, 4, head_size=16, key_value_seq_lengths=lengths).run()
    )


@pytest.mark.parametrize("form", ["mask", "segment_ids"])
def test_empty_tiles_are_never_read(backend, form):
    """A weight of zero would not stop a NaN, so the result shows what has been visited."""
    ids = runs((960, 0), (960, 1))
    pattern = {"mask": ids == 0, "segment_ids": (ids[:, :64], ids)}[form]
    case = Case.draw(1, 64, 1920, 1, **{form: pattern})
    value = case.value.copy()
    value[:, 1100:] = np.nan
    np.testing.assert_array_equal(case.replace(value=value).run().out, case.run().out)


@pytest.mark.parametrize("head_size", HEAD_SIZES)
@pytest.mark.parametrize("is_causal", [False, True])
def test_packed_sequences(backend, head_size, is_causal):
    offsets = np.array([0, 0, 130, 131, 131, 420, 450, 450])
    assert_right(Case.draw(1, 470, 470, 2, 1, head_size, cu_seqlens_q=offsets, is_causal=is_causal))


@pytest.mark.parametrize("band", [{"is_causal": True}, {"local_window_size": (40, 3)}], ids=str)
def test_packed_sequences_align_bottom_right(backend, band):
    offsets = {
        "cu_seqlens_q": np.array([0, 1, 200, 200, 260, 300]),
        "cu_seqlens_k": np.array([0, 150, 170, 230, 230, 400]),
    }
    assert_right(Case.draw(1, 300, 400, **offsets, **band))


def test_many_tiny_packed_sequences(backend):
    """More than one window of the order holds."""
    assert_right(Case.draw(1, 600, 600, 1, 1, 8, cu_seqlens_q=np.arange(0, 601, 2)))


@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_packed_sequences_do_not_meet_their_neighbours_or_padding(backend, head_size):
    case = Case.draw(1, 256, 256, 1, 1, head_size, cu_seqlens_q=np.array([5, 40, 140, 160]))
    clean = case.run()
    for kept in (slice(5, 160), slice(40, 140)):
        dirty = {
            name: np.full_like(getattr(case, name), np.nan)
            for name in ("query", "key", "value", "d_out", "d_lse")
        }
        for name, array in dirty.items():
            array[:, kept] = getattr(case, name)[:, kept]
        results = case.replace(**dirty).run()
        part = slice(None) if kept.start == 5 else kept
        assert_close(*jax.tree.map(lambda x, part=part: x[:, part], (results, clean)))


@pytest.mark.parametrize(
    "offsets",
    [[0], [-5, 90, 40, 150], [INT32.max, 0, 7], [INT32.min, 70, INT32.max, 3], [200, 100, 0]],
    ids=str,
)
def test_hostile_offsets(backend, offsets):
    offsets = np.array(offsets, np.int32)
    assert_right(
        Case.draw(1, 200, 180, 1, cu_seqlens_q=offsets, cu_seqlens_k=offsets[::-1], is_causal=True)
    )


def test_offsets_that_python_has_not_put_in_order_stay_in_bounds(backend, monkeypatch):
    """The kernels must not trust a caller of the FFI target. The first sequence is sound."""
    monkeypatch.setattr(jax_attn._api.arguments, "offsets", lambda offsets, *_: offsets)
    offsets = np.array([0, 50, INT32.max, 120, 60, 10**6], np.int32)
    got, want = (Case.draw(1, 300, 300, 1, cu_seqlens_q=x).run() for x in (offsets, offsets[:2]))
    assert_close(got.out[:, :50], want.out[:, :50])


def test_vmap_over_packs(backend):
    case = Case.draw(2, 200, 200, 2, 1)
    offsets = np.array([[0, 70, 190], [3, 150, 150]], np.int32)

    def step(offsets, d_out, *inputs):
        attention = functools.partial(
            jax_attn.varlen_attention, cu_seqlens_q=offsets, is_causal=True, implementation="fused"
        )
        out, pull_back = jax.vjp(attention, *inputs)
        return out, pull_back(d_out)

    arguments = (offsets, case.d_out, *case.inputs)
    looped = [jax.jit(step)(*(x[i] for x in arguments)) for i in range(2)]
    assert_close(jax.jit(jax.vmap(step))(*arguments), jax.tree.map(lambda *x: np.stack(x), *looped))


@pytest.mark.parametrize("argument", ["mask", "bias", "segment_ids", "dropout_rng"])
@pytest.mark.launches_nothing
def test_no_buffer_of_the_scores_size(backend, argument):
    tokens, heads = 8192, 16
    shapes = {
        "mask": ((1, 1, tokens, tokens), bool),
        "bias": ((1, 1, tokens, tokens), "bfloat16"),
        "segment_ids": ((1, tokens), "int32"),
        "dropout_rng": ((2,), "uint32"),
    }

    def step(option, *inputs):
        options = {argument: option, "dropout_rate": 0.1 * (argument == "dropout_rng")}
        fused = functools.partial(jax_attn.dot_product_attention, implementation="fused", **options)
        out, pull_back = jax.vjp(fused, *inputs)
        return pull_back(out)

    array = jax.ShapeDtypeStruct((1, tokens, heads, 64), "bfloat16")
    compiled = jax.jit(step).lower(jax.ShapeDtypeStruct(*shapes[argument]), *[array] * 3).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.2 * tokens * tokens
