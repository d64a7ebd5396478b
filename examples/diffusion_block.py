"""One block of a video diffusion transformer in Flax NNX: stock, fused, and fused in FP8.

All three have the same weights. On a GPU the sizes are those of a 480p video in a model of 1.3
billion parameters. Two more blocks have sparse attention: sliding tiles, and the tiles that each
layer picks by top-k. A model is trained or tuned for those, so here only their times compare.
"""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

import jax_attn


@dataclasses.dataclass(frozen=True)
class Config:
    tokens: int
    heads: int
    head_size: int
    hidden: int
    tile_grid: tuple[int, int, int]  # frames, height and width, for the sparse blocks
    window: tuple[int, int, int]  # in tiles

    @property
    def width(self) -> int:
        return self.heads * self.head_size


ON_GPU = Config(32760, heads=12, head_size=128, hidden=8960, tile_grid=(4, 8, 8), window=(3, 3, 3))
ON_CPU = Config(256, heads=2, head_size=64, hidden=192, tile_grid=(1, 2, 2), window=(1, 1, 2))
TILE = 128  # tokens, which follow one another: a box of 2 x 8 x 8 in the video
ROUNDS, SECONDS_A_ROUND = 3, 0.3


class StockBlock(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        common: dict[str, Any] = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16, "rngs": rngs}
        linear: Any = functools.partial(nnx.Linear, use_bias=False, **common)
        self.heads = config.heads
        self.modulation = linear(config.width, 6 * config.width)
        self.attention_norm = nnx.RMSNorm(config.width, epsilon=1e-5, **common)
        self.qkv = linear(config.width, 3 * config.width)
        self.mix = linear(config.width, config.width)
        self.mlp_norm = nnx.RMSNorm(config.width, epsilon=1e-5, **common)
        self.gate_and_up = linear(config.width, 2 * config.hidden)
        self.down = linear(config.hidden, config.width)

    def __call__(self, x: Array, condition: Array) -> Array:
        """`condition`, (B, width), stands for the embedding of the time step."""
        modulation = jnp.split(self.modulation(jax.nn.silu(condition))[:, None], 6, axis=-1)
        scale, shift, gate = modulation[:3]
        heads = self.qkv(self.attention_norm(x) * (1 + scale) + shift)
        inputs = (part.reshape(*x.shape[:2], self.heads, -1) for part in jnp.split(heads, 3, -1))
        x += gate * self.mix(self.attend(*inputs).reshape(x.shape))

        scale, shift, gate = modulation[3:]
        return x + gate * self.down(self.expand(x, scale, shift))

    def attend(self, query: Array, key: Array, value: Array) -> Array:
        implementation: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"
        return jax.nn.dot_product_attention(query, key, value, implementation=implementation)

    def expand(self, x: Array, scale: Array, shift: Array) -> Array:
        gate, up = jnp.split(self.gate_and_up(self.mlp_norm(x) * (1 + scale) + shift), 2, axis=-1)
        return jax.nn.silu(gate) * up


class FusedBlock(StockBlock):
    def __init__(self, config: Config, rngs: nnx.Rngs, *, in_fp8: bool) -> None:
        super().__init__(config, rngs)
        self.in_fp8 = in_fp8
        weight = self.gate_and_up.kernel[...]
        self.weight = nnx.data(jax_attn.quantize_weight(weight, "fp8") if in_fp8 else weight)
        del self.gate_and_up

    def attend(self, query: Array, key: Array, value: Array) -> Array:
        return jax_attn.dot_product_attention(
            query, key, value, quantize="fp8" if self.in_fp8 else None
        )

    def expand(self, x: Array, scale: Array, shift: Array) -> Array:
        norm_weight: Any = self.mlp_norm.scale
        return jax_attn.adaln_swiglu(x, norm_weight[...], scale, shift, self.weight)


class SlidingBlock(FusedBlock):
    """A tile sees a window of tiles around it. All layers of a model would share the one mask."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs, in_fp8=False)
        tokens = TILE * math.prod(config.tile_grid)
        pattern = jax_attn.masks.sliding_tiles(config.tile_grid, config.window, TILE)
        self.mask = nnx.data(jax_attn.block_mask(pattern, (1, 1, tokens, tokens)))

    def attend(self, query: Array, key: Array, value: Array) -> Array:
        return jax_attn.dot_product_attention(query, key, value, mask=self.mask)


class TopTilesBlock(FusedBlock):
    """In each head, a tile sees as many as that window has: those whose mean key suits it best."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs, in_fp8=False)
        self.count = math.prod(config.window)

    def attend(self, query: Array, key: Array, value: Array) -> Array:
        means = (
            x.reshape(len(x), -1, TILE, *x.shape[2:]).mean(2, jnp.float32) for x in (query, key)
        )
        scores = jnp.einsum("btnh,bsnh->bnts", *means)
        best = scores >= jax.lax.top_k(scores, self.count)[0][..., -1:]
        mask = jax_attn.BlockMask.from_blocks(best, (TILE, TILE))
        return jax_attn.dot_product_attention(query, key, value, mask=mask)


def seconds_a_call(call: Callable[[], Array], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = call()
    result.block_until_ready()
    return (time.perf_counter() - start) / calls


def prepared(
    blocks: dict[str, StockBlock], tokens: int, width: int
) -> tuple[Array, dict[str, Callable[[], Array]]]:
    """The input, and a compiled call of each block on it."""
    print(f"{jax.devices()[0].device_kind}: {tokens} tokens, {width} wide")
    x, condition = (
        jax.random.normal(jax.random.key(seed), shape).astype(jnp.bfloat16)
        for seed, shape in enumerate([(1, tokens, width), (1, width)])
    )
    run = jax.jit(StockBlock.__call__)
    calls = {name: functools.partial(run, block, x, condition) for name, block in blocks.items()}
    jax.block_until_ready([call() for call in calls.values()])
    return x, dict(calls)


def milliseconds(calls: dict[str, Callable[[], Array]]) -> dict[str, float]:
    """A GPU inherits its clock from what ran before, so each is run as long as it is then timed."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            count = max(1, round(SECONDS_A_ROUND / seconds_a_call(call, 1)))
            seconds_a_call(call, count)
            times[name].append(seconds_a_call(call, count))
    return {name: 1e3 * statistics.median(own) for name, own in times.items()}


def main() -> None:
    config = ON_CPU if jax.default_backend() == "cpu" else ON_GPU
    fused = FusedBlock(config, nnx.Rngs(0), in_fp8=False)
    dense = {
        "stock": StockBlock(config, nnx.Rngs(0)),
        "jax_attn": fused,
        "jax_attn in FP8": FusedBlock(config, nnx.Rngs(0), in_fp8=True),
    }
    x, calls = prepared(dense, config.tokens, config.width)
    stock = calls["stock"]().astype(jnp.float32)
    for name, duration in milliseconds(calls).items():
        difference = jnp.linalg.norm(calls[name]().astype(jnp.float32) - stock)
        print(
            f"{name:18}{duration:8.2f} ms   differs by "
            f"{difference / jnp.linalg.norm(stock):.1e} of the output, and "
            f"{difference / jnp.linalg.norm(stock - x):.1e} of what the block adds"
        )

    sparse: dict[str, StockBlock] = {
        "all tiles": fused,
        "sliding tiles": SlidingBlock(config, nnx.Rngs(0)),
        "top-k tiles": TopTilesBlock(config, nnx.Rngs(0)),
    }
    _, calls = prepared(sparse, TILE * math.prod(config.tile_grid), config.width)
    for name, duration in milliseconds(calls).items():
        print(f"{name:18}{duration:8.2f} ms")


if __name__ == "__main__":
    main()
