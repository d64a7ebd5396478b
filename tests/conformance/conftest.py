"""Every test here runs on the default device, and on the CUDA kernels in the simulator."""

import dataclasses
import os
import zlib

import jax
import pytest

from tests.sim import backend as simulator


@dataclasses.dataclass(frozen=True)
class BackendUnderTest:
    runs_cuda_kernels: bool
    is_gpu: bool

    @property
    def dtypes(self):
        return ("bfloat16", "float16") + (() if self.runs_cuda_kernels else ("float32",))

    @property
    def largest_head_size(self):
        return 256 if self.runs_cuda_kernels else 320


@pytest.fixture(params=["native", "simulated"])
def backend(request):
    if request.param == "native":
        is_gpu = jax.default_backend() == "gpu"
        yield BackendUnderTest(runs_cuda_kernels=is_gpu, is_gpu=is_gpu)
        return
    if request.node.get_closest_marker("large"):
        pytest.skip("too large for the simulator")
    seed = zlib.crc32(f"{request.node.name} {os.environ.get('SIMULATOR_SEED', '')}".encode())
    with simulator.simulated_gpu(seed, copies_land_late=seed % 2 == 0):
        yield BackendUnderTest(runs_cuda_kernels=True, is_gpu=False)
        reached = simulator.library().launches() > 0
        assert reached != bool(request.node.get_closest_marker("launches_nothing"))
