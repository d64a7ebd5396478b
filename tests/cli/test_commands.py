import json
import sys

import jax
import pytest

import jax_attn
from jax_attn import _backends
from jax_attn._cli import check, main
from jax_attn._cli.bench import command as bench
from jax_attn._cli.bench import contestants, decoding, exponentials, floors
from jax_attn._cli.bench.decoding import Decoding
from jax_attn._cli.bench.floors import Limits
from jax_attn._cli.bench.fp8 import Fp8Attention
from jax_attn._cli.bench.latent import LatentDecoding, SelectedKeys
from jax_attn._cli.bench.report import MODES, Report, Result
from jax_attn._cli.bench.swiglu import Swiglu
from jax_attn._cli.bench.workloads import Workload
from tests.devices import pretend_gpu
from tests.oracle import visible_pairs
from tests.rocm.code_objects import resources
from tests.sim.backend import library, simulated_gpu
from tests.sim.cdna import backend as interpreter

TINY = Workload("tiny", 2, 256, 4, 2, 64, causal=True)
VARIANTS = (
    TINY.variant("everything", bias=True, soft_cap=5.0, sinks=True, dropout_rate=0.1),
    TINY.variant("segments", sequences=(100, 156), packed_as="segments"),
)
DECODING = Decoding("tiny-decoding", 3, 64, 4, 2, 32, live=(5, 64))
DECODING_VARIANTS = (
    DECODING.variant("paged", given_as="pages", queries=2),
    DECODING.variant("mask", given_as="mask"),
)


@pytest.fixture
def _wrong_kernels(monkeypatch):
    right = jax_attn.dot_product_attention
    for module in (contestants, decoding):
        monkeypatch.setattr(module, "dot_product_attention", lambda *x, **y: 1.05 * right(*x, **y))


@pytest.fixture
def run_bench(monkeypatch, tmp_path):
    monkeypatch.setattr(exponentials, "_TIMED_STEPS", 8)
    monkeypatch.setitem(floors._MATRIX_SIZE, "cpu", 128)
    monkeypatch.setitem(decoding._READ_BYTES, "cpu", 2**20)
    for workload in (TINY, *VARIANTS, DECODING, *DECODING_VARIANTS):
        monkeypatch.setitem(bench._WORKLOADS, workload.name, workload)
    monkeypatch.chdir(tmp_path)

    def run(*workloads):
        chosen = ["--workloads", *(workloads or ["tiny"])]
        status = main(["bench", *chosen, "--seconds=0.01", "--peers", "jax.nn"])
        return status, json.loads((tmp_path / "bench.json").read_text())["results"]

    return run


def test_check_names_the_device_and_passes(capsys):
    assert main(["check"]) == 0
    output = capsys.readouterr().out
    assert f"device:  {jax.devices()[0].device_kind}" in output
    assert ("kernels: sm90" if jax.default_backend() == "gpu" else "kernels: cpu (") in output


@pytest.fixture
def _only_bfloat16(monkeypatch):
    monkeypatch.setattr(check, "KERNEL_DTYPES", [jax.numpy.bfloat16])


@pytest.mark.usefixtures("_wrong_kernels", "_only_bfloat16")
def test_check_fails_on_wrong_kernels_and_reports_which(capsys, tmp_path):
    assert main(["check", "--json", str(tmp_path / "report.json")]) == 1
    output, report = capsys.readouterr().out, json.loads((tmp_path / "report.json").read_text())
    wrong = [check for check in report["checks"] if not check["passed"]]
    assert output.count("WRONG") == len(wrong) < len(report["checks"])
    assert wrong[0]["relative_errors"][0] == pytest.approx(0.05, abs=0.01)
    assert report["passed"] is False
    assert f"JAX {jax.__version__}" in report["setup"][0]


@pytest.mark.costly
@pytest.mark.thorough
@pytest.mark.usefixtures("_only_bfloat16")
@pytest.mark.parametrize("architecture", interpreter.ARCHITECTURES)
def test_simulated_check_reaches_every_amd_kernel(capsys, architecture):
    with interpreter.interpreted_gpu(architecture=architecture, compute_units=6):
        assert main(["check"]) == 0
    output = capsys.readouterr().out
    assert f"kernels: {architecture}" in output
    assert f"left to plain JAX: the {architecture} kernels take no selected keys" in output
    images = interpreter.code_objects(architecture)
    built = {name for image in images for name in resources(image) if "_f16" not in name}
    assert {name for name, _ in interpreter.launches()} == built


@pytest.mark.full
@pytest.mark.usefixtures("_only_bfloat16")
def test_simulated_check_of_the_blackwell_family(capsys):
    with simulated_gpu(compute_capability=100) as gpu:
        assert main(["check"]) == 0
    launched = {name for plan in gpu.planned for name in plan.launches}
    built = library().kernels().decode().splitlines()
    assert {x for x in built if x.startswith("sm100::") and "BFloat16" in x} <= launched
    assert sum("sm100::" in name and "PerCall" in name for name in launched) == 4
    output = capsys.readouterr().out
    assert all(x in output for x in ("kernels: sm100", "FP8, causal", "in MXFP8", "in NVFP4"))
    assert "process of their own" not in output


@pytest.mark.parametrize(
    ("child", "status", "advice"),
    [
        ("assert os.environ['JAX_ATTN_KERNELS'] == 'sm100'", 0, "set JAX_ATTN_KERNELS=sm100"),
        (
            "print([7], file=open(sys.argv[2], 'w'), flush=True); os._exit(134)",
            1,
            "FAILED here. Leave them off",
        ),
        ("time.sleep(99)", 1, "did not finish"),
    ],
    ids=["right", "faults", "hangs"],
)
def test_check_tries_an_opt_in_family_in_a_child(
    monkeypatch, capsys, tmp_path, child, status, advice
):
    pretend_gpu(monkeypatch, 103, ["100"])
    monkeypatch.delenv("JAX_ATTN_KERNELS", raising=False)
    monkeypatch.setattr(check, "local_platform", lambda: "cuda")
    monkeypatch.setattr(check, "KERNEL_DTYPES", [])
    monkeypatch.setattr(check, "_CHILD", [sys.executable, "-c", f"import os, sys, time; {child}"])
    monkeypatch.setattr(check, "_CHILD_SECONDS", 1 if "sleep" in child else 99)
    assert main(["check", "--json", str(tmp_path / "report.json")]) == status
    assert advice in capsys.readouterr().out
    assert (json.loads((tmp_path / "report.json").read_text())["opt_in"] == [7]) == ("7" in child)


def test_simulated_bench_passes_over_what_the_kernels_refuse(run_bench, monkeypatch):
    def refusal(_, call):
        return "no soft cap" if call.attributes.get("soft_cap") else None

    monkeypatch.setattr(_backends.RocmBackend, "refusal", refusal)
    with interpreter.interpreted_gpu():
        status, results = run_bench("tiny-everything")
    assert status == 0
    assert [bool(result["seconds"]) for result in results] == [True, True, False] * 2
    assert results[2]["refusal"] == "no soft cap"


def test_bench_writes_a_table_json_and_a_plot(run_bench, capsys, tmp_path):
    status, results = run_bench()
    assert status == 0
    assert [result["mode"] for result in results] == ["forward", "forward", "step", "step"]
    for result in results:
        assert result["flops_per_second"] * result["seconds"] == pytest.approx(
            TINY.flops(result["mode"])
        )
    output = capsys.readouterr().out
    assert output.count("| tiny ") == 3
    limits = Limits(**json.loads((tmp_path / "bench.json").read_text())["limits"])
    floor, unit = limits.floor(TINY, "forward")
    assert f"{floor / results[0]['seconds']:.0%} ({unit})" in output
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_simulated_bench_races_precisions(run_bench, capsys, monkeypatch):
    for race in (Fp8Attention("fp8", Workload("", 1, 128, 1, 1, 64)), Swiglu("swiglu", 8, 64, 64)):
        monkeypatch.setitem(bench._WORKLOADS, race.name, race)
    monkeypatch.setenv("JAX_ATTN_KERNELS", "sm90")  # or so short a call would run in 16 bits
    with simulated_gpu():
        status, results = run_bench("fp8", "swiglu")
    assert status == 0
    assert all(result["seconds"] for result in results)
    in_fp8, in_16_bits = (x["relative_errors"][0] for x in results[:2])
    assert in_16_bits < 1e-2 < in_fp8
    assert "XLA, 16 bits" in capsys.readouterr().out


def test_bench_races_latent_heads(run_bench, monkeypatch):
    races = [LatentDecoding("latent", 2, 128, 4)]
    races += [SelectedKeys(name, 3, 50, 20, 4, name == "back") for name in ("forth", "back")]
    for race in races:
        monkeypatch.setitem(bench._WORKLOADS, race.name, race)
    status, results = run_bench(*(race.name for race in races))
    assert status == 0
    for race, result in zip(races, results, strict=True):
        assert 0 < result["relative_errors"][0] < 8e-3
        assert result["flops_per_second"] * result["seconds"] == pytest.approx(race.flops)


def test_bench_times_a_variant_beside_the_workload_that_it_varies(run_bench, capsys):
    status, results = run_bench(*(variant.name for variant in VARIANTS))
    assert status == 0
    assert [result["workload"] for result in results if result["seconds"]] == 2 * [
        *("tiny", "tiny", "tiny-everything", "tiny-segments")
    ]
    assert "(relative time)" in capsys.readouterr().out


def test_bench_counts_only_the_live_cache_in_decoding(run_bench, capsys):
    status, results = run_bench(*(variant.name for variant in DECODING_VARIANTS))
    assert status == 0
    assert [result["contestant"] for result in results] == [
        *("reading memory", "jax_attn", "jax.nn", "jax_attn", "jax_attn")
    ]
    for result in results[1:]:
        size = DECODING.lengths.sum() * 2 * 2 * 32 * 2
        assert result["bytes_per_second"] * result["seconds"] == pytest.approx(size)
    assert capsys.readouterr().out.count("| tiny-decoding") == 3


@pytest.mark.usefixtures("_wrong_kernels")
@pytest.mark.parametrize("workload", ["tiny", "tiny-decoding"])
def test_bench_does_not_time_a_wrong_result(run_bench, workload):
    status, results = run_bench(workload)
    results = [result for result in results if result["contestant"] != "reading memory"]
    assert status == 1
    assert (results[0]["contestant"], results[0]["seconds"]) == ("jax_attn", None)
    assert "relative error" in results[0]["failure"]


@pytest.mark.parametrize(
    "arguments", [["--rounds=0"], ["--seconds=nan"], ["--workloads=none"], ["--json=no/such/file"]]
)
def test_bench_rejects_bad_flags(arguments, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *arguments])
    assert f"argument {arguments[0].partition('=')[0]}" in capsys.readouterr().err


def test_the_last_column_is_over_the_fastest_peer_of_each_row():
    rates = {"a": {"jax_attn": 8, "x": 4, "y": 2}, "b": {"jax_attn": 9, "x": None, "y": 2}}
    rates["a-variant"] = {"jax_attn": 2}
    results = [
        Result(name, mode, contestant, flops_per_second=rate)
        for name, row in rates.items()
        for contestant, rate in row.items()
        for mode in MODES
    ]
    a, b = (Workload(name, 1, 1, 1, 1, 1) for name in "ab")
    report = Report([a, b, a.variant("variant")], results, "GFLOP/s")
    last_column = [line.split("|")[-2].strip() for line in report.tables()[0].splitlines()]
    assert last_column[2:6] == ["2.00x", "4.50x", "0.50x", "3.00x"]


def test_random_workloads_are_twelve_different_and_fixed():
    drawn = bench._chosen_workloads(["random"])
    assert len({(w.batch, w.length, w.heads) for w in drawn}) == 12
    assert all(w.batch >= 1 and w.heads % w.key_heads == 0 for w in drawn)
    assert [w.length for w in drawn[:3]] == [522, 14, 356]
    assert [w.keys for w in drawn if w.keys != w.length] == [1816, 1032, 2022, 556, 1068]


def test_flops_of_packed_sequences_and_two_head_sizes():
    workload = Workload("", 1, 5, 4, 2, 16, causal=True, sequences=(2, 3), value_head_size=8)
    assert workload.flops("forward") == 2 * (3 + 6) * 4 * (16 + 8)


@pytest.mark.parametrize(
    ("causal", "window"), [(False, None), (True, None), (True, (9, 4)), (False, (9, 4))]
)
def test_flops_count_visible_pairs(causal, window):
    workload = Workload("", 3, 50, 4, 2, 16, causal, window)
    assert (
        workload.flops("forward") == 4 * visible_pairs(3, 50, 50, **workload.options).sum() * 4 * 16
    )
    assert workload.flops("step") == 3.5 * workload.flops("forward")
