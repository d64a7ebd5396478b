"""Compiles CUDA device code with NVRTC from PyPI: nvrtc.py MAJOR ARCHITECTURE SOURCE STEM

That needs no toolkit, and no agreement with the host's compiler or its C library. CMake runs this
for each list of kernels and each architecture. It writes STEM.cubin, or STEM.ptx for the
architecture "ptx"; STEM.txt, with the kernels' symbols; STEM.log, with ptxas's report; and STEM.d,
with the headers that the source includes. Given only MAJOR, it prints the compiler's version.
"""

import ctypes
import functools
import importlib.metadata
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

# For each major version of CUDA.
DISTRIBUTIONS = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"}
CPP = Path(__file__).parent.parent / "cpp"
PTX_ARCHITECTURE = "80"


class Compiled(NamedTuple):
    log: str
    ptx: str
    cubin: bytes  # empty for the architecture "ptx"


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
    source: Path, architecture: str, major: int, options: Sequence[str] = ()
) -> Compiled:
    """`architecture` is such as "80" or "90a". `options` come before the usual ones."""
    target = f"compute_{PTX_ARCHITECTURE}" if architecture == "ptx" else f"sm_{architecture}"
    arguments = [*options, "-std=c++20", "-default-device", f"-arch={target}", "--ptxas-options=-v"]
    arguments += [f"-I{CPP}", f"-I{CPP / 'cuda/nvrtc'}"]
    library, program = _library(major), ctypes.c_void_p()
    library.nvrtcCreateProgram(
        ctypes.byref(program), source.read_bytes(), bytes(source), 0, None, None
    )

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


def _headers_of(source: Path) -> set[Path]:
    """NVRTC does not list them. Device code includes all of ours by their path under cpp/."""
    found: set[Path] = set()
    unread = [source]
    while unread:
        names = re.findall(r'^#include "(.+)"', unread.pop().read_text(), re.MULTILINE)
        new = {CPP / name for name in names} - found
        found |= new
        unread += new
    return found


def _build(major: str, architecture: str, source: str, stem: str) -> None:
    log, ptx, cubin = compile_source(Path(source), architecture, int(major))
    image = f"{stem}.ptx" if architecture == "ptx" else f"{stem}.cubin"
    Path(image).write_bytes(cubin or ptx.encode())
    Path(f"{stem}.txt").write_text("\n".join(re.findall(r"\.entry (\w+)", ptx)) + "\n")
    Path(f"{stem}.log").write_text(log)
    paths = [str(x).replace(" ", r"\ ") for x in (image, *sorted(_headers_of(Path(source))))]
    Path(f"{stem}.d").write_text(f"{paths[0]}: {' '.join(paths[1:])}\n")


if __name__ == "__main__":
    try:
        if len(sys.argv) == 2:
            print(version(int(sys.argv[1])))
        else:
            _build(*sys.argv[1:])
    except CompileError as error:
        sys.exit(str(error))
    except importlib.metadata.PackageNotFoundError as error:
        sys.exit(f"{error.name} is not installed; docs/contributing.md says what a build needs")
