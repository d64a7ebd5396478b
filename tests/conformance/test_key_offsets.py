"""An offset that keys share changes no weight, and so must not change the error of dQ either."""

import functools

import jax
import numpy as np
import pytest

import jax_attn
from tests import oracle
from tests.cases import Case, assert_right, normal

KEY_OFFSET, VALUE_OFFSET = 16, 4
MOST_GROWTH = 1.5

DOCUMENTS = np.array([0, 70, 75, 75, 201, 256], np.int32)
IDS = np.searchsorted(DOCUMENTS, np.arange(256), side="right").astype(np.int32)[None]
IN_OWN_DOCUMENT = IDS.T == IDS


def with_offsets(case, key_offsets):
    """Both cases have the keys as the offset rounds them, and so are the same problem."""
    shifted = case.replace(
        key=case.key.astype(np.float32) + key_offsets, value=case.value + VALUE_OFFSET
    )
    return shifted.replace(key=shifted.key.astype(np.float32) - key_offsets), shifted


def error_of_d_query(case, d_query):
    arrays = (*case.inputs, case.d_out, case.d_lse)
    want = oracle.attention(*arrays, case.rules)[0].d_query
    return np.linalg.norm(d_query.astype(np.float64) - want) / np.linalg.norm(want)


def assert_offset_costs_nothing(case, key_offsets=KEY_OFFSET, run=lambda x: x.run().d_query):
    centred, shifted = with_offsets(case, key_offsets)
    without, with_offset = (error_of_d_query(x, run(x)) for x in (centred, shifted))
    assert with_offset <= MOST_GROWTH * without
    assert without < 0.03


def draw(*sizes, **options):
    """A cotangent of the log-sum-exp would give the true dQ a large part along the offset."""
    case = Case.draw(*sizes, **options)
    return case.replace(d_lse=0 * case.d_lse)


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize(
    ("head_sizes", "dtype"),
    [
        ((64, 64), "bfloat16"),
        ((128, 128), "float16"),
        ((32, 32), "bfloat16"),
        ((88, 88), "bfloat16"),
        ((128, 128), "bfloat16"),
        ((192, 128), "bfloat16"),
        ((256, 256), "bfloat16"),
    ],
)
def test_every_kernel(backend, head_sizes, dtype, reproducible):
    case = draw(1, 256, 256, 2, 2, *head_sizes, dtype, is_causal=True, reproducible=reproducible)
    assert_offset_costs_nothing(case)


OPTIONS = {
    "no band": {},
    "window": {"local_window_size": (40, 9)},
    "late queries": {"is_causal": True, "query_offset": np.int32(300)},
    "traced scale": {"scale": np.float32(-0.1)},
    "dropout": {"dropout_rate": 0.3, "dropout_rng": jax.random.key(0)},
    "bias": {"bias": normal(7, (4, 131, 431), "bfloat16")},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(backend, name):
    assert_offset_costs_nothing(draw(2, 131, 431, 4, 2, **OPTIONS[name]))


@pytest.mark.parametrize(
    "documents",
    [
        {"cu_seqlens_q": DOCUMENTS},
        {"segment_ids": IDS},
        {"mask": IN_OWN_DOCUMENT},
        {"bias": np.where(IN_OWN_DOCUMENT, 0, -1e9).astype(np.float32)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_each_document_has_its_own_offset(backend, documents):
    offsets = KEY_OFFSET * np.sign(normal(9, (len(DOCUMENTS), 1, 64), "float32"))[IDS]
    assert_offset_costs_nothing(draw(1, 256, 256, 2, 1, is_causal=True, **documents), offsets)


def test_visible_keys_far_from_the_diagonal(backend):
    is_live = np.arange(500) < 200
    case = draw(1, 256, 500, mask=is_live)
    assert_offset_costs_nothing(case, np.where(is_live, KEY_OFFSET, -1000)[:, None, None])


@pytest.mark.parametrize("packed", [False, True])
def test_padding_full_of_nan(backend, packed):
    lengths = {"query_seq_lengths": np.int32([201]), "key_value_seq_lengths": np.int32([201])}
    case = draw(1, 256, 256, **({"cu_seqlens_q": DOCUMENTS[:-1]} if packed else lengths))

    def run_dirty(case):
        is_live = np.arange(256)[:, None, None] < 201
        names = ("query", "key", "value", "d_out")
        dirty = {x: np.where(is_live, getattr(case, x).astype(np.float32), np.nan) for x in names}
        return case.replace(**dirty).run().d_query

    assert_offset_costs_nothing(case, run=run_dirty)


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize(
    ("head_size", "cap"), [(128, 50.0), (64, 30.0), (256, 50.0), (128, 5.0)], ids=str
)
def test_soft_cap(backend, head_size, cap, reproducible):
    """Here the offset does change the weights, so the two errors are of different problems."""
    options = {"logits_soft_cap": cap, "reproducible": reproducible}
    assert_offset_costs_nothing(draw(1, 256, 256, 2, 1, head_size, is_causal=True, **options))


@pytest.mark.parametrize("cap", [None, 50.0])
@pytest.mark.parametrize("sinks", [None, np.float32([-30, 3])], ids=["", "sinks"])
@pytest.mark.parametrize("d_lse", [0, 0.01, 1])
def test_rows_that_do_not_sum_to_zero(backend, d_lse, sinks, cap):
    """The part of dQ along the offset is real here, and must stay."""
    case = Case.draw(1, 256, 256, is_causal=True, sinks=sinks, logits_soft_cap=cap)
    _, shifted = with_offsets(case.replace(d_lse=d_lse * case.d_lse), KEY_OFFSET)
    results = shifted.run()
    assert_right(shifted, results)
    assert error_of_d_query(shifted, results.d_query) < 0.015


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale": np.float32(0.1), "dtype": "float16"},
        {"logits_soft_cap": 30.0},
        {"segment_ids": IDS},
    ],
    ids=["plain", "traced scale", "soft cap", "segments"],
)
def test_ring(backend, options):
    assert_ring_is_not_hurt(options, "fused")


def assert_ring_is_not_hurt(options, implementation):
    def d_query_of_ring(case):
        def on_shard(query, key, value, d_out, ids):
            own = case.options | {"segment_ids": ids if "segment_ids" in options else None}
            ring = functools.partial(
                jax_attn.ring_attention, axis_name="ring", implementation=implementation, **own
            )
            return jax.vjp(lambda x: ring(x, key, value), query)[1](d_out)[0]

        shards = [x.reshape(1, 4, 64, *x.shape[2:]) for x in (*case.inputs, case.d_out, IDS)]
        d_query = jax.jit(jax.vmap(on_shard, 1, 1, "ring"))(*shards)
        return np.asarray(d_query).reshape(case.query.shape)

    signs = np.where(IDS % 2 * ("segment_ids" in options), -1, 1)[..., None, None]
    case = draw(1, 256, 256, 2, 1, is_causal=True, **options)
    assert_offset_costs_nothing(case, KEY_OFFSET * signs, d_query_of_ring)
