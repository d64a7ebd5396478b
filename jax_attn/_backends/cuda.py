"""Describes this machine's NVIDIA GPUs, its driver and its build to the plan."""

import os
from typing import Any

import numpy as np

from jax_attn._backends import compiler, native
from jax_attn._backends.base import Backend, Device, local_devices
from jax_attn._backends.convention import Call
from jax_attn._backends.driver import FIRST_DRIVERS, dotted, driver_version

# Compute capability and multiprocessors: H100, B200, B300, RTX PRO 6000, A100, A40, L40S.
_USUAL_GPUS = ((90, 132), (100, 148), (103, 160), (120, 188), (80, 108), (86, 84), (89, 142))
_ALL_ARCHITECTURES = "80 90 100 120"


def _chosen_family() -> int:
    """The compute capability that names it, or 0."""
    families = {f"sm{x}": x for x in sorted(native.plan.cuda_families)}
    name = os.environ.get("JAX_ATTN_KERNELS")
    if name and name not in families:
        raise ValueError(f"JAX_ATTN_KERNELS is {name!r}; it must be one of {list(families)}")
    return families[name] if name else 0


class CudaBackend(Backend):
    gains_from_offsets = True
    parallel_tiles = 1536

    def describe(self) -> str:
        device, *_ = self.present_devices()
        return " and ".join(f"sm{family}" for family in device.families(_chosen_family()))

    def built_architectures(self) -> str:
        """Compute capabilities, and "ptx" if the driver can compile for any other."""
        return native.cuda.architectures if native.cuda else ""

    def _driver_refusal(self) -> str | None:
        """Machine code runs on every driver of its major version, and PTX on none that is older."""
        driver = driver_version()
        if driver is None or native.cuda is None or not self.local_gpus():
            return None
        built = native.cuda.cuda_version
        start = f"the NVIDIA driver supports CUDA up to {dotted(driver)}, and "
        if driver // 1000 < built // 1000:
            cure = f"update the driver to {FIRST_DRIVERS[built // 1000]} or later"
            cure += f", or reinstall with JAX_ATTN_CUDA={driver // 1000}" * (
                driver // 1000 in FIRST_DRIVERS
            )
            return f"{start}this build needs CUDA {built // 1000} ({cure})"
        machine_code = self.built_architectures().replace("ptx", "")
        for gpu, device in zip(sorted(self.local_gpus()), self.present_devices(), strict=True):
            needs_ptx = native.plan.CudaDevice(*gpu, machine_code).refusal(0)
            if driver < built and needs_ptx and not device.refusal(0):
                return (
                    f"{start}for this GPU the build has only PTX of CUDA {dotted(built)} (update "
                    f"the driver, or reinstall with JAX_ATTN_ARCHS={gpu[0]})"
                )
        return None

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
        if reason := self._driver_refusal():
            return reason
        for device in self.present_devices():
            if reason := device.refusal(chosen):
                if chosen:
                    raise ValueError(reason)
                return reason
        return None

    def compiler_refusal(self) -> str | None:
        return compiler.refusal()

    def start_compiling(self, call: Call) -> None:
        if call.is_symbolic():
            return
        plans = self.plans(call, self.present_devices())
        for (capability, _), plan in zip(sorted(self.local_gpus()), plans, strict=True):
            for source in plan.sources:
                compiler.start(source, capability)

    def attributes(self) -> dict[str, Any]:
        return {"family": np.int32(chosen)} if (chosen := _chosen_family()) else {}

    def caveat(self, call: Call) -> str | None:
        if _chosen_family() or self.opt_in_family() != "sm100" or call.is_symbolic():
            return None
        described = call.described({"family": np.int32(100)})
        plans = [device.plan(call.operation, described) for device in self.present_devices()]
        if not all(plan.kernel.startswith("sm100") for plan in plans):
            return None
        return (
            "jax_attn is using its portable kernels, which on this GPU are likely slower than "
            "cuDNN. Its Blackwell kernels have not yet run on one: test them with `python -m "
            "jax_attn check`, and then set JAX_ATTN_KERNELS=sm100 (or sm80, to stay as you are)"
        )

    def opt_in_family(self) -> str | None:
        families = {device.opt_in_family() for device in self.present_devices()}
        family = families.pop() if len(families) == 1 else 0
        return f"sm{family}" if family not in (0, _chosen_family()) else None


class AbsentGpu(CudaBackend):
    """A machine that has such a GPU, a recent driver and a build for it, to plan for."""

    def __init__(self, compute_capability: int) -> None:
        multiprocessors = dict(_USUAL_GPUS).get(compute_capability, _USUAL_GPUS[0][1])
        self._gpu = compute_capability, multiprocessors

    def built_architectures(self) -> str:
        return f"{_ALL_ARCHITECTURES} ptx"

    def local_gpus(self) -> set[tuple[int, int]]:
        return {self._gpu}

    def _driver_refusal(self) -> None:
        return None

    def compiler_refusal(self) -> None:
        return None
