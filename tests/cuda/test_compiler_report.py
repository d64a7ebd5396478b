"""Compiles the CUDA kernels, and reads ptxas's report for what would quietly cost speed."""

import re
import subprocess

import pytest

from tests import toolchain
from tools import build_platform

SOURCES = sorted((toolchain.ROOT / "cpp/cuda/sm90").glob("*.cu"))


def report_of(source, folder):
    try:
        nvcc = build_platform.find_nvcc()
    except SystemExit:
        toolchain.unavailable("nvcc 13")
    command = [nvcc, "-std=c++20", "-O3", "-gencode=arch=compute_90a,code=sm_90a", "-Xptxas=-v"]
    command += ["--Werror=all-warnings", f"-I{toolchain.ROOT / 'cpp'}", "-cubin", source]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "Used" in result.stderr
    return result.stderr


def faults_in(report):
    """Any spill, and notices C75xx: serialised wgmma, injected waits, an ignored setmaxnreg."""
    return re.findall(r"\b[1-9]\d* bytes (?:stack frame|spill stores)|\(C75\d\d\).*", report)


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.name)
def test_no_spill_and_no_serialised_wgmma(source, tmp_path):
    assert faults_in(report_of(source, tmp_path)) == []


FAULTY_KERNEL = """
#include "cuda/sm90/matmul.h"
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
