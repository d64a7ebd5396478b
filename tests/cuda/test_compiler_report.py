"""Compiles the CUDA kernels, and reads ptxas's report for what would quietly cost speed."""

import os
import re
import subprocess
import sys

import pytest

from jax_attn._backends import native, nvrtc
from tests import toolchain

CUDA = toolchain.ROOT / "cpp/cuda/lists"
HOPPER_SOURCES = sorted(CUDA.glob("sm90/*.cu"))
PORTABLE_SOURCES = [
    str(source.relative_to(CUDA))
    for folder in ("sm80", "decoding", "passes", "probes")
    for source in sorted(CUDA.glob(f"{folder}/*.cu"))
]

# Wheels are built with 12, and so is CI's module.
for_each_compiler = pytest.mark.parametrize("major", [12, pytest.param(13, marks=pytest.mark.full)])

# Parts of mangled names.
GENERAL_FEATURES, SPLIT_ARITHMETIC = "7General", "ArithmeticIfLb1E"
FEW_KEYS = "FewKeysBackward"  # whose features are all behind branches
SERVING_FEATURES, CONVERTING = "7ServingE", "8DraftingELb1E"


def report_of(source, architecture, major):
    """In CI the module is as new as the sources, so the report that it came with can serve."""
    if os.environ.get("CI") and native.cuda and native.cuda.cuda_version // 1000 == major:
        name = f"{architecture}/{source.parent.name}_{source.stem}.log"
        if (kept := native.images_of(native.cuda) / name).exists():
            return kept.read_text()
    return toolchain.compile_cuda(source, architecture, major).log


def local_arrays_in(ptx):
    """The bytes of each kernel's stack frame that are meant to be there; see warp::LocalArray."""
    kernels = ptx.split(".entry ")[1:]
    depots = ((re.match(r"\w+", x)[0], re.search(r"__local_depot\d+\[(\d+)", x)) for x in kernels)
    return {name: int(depot[1]) for name, depot in depots if depot}


def faults_in(report, allowed_bytes=lambda _: 0, local_arrays=None):
    """Spills, warnings, and notices C75xx: serialised wgmma, injected waits, an ignored setmaxnreg.

    Without `local_arrays` a spill is the bytes that are stored, which are no fewer than its room.
    """
    frames = re.findall(
        r"properties for (\w+)\s\D+(\d+) bytes stack frame, (\d+) bytes spill", report
    )
    assert frames
    sizes = {
        name: min(int(stored), int(frame) - (local_arrays or {}).get(name, 0))
        for name, frame, stored in frames
    }
    spills = [f"{x} bytes spill in {name}" for name, x in sizes.items() if x > allowed_bytes(name)]
    return spills + re.findall(r"(?:\(C75\d\d\)|warning).*", report)


@pytest.mark.thorough
@for_each_compiler
@pytest.mark.parametrize("source", HOPPER_SOURCES, ids=lambda path: path.name)
def test_no_spill_and_no_serialised_wgmma(source, major):
    """The kernels with features behind a branch may spill a few registers, and so may a producer
    that converts a quantised cache."""

    def allowed_bytes(name):
        if SERVING_FEATURES in name:
            return 160
        return 64 if GENERAL_FEATURES in name or FEW_KEYS in name else 16 * (CONVERTING in name)

    assert faults_in(report_of(source, "90a", major), allowed_bytes) == []


@pytest.mark.thorough
@for_each_compiler
@pytest.mark.parametrize(
    ("source", "architecture"),
    [
        ("sm120/fp8_forward.cu", "120a"),
        ("fp8/quantise.cu", "120a"),
        ("swiglu/activations.cu", "90"),
    ],
)
def test_no_spill_in_fp8(source, architecture, major):
    assert faults_in(report_of(CUDA / source, architecture, major)) == []


@pytest.mark.thorough
@pytest.mark.parametrize("architecture", ["80", pytest.param("120", marks=pytest.mark.costly)])
@pytest.mark.parametrize("source", PORTABLE_SOURCES)
def test_portable_kernels_compile_for_the_oldest_and_the_newest_gpu(source, architecture):
    """CI builds for Hopper alone. Without the optimiser, ptxas finds in seconds an instruction
    that another GPU lacks. NVRTC keeps that option for the rest of a process, so it gets its own.
    """
    toolchain.folder_in(nvrtc.DISTRIBUTIONS[12], "")
    code = (
        "import pathlib, sys; from tools import nvrtc; "
        "print(len(nvrtc.compile_source(pathlib.Path(sys.argv[1]), sys.argv[2], 12, "
        "['--Ofast-compile=max']).symbols))"
    )
    command = [sys.executable, "-c", code, CUDA / source, architecture]
    assert int(subprocess.check_output(command, cwd=toolchain.ROOT)) > 0


@pytest.mark.thorough
@for_each_compiler
@pytest.mark.parametrize(
    "source",
    [
        pytest.param(x, marks=() if x == "sm80/all_gradients.cu" else pytest.mark.full)
        for x in PORTABLE_SOURCES
    ],
)
def test_portable_kernels_spill_no_tile(source, major):
    """A tile is 128 bytes a thread. Split arithmetic has twice the operands."""
    report, ptx, _ = toolchain.compile_cuda(CUDA / source, "80", major)
    arrays = local_arrays_in(ptx)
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
@for_each_compiler
def test_a_fault_is_found(fault, major, tmp_path):
    source = tmp_path / "faulty.cu"
    source.write_text(FAULTY_KERNEL.format(body=FAULTS[fault]))
    assert any(fault in found for found in faults_in(report_of(source, "90a", major)))
