"""Sends the CPU platform's calls to the CUDA back end, running in the simulator."""

import contextlib
import ctypes
import functools
import json
import os
import subprocess
from unittest import mock

import jax

from jax_attn import _backends
from tests.sim import build
from tests.sim.standing_in import in_place_of_the_cpu, judged_run

BLACKWELL = (100, 103)


@functools.cache
def _path():
    return build.simulator()


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int))
def _compile(source, storage_bytes):
    """In the place of NVRTC."""
    try:
        kernel = ctypes.CDLL(str(build.per_call_kernel(source.decode(), _path())))
    except subprocess.CalledProcessError:
        return None
    storage_bytes[0] = kernel.storage()
    kernel.function.restype = ctypes.c_void_p
    return kernel.function()


@functools.cache
def library():
    loaded = ctypes.CDLL(str(_path()))
    loaded.use_compiler(_compile)
    loaded.configure.argtypes = [
        ctypes.c_uint32,
        ctypes.c_bool,
        ctypes.c_int,
        ctypes.c_int,
        ctypes.c_bool,
    ]
    loaded.run_faulty_kernel.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 3]
    loaded.run_faulty_kernel.restype = ctypes.c_char_p
    for function in (loaded.run_faulty_cluster, loaded.run_faulty_tensor_memory):
        function.argtypes, function.restype = [ctypes.c_int, ctypes.c_void_p], ctypes.c_char_p
    loaded.take_launches.restype = loaded.kernels.restype = ctypes.c_char_p
    for operation in ("forward", "backward", "tangent", "append", "adaln_swiglu", "exp2_probe"):
        handler = jax.ffi.pycapsule(getattr(loaded, f"simulated_{operation}"))
        jax.ffi.register_ffi_target(f"simulated_{operation}_v1", handler, platform="cpu")
    return loaded


class _SimulatedCuda(_backends.CudaBackend):
    target_prefix = "simulated"
    fused_terms = 16  # see Case.fused_terms

    def __init__(self, compute_capability, multiprocessors):
        self._gpu = compute_capability, multiprocessors
        self.planned = []  # for this GPU, and for each call that was lowered

    def built_architectures(self):
        return "80 90 100 120"

    def local_gpus(self):
        return {self._gpu}

    def usual_devices(self):
        """So that the workspace is just what the plan asks for, and any access past it is found."""
        return []

    def compiler_refusal(self):
        return None

    def start_compiling(self, call):
        """`_compile` does it when the kernel is launched."""

    def bind(self, call, workspace_bound):
        self.planned += self.plans(call, self.present_devices())
        return super().bind(call, workspace_bound)


def configure(
    seed=0, *, copies_land_late=True, multiprocessors=3, compute_capability=90, truncates_sums=False
):
    library().configure(seed, copies_land_late, multiprocessors, compute_capability, truncates_sums)


def launches_of(call):
    library().take_launches()
    jax.block_until_ready(call())
    return json.loads(library().take_launches())


@contextlib.contextmanager
def simulated_gpu_for(test, **settings):
    settings["truncates_sums"] = bool(test.get_closest_marker("truncates_sums"))
    with (
        judged_run(test, lambda: library().launches()) as seed,
        simulated_gpu(seed, copies_land_late=seed % 2 == 0, **settings) as backend,
    ):
        yield backend


@contextlib.contextmanager
def simulated_gpu(seed=0, *, lowered_for=None, **settings):
    """Gives the back end. A B200 or B300 has its own family switched on."""
    configure(seed, **settings)
    capability = settings.get("compute_capability", 90)
    chosen = {"JAX_ATTN_KERNELS": "sm100"} if capability in BLACKWELL else {}
    backend = _SimulatedCuda(lowered_for or capability, settings.get("multiprocessors", 3))
    with in_place_of_the_cpu(backend), mock.patch.dict(os.environ, chosen):
        yield backend


@contextlib.contextmanager
def planning_gpu(compute_capability):
    """For programs that are only lowered, which need no simulator to be built."""
    backend = _SimulatedCuda(compute_capability, 132)
    with in_place_of_the_cpu(backend):
        yield backend
