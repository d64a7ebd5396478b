"""Few queries against many keys, where the keys are split and the parts merged."""

import functools

import jax
import numpy as np
import pytest

import jax_attn
from tests.cases import Case, assert_close, assert_right, normal

INT32 = np.iinfo(np.int32)


def assert_forward_right(case):
    assert_right(case, case.run_forward())


@pytest.mark.parametrize(
    ("queries", "heads", "key_heads"),
    [(1, 8, 2), (1, 3, 3), (4, 4, 1), (3, 14, 2), (16, 4, 1), (16, 10, 2), (1, 71, 1)],
)
def test_rows_of_a_group(backend, queries, heads, key_heads):
    lengths = np.array([333, 16, 170])
    options = {"is_causal": True, "query_offset": lengths - queries}
    assert_right(Case.draw(3, queries, 350, heads, key_heads, **options))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("sizes", [(20, 40), (128, 128), (192, 128), (256, 256)])
@pytest.mark.parametrize("queries", [1, 9])
def test_dtypes_and_head_sizes(backend, queries, sizes, dtype):
    assert_forward_right(Case.draw(2, queries, 150, 4, 2, *sizes, dtype))


@pytest.mark.parametrize(
    "lengths",
    [
        [3000],
        [0, 0, 1500, 0, 1, 0],
        [1, 15, 16, 17, 31, 32, 33] * 11,
        [*[5] * 40, 1200, *[0] * 30, 70],
        [INT32.min, -1, 200, INT32.max],
    ],
    ids=["one long", "empty ones", "many short", "one long among short", "hostile"],
)
def test_lengths_with_nan_behind_them(backend, lengths):
    lengths = np.array(lengths, np.int32)
    keys = int(np.where(lengths < INT32.max, lengths, 0).max()) + 7
    case = Case.draw(len(lengths), 1, keys, 2, 1, 16, key_value_seq_lengths=lengths)
    is_padding = (np.arange(keys) >= lengths[:, None])[..., None, None]
    dirty = case.replace(
        key=np.where(is_padding, np.nan, case.key), value=np.where(is_padding, np.inf, case.value)
    )
    assert_right(case, dirty.run_forward())


def test_queries_past_their_length_are_nan(backend):
    lengths = np.array([0, 3, 16])
    sinks = normal(0, 6, "float32")
    case = Case.draw(3, 16, 300, 6, 1, query_seq_lengths=lengths, sinks=sinks)
    is_padding = (np.arange(16) >= lengths[:, None])[..., None, None]
    dirty = case.replace(query=np.where(is_padding, np.nan, case.query))
    assert_right(case, dirty.run_forward())


def shown(keys, *runs):
    return np.array([any(begin <= key < end for begin, end in runs) for key in range(keys)])


MASKS = {
    "as in Flax": (np.arange(2300) < np.array([[2290], [40]]))[:, None, None],
    "sinks and a window": shown(2300, (0, 4), (2100, 2250)),
    "nothing": np.zeros((2, 1, 1, 2300), bool),
    "by head": np.stack([shown(2300, (500 * i, 500 * i + 99)) for i in range(4)])[:, None],
    "by query": np.stack([shown(2300, (30, 31)), shown(2300, (2299, 2300))]),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks(backend, name):
    assert_forward_right(Case.draw(2, 2, 2300, 4, 2, 16, mask=MASKS[name]))


def test_tiles_that_a_mask_hides_are_not_read(backend):
    mask = shown(9000, (0, 16), (8192, 8320))
    case = Case.draw(1, 1, 9000, 2, 1, 16, mask=mask)
    dirty = case.replace(value=np.where(mask[:, None, None], case.value, np.nan))
    assert_right(case, dirty.run_forward())


OPTIONS = {
    "window": {"local_window_size": (137, 0), "query_offset": np.array([500, 90])},
    "negative scale": {"scale": np.float32(-0.3), "is_causal": True, "query_offset": 400},
    "soft cap": {"logits_soft_cap": 2.0},
    "sinks": {"sinks": np.array([-np.inf, 0, 6, 90], np.float32)},
    "bias": {"bias": normal(0, (4, 3, 600), "float32")},
    "dropout": {"dropout_rate": 0.4, "dropout_rng": jax.random.key(0)},
    "segments": {"segment_ids": (np.array([[0, 5, 9]] * 2), np.arange(1200).reshape(2, 600) // 70)},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options_across_parts(backend, name):
    assert_right(Case.draw(2, 3, 600, 4, 2, **OPTIONS[name]))


def test_additive_mask_across_parts(backend):
    """As in plain JAX, whose float32 rounds away the scores of a wholly hidden row."""
    bias = np.where(np.arange(600) < np.array([[0], [70], [600]]), 0, -1e9).astype(np.float32)
    case = Case.draw(2, 3, 600, 4, 2, bias=bias)
    for ours, plain in zip(case.run()[:5], case.run("xla")[:5], strict=True):
        assert_close(ours, plain)


def test_parts_whose_logits_lie_far_apart(backend):
    case = Case.draw(1, 1, 900, 2, 1, scale=1.0)
    growth = np.linspace(-30, 30, 900)[:, None, None] * np.sign(case.query[0, 0, 0])
    assert_right(case.replace(key=growth + case.key))


def test_one_program_serves_every_step(backend):
    case = Case.draw(2, 1, 400, 4, 2)
    attend = functools.partial(jax_attn.dot_product_attention, *case.inputs, is_causal=True)

    def outputs(implementation):
        def step(position):
            return attend(query_offset=position, implementation=implementation)

        return jax.lax.map(step, np.array([399, 0, 200, 16, 398], np.int32))

    assert_close(outputs("fused"), outputs("xla"))


@pytest.mark.parametrize("head_size", [64, 128, 192, 256])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "query_offset": np.array([1900]), "sinks": np.ones(1, np.float32)},
        {"key_value_seq_lengths": np.array([130]), "query_seq_lengths": np.array([20])},
    ],
    ids=["plain", "chunk", "short"],
)
def test_too_few_tiles_of_queries_to_fill_the_device(backend, options, head_size):
    assert_forward_right(Case.draw(1, 50, 2100, 1, 1, head_size, min(head_size, 128), **options))
