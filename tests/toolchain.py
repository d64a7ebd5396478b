"""Finds compilers. A missing one skips a test, except in CI, where it fails."""

import importlib.metadata
import os
import shutil
from pathlib import Path

import pytest

from tools import build_platform, hip_compiler, machine_code

ROOT = Path(__file__).parent.parent


def unavailable(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")


def require_program(name):
    return shutil.which(name) or unavailable(name)


def nvcc():
    try:
        return build_platform.find_nvcc()
    except SystemExit:
        return unavailable("nvcc 13")


def cuda_kernels(binary):
    try:
        return list(machine_code.kernels(binary))
    except importlib.metadata.PackageNotFoundError as error:
        return unavailable(error.name)


def hip_command():
    try:
        return [hip_compiler.find(), *hip_compiler.FLAGS]
    except SystemExit:
        return unavailable("clang 19 or later, with lld,")


def llvm_program(name):
    return hip_compiler.companion(hip_command()[0], name) or unavailable(name)


def cxx():
    return [require_program(os.environ.get("CXX", "c++")), "-std=c++20", f"-I{ROOT / 'cpp'}"]
