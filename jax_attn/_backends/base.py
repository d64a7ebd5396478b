"""How lowering asks a platform's plan (cpp/core/plan.h), and how it makes the call."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._backends import native
from jax_attn._backends.convention import Call
from jax_attn._backends.notices import warn_once
from jax_attn._spec.operands import ceil_div

KERNEL_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)

Device = Any  # one of the classes of jax_attn._plan


def local_devices(platform: str) -> list[Any]:
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


def local_platform() -> str:
    """Of the default device, as lowering names it."""
    device = jax.local_devices()[0]
    if device.platform != "gpu":
        return device.platform
    return next((name for name in ("cuda", "rocm") if device in local_devices(name)), "gpu")


class Backend(abc.ABC):
    target_prefix = "jax_attn"
    is_gpu = True
    gains_from_offsets = False  # in place of segment ids, enough to choose on the device
    parallel_tiles = 64  # that are enough to occupy the device

    @abc.abstractmethod
    def describe(self) -> str:
        """The name of the kernels in use."""

    @abc.abstractmethod
    def present_devices(self) -> list[Device]:
        """With none, a program is being lowered for a device elsewhere."""

    def usual_devices(self) -> list[Device]:
        """Those that an exported program may meet, the most capable first."""
        return []

    def device_refusal(self) -> str | None:
        """Why no kernel runs on this machine's devices, if none does."""
        return None

    def compiler_refusal(self) -> str | None:
        """Why no kernel can be compiled for its call on this machine, if none can."""
        return None

    def start_compiling(self, call: Call) -> None:
        """Those of the call's kernels that are made for it."""
        return None

    def head_size_multiple(self, cache_format: str = "") -> int:
        """To which heads are padded."""
        return native.plan.gpu_head_size_multiples[cache_format]

    def attributes(self) -> dict[str, Any]:
        """That every call on this platform has."""
        return {}

    def caveat(self, call: Call) -> str | None:
        """A warning that is given once, when such a call takes a kernel."""
        return None

    def opt_in_family(self) -> str | None:
        """Kernels for this machine's devices that are taken only if JAX_ATTN_KERNELS names them."""
        return None

    def plans(self, call: Call, devices: Sequence[Device]) -> list[Any]:
        described = call.described(self.attributes())
        return [device.plan(call.operation, described) for device in devices]

    def refusal(self, call: Call) -> str | None:
        """Every present device must have a kernel. Without any, one of the usual ones must."""
        if present := self.present_devices():
            plans = self.plans(call, present)
            reason = next((plan.refusal for plan in plans if plan.refusal), None)
            return reason or (self.compiler_refusal() if any(x.sources for x in plans) else None)
        plans = self.plans(call, self.usual_devices())
        return None if any(plan.kernel for plan in plans) else plans[0].refusal

    def workspace_floats(self, call: Call, bound: Callable[[], Any]) -> Any:
        """An exported program freezes this, so it covers the usual devices too."""
        if call.is_symbolic():
            return bound()
        plans = self.plans(call, [*self.present_devices(), *self.usual_devices()])
        if not any(plan.kernel for plan in plans):
            raise ValueError(plans[0].refusal)
        return max(ceil_div(max(plan.workspace_bytes for plan in plans), 4), 1)

    def target(self, operation: str) -> str:
        return f"{self.target_prefix}_{operation}_v1"

    def bind(self, call: Call, workspace_bound: Callable[[], Any]) -> Sequence[Array]:
        """`workspace_bound()` gives the floats of workspace for symbolic sizes."""
        if caveat := self.caveat(call):
            warn_once(caveat)
        types = list(call.results)
        if (floats := self.workspace_floats(call, workspace_bound)) is not None:
            types.append(jax.ShapeDtypeStruct((floats,), jnp.float32))
        self.start_compiling(call)
        results = jax.ffi.ffi_call(
            self.target(call.operation), types, input_output_aliases=call.aliases
        )(*call.operands, **call.attributes, **self.attributes())
        return results[: len(call.results)]


class CpuBackend(Backend):
    is_gpu = False

    def head_size_multiple(self, cache_format: str = "") -> int:
        return 1

    def describe(self) -> str:
        return f"cpu ({native.cpu.instruction_sets()[0]})"

    def present_devices(self) -> list[Device]:
        return [native.plan.CpuDevice()]

    def workspace_floats(self, call: Call, bound: Callable[[], Any]) -> None:
        return None
