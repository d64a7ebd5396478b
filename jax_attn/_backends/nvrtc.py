"""Calls NVRTC, which needs no toolkit and no agreement with the host's compiler or C library.

The build runs this file too (tools/nvrtc.py), so it imports nothing of the package.
"""

import ctypes
import functools
import importlib.metadata
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

# For each major version of CUDA.
DISTRIBUTIONS = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"}
PTX_ARCHITECTURE = "80"


class Compiled(NamedTuple):
    log: str
    ptx: str
    cubin: bytes  # empty for the architecture "ptx"

    @property
    def symbols(self) -> list[str]:
        return list(dict.fromkeys(re.findall(r"\.entry (\w+)", self.ptx)))


class CompileError(Exception):
    pass


@functools.cache
def _library(major: int) -> ctypes.CDLL:
    files = importlib.metadata.files(DISTRIBUTIONS[major]) or []
    paths = {x.name.partition(".")[0]: str(x.locate()) for x in files if ".alt" not in x.name}
    ctypes.CDLL(paths["libnvrtc-builtins"])  # which the other would look for only by its name
    return ctypes.CDLL(paths["libnvrtc"])


def version(major: int) -> int:
    """As CUDA writes it: 12090 for 12.9."""
    parts = ctypes.c_int(), ctypes.c_int()
    _library(major).nvrtcVersion(*map(ctypes.byref, parts))
    return 1000 * parts[0].value + 10 * parts[1].value


def compile_source(
    text: str, name: str, headers: Path, architecture: str, major: int, options: Sequence[str] = ()
) -> Compiled:
    """`architecture` is such as "80" or "90a". `options` come before the usual ones."""
    target = f"compute_{PTX_ARCHITECTURE}" if architecture == "ptx" else f"sm_{architecture}"
    arguments = [*options, "-std=c++20", "-default-device", f"-arch={target}", "--ptxas-options=-v"]
    arguments += [f"-I{headers}", f"-I{headers / 'cuda/nvrtc'}"]
    library, program = _library(major), ctypes.c_void_p()
    library.nvrtcCreateProgram(ctypes.byref(program), text.encode(), name.encode(), 0, None, None)

    def result(name: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(library, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(library, f"nvrtcGet{name}")(program, buffer)
        return buffer.raw

    try:
        encoded = (ctypes.c_char_p * len(arguments))(*map(str.encode, arguments))
        status = library.nvrtcCompileProgram(program, len(arguments), encoded)
        log, ptx = (result(name).decode().rstrip("\0") for name in ("ProgramLog", "PTX"))
        if status != 0:
            raise CompileError(log)
        return Compiled(log, ptx, result("CUBIN"))
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))
