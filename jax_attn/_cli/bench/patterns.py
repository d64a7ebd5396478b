"""Mask and score functions, written once for JAX and for PyTorch's FlexAttention.

`xp` is `jax.numpy` or `torch`, and `arrays` has what a function reads.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

TABLE_DISTANCES = 256
_NOISED_TOKENS, _DIFFUSION_BLOCK = 4096, 16


class Pattern(NamedTuple):
    mask: Callable[..., Any] | None = None  # of xp, b, h, i and j
    score: Callable[..., Any] | None = None  # of xp, arrays, the score, b, h, i and j


def _block_diffusion(xp: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
    """Noised tokens, and then as many clean ones."""
    own, other = (x % _NOISED_TOKENS // _DIFFUSION_BLOCK for x in (i, j))
    return (i // _DIFFUSION_BLOCK == j // _DIFFUSION_BLOCK) | (
        (j >= _NOISED_TOKENS) & (other < own)
    )


def _windows(grid: Sequence[int], window: int, tile_tokens: int) -> Callable[..., Any]:
    def mask(xp: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        is_seen: Any = True
        for axis, size in enumerate(grid):
            stride = tile_tokens * math.prod(grid[axis + 1 :])
            first, other = (
                xp.clip(i // stride % size - window // 2, 0, size - window),
                j // stride % size,
            )
            is_seen = (first <= other) & (other < first + window) & is_seen
        return is_seen

    return mask


def _alibi(xp: Any, arrays: Any, score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
    return score - arrays["slopes"][h] * xp.abs(i - j)


def _table(xp: Any, arrays: Any, score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
    return score + arrays["table"][h, xp.clip(i - j, 0, TABLE_DISTANCES - 1)]


PATTERNS = {
    "prefix": Pattern(lambda xp, b, h, i, j: (j <= i) | (j < 700 * (b + 1))),
    "chunks": Pattern(lambda xp, b, h, i, j: (j <= i) & (i // 4096 == j // 4096)),
    "block diffusion": Pattern(_block_diffusion),
    "sliding tiles": Pattern(_windows((6, 8, 6), 3, 128)),
    "neighbourhood": Pattern(_windows((128, 128), 13, 1)),
    "alibi": Pattern(score=_alibi),
    "table": Pattern(score=_table),
}


def slopes(heads: int) -> jax.Array:
    return jnp.exp2(-8 * jnp.arange(1, heads + 1) / heads)


@functools.cache
def visible_pairs(mask: Callable[..., Any], batch: int, length: int) -> int:
    """Of one head, in all entries."""
    b, j = jnp.arange(batch)[:, None], jnp.arange(length)[None]

    def of_row(i: jax.Array) -> jax.Array:
        return jnp.broadcast_to(mask(jnp, b, 0, i, j), (batch, length)).sum()

    return sum(jax.lax.map(of_row, j[0], batch_size=1024).tolist())
