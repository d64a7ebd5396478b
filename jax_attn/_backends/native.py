"""Loads the extension modules, and registers their FFI targets."""

import importlib
import importlib.util
import re
from pathlib import Path
from types import ModuleType

import jax
import jaxlib


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


def register(module: ModuleType, ffi_platform: str) -> None:
    # Such a handler would not fail here, but stop JAX's whole back end from starting.
    if _release(jaxlib.__version__) < _release(module.built_against_jaxlib):
        raise ImportError(
            f"jax_attn was built against jaxlib {module.built_against_jaxlib} and cannot run on "
            f"the older {jaxlib.__version__}; upgrade JAX or rebuild jax_attn"
        )
    for name, handler in module.targets.items():
        jax.ffi.register_ffi_target(name, handler, platform=ffi_platform)


def _load(name: str, ffi_platform: str) -> ModuleType | None:
    if importlib.util.find_spec(name) is None:
        return None
    module = importlib.import_module(name)
    register(module, ffi_platform)
    return module


def images_of(module: ModuleType) -> Path:
    """The folder of the CUDA module's compiled kernels."""
    return Path(str(module.__file__)).with_name("_images")


def _load_cpu() -> ModuleType:
    module = _load("jax_attn._cpu", "cpu")
    if module is None:
        raise ImportError("jax_attn's kernels are not built; run `pip install -e .` in its folder")
    return module


cpu = _load_cpu()
plan = importlib.import_module("jax_attn._plan")
cuda = _load("jax_attn._cuda", "CUDA")
if cuda:
    cuda.use_images_in(images_of(cuda))
rocm = _load("jax_attn._rocm", "ROCM")
