"""Compiles the CUDA kernels, and reads ptxas's report for what would quietly cost speed."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests import toolchain

CUDA = toolchain.ROOT / "cpp/cuda/host/kernels"
HOPPER_SOURCES = sorted(CUDA.glob("sm90/*.cu"))
PORTABLE_SOURCES = [
    pytest.param(
        source,
        marks=[] if source.stem == "all_gradients" else pytest.mark.full,
        id=str(source.relative_to(CUDA)),
    )
    for folder in ("sm80", "decoding", "passes", "probes", "swiglu")
    for source in sorted(CUDA.glob(f"{folder}/*.cu"))
]

# Parts of mangled names.
GENERAL_FEATURES, SPLIT_ARITHMETIC = "7General", "ArithmeticIfLb1E"


def kept_report(source, architecture):
    """By keep_report.sh, if the build compiled the source for just this architecture."""
    if "PTXAS_REPORTS" not in os.environ:
        return None
    path = Path(os.environ["PTXAS_REPORTS"], source.parent.name, f"{source.name}.txt")
    report = path.read_text() if path.exists() else ""
    return report if set(re.findall(r"for 'sm_(\w+)'", report)) == {architecture} else None


def report_of(source, folder, architecture="90a"):
    if report := kept_report(source, architecture):
        return report
    command = [toolchain.nvcc(), "-std=c++20", "-O3", "-Xptxas=-v"]
    command += [f"-gencode=arch=compute_{architecture},code=sm_{architecture}"]
    command += ["--Werror=all-warnings", f"-I{toolchain.ROOT / 'cpp'}", "-cubin", "--keep", source]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "Used" in result.stderr
    return result.stderr


def local_arrays_in(folder):
    """The bytes of each kernel's stack frame that are meant to be there; see warp::LocalArray."""
    kernels = "".join(path.read_text() for path in folder.glob("*.ptx")).split(".entry ")[1:]
    depots = ((re.match(r"\w+", x)[0], re.search(r"__local_depot\d+\[(\d+)", x)) for x in kernels)
    return {name: int(depot[1]) for name, depot in depots if depot}


def faults_in(report, allowed_bytes=lambda _: 0, local_arrays=None):
    """Spills, and notices C75xx: serialised wgmma, injected waits, an ignored setmaxnreg.

    Without `local_arrays` a spill is the bytes that are stored, which are no fewer than its room.
    """
    frames = re.findall(
        r"properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill", report
    )
    assert frames
    sizes = {
        name: min(int(stored), int(frame) - (local_arrays or {}).get(name, 0))
        for name, frame, stored in frames
    }
    spills = [f"{x} bytes spill in {name}" for name, x in sizes.items() if x > allowed_bytes(name)]
    return spills + re.findall(r"\(C75\d\d\).*", report)


@pytest.mark.thorough
@pytest.mark.parametrize("source", HOPPER_SOURCES, ids=lambda path: path.name)
def test_no_spill_and_no_serialised_wgmma(source, tmp_path):
    """The kernels with every feature behind a branch may spill a few registers."""
    assert (
        faults_in(report_of(source, tmp_path), lambda name: 64 * (GENERAL_FEATURES in name)) == []
    )


@pytest.mark.thorough
@pytest.mark.parametrize("source", ["sm120/fp8_forward.cu", "fp8/quantise.cu"])
def test_no_spill_on_sm120(source, tmp_path):
    assert faults_in(report_of(CUDA / source, tmp_path, "120a")) == []


@pytest.mark.thorough
@pytest.mark.parametrize("source", PORTABLE_SOURCES)
def test_portable_kernels_spill_no_tile(source, tmp_path):
    """A tile is 128 bytes a thread. Split arithmetic has twice the operands."""
    report = report_of(source, tmp_path, "80")
    arrays = local_arrays_in(tmp_path)
    assert faults_in(report, lambda name: 256 if SPLIT_ARITHMETIC in name else 120, arrays) == []


FAULTY_KERNEL = """
#include "cuda/device/sm90/matmul.h"
using namespace jax_attn;
using namespace sm90;
__global__ void __launch_bounds__(1024, 1) kernel(float* out, int steps) {{
  auto& tile = ptx::shared_storage<SharedTile<BFloat16, 64, 64>>();
  Accumulator<64> sums;
  sums.clear();
  {body}
  sums.for_each([&](float& x, int row, int column) {{ out[2 * column + row] = x; }});
}}
"""
FAULTS = {
    "injected": """for (int i = 0; i < steps; ++i) {
        start_product<Into::kAccumulate, 64>(sums, tile.rows(), tile.rows());
        out[i] = sums.values[3];
      }
      finish_products<0>(sums);""",
    "spill": """Accumulator<256> more;
      more.clear();
      for (int i = 0; i < steps; ++i)
        more.for_each([&](float& x, int, int c) { x = x * x + out[c + i]; });
      more.for_each([&](float& x, int row, int column) { out[99 + 2 * column + row] = x; });""",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found(fault, tmp_path):
    source = tmp_path / "faulty.cu"
    source.write_text(FAULTY_KERNEL.format(body=FAULTS[fault]))
    assert any(fault in found for found in faults_in(report_of(source, tmp_path)))
