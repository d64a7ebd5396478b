"""Reads the SASS for what ptxas has got wrong before, on GPUs that no test runs on."""

import pytest

from jax_attn._backends import native
from tests import toolchain
from tests.cuda.test_compiler_report import CUDA, for_each_compiler
from tools.machine_code import Kernel, faults_of


def faults_in(kernels):
    assert kernels
    return [fault for kernel in kernels for fault in faults_of(kernel)]


CUBINS = sorted(native.images_of(native.cuda).glob("*/*.cubin")) if native.cuda else []


@pytest.mark.thorough
def test_this_build_has_every_architecture_that_it_names():
    module = native.cuda or toolchain.unavailable("the CUDA module")
    assert set(module.architectures.split()) - {"ptx"} <= {file.parent.name for file in CUBINS}


@pytest.mark.thorough
@pytest.mark.costly
@pytest.mark.parametrize("file", CUBINS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_every_kernel_of_this_build(file):
    """.ci/full builds every architecture, and so does tools/make_wheel.sh, which checks too."""
    kernels = toolchain.cuda_kernels(file)
    assert faults_in(kernels) == []
    assert {kernel.architecture for kernel in kernels} == {f"sm_{file.parent.name}"}


@pytest.mark.full
@pytest.mark.parametrize("architecture", ["100", "120"])
@for_each_compiler
def test_decoding_on_blackwell(architecture, major, tmp_path):
    """Its copies have the cache hint that ptxas 13.0 gets wrong there."""
    compiled = toolchain.compile_cuda(CUDA / "decoding/forward.cu", architecture, major)
    (tmp_path / "forward.cubin").write_bytes(compiled.cubin)
    assert faults_in(toolchain.cuda_kernels(tmp_path / "forward.cubin")) == []


LOAD_DESCRIPTOR = ("LDCU.64", "UR4, c[0x0][0x358]")


@pytest.mark.parametrize(
    ("instruction", "faults"),
    [
        (("LDGSTS.E.BYPASS.128", "[R7], desc[UR4][R2.64], !P0"), []),
        (("LDGSTS.E.BYPASS.128", "[R7+UR0], desc[UR4][R2.64]"), ["reads UR0"]),
        (("LDG.E", "R0, desc[UR5][R2.64]"), ["odd UR5", "reads UR6"]),
        (("UISETP.NE.AND", "UP0, UPT, UR9, URZ, UPT"), ["reads UR9"]),
        (("UTCHMMA", "gdesc[UR4], gdesc[UR4], tmem[UR4], idesc[UR5], UPT"), []),
        (("R2UR", "P0, UR9, R2"), []),
    ],
)
def test_a_fault_is_found(instruction, faults):
    found = faults_of(Kernel("sm_120", "kernel", [LOAD_DESCRIPTOR, instruction]))
    assert len(found) == len(faults)
    assert all(part in message for part, message in zip(faults, found, strict=True))
