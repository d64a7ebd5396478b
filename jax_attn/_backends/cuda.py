"""The CUDA kernel families, and which GPUs they run on."""

import ctypes
import os
from typing import Any, ClassVar

import numpy as np
from jax.core import max_dim

from jax_attn import _native, _workspace
from jax_attn._backends.base import Backend, local_devices
from jax_attn._operands import Arrays
from jax_attn._options import Options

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
    if (
        driver is None
        or _native.cuda is None
        or driver // 1000 >= _native.cuda.cuda_version // 1000
    ):
        return None
    found, built = (f"{x // 1000}.{x % 1000 // 10}" for x in (driver, _native.cuda.cuda_version))
    return (
        f"the NVIDIA driver supports CUDA up to {found}, and this build needs CUDA {built} "
        f"(update the driver to {_FIRST_DRIVERS[_native.cuda.cuda_version // 1000]} or later)"
    )


def _not_yet_chosen(family: str) -> str:
    return (
        f"the kernel for this GPU has not yet run on one; to use it, run "
        f"`python -m jax_attn check` and set JAX_ATTN_KERNELS={family}"
    )


class CudaBackend(Backend):
    """Compute capabilities are numbers here: 86 for 8.6."""

    # Every head is to start on 16 bytes.
    head_size_multiple = 8
    parallel_tiles = 1536
    # In FP8. Tests and the benchmark set it, to compare with lazy rescaling.
    rescales_always = False

    _PORTABLE, _HOPPER, _BLACKWELL, _RTX_BLACKWELL = 80, 90, 100, 120
    # The GPUs that can run a family, other than the portable one.
    _GPUS_OF: ClassVar = {_HOPPER: (90,), _BLACKWELL: (100, 103), _RTX_BLACKWELL: (120, 90)}

    def describe(self) -> str:
        if self._chosen_family() == self._BLACKWELL:
            return "sm100, and sm80 for what that lacks"
        if self._chosen_family() == self._RTX_BLACKWELL:
            return "sm80, and sm120 for FP8"
        return "sm80" if self._hopper_refusal() else "sm90, and sm80 for float32"

    def built_architectures(self) -> list[str]:
        """Compute capabilities, and "ptx" if the driver can compile for any other."""
        return _native.cuda.architectures.split() if _native.cuda else []

    def local_compute_capabilities(self) -> set[int]:
        return {int(x.compute_capability.replace(".", "")) for x in local_devices("cuda")}

    def device_refusal(self) -> str | None:
        chosen = self._chosen_family()
        if reason := _driver_refusal():
            return reason
        for capability in sorted(self.local_compute_capabilities()):
            if reason := self._capability_refusal(capability, chosen):
                if chosen:
                    raise ValueError(f"JAX_ATTN_KERNELS is 'sm{chosen}', but {reason}")
                return reason
        return None

    def call_refusal(self, operands: Arrays, options: Options) -> str | None:
        widest_head = _workspace.widest_head(operands)
        if widest_head > (largest := _workspace.HEAD_SIZE_BUCKETS[-1]):
            return f"the CUDA kernels take head sizes up to {largest}, not {widest_head}"
        return None

    def opt_in_family(self) -> str | None:
        capabilities = self.local_compute_capabilities()
        for family in (self._BLACKWELL, self._RTX_BLACKWELL):
            own = {x for x in self._GPUS_OF[family] if x >= family}
            if capabilities and capabilities <= own and self._chosen_family() != family:
                return f"sm{family}"
        return None

    def fp8_refusal(self) -> str | None:
        if self._chosen_family() in (self._BLACKWELL, self._RTX_BLACKWELL):
            return None
        if family := self.opt_in_family():
            return _not_yet_chosen(family)
        return (reason := self._hopper_refusal()) and f"that takes the Hopper kernels, and {reason}"

    def swiglu_refusal(self, format: str | None = None) -> str | None:
        if reason := _driver_refusal():
            return reason
        if self._chosen_family() == self._BLACKWELL:
            # It raises if the GPU or the build does not fit that choice.
            return self.device_refusal()
        if (family := self.opt_in_family()) == f"sm{self._BLACKWELL}":
            return _not_yet_chosen(family)
        if format not in (None, "fp8"):
            return (
                f"adaln_swiglu has kernels for {format} only in the sm100 family, for B200 and B300"
            )
        reason = self._hopper_refusal()
        return reason and f"adaln_swiglu has kernels only for Hopper, B200 and B300, and {reason}"

    def swiglu_attributes(self) -> dict[str, Any]:
        is_blackwell = self._chosen_family() == self._BLACKWELL
        return {"family": np.int32(self._BLACKWELL)} if is_blackwell else {}

    def attributes(self) -> dict[str, Any]:
        chosen = self._chosen_family()
        attributes: dict[str, Any] = {"family": np.int32(chosen)} if chosen else {}
        return attributes | ({"rescale_always": True} if self.rescales_always else {})

    def workspace_floats(self, operation: str, operands: Arrays, options: Options) -> int:
        floats = _workspace.cuda_floats(operation, operands, options)
        if operation == "backward" and self._chosen_family() == self._BLACKWELL:
            return max_dim(floats, _workspace.blackwell_sums(operands))
        return floats

    def _chosen_family(self) -> int | None:
        families = {f"sm{x}": x for x in (self._PORTABLE, *self._GPUS_OF)}
        name = os.environ.get("JAX_ATTN_KERNELS")
        if name and name not in families:
            raise ValueError(f"JAX_ATTN_KERNELS is {name!r}; it must be one of {list(families)}")
        return families[name] if name else None

    def _hopper_refusal(self) -> str | None:
        if (chosen := self._chosen_family()) not in (None, self._HOPPER):
            return f"JAX_ATTN_KERNELS is 'sm{chosen}'"
        for capability in sorted(self.local_compute_capabilities()):
            if capability != self._HOPPER:
                return f"the GPU has compute capability {capability // 10}.{capability % 10}"
            if str(self._HOPPER) not in self.built_architectures():
                return "this build lacks them (reinstall it with JAX_ATTN_ARCHS=90)"
        return None

    def _capability_refusal(self, capability: int, chosen: int | None) -> str | None:
        built = self.built_architectures()
        gpu = f"the GPU has {capability // 10}.{capability % 10}"
        if not built:
            return "this build has no CUDA kernels (reinstall it with JAX_ATTN_PLATFORM=cuda)"
        if capability < self._PORTABLE:
            return f"the kernels need compute capability 8.0 or later, and {gpu}"
        if chosen in self._GPUS_OF and capability not in self._GPUS_OF[chosen]:
            needed = " or ".join(f"{x // 10}.{x % 10}" for x in self._GPUS_OF[chosen])
            return f"those kernels need compute capability {needed}, and {gpu}"
        # Portable machine code also runs on the later GPUs of its major version.
        fitting = set(map(str, range(capability // 10 * 10, capability + 1)))
        if not (fitting if chosen in self._GPUS_OF else {*fitting, "ptx"}) & set(built):
            return (
                f"this build has kernels for {', '.join(f'sm_{name}' for name in built)}, and "
                f"{gpu} (reinstall it with JAX_ATTN_ARCHS={capability})"
            )
        return None
