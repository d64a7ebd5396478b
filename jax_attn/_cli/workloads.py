"""The shapes that the commands run."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    length: int
    heads: int
    key_heads: int
    head_size: int
    causal: bool = False
    window: tuple[int, int] | None = None
    dtype: str = "bfloat16"
    in_mean: bool = True

    @property
    def options(self) -> dict[str, Any]:
        return {"is_causal": self.causal, "local_window_size": self.window}

    def flops(self, mode: str) -> float:
        """4 x visible pairs x heads x head size forward, and 3.5 times that for a step."""
        left, right = self.window or (self.length, self.length)
        rows = np.arange(self.length)
        last = np.minimum(rows + (0 if self.causal else right), self.length - 1)
        pairs = int((last - np.maximum(rows - left, 0) + 1).sum())
        return (3.5 if mode == "step" else 1) * 4 * self.batch * pairs * self.heads * self.head_size

    def draw(self) -> tuple[Array, ...]:
        """Query, key, value and the output's cotangent."""
        # JAX's own bfloat16 normals take only 128 values, which would flatter speed and error.
        heads = (self.heads, self.key_heads, self.key_heads, self.heads)
        return tuple(
            jax.random.normal(
                jax.random.key(seed), (self.batch, self.length, count, self.head_size), jnp.float32
            ).astype(self.dtype)
            for seed, count in enumerate(heads)
        )


GPU_WORKLOADS = (
    Workload("llama-8k", 2, 8192, 32, 8, 128, causal=True),
    Workload("causal-1k", 16, 1024, 16, 16, 128, causal=True),
    Workload("causal-32k", 1, 32768, 16, 16, 128, causal=True),
    Workload("dit-8k", 2, 8192, 24, 24, 128),
    Workload("wan-480p", 1, 32760, 12, 12, 128),
    Workload("d64-4k", 4, 4096, 32, 32, 64),
    Workload("d64-causal-4k", 4, 4096, 32, 32, 64, causal=True),
    Workload("d256-causal-8k", 2, 8192, 8, 8, 256, causal=True),
    Workload("window-1k-of-16k", 1, 16384, 32, 8, 128, causal=True, window=(1023, 0)),
    # cuDNN refuses to train at an odd length, so this row would tilt the means.
    Workload("vit-197", 256, 197, 12, 12, 64, in_mean=False),
)
CPU_WORKLOADS = (
    Workload("cpu-2k", 1, 2048, 8, 8, 64, dtype="float32"),
    Workload("cpu-causal-2k", 1, 2048, 8, 8, 64, causal=True, dtype="float32"),
)
