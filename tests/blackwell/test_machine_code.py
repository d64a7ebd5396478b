"""What NVRTC makes of the Blackwell kernels."""

import re

import pytest

from tests import toolchain
from tests.cuda.test_compiler_report import CUDA, faults_in, for_each_compiler
from tools.machine_code import faults_of

pytestmark = [pytest.mark.thorough, pytest.mark.costly]

# Of a whole row of scores in the forward kernels, and the one that corrects the sum.
EXPONENTIALS = 128 + 1

BACKWARD = {
    "8BackwardI.*HeadsILi(64|192)": ["UTCHMMA", "UTMALDG", "LDTM", "STTM"],
    "8BackwardI.*HeadsILi128": ["UTCHMMA.2CTA", "UTMALDG.4D.2CTA", "UBLKCP", "LDTM", "STTM"],
}
# For each source: a part of a kernel's mangled name, and how some of its instructions begin.
INTENDED = {
    "forward": {"7Forward": ["UTCHMMA", "UTMALDG", "LDTM", "STTM", "FFMA2"]},
    "forward_features": {"7Forward": ["UTCHMMA", "UTMALDG", "LDTM", "STTM", "FMUL2"]},
    "serving": {"7Forward": ["UTCHMMA", "UTMALDG", "LDGSTS", "LDTM", "STTM", "FFMA2"]},
    "fp8_forward": {"7Forward": ["UTCQMMA", "UBLKCP", "LDTM", "STTM", "FFMA2"]},
    "backward": BACKWARD,
    "backward_features": BACKWARD,
    "swiglu": {
        "BFloat16": ["UTCHMMA.2CTA", "UTMALDG.4D.2CTA", "LDTM"],
        "_6Float8": ["UTCQMMA.2CTA", "UTMALDG.4D.2CTA", "LDTM"],
        "MxFloat8": ["UTCQMMA.2CTA", "UTCCP", "UTMALDG.4D.2CTA", "LDTM"],
        "NvFloat4": ["UTCOMMA.2CTA", "UTCCP", "UTMALDG.4D.2CTA", "LDTM"],
    },
    "block_quantiser": {"MxFloat8": ["F2FP.SATFINITE.E4M3"], "NvFloat4": ["F2FP.SATFINITE.E2M1"]},
}


def count(instructions, prefix):
    return sum(opcode.startswith(prefix) for opcode, _ in instructions)


@pytest.mark.parametrize(
    ("source", "architecture"),
    [
        pytest.param(x, y, marks=[pytest.mark.full] * (y == "103a" and x != "forward"))
        for x in INTENDED
        for y in ("100a", "103a")
    ],
)
@for_each_compiler
def test_no_spill_and_the_intended_instructions(source, architecture, major, tmp_path):
    report, _, cubin = toolchain.compile_cuda(CUDA / f"sm100/{source}.cu", architecture, major)
    assert faults_in(report) == []
    (tmp_path / f"{source}.cubin").write_bytes(cubin)
    kernels = toolchain.cuda_kernels(tmp_path / f"{source}.cubin")
    assert [fault for kernel in kernels for fault in faults_of(kernel)] == []
    for pattern, intended in INTENDED[source].items():
        matching = [x.instructions for x in kernels if re.search(pattern, x.name)]
        assert matching
        for instructions in matching:
            assert [prefix for prefix in intended if not count(instructions, prefix)] == []
            assert count(instructions, "HMMA") == 0
            if pattern == "7Forward":
                is_sm103 = architecture == "103a"
                assert (count(instructions, "LDTM.STAT") > 0) == is_sm103
                if source in ("forward", "fp8_forward"):  # the others' tanh has more
                    assert (count(instructions, "MUFU.EX2") >= EXPONENTIALS) == is_sm103
