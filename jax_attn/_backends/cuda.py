"""Describes this machine's NVIDIA GPUs, its driver and its build to the plan."""

import ctypes
import os
from typing import Any

import numpy as np

from jax_attn._backends import native
from jax_attn._backends.base import Backend, Device, local_devices

# Compute capability and multiprocessors: H100, B200, B300, RTX PRO 6000, A100, A40, L40S.
_USUAL_GPUS = ((90, 132), (100, 148), (103, 160), (120, 188), (80, 108), (86, 84), (89, 142))
_ALL_ARCHITECTURES = "80 90 100 120"

# The first series of drivers that runs a build of each major version of CUDA.
_FIRST_DRIVERS = {13: 580}


def _driver_version() -> int | None:
    """The newest CUDA that the driver supports, as 12080 for 12.8. None without a GPU."""
    if not local_devices("cuda"):
        return None
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value


def _driver_refusal() -> str | None:
    driver = _driver_version()
    if driver is None or native.cuda is None or driver // 1000 >= native.cuda.cuda_version // 1000:
        return None
    found, built = (f"{x // 1000}.{x % 1000 // 10}" for x in (driver, native.cuda.cuda_version))
    return (
        f"the NVIDIA driver supports CUDA up to {found}, and this build needs CUDA {built} "
        f"(update the driver to {_FIRST_DRIVERS[native.cuda.cuda_version // 1000]} or later)"
    )


def _chosen_family() -> int:
    """The compute capability that names it, or 0."""
    families = {f"sm{x}": x for x in sorted(native.plan.cuda_families)}
    name = os.environ.get("JAX_ATTN_KERNELS")
    if name and name not in families:
        raise ValueError(f"JAX_ATTN_KERNELS is {name!r}; it must be one of {list(families)}")
    return families[name] if name else 0


class CudaBackend(Backend):
    parallel_tiles = 1536

    def describe(self) -> str:
        device, *_ = self.present_devices()
        return " and ".join(f"sm{family}" for family in device.families(_chosen_family()))

    def built_architectures(self) -> str:
        """Compute capabilities, and "ptx" if the driver can compile for any other."""
        return native.cuda.architectures if native.cuda else ""

    def local_gpus(self) -> set[tuple[int, int]]:
        """Each has its compute capability, as 86 for 8.6, and its multiprocessors."""
        gpus = local_devices("cuda")
        return {(int(x.compute_capability.replace(".", "")), x.core_count) for x in gpus}

    def present_devices(self) -> list[Device]:
        built = self.built_architectures()
        return [native.plan.CudaDevice(*gpu, built) for gpu in sorted(self.local_gpus())]

    def usual_devices(self) -> list[Device]:
        return [native.plan.CudaDevice(*gpu, _ALL_ARCHITECTURES) for gpu in _USUAL_GPUS]

    def device_refusal(self) -> str | None:
        """Raises instead, if a family was chosen by hand."""
        chosen = _chosen_family()
        if reason := _driver_refusal():
            return reason
        for device in self.present_devices():
            if reason := device.refusal(chosen):
                if chosen:
                    raise ValueError(reason)
                return reason
        return None

    def attributes(self) -> dict[str, Any]:
        return {"family": np.int32(chosen)} if (chosen := _chosen_family()) else {}

    def opt_in_family(self) -> str | None:
        families = {device.opt_in_family() for device in self.present_devices()}
        family = families.pop() if len(families) == 1 else 0
        return f"sm{family}" if family not in (0, _chosen_family()) else None
