"""The calls that the commands run."""

import dataclasses
import functools
import random
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._api.functions import block_mask
from jax_attn._cli.bench import patterns


class Inputs(NamedTuple):
    trained: dict[str, Array]  # query, key, value, and perhaps bias, sinks or a table
    given: dict[str, Any]  # not differentiated; each contestant takes what it needs
    d_out: Array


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
    value_head_size: int | None = None
    key_length: int | None = None  # where it differs, which excludes causality
    # The lengths of packed sequences, and the form in which our kernels get them.
    sequences: tuple[int, ...] = ()
    packed_as: Literal["offsets", "segments", "mask"] = "offsets"
    bias: bool = False  # (1, N, T, S), with its gradient
    pattern: str | None = None  # in patterns.py
    soft_cap: float | None = None
    sinks: bool = False
    dropout_rate: float = 0.0
    reproducible: bool = False
    quantize: str | None = None
    rounding: str = "rtne"
    kernels: str | None = None  # for JAX_ATTN_KERNELS
    # A variant has no peers of its own, and is timed in the same rounds as the workload it varies.
    varies: str | None = None

    def variant(self, suffix: str, **changes: Any) -> "Workload":
        name = f"{self.name}-{suffix}"
        return dataclasses.replace(self, name=name, varies=self.name, in_mean=False, **changes)

    @property
    def keys(self) -> int:
        return self.key_length or self.length

    @property
    def options(self) -> dict[str, Any]:
        """Those that `jax.nn.dot_product_attention` has too."""
        return {"is_causal": self.causal, "local_window_size": self.window}

    @property
    def own_options(self) -> dict[str, Any]:
        return self.options | {
            "logits_soft_cap": self.soft_cap,
            "dropout_rate": self.dropout_rate,
            "reproducible": self.reproducible,
            "quantize": self.quantize,
            "rounding": self.rounding,
        }

    @property
    def is_task_of_peers(self) -> bool:
        """Whether a variant asks for just what the peers give on the workload that it varies."""
        changes = (self.value_head_size, self.soft_cap, self.sinks, self.dropout_rate)
        return not any((*changes, self.reproducible))

    def functions(self, xp: Any, arrays: Any) -> tuple[Any, Any]:
        """Its `mask_mod` and its `score_mod`, if it has them, for JAX or for PyTorch."""
        mask, score = patterns.PATTERNS.get(self.pattern or "", patterns.Pattern())
        return mask and functools.partial(mask, xp), score and functools.partial(score, xp, arrays)

    def flops(self, mode: str) -> float:
        """2 x visible pairs x heads x both head sizes forward, and 3.5 times that for a step."""
        return (3.5 if mode == "step" else 1) * 2 * self._scores * self._both_head_sizes

    def exponentials(self, mode: str) -> int:
        """The backward pass takes them all again."""
        return (2 if mode == "step" else 1) * self._scores

    def bytes(self, mode: str) -> int:
        """Each pass moves every input and the output once, and the backward one their gradients."""
        rows = self.batch * (self.length * self.heads + self.keys * self.key_heads)
        elements = rows * self._both_head_sizes + self.bias * self.heads * self.length**2
        mask = (self.packed_as == "mask") * self.length**2
        return (3 if mode == "step" else 1) * elements * jnp.dtype(self.dtype).itemsize + mask

    @property
    def _both_head_sizes(self) -> int:
        return self.head_size + (self.value_head_size or self.head_size)

    @property
    def _scores(self) -> int:
        if mask := self.pattern and patterns.PATTERNS[self.pattern].mask:
            return self.heads * patterns.visible_pairs(mask, self.batch, self.length)
        pairs = sum(map(self._visible_pairs, self.sequences or (self.length,)))
        return self.batch * pairs * self.heads

    def _visible_pairs(self, length: int) -> int:
        if self.key_length:
            return length * self.key_length
        left, right = self.window or (length, length)
        rows = np.arange(length)
        last = np.minimum(rows + (0 if self.causal else right), length - 1)
        return int((last - np.maximum(rows - left, 0) + 1).sum())

    def draw(self) -> Inputs:
        tokens, value_size = (self.batch, self.length), self.value_head_size or self.head_size
        shapes = {
            "query": (*tokens, self.heads, self.head_size),
            "key": (self.batch, self.keys, self.key_heads, self.head_size),
            "value": (self.batch, self.keys, self.key_heads, value_size),
            "d_out": (*tokens, self.heads, value_size),
            "bias": (1, self.heads, self.length, self.length) if self.bias else None,
            "sinks": (self.heads,) if self.sinks else None,
            "table": (self.heads, patterns.TABLE_DISTANCES) if self.pattern == "table" else None,
        }
        # JAX's own bfloat16 normals take only 128 values, which would flatter speed and error.
        arrays = {
            name: jax.random.normal(jax.random.key(seed), shape, jnp.float32).astype(self.dtype)
            for seed, (name, shape) in enumerate(shapes.items())
            if shape
        }
        d_out = arrays.pop("d_out")
        given: dict[str, Any] = {"dropout_rng": jax.random.key(9), **self._packing()}
        if self.pattern:
            given["slopes"] = patterns.slopes(self.heads)
        if mask_mod := self.functions(jnp, given)[0]:
            given["block_mask"] = block_mask(mask_mod, (self.batch, 1, self.length, self.length))
        return Inputs(arrays, given, d_out)

    def _packing(self) -> dict[str, Array]:
        if not self.sequences:
            return {}
        ids = jnp.asarray(np.repeat(np.arange(len(self.sequences), dtype=np.int32), self.sequences))
        return {
            "offsets": jnp.asarray(np.cumsum((0, *self.sequences), dtype=np.int32)),
            "segments": jnp.broadcast_to(ids, (self.batch, self.length)),
            "mask": (ids[:, None] == ids[None, :])[None, None],
        }


_LLAMA = Workload("llama-8k", 2, 8192, 32, 8, 128, causal=True)
_WAN = Workload("wan-480p", 1, 32760, 12, 12, 128)
_PACK = (3000, 117, 1500, 640, 4096, 33, 900, 2200, 310, 1288, 2300)
_PACKED = Workload("packed-16k", 1, 16384, 32, 8, 128, causal=True, sequences=_PACK, in_mean=False)

# The means are over the dense rows.
GPU_WORKLOADS = (
    _LLAMA,
    Workload("causal-1k", 16, 1024, 16, 16, 128, causal=True),
    Workload("causal-32k", 1, 32768, 16, 16, 128, causal=True),
    Workload("dit-8k", 2, 8192, 24, 24, 128),
    _WAN,
    Workload("d64-4k", 4, 4096, 32, 32, 64),
    Workload("d64-causal-4k", 4, 4096, 32, 32, 64, causal=True),
    Workload("d256-causal-8k", 2, 8192, 8, 8, 256, causal=True),
    Workload("window-1k-of-16k", 1, 16384, 32, 8, 128, causal=True, window=(1023, 0)),
    # cuDNN refuses to train at an odd length, so this row would tilt the means.
    Workload("vit-197", 256, 197, 12, 12, 64, in_mean=False),
    Workload("groups-of-16", 1, 8192, 64, 4, 128, causal=True, in_mean=False),
    _PACKED,
    _PACKED.variant("segments", packed_as="segments"),
    _PACKED.variant("mask", packed_as="mask"),
    Workload("pair-bias-384", 384, 384, 4, 4, 32, bias=True, in_mean=False),
    Workload("f32-causal-2k", 8, 2048, 12, 12, 64, causal=True, dtype="float32", in_mean=False),
    _LLAMA.variant("soft-cap", soft_cap=50.0),
    _LLAMA.variant("sinks", sinks=True),
    _LLAMA.variant("dropout", dropout_rate=0.1),
    _LLAMA.variant("reproducible", reproducible=True),
    _LLAMA.variant("192-128", head_size=192, value_head_size=128),
)
GPU_SHORT = (
    Workload("temporal-16", 8192, 16, 8, 8, 64),
    Workload("swin-49", 4096, 49, 4, 4, 32, bias=True),
    Workload("bert-128", 512, 128, 12, 12, 64),
    Workload("siglip-256", 128, 256, 16, 16, 72),
    Workload("gpt2-512", 64, 512, 12, 12, 64, causal=True),
    Workload("cross-77", 16, 4096, 10, 10, 64, key_length=77),
    Workload("cross-512", 1, 32760, 12, 12, 128, key_length=512),
    Workload("triangle-768", 768, 768, 4, 4, 32, bias=True),
)
GPU_WIDE = (Workload("d512-causal-8k", 1, 8192, 16, 2, 512, causal=True, in_mean=False),)


def _patterned(name: str, batch: int, length: int, heads: int, **more: Any) -> Workload:
    more.setdefault("in_mean", False)
    return Workload(name, batch, length, heads, heads, 128, **more)


GPU_PATTERNS = (
    _patterned("prefix-lm-8k", 4, 8192, 16, pattern="prefix", in_mean=True),
    _patterned("chunked-32k", 1, 32768, 16, pattern="chunks", in_mean=True),
    _patterned("block-diffusion-8k", 4, 8192, 16, pattern="block diffusion", in_mean=True),
    _patterned("sliding-tiles-37k", 1, 36864, 12, pattern="sliding tiles", in_mean=True),
    _patterned("neighbourhood-128x128", 2, 16384, 16, pattern="neighbourhood"),
    _patterned("alibi-8k", 2, 8192, 16, pattern="alibi"),
    _patterned("alibi-causal-8k", 2, 8192, 16, pattern="alibi", causal=True),
    _patterned("relative-table-4k", 4, 4096, 16, pattern="table", causal=True),
    _patterned("causal-4k", 4, 4096, 16, causal=True),  # the same without its table
)


def _random_workload(number: int) -> Workload:
    """Shows whether a rule holds beyond the shapes above. A number always draws the same shape."""
    draw = random.Random(number).random  # the one method that Python keeps the same

    def one_of(*choices: int) -> int:
        return choices[int(draw() * len(choices))]

    def length(shortest: int) -> int:
        """Up to 16,384, and even, as cuDNN trains at no other length."""
        return 2 * round(shortest * (2**14 / shortest) ** draw() / 2)

    if number < 12:  # these are long, and have as many keys as queries
        queries, keys, tokens = length(256), None, 2**14
    else:
        queries, keys, tokens = length(8), length(8) if draw() < 1 / 3 else None, 2**15
    batch = one_of(tokens, 2 * tokens) // max(queries, keys or 0)
    heads = one_of(8, 12, 16, 24, 32)
    sizes = (batch, queries, heads, heads // one_of(1, 1, 2, 4), one_of(64, 64, 96, 128, 128, 256))
    return Workload(f"random-{number}", *sizes, causal=not keys and draw() < 0.5, key_length=keys)


RANDOM_WORKLOADS = tuple(map(_random_workload, range(60)))
CUDA_VARIANTS = (_LLAMA.variant("sm80", kernels="sm80"),)
ROCM_VARIANTS = tuple(_WAN.variant(mode, rounding=mode) for mode in ("rtna", "rtz"))
CPU_WORKLOADS = (
    Workload("cpu-2k", 1, 2048, 8, 8, 64, dtype="float32"),
    Workload("cpu-causal-2k", 1, 2048, 8, 8, 64, causal=True, dtype="float32"),
)
