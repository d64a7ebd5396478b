"""The build and the module against stand-ins for drivers of several ages. No GPU is involved."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from jax_attn._backends import native
from tests import toolchain

HERE, HOST = Path(__file__).parent, toolchain.ROOT / "cpp/cuda/host"

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module", params=[12000, 12020, 12080, 13000])
def driver(request, tmp_path_factory):
    """Gives its version, and a function that runs a command with it and returns the output."""
    folder = tmp_path_factory.mktemp("driver")
    headers = toolchain.folder_in("nvidia-cuda-runtime-cu12", "nvidia/cuda_runtime/include")
    command = [*toolchain.cxx(), "-shared", "-fPIC", f"-DDRIVER_VERSION={request.param}"]
    command += ["-isystem", headers, HERE / "stand_in_driver.cc", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder), "JAX_ATTN_CUDA": ""}
    return request.param, lambda *command: subprocess.check_output(
        command, env=environment, text=True
    )


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    program = tmp_path_factory.mktemp("caller") / "call_without_xla"
    sources = [HERE / "call_without_xla.cc", *HOST.rglob("*.cc")]
    command = [*toolchain.cxx(), '-DJAX_ATTN_ARCHITECTURES="90"', *sources, "-ldl", "-o", program]
    subprocess.run(command, check=True)
    return program


def test_the_build_picks_a_compiler_that_the_driver_can_serve(driver):
    version, run = driver
    picked = run(sys.executable, toolchain.ROOT / "tools/build_platform.py", "cuda")
    assert int(picked) == version // 1000


def test_the_module_loads_and_sees_the_driver(driver):
    version, run = driver
    native.cuda or toolchain.unavailable("the CUDA module")
    code = "from jax_attn._backends import cuda; print(cuda.driver_version())"
    assert int(run(sys.executable, "-c", code)) == version


def test_launches_reach_the_driver(driver, caller):
    if not (native.cuda and "90" in native.cuda.architectures.split()):
        toolchain.unavailable("a CUDA module for Hopper")
    _, run = driver
    images = native.images_of(native.cuda)
    launches = [line.rsplit(" ", 6) for line in run(caller, images).splitlines()]
    for image, symbol, *_ in launches:
        assert symbol.encode() in Path(image).read_bytes()

    numbers = {str(Path(x[0]).relative_to(images)): list(map(int, x[2:])) for x in launches}
    blocks, threads, shared_bytes, cluster, starts_early = numbers["90a/sm90_forward.cubin"]
    assert (blocks, threads, cluster, starts_early) == (132, 384, 2, 0)
    assert 200 * 1024 < shared_bytes <= 227 * 1024
    assert numbers["90/decoding_forward.cubin"][3:] == [1, 0]
    assert numbers["90/passes_merge.cubin"][3:] == [1, 1]
