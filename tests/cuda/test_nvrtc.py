"""All device code compiles under NVRTC, which has neither host code nor host headers."""

import ctypes
import functools
import importlib.metadata
import random

import pytest

from tests import sampling, toolchain
from tests.sim import backend as simulator

CPP = toolchain.ROOT / "cpp"
HEADERS = sorted(path.relative_to(CPP) for path in CPP.glob("cuda/device/**/*.h"))
# The namespaces that have kernels.
ARCHITECTURES = dict.fromkeys(("passes", "bias_gradient", "decoding", "sm80"), "80")
ARCHITECTURES |= dict.fromkeys(("fp8", "swiglu", "sm90"), "90a") | {
    "sm100": "100a",
    "sm120": "120a",
}


@functools.cache
def nvrtc():
    try:
        files = importlib.metadata.files("nvidia-cuda-nvrtc")
    except importlib.metadata.PackageNotFoundError:
        return toolchain.unavailable("nvidia-cuda-nvrtc")
    paths = {
        file.name.partition(".")[0]: file.locate() for file in files if ".alt" not in file.name
    }
    ctypes.CDLL(paths["libnvrtc-builtins"])
    return ctypes.CDLL(paths["libnvrtc"])


def compile_kernels(headers, kernels, architecture):
    """Returns the log, and the PTX if there is any."""
    source = "".join(f'#include "{header}"\n' for header in headers) + "using namespace jax_attn;\n"
    library, program = nvrtc(), ctypes.c_void_p()
    library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None)
    for kernel in kernels:
        library.nvrtcAddNameExpression(program, f"entry<{kernel}>".encode())
    options = ["-std=c++20", "-default-device", f"-arch=compute_{architecture}", "-Ofc=max"]
    options += [f"-I{CPP}", f"-I{CPP / 'cuda/nvrtc'}"]
    library.nvrtcCompileProgram(
        program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options))
    )

    def text(name):
        size = ctypes.c_size_t()
        getattr(library, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        getattr(library, f"nvrtcGet{name}")(program, buffer)
        return buffer.value.decode()

    results = text("ProgramLog"), text("PTX")
    library.nvrtcDestroyProgram(ctypes.byref(program))
    return results


def kernels_of(namespace):
    compiled = sorted(simulator.library().kernels().decode().splitlines())
    assert {name.partition("::")[0] for name in compiled} == ARCHITECTURES.keys()
    return [name for name in compiled if name.startswith(f"{namespace}::")]


def assert_compiles(kernels, architecture):
    log, ptx = compile_kernels(HEADERS, kernels, architecture)
    assert log == ""
    assert ptx.count(".entry ") == len(kernels) > 0


@pytest.mark.parametrize("namespace", ARCHITECTURES)
def test_one_instantiation_of_each_kernel(namespace):
    kernels = kernels_of(namespace)
    random.Random(sampling.seed()).shuffle(kernels)
    by_template = {name.partition("<")[0]: name for name in kernels}
    assert_compiles(list(by_template.values()), ARCHITECTURES[namespace])


@pytest.mark.full
@pytest.mark.parametrize("namespace", ARCHITECTURES)
def test_every_instantiation(namespace):
    assert_compiles(kernels_of(namespace), ARCHITECTURES[namespace])


def test_a_host_header_is_found():
    log, ptx = compile_kernels(["cuda/host/context.h"], [], "80")
    assert "cannot open source file" in log
    assert not ptx
