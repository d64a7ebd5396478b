"""Short sequences, few keys, and a bias that a large batch shares. GPUs have kernels for each."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.cases import MODEL_TRAITS, Case, assert_close, assert_right, normal
from tests.conformance import test_hidden_nan as hidden
from tests.conformance.test_key_offsets import assert_offset_costs_nothing, draw


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("head_sizes", [(32, 32), (64, 40), (72, 128)])
@pytest.mark.parametrize(
    ("queries", "keys"), [(16, 16), (23, 17), (49, 49), (150, 7), (90, 77), (3, 128)]
)
def test_sizes(backend, queries, keys, head_sizes, dtype):
    assert_right(Case.draw(3, queries, keys, 4, 2, *head_sizes, dtype))


def options_for(length):
    logits = (5, 2, length, length)
    return {
        "causal, sinks": {"is_causal": True, "sinks": np.float32([1, 3])},
        "window": {"local_window_size": (3, 1), "query_offset": np.int32([0, 5, -4, 99, 1])},
        "lengths, sinks": {
            "sinks": np.float32([-1, 2]),
            "query_seq_lengths": np.int32([0, 1, length, 9, 13]),
            "key_value_seq_lengths": np.int32([4, length, 0, 9, 1]),
        },
        "segments": {"segment_ids": np.arange(5 * length, dtype=np.int32).reshape(5, -1) // 7},
        "mask, negative scale": {
            "mask": normal(7, logits, "float32") > 1,
            "scale": np.float32(-0.3),
        },
        "dropout": {"dropout_rate": 0.3, "dropout_rng": np.uint32([1, 2])},
        "bias of each head": {"bias": normal(7, logits[1:], "bfloat16")},
        "bias of all heads": {"bias": normal(7, logits[2:], "float32"), "reproducible": True},
        "bias of each key": {"bias": normal(7, (2, 1, length), "bfloat16")},
        "bias of each entry": {"bias": normal(7, logits, "bfloat16")},
    }


@pytest.mark.parametrize("length", [14, 49, 100])
@pytest.mark.parametrize("name", options_for(14))
def test_options(backend, name, length):
    assert_right(Case.draw(5, length, length, **options_for(length)[name]))


def assert_right_as_in_models(*sizes, **options):
    assert_right(Case.draw(*sizes, **options).as_in_models(*MODEL_TRAITS))
    assert_offset_costs_nothing(draw(*sizes, **options))


@pytest.mark.parametrize("head_size", [32, 64, 128])
@pytest.mark.parametrize("length", [16, 60, 77, 128])
def test_data_as_in_models(backend, length, head_size):
    assert_right_as_in_models(2, length, length, 2, 2, head_size, is_causal=True)


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize(("keys", "key_heads"), [(40, 1), (200, 1), (200, 2)])
def test_many_queries_on_few_keys(backend, keys, key_heads, reproducible):
    """Blocks share out the queries, and add up dK and dV."""
    assert_right(Case.draw(1, 2500, keys, 2, key_heads, reproducible=reproducible))


def repeated(options, copies):
    """Those of a batch of two, for so many copies of it."""
    return {
        name: np.tile(x, copies) if np.shape(x) == (2,) and name != "local_window_size" else x
        for name, x in options.items()
    }


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "sinks": np.float32([0, 1, 2, 3, 4, 5])},
        {"local_window_size": (20, 0), "query_offset": np.int32([-140, 150])},
        {"query_seq_lengths": np.int32([0, 133]), "key_value_seq_lengths": np.int32([70, 129])},
    ],
    ids=["dense", "causal", "queries that see nothing", "lengths"],
)
@pytest.mark.parametrize("head_size", [64, 72, 88, 128])
def test_whole_heads(backend, head_size, options):
    """Six key heads fill the simulated GPU twice, and a real one needs many more."""
    copies = 22 if backend.is_gpu else 1
    assert_right(Case.draw(2 * copies, 201, 270, 6, 3, head_size, **repeated(options, copies)))


@pytest.mark.parametrize("head_size", [64, 72, 88, 128])
def test_whole_heads_as_in_models(backend, head_size):
    """On Hopper these 210 keys take the narrow tiles forward, and heads of 72 those of 80."""
    assert_right_as_in_models(44 if backend.is_gpu else 2, 250, 210, 3, 3, head_size)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "sinks": np.arange(8, dtype=np.float32)},
        {"local_window_size": (20, 0), "query_offset": np.int32([-40, 100])},
        {"query_seq_lengths": np.int32([0, 33]), "key_value_seq_lengths": np.int32([70, 129])},
    ],
    ids=["causal", "queries that see nothing", "lengths"],
)
@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize(("queries", "keys"), [(142, 142), (50, 250)])
def test_groups_whose_queries_fill_half_a_tile(backend, queries, keys, head_size, options):
    """With enough work for every multiprocessor, a block on Hopper takes two of their heads."""
    copies = 20 if backend.is_gpu else 1
    case = Case.draw(2 * copies, queries, keys, 8, 2, head_size, **repeated(options, copies))
    assert_right(case, case.run_forward())


@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("keys", [150, 250])
def test_such_groups_as_in_models(backend, keys, head_size):
    assert_right_as_in_models(40 if backend.is_gpu else 2, 60, keys, 4, 2, head_size)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "head_size"), [(180, 180, 64), (380, 77, 64), (116, 116, 96)]
)
def test_tiles_for_small_heads_as_in_models(backend, queries, keys, head_size, is_causal):
    batch = 44 if backend.is_gpu else 1
    assert_right_as_in_models(batch, queries, keys, 3, 3, head_size, is_causal=is_causal)


def tiny_sequences(longest, seed):
    lengths = np.random.default_rng(seed).integers(0, 6, 260)
    lengths[100] = longest
    return np.cumsum([70, *lengths], dtype=np.int32)


@pytest.mark.parametrize("longest", [32, 33, 65])
@pytest.mark.parametrize("has_own_keys", [False, True])
def test_a_pack_of_tiny_sequences(backend, longest, has_own_keys):
    """With padding before and after them."""
    offsets = {"cu_seqlens_q": tiny_sequences(longest, 0)}
    offsets |= {"cu_seqlens_k": tiny_sequences(9, 1) - 65} if has_own_keys else {}
    case = Case.draw(1, 900, 900, 2, 1, is_causal=True, **offsets)
    results = case.run()
    assert_right(case, results)
    dirty = hidden.with_dirt(hidden.with_dirt(case, "value", slice(850, None)), "query", slice(70))
    assert_close(dirty.run()[:5], results[:5])


@pytest.mark.parametrize("head_size", [32, 64])
@pytest.mark.parametrize(
    ("batch", "key_heads", "options"),
    [
        (6, 2, {}),
        (7, 1, {"is_causal": True}),
        (5, 2, {"mask": normal(7, (5, 1, 1, 136), "float32") < 1}),
    ],
    ids=["dense", "causal and grouped", "padded keys"],
)
def test_a_bias_that_the_batch_shares(backend, head_size, batch, key_heads, options):
    bias = normal(8, (2, 75, 136), "bfloat16")
    assert_right(Case.draw(batch, 75, 136, 2, key_heads, head_size, bias=bias, **options))


@pytest.mark.parametrize("head_size", [32, 64])
def test_a_shared_bias_as_in_models(backend, head_size):
    """As T5's: it falls with the distance, and is large for some distances."""
    distances = abs(np.arange(75)[:, None] - np.arange(136))
    table = 3 * normal(8, (2, 136), "float32") - np.log1p(np.arange(136))
    bias = table[:, distances].astype(jnp.bfloat16)
    assert_right_as_in_models(6, 75, 136, 2, 2, head_size, bias=bias)
