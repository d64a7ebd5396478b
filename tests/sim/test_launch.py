"""The real dispatch and launch code, on devices and under timings that no machine here has."""

import re

import jax
import numpy as np
import pytest

from tests.cases import MODEL_TRAITS, Case, assert_right, normal
from tests.conformance import test_patterns, test_short
from tests.sim import backend
from tests.sim.backend import simulated_gpu
from tests.sim.standing_in import with_workspace

XLA_ERROR = (jax.errors.JaxRuntimeError, ValueError)


@pytest.mark.parametrize("copies_land_late", [True, False])
@pytest.mark.parametrize("multiprocessors", [1, 2, 7])
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_any_number_of_multiprocessors(head_size, multiprocessors, copies_land_late):
    case = Case.draw(2, 380, 260, 2, 1, head_size, local_window_size=(140, 20))
    with simulated_gpu(multiprocessors=multiprocessors, copies_land_late=copies_land_late):
        assert_right(case)


@pytest.mark.parametrize(("multiprocessors", "launches"), [(1, 5), (16, 6)])
def test_a_group_is_split_to_fill_the_device(multiprocessors, launches):
    """A split costs one more launch, to round dK and dV."""
    with simulated_gpu(multiprocessors=multiprocessors):
        assert_right(Case.draw(1, 256, 100, 8, 1, 128))
        assert backend.library().launches() == launches


def test_a_large_causal_group_is_split_and_right_on_model_data():
    """Its whole waves fill the device, so only the blocks' drift can be the reason."""
    case = Case.draw(1, 1024, 1024, 8, 1, 256, is_causal=True).as_in_models(*MODEL_TRAITS)
    with simulated_gpu(multiprocessors=2):
        assert "RoundKeySums" in kernels_of(lambda: assert_right(case))


@pytest.mark.parametrize("capability", [86, 90])
@pytest.mark.parametrize(("heads", "launches"), [(6, 1), (7, 2), (1, 2)])
def test_only_a_partly_filled_wave_is_split(heads, launches, capability):
    """The second launch is the merge."""
    case = Case.draw(1, 100, 4096, heads, heads, 128)
    with simulated_gpu(compute_capability=capability):
        assert_right(case, case.run_forward())
        assert backend.library().launches() == launches


def kernels_of(call):
    return " ".join(launch["name"] for launch in backend.launches_of(call))


@pytest.mark.parametrize(("key_heads", "is_split"), [(2, False), (1, True), (5, True)])
def test_the_queries_of_a_partly_filled_wave_are_split(key_heads, is_split):
    """Of five heads with two tiles of keys each, only the last two tiles are."""
    case = Case.draw(1, 3900, 130, key_heads, key_heads, 32)
    with simulated_gpu(multiprocessors=4):
        assert ("RoundKeySums" in kernels_of(lambda: assert_right(case))) == is_split


@pytest.mark.parametrize("name", test_patterns.LAST_ENTRIES)
def test_only_segment_ids_in_runs_need_no_map(name):
    with simulated_gpu():
        kernels = kernels_of(test_patterns.batch_of_runs(name).run_forward)
    assert ("MapSegments" in kernels) == (name != "runs")


@pytest.mark.parametrize(
    ("longest", "kernel"), [(32, "Tiles<32"), (33, "Tiles<64"), (65, "sm90::")]
)
def test_the_longest_of_many_tiny_sequences_chooses_the_kernel(longest, kernel):
    case = Case.draw(1, 900, 900, 1, cu_seqlens_q=test_short.tiny_sequences(longest, 0))
    with simulated_gpu():
        assert kernel in kernels_of(case.run_forward)


@pytest.mark.parametrize("keys", [1, 63, 128])
def test_a_family_that_is_named_takes_few_keys_too(keys, monkeypatch):
    monkeypatch.setenv("JAX_ATTN_KERNELS", "sm90")
    with simulated_gpu():
        assert "few" not in kernels_of(lambda: assert_right(Case.draw(2, 65, keys))).lower()


LATE_QUERIES = {"is_causal": True, "query_offset": 1000}
# Batch, queries, keys, heads, key heads and head size; options; blocks a cluster in each launch.
PAIRINGS = {
    "rows": ((1, 500, 1030, 2, 2, 128), {}, [2]),
    "rows, of which a consumer has none": ((1, 400, 1030, 2, 2, 128), {}, [2]),
    "rows, with a split tail": ((1, 250, 2100, 5, 5, 128), {}, [2, 1]),
    "heads": ((2, 300, 1300, 4, 2, 128), LATE_QUERIES, [2]),
    "wide heads": ((1, 300, 1300, 4, 1, 256), LATE_QUERIES, [2]),
    "too much waste": ((1, 300, 1300, 3, 3, 128), LATE_QUERIES, [1]),
    "queries without keys": ((1, 2400, 2300, 2, 1, 128), LATE_QUERIES | {"query_offset": -9}, [1]),
}


@pytest.mark.parametrize("pairing", PAIRINGS)
def test_blocks_work_in_pairs_where_that_pays(pairing):
    sizes, options, cluster_blocks = PAIRINGS[pairing]
    case = Case.draw(*sizes, **options)
    with simulated_gpu(multiprocessors=4, copies_land_late=len(pairing) % 2 == 0):
        launches = backend.launches_of(lambda: assert_right(case, case.run_forward()))
    assert [launch["cluster_blocks"] for launch in launches] == cluster_blocks


@pytest.mark.parametrize("head_size", [64, 96])
@pytest.mark.parametrize(("queries", "consumers"), [(380, 3), (250, 2)])
def test_a_third_consumer_only_where_it_has_rows(head_size, queries, consumers):
    case = Case.draw(1, queries, 380, 3, 1, head_size)
    with simulated_gpu():
        (launch,) = backend.launches_of(lambda: assert_right(case, case.run_forward()))
    assert launch["threads"] == 128 * (1 + consumers)


@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize(
    ("queries", "keys", "group", "is_causal", "tiles"),
    [
        (128, 256, 2, False, set()),
        (128, 210, 2, False, {"Narrow"}),
        (250, 250, 1, True, set()),
        (128, 160, 2, False, {"Narrowest"}),
        (60, 256, 2, False, {"TwoHeads"}),
        (60, 256, 3, False, set()),  # a block would have heads of two groups
        (142, 142, 4, True, {"TwoHeads", "Narrowest"}),
        (100, 40, 1, False, {"Narrowest"}),
        (40, 40, 2, False, {"TwoHeads", "Narrowest"}),
        (40, 40, 1, False, {"few_keys"}),
        (100, 32, 1, False, {"few_keys"}),
    ],
)
def test_a_short_sequence_takes_the_tiles_that_waste_least(
    queries, keys, group, is_causal, tiles, head_size
):
    case = Case.draw(1, queries, keys, 2 * group, 2, head_size, is_causal=is_causal)
    with simulated_gpu(multiprocessors=1):
        kernel = kernels_of(lambda: assert_right(case, case.run_forward()))
    assert set(re.findall("Narrowest|Narrow|TwoHeads|few_keys", kernel)) == tiles


@pytest.mark.parametrize(
    ("queries", "keys", "head_size", "tiles"),
    [
        (180, 180, 64, "Forward64Narrow<96>"),
        (380, 77, 64, "Forward64Narrow<80>"),
        (380, 250, 64, "Forward64,"),
        (116, 116, 80, "Forward80Short"),
        (116, 116, 96, "Forward96Short"),
        (180, 180, 96, "Forward96,"),
    ],
)
def test_small_heads_have_more_tiles_to_choose_from(queries, keys, head_size, tiles):
    case = Case.draw(1, queries, keys, 1, 1, head_size)
    with simulated_gpu(multiprocessors=1):
        assert tiles in kernels_of(lambda: assert_right(case, case.run_forward()))


@pytest.mark.parametrize(
    ("multiprocessors", "capability"), [(1, 86), (1, 90), (5, 80), (12, 90), (40, 90)]
)
@pytest.mark.parametrize("key_heads", [1, 3, 4, 16])
def test_decoding_on_any_device(key_heads, multiprocessors, capability):
    lengths = np.array([700, 0, 45])
    case = Case.draw(3, 1, 700, 2 * key_heads, key_heads, 32, key_value_seq_lengths=lengths)
    with simulated_gpu(multiprocessors=multiprocessors, compute_capability=capability):
        assert_right(case, case.run_forward())


@pytest.mark.parametrize("queries", [1, 100])
@pytest.mark.parametrize("options", [{}, {"mask": np.arange(2048) % 3 == 0}], ids=["plain", "mask"])
def test_stored_program_without_room_for_parts_still_runs(monkeypatch, options, queries):
    with_workspace(monkeypatch, lambda operation, floats: 256)  # for the tables
    case = Case.draw(1, queries, 2048, 2, 1, **options)
    with simulated_gpu():
        assert_right(case, case.run_forward())


def test_reproducible_rows_do_not_depend_on_the_rest_of_the_batch():
    def first_row(other_length):
        lengths = np.array([900, other_length])
        case = Case.draw(2, 1, 900, key_value_seq_lengths=lengths, reproducible=True)
        return case.run_forward()[1][0]

    with simulated_gpu():
        np.testing.assert_array_equal(first_row(5), first_row(900))


@pytest.mark.parametrize(
    ("queries", "keys", "head_size", "options"),
    [
        (380, 200, 64, {}),
        (380, 200, 96, {}),
        (380, 200, 32, {"bias": normal(7, (380, 200), "bfloat16")}),
        (256, 3900, 128, {"is_causal": True, "query_offset": 3600}),
    ],
)
def test_reproducible_rows_do_not_depend_on_the_size_of_the_batch(
    queries, keys, head_size, options
):
    three = Case.draw(3, queries, keys, 1, 1, head_size, reproducible=True, **options)
    one = three.replace(query=three.query[:1], key=three.key[:1], value=three.value[:1])
    with simulated_gpu():
        for alone, among_others in zip(one.run_forward(), three.run_forward(), strict=True):
            np.testing.assert_array_equal(alone, among_others[:1])


def shrink_backward_workspace(monkeypatch, floats):
    with_workspace(monkeypatch, lambda operation, whole: whole - floats * (operation == "backward"))


def test_launch_plans_within_a_smaller_workspace(monkeypatch):
    shrink_backward_workspace(monkeypatch, 2 * 100 * 128)
    with simulated_gpu(multiprocessors=16):
        assert_right(Case.draw(1, 256, 100, 8, 1, 128))
        assert backend.library().launches() == 5


def test_too_small_a_workspace_is_an_error(monkeypatch):
    with_workspace(monkeypatch, lambda operation, whole: whole if operation == "forward" else 256)
    with simulated_gpu(), pytest.raises(XLA_ERROR, match=r"the workspace is \d+ bytes too small"):
        Case.draw(keys=200).run()


def test_portable_launch_without_room_for_sums_takes_two_kernels(monkeypatch):
    shrink_backward_workspace(monkeypatch, 8000)
    with simulated_gpu(compute_capability=86):
        assert_right(Case.draw())


@pytest.mark.parametrize("options", [{"is_causal": True}, {"cu_seqlens_q": np.array([0, 70, 290])}])
def test_portable_tiles_for_more_shared_memory(options):
    with simulated_gpu(compute_capability=80):
        assert_right(Case.draw(1, 300, 300, 2, 1, 128, **options))


def test_program_lowered_for_another_gpu_is_an_error(monkeypatch):
    with (
        simulated_gpu(compute_capability=75, lowered_for=90),
        pytest.raises(XLA_ERROR, match=r"the GPU has 7\.5; lower the program on this"),
    ):
        Case.draw().run()
    monkeypatch.setenv("JAX_ATTN_KERNELS", "sm90")
    with (
        simulated_gpu(compute_capability=86, lowered_for=90),
        pytest.raises(XLA_ERROR, match=r"'sm90', but .* has 8\.6"),
    ):
        Case.draw().run()


def test_small_packed_arrays_on_blackwell(monkeypatch):
    """The simulator faults on their tensor maps, as the driver encodes them."""
    monkeypatch.setenv("JAX_ATTN_KERNELS", "sm100")
    with simulated_gpu(compute_capability=100):
        assert_right(Case.draw(1, 150, 150, 1, cu_seqlens_q=np.int32([0, 20, 150])))


def test_cuda_failure_comes_back_as_an_xla_error():
    numbers = np.zeros(8192, np.float32)
    probe = jax.ffi.ffi_call("simulated_exp2_probe_v1", (numbers, np.zeros(1024, np.uint32)))
    attributes = {"optional_operands": np.uint32(0), "form": np.int32(0), "steps": np.int32(1)}
    message = "Exp2<.*>: CUDA_ERROR_INVALID_VALUE, 0 blocks"
    with simulated_gpu(multiprocessors=0), pytest.raises(XLA_ERROR, match=message):
        jax.block_until_ready(probe(numbers, **attributes))


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU to compare with")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_simulator_agrees_with_the_hardware(head_size, dtype):
    """Far closer than either is to the truth: most elements have the same bits."""
    lengths = np.array([420, 200])
    case = Case.draw(2, 300, 420, 4, 2, head_size, dtype=dtype, key_value_seq_lengths=lengths)
    on_gpu = case.run()
    with simulated_gpu(multiprocessors=jax.devices()[0].core_count):  # on which the tiles depend
        simulated = case.run()
    np.testing.assert_allclose(simulated.lse, on_gpu.lse, rtol=1e-6)
    for name in ("out", "d_query", "d_key", "d_value"):
        ours, theirs = (getattr(x, name).astype(np.float64) for x in (simulated, on_gpu))
        difference = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        print(f"{dtype} {head_size} {name}: {np.mean(ours == theirs):.4f} equal, {difference:.1e}")
        assert difference < float(jax.numpy.finfo(dtype).eps) / 8
