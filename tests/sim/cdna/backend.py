"""Sends the CPU platform's calls to the built ROCm module, whose kernels run in the interpreter."""

import contextlib
import ctypes
import functools
import math
from ctypes import byref, c_bool, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

import jax
import pytest

from jax_attn import _backends
from jax_attn._backends import native, rocm
from tests import toolchain
from tests.sim import build
from tests.sim.standing_in import in_place_of_the_cpu, judged_run

ARCHITECTURES = tuple(rocm.ARCHITECTURES)


class _Counts(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("matrix", "vector", "scalar", "lds", "memory", "bank_conflicts", "matrix_flop")
    ]


def built_module():
    return native.rocm or toolchain.unavailable("the ROCm back end (JAX_ATTN_PLATFORM=all)")


def code_objects(architecture):
    return built_module().code_objects(rocm.ARCHITECTURES[architecture][0])


def _address_in(capsule):
    prototype = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)
    return prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)


@functools.cache
def library():
    if "libamdhip64" in Path("/proc/self/maps").read_text():
        pytest.skip("the real HIP runtime is loaded, and the back end would take that")
    handlers = [built_module().targets[f"jax_attn_{x}_v1"] for x in ("forward", "backward")]
    objdump = toolchain.llvm_program("llvm-objdump")
    loaded = ctypes.CDLL(str(build.interpreter()))
    loaded.use_handlers.argtypes = [c_void_p, c_void_p, c_char_p]
    loaded.configure.argtypes = [c_uint32, c_int, c_int, c_int, c_bool, c_char_p]
    loaded.omit.argtypes = [c_char_p, c_uint64]
    loaded.add_allocation.argtypes = [c_void_p, c_size_t]
    loaded.launches.restype = loaded.hipGetErrorString.restype = c_char_p
    loaded.counts.restype = ctypes.POINTER(_Counts)
    loaded.xla_stream.restype = c_void_p
    loaded.use_handlers(*map(_address_in, handlers), objdump.encode())
    for operation in ("forward", "backward"):
        handler = jax.ffi.pycapsule(getattr(loaded, f"interpreted_{operation}"))
        jax.ffi.register_ffi_target(f"interpreted_{operation}_v1", handler, platform="cpu")
    return loaded


class _InterpretedRocm(_backends.RocmBackend):
    target_prefix = "interpreted"

    def __init__(self, architecture):
        self._architecture = architecture
        # See Case.fused_terms. Those of gfx942 are no neighbouring channels.
        self.fused_terms = 8 if architecture == "gfx950" else None

    def caveat(self, call):
        return None

    def usual_devices(self):
        """So that the workspace is just what the plan asks for on this architecture."""
        return []

    def local_architectures(self):
        return {self._architecture}


def configure(
    seed=0,
    *,
    architecture="gfx942",
    compute_units=None,
    dies=None,
    generation=None,
    counts_conflicts=False,
    waived_hazards="",
):
    """By default it is the architecture's largest card, or has dies as large as that one's."""
    own_generation, most_units, most_dies = rocm.ARCHITECTURES[architecture]
    compute_units, generation = compute_units or most_units, generation or own_generation
    dies = dies or math.ceil(compute_units * most_dies / most_units)
    library().configure(
        seed, compute_units, dies, generation, counts_conflicts, waived_hazards.encode()
    )


def launches():
    """The kernels since `configure`, each with its number of blocks."""
    lines = library().launches().decode().splitlines()
    return [(name, int(blocks)) for name, blocks, *_ in map(str.split, lines)]


def instructions():
    """How many each of those kernels has executed."""
    lines = library().launches().decode().splitlines()
    return {name: int(count) for name, _, count in map(str.split, lines)}


def counts():
    return {name: getattr(library().counts().contents, name) for name, _ in _Counts._fields_}


@contextlib.contextmanager
def interpreted_gpu(seed=0, *, architecture="gfx942", **settings):
    configure(seed, architecture=architecture, **settings)
    with in_place_of_the_cpu(_InterpretedRocm(architecture)):
        yield


@contextlib.contextmanager
def interpreted_gpu_for(test, architecture):
    """Small inputs split into parts on many compute units, and take several waves on few."""
    with (
        judged_run(test, launches) as seed,
        interpreted_gpu(seed, architecture=architecture, compute_units=(3, 40, None)[seed % 3]),
    ):
        yield


def launch(image, name, blocks, threads, arguments, arrays):
    """Runs a kernel that is not the package's. It may touch `arrays`."""
    hip = library()

    def check(status):
        if status != 0:
            raise RuntimeError(hip.hipGetErrorString(status).decode())

    module, kernel = c_void_p(), c_void_p()
    check(hip.hipModuleLoadData(byref(module), image))
    check(hip.hipModuleGetFunction(byref(kernel), module, name.encode()))
    for array in arrays:
        hip.add_allocation(array.ctypes.data, array.nbytes)
    buffer, size = ctypes.create_string_buffer(bytes(arguments)), c_size_t(len(arguments))
    extra = (c_void_p * 5)(1, ctypes.addressof(buffer), 2, ctypes.addressof(size), 3)
    stream = c_void_p(hip.xla_stream())
    check(hip.hipModuleLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, None, extra))
