"""A kernel gets only the calls that it has claimed."""

import subprocess
from pathlib import Path

import jax
import pytest

from jax_attn._backends import BACKENDS, convention
from jax_attn._spec.options import Options
from tests import toolchain
from tests.plan.calls import Shapes


@pytest.mark.costly
@pytest.mark.thorough
def test_a_feature_that_no_kernel_claims_is_refused_everywhere(tmp_path):
    """No call from Python can have one, so a program makes it up."""
    cpp = toolchain.ROOT / "cpp"
    sources = [
        Path(__file__).with_name("unclaimed_feature.cc"),
        *cpp.glob("cuda/host/launchers/*.cc"),
    ]
    sources += [cpp / f"cuda/host/{name}.cc" for name in ("context", "device", "plan")]
    sources += [cpp / "rocm/plan.cc", cpp / "rocm/cdna/launch.cc"]
    subprocess.run([*toolchain.cxx(), *sources, "-o", tmp_path / "plans"], check=True)
    lines = subprocess.check_output([tmp_path / "plans"], text=True).splitlines()

    assert len(lines) == 2 * (1 + 2 + 5 * 3) + 2 * 3
    for taken, refused in zip(lines[::2], lines[1::2], strict=True):
        assert taken.startswith("kernel ")
        assert refused.endswith("kernels take no feature 31")


@pytest.mark.parametrize(
    ("family", "features", "kernels"),
    [
        ("", (), ["sm90 forward", "sm90 backward"]),
        ("", ("reproducible",), ["sm90 forward", "sm90 two-pass backward"]),
        ("sm80", ("segments",), ["sm80 forward", "sm80 backward"]),
        ("sm80", ("cap",), ["sm80 forward", "sm80 two-pass backward"]),
        ("sm100", ("segments",), ["sm100 forward", "sm100 backward"]),
        ("sm100", ("mask",), ["sm100 forward", "sm100 backward"]),
        ("sm100", ("reproducible",), ["sm100 forward", "sm80 two-pass backward"]),
    ],
)
def test_plan_names_the_kernel_of_a_gpu_that_is_not_there(family, features, kernels, monkeypatch):
    monkeypatch.setenv("JAX_ATTN_KERNELS", family)
    cuda, shapes = BACKENDS["cuda"], Shapes(2, 500, 500, 4, 2, 128, 128, "bfloat16", features)
    device = cuda.usual_devices()[family == "sm100"]
    assert [cuda.plans(shapes.call(x), [device])[0].kernel for x in shapes.operations] == kernels


def test_an_operand_without_a_place_in_the_convention_is_an_error():
    operands = Shapes(1, 1, 1, 1, 1, 8, 8, "bfloat16").operands("forward")
    operands["score_scales"] = jax.ShapeDtypeStruct((1, 1, 1, 1), "float32")
    with pytest.raises(ValueError, match=r"no place for \['score_scales'\]"):
        convention.smallest_like("forward", operands, Options())
