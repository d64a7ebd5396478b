"""Ragged batches, quantised caches, draft trees and reproducible tokens; see also test_paged.py."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from jax_attn import QuantizedArray
from tests.cases import MODEL_TRAITS, Case, assert_close, assert_right, normal
from tests.conformance.test_random import Draw
from tests.functions.drawing import SCORE_MODS
from tests.pages import FORMATS, INT32, PagedCase, dirty, meaning_of, quantised

ragged = functools.partial(jax_attn.ragged_paged_attention, implementation="fused")


@pytest.mark.parametrize("layout", ["tokens_first", "heads_first"])
@pytest.mark.parametrize("page_size", [1, 5, 16, 40, 256])
def test_mixed_step(backend, page_size, layout):
    lengths, counts = [700, 90, 0, 33, 1300, 5, 260], [100, 90, 0, 0, 1, 9, 20]
    paged = PagedCase.draw(lengths, page_size, counts, cache_layout=layout)
    assert_right(paged.case, paged.run_ragged())


@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("format", FORMATS)
def test_quantised_cache_as_models_have_it(backend, format, dtype, head_size):
    sizes, more = (4, 2, head_size), {"dtype": dtype, "traits": MODEL_TRAITS}
    paged = PagedCase.draw([600, 1100, 3], 16, [80, 1, 2], *sizes, formats=[format] * 2, **more)
    assert_right(paged.case, paged.run_ragged())


@pytest.mark.parametrize("format", ["", "fp8"])
@pytest.mark.parametrize(
    ("counts", "is_ragged"), [([80, 1, 0], True), ([80, 1, 0], False), ([1, 1, 1], False)]
)
def test_score_mod(backend, counts, is_ragged, format):
    """Its b is the sequence, and a query's position follows from the length."""
    score_mod = jax.tree.map(jnp.asarray, SCORE_MODS["forgetting"])
    paged = PagedCase.draw(
        [300, 490, 3], 16, counts, formats=[format] * 2, score_mod=score_mod, logits_soft_cap=4.0
    )
    assert_right(paged.case, paged.run_ragged() if is_ragged else paged.run())


def random_tree(seed, batch, size):
    """Each token sees itself and its ancestors."""
    random, sees = np.random.default_rng(seed), np.eye(size, dtype=bool)[None].repeat(batch, 0)
    for token in range(1, size):
        sees[:, token] |= sees[np.arange(batch), random.integers(0, token, batch)]
    return sees


@pytest.mark.parametrize("size", [1, 7, 70])
def test_draft_trees_beside_a_prompt(backend, size):
    counts = [size, size // 2, size + 1, size]
    paged = PagedCase.draw([130, 1030, 200, size], 16, counts, draft_mask=random_tree(0, 4, size))
    assert_right(paged.case, paged.run_ragged())


def drawn_case(seed, backend):
    draw = Draw(seed)
    batch, key_heads = draw.randint(1, 5), draw.randint(1, 3)
    counts = [
        draw.choice([0, 1, 1, draw.randint(2, 16), draw.randint(17, 99)]) for _ in range(batch)
    ]
    dtype = draw.choice(backend.dtypes)
    formats = draw.choice([["", ""], *([x, x] for x in FORMATS), draw.choices(["", *FORMATS], k=2)])
    largest = 128 if dtype == "float32" else 256
    sizes = [draw.randint(1, largest // 16) * 16 - 3 * (x != "nvfp4") for x in formats]
    sizes = draw.choice([(64, 64), (128, 128), sizes])
    options = draw.some_of(
        {
            "local_window_size": (draw.maybe_traced(draw.randint(-2, 300)), draw.randint(0, 9)),
            "scale": draw.choice([float, np.float32])(draw.uniform(-3, 3) / sizes[0] ** 0.5),
            "logits_soft_cap": draw.choice([0.7, 50.0]),
            "sinks": 2 * normal(seed, key_heads * 3, "float32"),
            "precision": "highest",
            "is_causal": False,
            "reproducible": True,
            "cache_layout": "heads_first",
            "draft_mask": normal(seed, (batch, *[draw.choice([16, 99])] * 2), "float32") > 0,
        },
        0.3,
    )
    lengths = [draw.randint(0, draw.choice([40, 400, 2200])) for _ in range(batch)]
    return PagedCase.draw(
        *(lengths, draw.choice([1, 3, 16, 16, 32, 100]), counts, 3 * key_heads, key_heads, *sizes),
        **{"dtype": dtype, "seed": seed, "formats": formats},
        **options,
    )


@pytest.mark.parametrize("seed", range(48))
def test_random_serving_call(backend, seed):
    paged = drawn_case(seed, backend)
    assert_right(paged.case, paged.run_ragged() if seed % 3 else paged.run())


def test_more_sequences_than_the_planner_has_threads(backend):
    random = np.random.default_rng(0)
    counts = random.choice([0, 0, 0, 0, 0, 0, 0, 1, 3], 1100)
    paged = PagedCase.draw(random.integers(0, 20, 1100), 4, counts, 2, 1)
    assert_right(paged.case, paged.run_ragged())


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("queries", [1, 150])
def test_contiguous_quantised_cache(backend, queries, format):
    lengths = np.int32([700, 0, 200])
    options = {
        "is_causal": True,
        "query_offset": lengths - queries,
        "key_value_seq_lengths": lengths,
    }
    case = Case.draw(3, queries, 777, 4, 2, **options).as_in_models("offsets")
    stored = [quantised(x, format) for x in (case.key, case.value)]
    attend = functools.partial(jax_attn.attention_with_lse, implementation="fused", **options)
    is_live = np.arange(777) < lengths[:, None]
    results = jax.jit(attend)(case.query, *(dirty(x, is_live) for x in stored))
    key, value = map(meaning_of, stored)
    assert_right(dataclasses.replace(case, key=key, value=value), jax.device_get(results))


@pytest.mark.parametrize("shape", [None, (), (2, 1), (3, 1, 2, 1), (50, 1, 1)], ids=str)
def test_scales_that_are_broadcast(backend, shape):
    case = Case.draw(3, 2, 50, 4, 2)
    stored = [x.astype(jnp.float8_e4m3fn) for x in (case.key, case.value)]
    if shape is not None:
        stored = [
            QuantizedArray(x, 1 + normal(i, shape, "float32") ** 2) for i, x in enumerate(stored)
        ]
    results = jax_attn.attention_with_lse(case.query, *stored, implementation="fused")
    key, value = map(meaning_of, stored)
    assert_right(dataclasses.replace(case, key=key, value=value), jax.device_get(results))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("format", FORMATS)
def test_every_code_is_read_exactly(backend, format, dtype):
    """Each sequence has one key, so its output is that key's value."""
    codes = np.arange(256, dtype=np.uint8).reshape(4, 1, 1, 64)
    if format == "nvfp4":
        scale_bits = np.arange(256, dtype=np.uint8).reshape(32, 1, 1, 8)
        values = QuantizedArray(np.tile(codes, (8, 1, 1, 1)), scale_bits.view(jnp.float8_e4m3fn))
    else:
        stored = codes.view({"fp8": jnp.float8_e4m3fn, "int8": np.int8}[format])
        values = QuantizedArray(stored, np.float32(0.5))
    zeros = np.zeros((len(values.values), 1, 1, 64), jnp.dtype(dtype))
    out = jax_attn.dot_product_attention(zeros, zeros, values, implementation="fused")
    np.testing.assert_array_equal(np.asarray(out, np.float64), meaning_of(values))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("format", ["fp8", "int8"])
def test_every_code_is_read_exactly_in_decoding(backend, format, dtype):
    """Each head's query picks a channel of the only key, which is then its log-sum-exp."""
    codes = np.arange(256, dtype=np.uint8).reshape(16, 1, 1, 16)
    stored = codes.view({"fp8": jnp.float8_e4m3fn, "int8": np.int8}[format])
    stored[np.isnan(stored.astype(np.float32))] = 0
    cache = QuantizedArray(stored, np.float32(0.5))
    query = np.tile(np.eye(16, dtype=jnp.dtype(dtype)), (16, 1, 1, 1))
    out, lse = jax_attn.attention_with_lse(query, cache, cache, scale=1, implementation="fused")
    meant = meaning_of(cache)
    np.testing.assert_array_equal(np.asarray(out, np.float64), np.broadcast_to(meant, out.shape))
    np.testing.assert_allclose(lse, meant[:, :, 0], rtol=1e-6, atol=1e-6)


@pytest.mark.costly
@pytest.mark.large
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.full)])
@pytest.mark.parametrize("format", ["", *FORMATS])
def test_128k_keys_with_offsets(backend, format, dtype):
    more = {"dtype": dtype, "formats": [format] * 2, "traits": ["offsets"]}
    paged = PagedCase.draw([2**17, 2**17 - 999], 16, [40, 1], 2, 1, 128, **more)
    assert_right(paged.case, paged.run_ragged())


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("", {}),
        ("", {"local_window_size": (1100, 0), "sinks": np.float32([0, 9, 1, 2])}),
        ("fp8", {"logits_soft_cap": 20.0}),
    ],
)
def test_a_reproducible_token_has_the_same_bits_however_it_comes(backend, format, options):
    """The chunk straddles a run of keys, and a lone decoding step is split between blocks."""
    length, chunk = 2100, 70
    case = Case.draw(1, chunk, 2112, 4, 1).as_in_models(*MODEL_TRAITS)
    stored = [quantised(x, format) for x in (case.key, case.value)]

    def attend(page_size, steps):
        """Each step is a sequence: the first and the end of its tokens within the chunk."""
        pools = jax.tree.map(lambda x: x.reshape(-1, page_size, *x.shape[2:]), stored)
        table = np.arange(2112 // page_size)[None].repeat(len(steps), 0)
        tokens = np.concatenate([np.arange(*step) for step in steps])
        lengths = np.int32([length - chunk + end for _, end in steps])
        offsets = np.cumsum([0, *(end - begin for begin, end in steps)])
        arguments = case.query[0, tokens], *pools, table, lengths, offsets
        results = jax.jit(functools.partial(ragged, reproducible=True, return_lse=True, **options))(
            *arguments
        )
        return tokens, jax.device_get(results)

    _, whole = attend(16, [(0, chunk)])
    many = [(0, 33), (17, 18), (18, 19), (33, chunk), (69, 70), (2, 3), (50, 66)]
    for page_size, steps in ((16, [(69, 70)]), (3, [(5, 6)]), (64, many)):
        tokens, results = attend(page_size, steps)
        for got, expected in zip(results, whole, strict=True):
            assert got.tobytes() == expected[tokens].tobytes()


@pytest.mark.parametrize("format", ["", "fp8", "nvfp4"])
def test_hostile_integers_act_as_the_nearest_valid(backend, format):
    pool = Case.draw(6, 1, 5, 2, 1)
    pools = [quantised(x, format) for x in (pool.key, pool.value)]
    query = normal(0, (90, 2, 64), "bfloat16")
    table = np.random.default_rng(0).choice([INT32.min, -1, 2, 6, 2**27, INT32.max], (6, 40))
    lengths = np.array([INT32.min, -1, 100, 201, INT32.max, 3])
    offsets = np.array([-5, 7, 3, 20, 21, 80, INT32.max])
    options = {
        "draft_mask": np.ones((6, 13, 13), bool),
        "local_window_size": (INT32.max, INT32.max),
    }
    attend = jax.jit(functools.partial(ragged, query, *pools, **options))
    hostile = attend(*(x.astype(np.int32) for x in (table, lengths, offsets)))
    valid = table.clip(0, 5), lengths.clip(0, 200), np.maximum.accumulate(offsets.clip(0, 90))
    np.testing.assert_array_equal(hostile, attend(*valid))
    assert not hostile[:7].any()
    assert np.isfinite(hostile).all()


@pytest.mark.parametrize("pool_axis", [None, 0], ids=["one pool", "a pool each"])
def test_vmap_of_a_ragged_batch(backend, pool_axis):
    pools = [
        quantised(x, "int8")
        for x in normal(1, (2, *[3] * (pool_axis == 0), 7, 16, 2, 64), "bfloat16")
    ]
    random, queries = np.random.default_rng(0), normal(0, (3, 9, 4, 64), "bfloat16")
    sequences = (
        random.integers(0, 7, (3, 2, 5)),
        random.integers(9, 80, (3, 2)),
        np.int32([[0, 1, 9], [2, 2, 5], [0, 8, 9]]),
    )
    mapped = jax.jit(jax.vmap(ragged, (0, pool_axis, pool_axis, 0, 0, 0)))(
        queries, *pools, *sequences
    )
    for index, query in enumerate(queries):
        own = jax.tree.map(lambda x, i=index: x[i], pools) if pool_axis == 0 else pools
        assert_close(mapped[index], ragged(query, *own, *(x[index] for x in sequences)))
