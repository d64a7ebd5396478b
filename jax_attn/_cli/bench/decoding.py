"""The decoding workloads, which are judged by the bytes of live cache that they read."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jax_attn._api.attention import dot_product_attention
from jax_attn._api.paged import paged_attention
from jax_attn._cli.bench import accuracy
from jax_attn._cli.bench.contestants import OURS, Runner
from jax_attn._cli.bench.report import Result, markdown
from jax_attn._spec.operands import Arrays

MODE = "decoding"
READING = "reading memory"

# One call is shorter than Python takes to start it. Each takes the last one's output for queries.
CHAINED_CALLS = 16
_PAGE_SIZE = 16
_READ_BYTES = {"cpu": 2**28, "gpu": 2**32}

Attend = Callable[[Array, Arrays], Array]


@dataclasses.dataclass(frozen=True)
class Decoding:
    name: str
    batch: int
    capacity: int
    heads: int = 32
    key_heads: int = 8
    head_size: int = 128
    dtype: str = "bfloat16"
    queries: int = 1  # which are the sequence's last tokens
    live: tuple[int, int] | None = None  # the range of the lengths, unless the caches are full
    given_as: Literal["lengths", "mask", "pages"] = "lengths"
    varies: str | None = None  # as in Workload

    def variant(self, suffix: str, **changes: Any) -> "Decoding":
        return dataclasses.replace(self, name=f"{self.name}-{suffix}", varies=self.name, **changes)

    @property
    def lengths(self) -> NDArray[np.int32]:
        shortest, longest = self.live or (self.capacity,) * 2
        random = np.random.default_rng(0)
        return random.integers(shortest, longest, self.batch, np.int32, endpoint=True)

    @property
    def live_bytes(self) -> int:
        token_bytes = 2 * self.key_heads * self.head_size * jnp.dtype(self.dtype).itemsize
        return int(self.lengths.sum()) * token_bytes

    def draw(self) -> tuple[Array, Arrays]:
        """The queries, and a contiguous cache."""
        cache = (self.batch, self.capacity, self.key_heads, self.head_size)
        shapes = (self.batch, self.queries, self.heads, self.head_size), cache, cache
        query, key, value = (
            jax.random.normal(jax.random.key(seed), shape, jnp.float32).astype(self.dtype)
            for seed, shape in enumerate(shapes)
        )
        return query, {"key": key, "value": value, "lengths": jnp.asarray(self.lengths)}

    def as_given(self, cache: Arrays) -> Arrays:
        if self.given_as == "mask":
            shown = np.arange(self.capacity) < self.lengths[:, None, None, None]
            return cache | {"mask": jnp.asarray(shown)}
        if self.given_as == "lengths":
            return cache
        table = np.random.default_rng(1).permutation(self.batch * self.capacity // _PAGE_SIZE)
        pools = {
            name: cache[name].reshape(-1, _PAGE_SIZE, *cache[name].shape[2:])[table.argsort()]
            for name in ("key", "value")
        }
        return cache | pools | {"table": jnp.asarray(table.reshape(self.batch, -1), jnp.int32)}


def _ours(workload: Decoding, query: Array, cache: Arrays) -> Array:
    inputs = query, cache["key"], cache["value"]
    if workload.given_as == "pages":
        return paged_attention(*inputs, cache["table"], cache["lengths"], implementation="fused")
    if workload.given_as == "mask":
        return dot_product_attention(*inputs, mask=cache["mask"], implementation="fused")
    offsets = cache["lengths"] - workload.queries
    return dot_product_attention(
        *inputs, is_causal=True, query_offset=offsets, implementation="fused"
    )


def _stock(implementation: Any, workload: Decoding, query: Array, cache: Arrays) -> Array:
    return jax.nn.dot_product_attention(
        *(query, cache["key"], cache["value"]),
        key_value_seq_lengths=cache["lengths"] if workload.live else None,
        implementation=implementation,
    )


CONTESTANTS: dict[str, Callable[[Decoding, Array, Arrays], Array]] = {
    OURS: _ours,
    "cudnn": functools.partial(_stock, "cudnn"),
    "jax.nn": functools.partial(_stock, "xla"),
}


def chain(attend: Attend, query: Array, cache: Arrays) -> Runner:
    def calls(query: Array, cache: Arrays) -> Arrays:
        first = last = attend(query, cache)
        for _ in range(CHAINED_CALLS - 1):
            last = attend(last, cache)
        return {"out": first, "last": last}

    compiled = jax.jit(calls).lower(query, cache).compile()
    return Runner(lambda: compiled(query, cache), jax.block_until_ready, np.asarray)


def reader(platform: str) -> tuple[Runner, int]:
    """XLA's sum of a large array, and its bytes."""
    data = jax.random.normal(jax.random.key(0), (_READ_BYTES[platform] // 4,), jnp.float32)
    total = jax.jit(jnp.sum)
    total(data)
    return Runner(lambda: {"sum": total(data)}, jax.block_until_ready, np.asarray), data.nbytes


def errors(out: Array, workload: Decoding, query: Array, cache: Arrays) -> list[float]:
    """On the last key head of the last sequence, against NumPy in float64."""
    length, group = workload.lengths[-1], workload.heads // workload.key_heads
    queries = np.asarray(query[-1, :, -group:], np.float64)
    keys, values = (np.asarray(cache[x][-1, :, -1], np.float64)[:length] for x in ("key", "value"))
    seen = np.arange(length) <= np.arange(length - workload.queries, length)[:, None, None]
    weights = np.exp(queries @ keys.T / workload.head_size**0.5) * seen
    expected = weights @ values / weights.sum(-1, keepdims=True)
    got = np.asarray(out)[-1, :, -group:]
    return accuracy.relative_errors({"out": got}, {"out": expected})


def table(results: Sequence[Result]) -> str:
    """Beside each peer's time stands how many times faster ours is."""
    found = {(result.workload, result.contestant): result for result in results}
    peers = [name for name in CONTESTANTS if name != OURS and name in {x for _, x in found}]
    bandwidth = max(r.bytes_per_second or 0 for r in results if r.contestant == READING)

    def time(result: Result | None, ours: Result | None = None) -> str:
        if result is None or result.seconds is None:
            return "" if result is None else "wrong" if result.relative_errors else "-"
        ratio = f" ({result.seconds / ours.seconds:.2f}x)" if ours and ours.seconds else ""
        return f"{1e6 * result.seconds:.1f}{ratio}"

    rows = [["decoding, µs a call", OURS, *peers, "jax_attn's GB/s"]]
    for ours in (result for result in results if result.contestant == OURS):
        rate = ours.bytes_per_second
        rows.append(
            [
                *(ours.workload, time(ours)),
                *(time(found.get((ours.workload, peer)), ours) for peer in peers),
                f"{rate / 1e9:.0f} ({rate / bandwidth:.0%})" if rate else "",
            ]
        )
    return markdown([*rows, [READING, "", *[""] * len(peers), f"{bandwidth / 1e9:.0f}"]])


_UNIFORM = Decoding("decode-32x8k", 32, 8192)
_TENTH = (8192 // 10,) * 2

GPU_DECODING = (
    _UNIFORM,
    _UNIFORM.variant("paged", given_as="pages"),
    _UNIFORM.variant("mask", given_as="mask"),
    _UNIFORM.variant("tenth", live=_TENTH),
    _UNIFORM.variant("tenth-mask", live=_TENTH, given_as="mask"),
    _UNIFORM.variant("4-tokens", queries=4),
    _UNIFORM.variant("16-tokens", queries=16),
    *(
        workload
        for base in (
            Decoding("decode-1x128k", 1, 131072),
            Decoding("decode-ragged", 64, 8192, live=(16, 8192)),
        )
        for workload in (base, base.variant("paged", given_as="pages"))
    ),
    Decoding("decode-1x1k", 1, 1024),
    Decoding("decode-1x8k", 1, 8192),
)
CPU_DECODING = (Decoding("cpu-decode-2x4k", 2, 4096, dtype="float32"),)
