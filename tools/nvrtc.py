"""Compiles CUDA device code with NVRTC from PyPI: nvrtc.py MAJOR ARCHITECTURE SOURCE STEM

CMake runs this for each list of kernels and each architecture. It writes STEM.cubin, or STEM.ptx
for the architecture "ptx"; STEM.txt, with the kernels' symbols; STEM.log, with ptxas's report; and
STEM.d, with the headers that the source includes. Given only MAJOR, it prints NVRTC's version.
"""

import importlib.metadata
import re
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

ROOT = Path(__file__).parent.parent
CPP = ROOT / "cpp"
# The package cannot be imported before it is built.
nvrtc = SimpleNamespace(**runpy.run_path(str(ROOT / "jax_attn/_backends/nvrtc.py")))


def compile_source(source: Path, architecture: str, major: int, options: Sequence[str] = ()) -> Any:
    return nvrtc.compile_source(source.read_text(), str(source), CPP, architecture, major, options)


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
    log, ptx, cubin = compiled = compile_source(Path(source), architecture, int(major))
    image = f"{stem}.ptx" if architecture == "ptx" else f"{stem}.cubin"
    Path(image).write_bytes(cubin or ptx.encode())
    Path(f"{stem}.txt").write_text("\n".join(compiled.symbols) + "\n")
    Path(f"{stem}.log").write_text(log)
    paths = [str(x).replace(" ", r"\ ") for x in (image, *sorted(_headers_of(Path(source))))]
    Path(f"{stem}.d").write_text(f"{paths[0]}: {' '.join(paths[1:])}\n")


if __name__ == "__main__":
    try:
        if len(sys.argv) == 2:
            print(nvrtc.version(int(sys.argv[1])))
        else:
            _build(*sys.argv[1:])
    except nvrtc.CompileError as error:
        sys.exit(str(error))
    except importlib.metadata.PackageNotFoundError as error:
        sys.exit(f"{error.name} is not installed; docs/contributing.md says what a build needs")
