import json

import jax
import pytest

from jax_attn._cli import main
from jax_attn._cli.bench import exponentials, timing
from jax_attn._cli.bench.floors import Limits
from jax_attn._cli.bench.workloads import Workload
from tests.sim.backend import simulated_gpu

STEPS, MULTIPROCESSORS = 6, 3


@pytest.fixture
def run_exp2(monkeypatch, tmp_path):
    def run(**gpu):
        monkeypatch.setattr(exponentials, "_TIMED_STEPS", STEPS)
        monkeypatch.setattr(timing, "race", lambda runners, *_: dict.fromkeys(runners, 0.5))
        with simulated_gpu(multiprocessors=MULTIPROCESSORS, **gpu):
            status = main(["bench", "exp2", f"--json={tmp_path / 'rates.json'}"])
        return status, json.loads((tmp_path / "rates.json").read_text())["exponentials"]

    return run


def test_simulated_exp2_counts_every_number_of_every_multiprocessor(run_exp2, capsys):
    status, rates = run_exp2()
    assert status == 0
    assert [rate["per_second"] for rate in rates] == [MULTIPROCESSORS * 8192 * STEPS / 0.5] * 4
    assert all(rate["per_clock_and_multiprocessor"] > 0 for rate in rates)
    assert [rate["relative_error"] > 1e-4 for rate in rates] == [False, True, True, False]
    assert capsys.readouterr().out.count("| MUFU.EX2") == 3


def test_simulated_exp2_passes_over_bfloat16_before_hopper(run_exp2, capsys):
    status, rates = run_exp2(compute_capability=86)
    assert status == 0
    assert [bool(rate["per_second"]) for rate in rates] == [True, False, False, True]
    assert capsys.readouterr().out.count("needs compute capability 9.0") == 2


def test_simulated_exp2_does_not_time_a_wrong_result(run_exp2, monkeypatch):
    right = exponentials._probe
    monkeypatch.setattr(exponentials, "_probe", lambda form, n, x: right(form, n - 1, x))
    status, rates = run_exp2()
    assert status == 1
    assert not any(rate["per_second"] for rate in rates)


def test_exp2_on_the_default_device(tmp_path, capsys):
    status = main(["bench", "exp2", "--seconds=0.01", f"--json={tmp_path / 'rates.json'}"])
    if any("NVIDIA" in device.device_kind for device in jax.local_devices()):
        assert (status, capsys.readouterr().out.count("| MUFU.EX2")) == (0, 3)
    else:
        assert status == 1
        assert "no NVIDIA GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("length", "head_size", "unit"),
    [(8192, 128, "matrix"), (8192, 32, "exp2"), (64, 128, "memory")],
)
def test_the_slowest_unit_sets_the_floor(length, head_size, unit):
    limits = Limits({"bfloat16": 700e12}, bytes=3e12, exponentials=4e12)
    workload, scores = Workload("", 2, length, 4, 1, head_size), 2 * 4 * length**2
    forward, in_a_step = {
        "matrix": (4 * scores * head_size / 700e12, 3.5),
        "exp2": (scores / 4e12, 2),
        "memory": (2 * length * (4 + 1 + 1 + 4) * head_size * 2 / 3e12, 3),
    }[unit]
    assert limits.floor(workload, "forward") == (pytest.approx(forward), unit)
    assert limits.floor(workload, "step")[0] >= 0.999 * in_a_step * forward
