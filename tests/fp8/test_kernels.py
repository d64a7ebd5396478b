"""Both main loops, with the quantisers before them."""

import functools

import jax
import numpy as np
import pytest

import jax_attn
from jax_attn import _backends
from tests.cases import Case, normal
from tests.fp8.judge import assert_right_in_fp8

pytestmark = pytest.mark.usefixtures("fp8_backend")


def in_fp8(case):
    return case.with_options(quantize="fp8").run_forward()


def assert_same_bits(got, want):
    for a, b in zip(got, want, strict=True):
        np.testing.assert_array_equal(a.astype(np.float32), b.astype(np.float32))


def with_offsets(case):
    """Means far from zero, and a few channels that are far larger than the others."""
    key, value = (x.astype(np.float32) for x in (case.key, case.value))
    value[..., 3::29] *= 100
    return case.replace(
        key=key + 4 * normal(7, key.shape[2:], "float32"),
        value=value + 4 * normal(8, value.shape[2:], "float32"),
    )


@pytest.mark.parametrize(
    ("dtype", "head_size", "value_head_size", "queries", "keys"),
    [
        ("bfloat16", 128, 128, 257, 1500),
        ("float16", 128, 128, 63, 1),
        ("bfloat16", 64, 64, 129, 65),
        ("float16", 64, 64, 192, 640),
        ("bfloat16", 72, 100, 65, 257),
        ("float16", 20, 8, 17, 129),
    ],
)
def test_sizes(dtype, head_size, value_head_size, queries, keys):
    case = Case.draw(2, queries, keys, 2, 1, head_size, value_head_size, dtype)
    assert_right_in_fp8(with_offsets(case))


OPTIONS = {
    "causal": {"is_causal": True},
    "window": {"local_window_size": (130, 20)},
    "offsets": {"is_causal": True, "query_offset": np.array([170, -60])},
    "lengths": {
        "query_seq_lengths": np.array([200, 31]),
        "key_value_seq_lengths": np.array([0, 259]),
    },
    "hostile lengths": {
        "query_seq_lengths": np.array([2**31 - 1, -7]),
        "key_value_seq_lengths": np.array([2**31 - 1, -(2**31)]),
    },
    "sinks": {"is_causal": True, "sinks": np.array([0.0, 4.0], np.float32)},
    "negative scale": {"is_causal": True, "scale": -0.1},
    "traced scale": {"scale": np.float32(0.2)},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(name):
    assert_right_in_fp8(with_offsets(Case.draw(2, 200, 390, 2, 1, **OPTIONS[name])))


@pytest.mark.parametrize("scale", [0.0, 1e-30])
def test_equal_weights_count_exactly_the_keys_of_the_band(scale):
    """FP8's noise could hide one key too many. Here the judge allows none in the log-sum-exp."""
    assert_right_in_fp8(Case.draw(1, 300, 400, 1, scale=scale, local_window_size=(150, 3)))


PACKS = {
    "uneven": ([0, 130, 130, 147, 420], None),
    "cross": ([5, 5, 100, 300, 400], [0, 40, 40, 333, 410]),
    "many short": (range(0, 420, 35), None),
    "hostile": ([-5, 90, 40, 2**31 - 1], [2**31 - 1, 0, 7, -(2**31)]),
}


@pytest.mark.parametrize("name", PACKS)
def test_packed_sequences(name):
    rows, columns = PACKS[name]
    offsets = {"cu_seqlens_q": np.array(rows), "cu_seqlens_k": np.array(columns or rows)}
    assert_right_in_fp8(with_offsets(Case.draw(1, 420, 420, 2, 1, is_causal=True, **offsets)))


def test_empty_sequences_take_no_room():
    few = np.int32([0, 130, 147, 420])
    case = Case.draw(1, 420, 420, 2, 1, cu_seqlens_q=few)
    assert_same_bits(in_fp8(case.with_options(cu_seqlens_q=few.repeat(40))), in_fp8(case))


def test_very_many_short_sequences_run_in_16_bits():
    case = Case.draw(1, 420, 420, 2, 1, cu_seqlens_q=np.arange(0, 420, 7, np.int32))
    assert_same_bits(in_fp8(case), case.run_forward())


@pytest.mark.launches_nothing
def test_memory_does_not_follow_the_number_of_sequences():
    def temporary_bytes(sequences):
        array = jax.ShapeDtypeStruct((32768, 32, 64), "bfloat16")
        offsets = jax.ShapeDtypeStruct((sequences + 1,), "int32")
        attend = functools.partial(jax_attn.varlen_attention, quantize="fp8")
        compiled = jax.jit(attend).lower(array, array, array, offsets).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(4096) < 1.5 * temporary_bytes(8)


def test_one_sequence_never_disturbs_another():
    case = Case.draw(1, 400, 400, 1, head_size=128, cu_seqlens_q=np.array([0, 70, 270, 380]))
    query, key, value = (x.copy() for x in case.inputs)
    for array in (query, key, value):
        array[:, :70] *= 1000
        array[:, 270:] = np.nan
    got = in_fp8(case.replace(query=query, key=key, value=value))
    assert_same_bits([x[:, 70:270] for x in got], [x[:, 70:270] for x in in_fp8(case)])
    np.testing.assert_array_equal(got[0][:, 380:].astype(np.float32), 0)


def test_padding_reaches_no_mean_and_no_scale():
    lengths = {"query_seq_lengths": np.array([90]), "key_value_seq_lengths": np.array([150])}
    case = Case.draw(1, 200, 300, 1, **lengths)
    query, key, value = (x.copy() for x in case.inputs)
    query[:, 90:], key[:, 150:], value[:, 150:] = np.nan, np.inf, np.nan
    assert_same_bits(in_fp8(case.replace(query=query, key=key, value=value)), in_fp8(case))


@pytest.mark.parametrize("name", ["query", "key", "value"])
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_live_nan_or_infinity_is_not_hidden(name, fault):
    case = Case.draw(1, 40, 140, 1)
    array = getattr(case, name).copy()
    array[0, 20, 0, 5] = fault
    assert not np.isfinite(in_fp8(case.replace(**{name: array}))[0][0, 20, 0, 5].astype(np.float32))


@pytest.mark.parametrize("size", [0.0, 1e-12, 1e12])
def test_scales_follow_the_data(size):
    case = Case.draw(1, 40, 200, 1)
    query, key, value = (x.astype(np.float32) for x in case.inputs)
    assert_right_in_fp8(case.replace(query=query * size, key=key / (size or 1), value=value * size))


def test_huge_logits_give_finite_results_and_gradients():
    case = Case.draw(1, 130, 300, 1, scale=3e4, is_causal=True, quantize="fp8")
    assert all(np.isfinite(x.astype(np.float32)).all() for x in case.run()[:5])


def test_gradients_are_those_of_the_16_bit_call():
    case = with_offsets(Case.draw(1, 130, 200, 2, 1, is_causal=True, reproducible=True))
    got, plain = case.with_options(quantize="fp8").run(), case.run()
    assert_same_bits(got[:2], in_fp8(case))
    assert_same_bits(got[2:5], plain[2:5])
    assert (got.out != plain.out).any()


@pytest.mark.parametrize("head_size", [64, 128])
def test_lazy_rescaling(head_size, monkeypatch):
    """Keys are visited from the last. Some warps' maxima keep growing, and the others' never do."""
    case = Case.draw(1, 128, 1400, 1, head_size=head_size, dtype="float16")
    query, key = (x.astype(np.float32) for x in (case.query, case.key))
    key[0, :, 0, 0] = np.linspace(-20, 20, 1400)
    query[0, :, 0, 0] = np.repeat([-4, 4, 0, 4, 4, 0, -4, 0], 16)
    case = case.replace(query=query, key=key)
    assert_right_in_fp8(case)

    lazily, attributes = in_fp8(case), _backends.CudaBackend.attributes
    as_stored = {"rescale_always": True}  # which a program of the first release may have
    monkeypatch.setattr(_backends.CudaBackend, "attributes", lambda x: attributes(x) | as_stored)
    jax.clear_caches()
    assert_same_bits(in_fp8(case), lazily)


def test_entries_that_share_keys_have_lengths_of_their_own():
    case = Case.draw(2, 40, 200, 1, key_value_seq_lengths=np.array([200, 77]))
    case = case.replace(key=case.key[[0, 0]], value=case.value[[0, 0]])

    def attend(query, length):
        shared = case.key[0], case.value[0]
        return jax_attn.attention_with_lse(
            query, *shared, key_value_seq_lengths=length[None], quantize="fp8"
        )

    mapped = jax.vmap(attend)(case.query, case.options["key_value_seq_lengths"])
    assert_same_bits(jax.device_get(mapped), assert_right_in_fp8(case))


LONG = [8192, pytest.param(131072, marks=pytest.mark.large)]


@pytest.mark.parametrize("keys", LONG)
@pytest.mark.parametrize("reproducible", [False, True], ids=["split", "whole"])
def test_offset_values_do_not_drift(keys, reproducible):
    """In float16, whose rounding hides less. No term of the judge grows with length."""
    case = Case.draw(1, 32, keys, 1, head_size=128, dtype="float16", reproducible=reproducible)
    assert_right_in_fp8(case.replace(key=case.key + 1, value=case.value + 1))


def test_the_rounding_of_the_values_leaves_their_mean_alone():
    """Left to itself, it would move the mean by 4e-2 of itself."""
    case = Case.draw(1, 32, 2000, 1, scale=0.0)
    mean = case.value.astype(np.float64).mean(1)
    assert np.linalg.norm(in_fp8(case)[0][:, 0].astype(np.float64) - mean) < 6e-3 * np.linalg.norm(
        mean
    )


@pytest.mark.parametrize("keys", LONG)
def test_values_that_no_mean_can_centre_do_not_drift(keys):
    """The queries see one half of the keys, whose values all pull the same way."""
    options = {"is_causal": True, "query_offset": keys // 2 - 32, "reproducible": True}
    case = Case.draw(1, 32, keys, 1, dtype="float16", **options)
    halves = np.repeat([1.0, -1.0], keys // 2)[:, None, None]
    out, _ = in_fp8(case.replace(value=case.value / 4 + halves))
    assert abs(out.astype(np.float64).mean() - 1) < 0.015


@pytest.mark.parametrize("keys", LONG)
def test_a_needle_is_retrieved(keys):
    case = Case.draw(1, 32, keys, 1, head_size=128)
    key, value = case.key + 1, case.value + 1
    places = np.linspace(0, keys - 1, 32).astype(int)
    key[0, places] = 2.5 * case.query[0].astype(np.float32) + 1
    out, _ = in_fp8(case.replace(key=key, value=value))
    error = (out[0].astype(np.float32) - value[0, places].astype(np.float32))[:, 0]
    assert np.sqrt(np.mean(error**2, axis=1)).max() < 0.04
