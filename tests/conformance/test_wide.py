"""Heads above 256, and latent caches."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_attn
from tests.cases import MODEL_TRAITS, Case, assert_close, assert_right, normal
from tests.conformance.test_random import Draw
from tests.conformance.test_serving import random_tree
from tests.functions.drawing import SCORE_MODS
from tests.pages import FORMATS, INT32, PagedCase, quantised

SIZES = [(512, 512), (576, 512), (264, 264), (320, 64), (64, 392)]
QUERIES, KEYS = 150, 200
IDS = tuple(np.int32([np.arange(n) * 3 // n]) for n in (QUERIES, KEYS))
OPTIONS = {
    "window": {"local_window_size": (70, 5), "query_offset": np.int32(20)},
    "lengths": {"query_seq_lengths": np.int32([77]), "key_value_seq_lengths": np.int32([129])},
    "no keys": {"key_value_seq_lengths": np.int32([0]), "sinks": np.float32([1, 2])},
    "segments": {"segment_ids": IDS, "sinks": np.float32([1, 9])},
    "mask": {"mask": normal(1, (2, QUERIES, KEYS), "float32") > [[[0]], [[2.5]]]},
    "packed": {
        "cu_seqlens_q": np.int32([3, 70, 70, 141]),
        "cu_seqlens_k": np.int32([0, 99, 120, 200]),
    },
    "bias": {"bias": normal(2, (2, QUERIES, KEYS), "bfloat16"), "scale": np.float32(-0.05)},
    "cap and dropout": {
        "logits_soft_cap": 2.0,
        "dropout_rate": 0.3,
        "dropout_rng": np.uint32([1, 2]),
    },
    "score_mod": {"score_mod": SCORE_MODS["forgetting"], "is_causal": True},
    "mask function": {"mask": lambda b, h, i, j: (i + h) // 40 >= j // 50},
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_causal_as_models_have_it(backend, sizes, dtype):
    case = Case.draw(2, 130, 130, 4, 2, *sizes, dtype, is_causal=True)
    assert_right(case.as_in_models(*MODEL_TRAITS))


@pytest.mark.parametrize("head_size", [512, 576])
@pytest.mark.parametrize("name", OPTIONS)
def test_options(backend, name, head_size):
    assert_right(Case.draw(1, QUERIES, KEYS, 2, 1, head_size, 512, **OPTIONS[name]))


def test_a_maximum_that_keeps_growing(backend):
    """Both ways, as kernels take the keys in either order."""
    case = Case.draw(2, 70, 400, 1, 1, 512)
    ramp = np.linspace(0, 60, 400)[None, :, None, None] * np.array([1, -1])[:, None, None, None]
    assert_right(case.replace(query=case.query + 1.0, key=case.key + ramp / 512**0.5))


def test_largest_logits(backend):
    inputs = Case.draw(1, 70, 140, 2, 1, 512).inputs
    attend = functools.partial(jax_attn.attention_with_lse, *inputs, return_max_logits=True)
    assert_close(attend(implementation="fused"), attend(implementation="xla"))


def test_gradients_repeat(backend):
    case = Case.draw(1, 130, 130, 4, 1, 512, reproducible=True)
    first, second = case.run(), case.run()
    assert all(a.tobytes() == b.tobytes() for a, b in zip(first[:5], second[:5], strict=True))


@pytest.mark.parametrize(("queries", "keys"), [(2, 8400), (8400, 2)])
def test_sums_of_several_runs(backend, queries, keys):
    """In float16 a run has 8192 terms. A mask keeps the keys from being split."""
    case = Case.draw(1, queries, keys, 1, 1, 512, dtype="float16", mask=np.ones((1, keys), bool))
    assert_right(case.as_in_models("offsets", "heavy first token"))


@pytest.mark.parametrize("queries", [1, 20])
def test_decoding_from_a_contiguous_cache(backend, queries):
    lengths = np.int32([700, 0, 90])
    options = {
        "is_causal": True,
        "query_offset": lengths - queries,
        "key_value_seq_lengths": lengths,
    }
    case = Case.draw(3, queries, 777, 8, 2, 512, **options).as_in_models("offsets")
    assert_right(case, case.run_forward())


@pytest.mark.parametrize("format", ["", "fp8"])
@pytest.mark.parametrize("page_size", [1, 64])
@pytest.mark.parametrize("heads", [16, 128])
def test_latent_decoding_as_models_have_it(backend, heads, page_size, format):
    more = {"value_size": 512, "formats": [format] * 2, "traits": MODEL_TRAITS}
    paged = PagedCase.draw([600, 0, 65], page_size, 1, heads, 1, 576, **more)
    assert_right(paged.case, paged.run())


@pytest.mark.costly
@pytest.mark.parametrize("is_latent", [True, False])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("format", ["", *FORMATS])
def test_mixed_step(backend, format, dtype, is_latent):
    sizes, more = ((576,), {"value_size": 512}) if is_latent else ((512, 512), {})
    more |= {"dtype": dtype, "formats": [format] * 2, "traits": ["offsets"]}
    paged = PagedCase.draw([300, 700, 3, 9], 16, [30, 1, 2, 0], 6, 2, *sizes, **more)
    assert_right(paged.case, paged.run_ragged())


@pytest.mark.costly
@pytest.mark.parametrize("seed", range(24))
def test_random_paged_call(backend, seed):
    draw = Draw(seed)
    batch, key_heads, group = draw.randint(1, 3), draw.randint(1, 2), draw.choice([1, 5, 16, 70])
    counts = [draw.choice([0, 1, 1, draw.randint(2, 1 + 150 // group)]) for _ in range(batch)]
    formats = draw.choice([["", ""], ["", ""], draw.choices(["", *FORMATS], k=2)])
    head_size = draw.choice([576, 576, 512, 320, 128, 16 * draw.randint(2, 36)])
    value_size = 16 * draw.randint(1, min(head_size, 512) // 16)
    options = draw.some_of(
        {
            "local_window_size": (draw.randint(0, 300), 0),
            "scale": np.float32(draw.uniform(-2, 2) / head_size**0.5),
            "logits_soft_cap": 3.0,
            "sinks": 2 * normal(seed, key_heads * group, "float32"),
            "is_causal": False,
            "reproducible": True,
            "cache_layout": "heads_first",
            "draft_mask": random_tree(seed, batch, 9),
        },
        0.25,
    )
    sizes = [head_size, value_size]
    if seed % 3:
        options["value_size"] = sizes.pop() - 3 * (seed % 2)
    lengths = [draw.randint(0, draw.choice([40, 700])) for _ in range(batch)]
    paged = PagedCase.draw(
        *(lengths, draw.choice([1, 5, 16, 64]), counts, key_heads * group, key_heads, *sizes),
        **{"dtype": draw.choice(["bfloat16", "float16"]), "seed": seed, "formats": formats},
        **options,
    )
    assert_right(paged.case, paged.run_ragged() if seed % 2 else paged.run())


def test_score_mod_on_a_latent_cache(backend):
    score_mod = jax.tree.map(jnp.asarray, SCORE_MODS["forgetting"])
    paged = PagedCase.draw([300, 90], 16, [20, 1], 4, 1, 576, value_size=512, score_mod=score_mod)
    assert_right(paged.case, paged.run_ragged())


def test_a_reproducible_latent_token_has_the_same_bits_however_it_comes(backend):
    """The chunk straddles the end of a run of a sum, and has rows for a pair of blocks."""
    case = Case.draw(1, 9, 8208, 8, 1, 576, dtype="float16").as_in_models(*MODEL_TRAITS)
    options = {"value_size": 512, "reproducible": True, "local_window_size": (300, 0)}

    def attend(page_size, tokens):
        pages, length = case.key.reshape(-1, page_size, 1, 576), 8188 + tokens.stop
        arguments = case.query[:, tokens], pages, None, np.arange(len(pages))[None], [length]
        return jax.device_get(
            jax_attn.paged_attention(*arguments, **options, implementation="fused")
        )

    whole = attend(16, slice(0, 9))
    for page_size, tokens in ((16, slice(8, 9)), (3, slice(3, 4)), (48, slice(1, 6))):
        assert attend(page_size, tokens).tobytes() == whole[:, tokens].tobytes()


@pytest.mark.parametrize("format", ["", "fp8"])
def test_hostile_integers_act_as_the_nearest_valid(backend, format):
    pool = quantised(normal(1, (6, 16, 1, 576), "bfloat16"), format)
    query = normal(0, (12, 70, 576), "bfloat16")
    table = np.random.default_rng(0).choice([INT32.min, -1, 2, 6, 2**27, INT32.max], (4, 8))
    lengths, offsets = np.array([INT32.min, 100, INT32.max, 3]), np.array([-5, 3, 1, 9, INT32.max])
    ragged = functools.partial(
        jax_attn.ragged_paged_attention, value_size=512, implementation="fused"
    )
    attend = jax.jit(functools.partial(ragged, query, pool, None))
    hostile = attend(*(x.astype(np.int32) for x in (table, lengths, offsets)))
    valid = table.clip(0, 5), lengths.clip(0, 128), np.maximum.accumulate(offsets.clip(0, 12))
    np.testing.assert_array_equal(hostile, attend(*valid))
    assert np.isfinite(hostile).all()


@pytest.mark.costly
@pytest.mark.large
def test_many_tasks_on_every_block(backend):
    case = Case.draw(3, 1100, 1100, 8, 2, 512, is_causal=True)
    assert_right(case.as_in_models("offsets"))


@pytest.mark.costly
@pytest.mark.large
@pytest.mark.parametrize("format", ["", "fp8"])
def test_128k_latent_keys_with_offsets(backend, format):
    more = {"value_size": 512, "formats": [format] * 2, "traits": ["offsets"]}
    paged = PagedCase.draw([2**17 - 999], 64, [2], 1, 1, 576, **more)
    assert_right(paged.case, paged.run_ragged())
