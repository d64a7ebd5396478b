"""What each platform's kernels accept and need. A handler cannot fall back, so Python asks."""

import abc
import functools
import os
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_attn import _native

KERNEL_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


class Sizes(NamedTuple):
    batch: int
    queries: int
    keys: int
    query_heads: int
    key_heads: int
    head_size: int
    value_head_size: int

    @classmethod
    def of(cls, query: jax.Array, value: jax.Array) -> "Sizes":
        batch, queries, query_heads, head_size = query.shape
        _, keys, key_heads, value_head_size = value.shape
        return cls(batch, queries, keys, query_heads, key_heads, head_size, value_head_size)

    @property
    def widest_head(self) -> int:
        return max(self.head_size, self.value_head_size)


class Backend(abc.ABC):
    """Kernels that take every call as it is, and need no workspace."""

    target_prefix = "jax_attn"
    head_size_multiple = 1

    @abc.abstractmethod
    def describe(self) -> str:
        """The name of the kernels in use."""

    def refusal(self, dtype: DTypeLike, sizes: Sizes) -> str | None:
        """Why no kernel takes such a call, if none does."""
        return None

    def workspace_floats(self, operation: str, sizes: Sizes) -> int | None:
        return None


class CpuBackend(Backend):
    def describe(self) -> str:
        return f"cpu ({_native.cpu.instruction_sets()[0]})"


class CudaBackend(Backend):
    # TMA wants every head to start on 16 bytes.
    head_size_multiple = 8
    _HEAD_SIZE_BUCKETS = (64, 128, 256)
    _FAMILY, _COMPUTE_CAPABILITY = "sm90", "9.0"

    def describe(self) -> str:
        return self._FAMILY

    def is_built(self) -> bool:
        return _native.cuda is not None

    def local_compute_capabilities(self) -> set[str]:
        try:
            return {device.compute_capability for device in jax.local_devices(backend="cuda")}
        except RuntimeError:
            return set()

    def refusal(self, dtype: DTypeLike, sizes: Sizes) -> str | None:
        if reason := self._device_refusal():
            return reason
        if dtype == jnp.float32:
            return "the CUDA kernels take bfloat16 or float16, not float32"
        if sizes.widest_head > (largest := self._HEAD_SIZE_BUCKETS[-1]):
            return f"the CUDA kernels take head sizes up to {largest}, not {sizes.widest_head}"
        return None

    def _device_refusal(self) -> str | None:
        # With no GPU here, the program is being lowered for one elsewhere: assume that it fits.
        local = self.local_compute_capabilities()
        unserved = sorted(local - {self._COMPUTE_CAPABILITY})
        reason = None
        if local and not self.is_built():
            reason = "this build has no CUDA kernels (reinstall it with JAX_ATTN_PLATFORM=cuda)"
        elif unserved:
            reason = (
                f"this build has kernels for compute capability {self._COMPUTE_CAPABILITY}, "
                f"and the GPU has {unserved[0]}"
            )
        chosen = os.environ.get("JAX_ATTN_KERNELS")
        if chosen and chosen != self._FAMILY:
            raise ValueError(f"JAX_ATTN_KERNELS is {chosen!r}; this build has {self._FAMILY!r}")
        if chosen and reason:
            raise ValueError(f"JAX_ATTN_KERNELS is {chosen!r}, but {reason}")
        return reason

    def workspace_floats(self, operation: str, sizes: Sizes) -> int:
        """Sized from shapes alone. The launcher plans within what it is given."""
        counter_and_alignment, largest_query_tile, statistics_per_query = 256, 128, 2
        if operation == "forward":
            return counter_and_alignment
        bucket = next(size for size in self._HEAD_SIZE_BUCKETS if size >= sizes.widest_head)
        rows = -(-sizes.queries // largest_query_tile) * largest_query_tile
        per_sequence = sizes.query_heads * rows * (bucket + statistics_per_query)
        if sizes.query_heads != sizes.key_heads:
            # dK and dV in float32, should a group of heads be split between blocks.
            per_sequence += sizes.keys * sizes.key_heads * (sizes.head_size + sizes.value_head_size)
        return counter_and_alignment + sizes.batch * per_sequence


BACKENDS: dict[str, Backend] = {"cpu": CpuBackend(), "cuda": CudaBackend()}


def fall_back(reason: str, *, required: bool, on_gpu: bool) -> None:
    """Announces that a call takes plain JAX, or refuses it if a kernel was `required`."""
    if required:
        raise ValueError(f"a fused implementation was requested, but {reason}")
    if on_gpu:
        _warn_once(reason)


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"jax_attn is using plain JAX, because {reason}", stacklevel=2)
