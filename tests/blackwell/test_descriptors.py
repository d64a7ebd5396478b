"""The simulator shares the kernels' reading of the PTX manual. NVIDIA's CuTe does not.

This downloads its wheel, 6 MB, into build/.
"""

import subprocess
from pathlib import Path

import pytest

from tests import downloads, toolchain

RELEASE = "nvidia-cutlass==4.2.0.0"
HEADERS = "cutlass_library/source/include"


@pytest.mark.full
def test_every_descriptor_equals_cutes(tmp_path):
    wheel = downloads.wheel(RELEASE) or toolchain.unavailable(RELEASE)
    wheel.extractall(tmp_path, [name for name in wheel.namelist() if name.startswith(HEADERS)])
    source, program = Path(__file__).with_name("descriptors.cc"), tmp_path / "descriptors"
    cuda = toolchain.folder_in("nvidia-cuda-runtime", "nvidia/cu13/include")  # which CuTe includes
    command = [*toolchain.cxx(), "-isystem", cuda, "-isystem", cuda / "cccl"]
    subprocess.run([*command, "-isystem", tmp_path / HEADERS, source, "-o", program], check=True)

    rows = [line.split() for line in subprocess.check_output(program, text=True).splitlines()]
    assert [row for row in rows if row[2] != row[3]] == []
    assert len({product for product, *_ in rows}) == 11
    assert {row[1] for row in rows} == {"a", "b", "instruction", "scales", "scale_places"}
