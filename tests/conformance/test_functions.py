"""A user's score and mask functions, block masks, and the largest logits."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jax_attn
from jax_attn import BlockMask, block_mask, masks
from tests import oracle
from tests.cases import MODEL_TRAITS, Case, assert_close, assert_right, normal
from tests.functions.drawing import SCORE_MODS, random_mask_mod, random_score_mod

INT32 = np.iinfo(np.int32)
DOCUMENTS = np.arange(400, dtype=np.int32)[None] // np.int32([[90], [170]])

MASK_MODS = {
    "prefix": masks.prefix_lm(np.int32([70, 200])),
    "chunks": masks.chunked(96),
    "blocks": masks.block_causal(48),
    "neighbourhood": masks.neighbourhood((20, 20), (5, 7)),
    "by head": lambda b, h, i, j: (j <= i) & (j > i - 30 - 100 * h),
    "documents": lambda b, h, i, j: jnp.asarray(DOCUMENTS)[b, i] == jnp.asarray(DOCUMENTS)[b, j],
    "a corner": lambda b, h, i, j: (i < 3) & (j > 280),
}


@pytest.mark.parametrize("name", SCORE_MODS)
def test_score_mod(backend, name):
    assert_right(
        Case.draw(
            2, 150, 200, 4, 2, 128, is_causal=True, query_offset=50, score_mod=SCORE_MODS[name]
        )
    )


@pytest.mark.parametrize("name", MASK_MODS)
def test_mask_function(backend, name):
    assert_right(Case.draw(2, 333, 290, 2, 1, mask=MASK_MODS[name]))


@pytest.mark.parametrize("name", ["prefix", "by head"])
def test_block_mask_of_a_function(backend, name):
    offsets = np.int32([40, 7])
    case = Case.draw(2, 200, 270, 2, 2, 128, mask=MASK_MODS[name], query_offset=offsets)
    mask = block_mask(MASK_MODS[name], case.logits_shape, query_offset=offsets)
    assert_right(case, case.with_options(mask=mask).run())


@pytest.mark.parametrize("planes", [(1, 1), (2, 2)])
@pytest.mark.parametrize(
    ("queries", "keys", "block_shape"),
    [
        (384, 512, (128, 128)),
        (300, 333, (64, 64)),
        (250, 400, (100, 192)),
        (70, 90, (16, 24)),
        (3, 700, (2, 64)),
    ],
)
def test_mask_from_blocks(backend, queries, keys, block_shape, planes):
    counts = (-(-queries // block_shape[0]), -(-keys // block_shape[1]))
    blocks = np.random.default_rng(0).random((*planes, *counts)) < 0.5
    dense = blocks.repeat(block_shape[0], 2).repeat(block_shape[1], 3)[:, :, :queries, :keys]
    case = Case.draw(2, queries, keys, 2, 1, mask=dense).as_in_models("offsets")
    assert_right(case, case.with_options(mask=BlockMask.from_blocks(blocks, block_shape)).run())


OTHER_OPTIONS = {
    "cap and bias": {"logits_soft_cap": 3.0, "bias": normal(7, (1, 2, 130, 130), "bfloat16")},
    "dropout and sinks": {
        "dropout_rate": 0.2,
        "dropout_rng": jax.random.key(0),
        "sinks": np.float32([0, 2]),
    },
    "lengths and ids": {
        "query_seq_lengths": np.int32([130, 77]),
        "key_value_seq_lengths": np.int32([99, 120]),
        "segment_ids": DOCUMENTS[:, :130],
    },
    "a traced negative scale": {"scale": np.float32(-0.2), "local_window_size": (40, 9)},
}


@pytest.mark.parametrize("options", OTHER_OPTIONS)
@pytest.mark.parametrize("score_mod", [None, "temperature"])
def test_with_every_other_option(backend, score_mod, options):
    functions = {"mask": MASK_MODS["blocks"], "score_mod": SCORE_MODS.get(score_mod)}
    assert_right(Case.draw(2, 130, 130, **functions, **OTHER_OPTIONS[options]))


@pytest.mark.parametrize(
    ("dtype", "head_size"), [("float16", 64), ("float32", 64), ("bfloat16", 256), ("float32", 256)]
)
def test_every_dtype_and_wide_heads(backend, dtype, head_size):
    functions = {"mask": MASK_MODS["chunks"], "score_mod": SCORE_MODS["temperature"]}
    assert_right(Case.draw(1, 140, 140, 2, 1, head_size, dtype=dtype, **functions))


def test_reproducible(backend):
    case = Case.draw(
        1, 200, 200, mask=MASK_MODS["blocks"], score_mod=SCORE_MODS["hiding"], reproducible=True
    )
    results = case.run()
    assert_right(case, results)
    jax.tree.map(np.testing.assert_array_equal, results, case.run())


@pytest.mark.parametrize("trait", MODEL_TRAITS)
def test_data_as_in_models(backend, trait):
    functions = {"mask": MASK_MODS["prefix"], "score_mod": SCORE_MODS["alibi"]}
    assert_right(Case.draw(2, 260, 260, 2, 1, 128, **functions).as_in_models(trait))


@pytest.mark.parametrize("hidden_by", ["mask", "score_mod"])
def test_a_huge_key_that_is_hidden_stays_out_of_the_centres(backend, hidden_by):
    functions = {
        "mask": lambda b, h, i, j: j % 7 != 0,
        "score_mod": Partial(lambda score, b, h, i, j: jnp.where(j % 7 != 0, score, -jnp.inf)),
    }
    case = Case.draw(1, 130, 130, **{hidden_by: functions[hidden_by]})
    hostile = case.replace(key=np.where(np.arange(130)[:, None, None] % 7 == 0, 1e12, case.key))
    assert_right(case, hostile.run())


def test_packed_sequences(backend):
    offsets = {
        "cu_seqlens_q": np.int32([3, 50, 50, 200, 230]),
        "cu_seqlens_k": np.int32([0, 90, 95, 245, 300]),
    }
    functions = {
        "mask": masks.prefix_lm(np.int32([60, 0, 99, 9])),
        "score_mod": SCORE_MODS["table"],
    }
    assert_right(Case.draw(1, 240, 310, 2, 1, **offsets, **functions))


@pytest.mark.parametrize(("queries", "keys", "heads"), [(1, 500, 4), (9, 300, 4), (40, 1100, 4)])
@pytest.mark.parametrize("mask", [None, "blocks"])
def test_decoding(backend, queries, keys, heads, mask):
    offsets = np.int32([keys - queries, 200])
    options = {"is_causal": True, "query_offset": offsets, "score_mod": SCORE_MODS["alibi"]}
    case = Case.draw(
        2, queries, keys, heads, 1, **options, **({"mask": MASK_MODS[mask]} if mask else {})
    )
    assert_right(case, case.run_forward())


def test_whole_rows_under_an_additive_mask(backend):
    """Their log-sum-exp swallows the logarithm of the number of keys."""
    penalties = np.where(
        (np.arange(100) % 9 == 0)[:, None] | (np.arange(100) > 80), np.float32(-1e9), 0
    )
    by_bias = Case.draw(1, 100, 100, bias=penalties).run()
    case = Case.draw(
        1,
        100,
        100,
        score_mod=Partial(lambda score, b, h, i, j: score + jnp.asarray(penalties)[i, j]),
    )
    assert_close(case.run()[:5], by_bias[:5])


def test_a_function_may_be_nan_where_nothing_is_seen(backend):
    def decay(floor, rate, score, b, h, i, j):
        return score * (1 + jnp.maximum(i - j, floor)) ** -rate

    safe, unsafe = (
        Case.draw(
            1,
            100,
            100,
            is_causal=True,
            score_mod=Partial(functools.partial(decay, floor), np.float32(0.3)),
        )
        for floor in (0, -999)
    )
    assert_right(safe, unsafe.run())
    assert_right(safe, unsafe.run("xla"))


def test_hostile_indices_follow_the_rules_of_jax(backend):
    """Those that are negative count from the end, and any others take the nearest element."""
    places = jnp.int32([INT32.min, -40, -3, 0, 22, 23, 10**6, INT32.max])

    def score_mod(table, score, b, h, i, j):
        taken = jnp.take(table[h], i * 99_999_999 - j, mode="fill", fill_value=0.5)
        return (
            score
            + jax.lax.dynamic_index_in_dim(table[h], places[(i + j) % 11], keepdims=False)
            + taken
        )

    table = normal(0, (2, 23), "float32")
    assert_right(
        Case.draw(
            1, 70, 70, score_mod=Partial(score_mod, table), query_offset=np.int32(INT32.max - 99)
        )
    )


def test_the_mask_that_ptxas_miscompiles_for_xla(backend):
    def mask_mod(b, h, i, j):
        return (abs(i // 128 - j // 128) <= 6) & (abs(i % 128 - j % 128) <= 6)

    length = 2048 if backend.is_gpu else 1100
    case = Case.draw(1, length, length, 1)
    dense = mask_mod(*case.indices)  # in NumPy
    assert_right(case.with_options(mask=dense), case.with_options(mask=mask_mod).run())


@pytest.mark.costly
@pytest.mark.parametrize("seed", range(12))
def test_random_functions(backend, seed):
    draw = random.Random(seed)
    sizes = (
        draw.randint(1, 2),
        draw.randint(17, 200),
        draw.randint(1, 200),
        4,
        draw.choice([1, 2, 4]),
    )
    functions = {"score_mod": random_score_mod(seed), "mask": random_mask_mod(seed)}
    assert_right(
        Case.draw(
            *sizes, draw.choice([32, 128]), seed=seed, is_causal=draw.random() < 0.3, **functions
        )
    )


@pytest.mark.parametrize("score_mod", [None, "alibi"])
@pytest.mark.parametrize("queries", [2, 150])
def test_max_logits(backend, queries, score_mod):
    options = {
        "is_causal": True,
        "query_offset": np.int32([-1, 140]),
        "sinks": np.float32([99, 0]),
        "score_mod": SCORE_MODS.get(score_mod),
    }
    case = Case.draw(2, queries, 300, **options).as_in_models("sharp rows")
    *results, largest = jax_attn.attention_with_lse(
        *case.inputs, return_max_logits=True, implementation="fused", **options
    )
    assert_right(case, jax.device_get(results))

    logits = case.scale * np.einsum(
        "btnh,bsnh->bnts", *(x.astype(np.float64) for x in case.inputs[:2])
    )
    if score_mod:
        logits = oracle.on_grid(SCORE_MODS[score_mod], logits.astype(np.float32), *case.indices)
    expected = np.where(case.rules.visible, logits, -np.inf).max(-1).swapaxes(1, 2)
    np.testing.assert_allclose(largest, expected, rtol=1e-5, atol=1e-5)
