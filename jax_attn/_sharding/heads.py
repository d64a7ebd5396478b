"""For attention. Batch entries and heads stay where they are, and any other axis is gathered."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.custom_partitioning import CompoundFactor, SdyShardingRule
from jax.sharding import NamedSharding, PartitionSpec

from jax_attn._sharding.auto import rule_from_factors
from jax_attn._sharding.scheme import MeshAxes, Types
from jax_attn._sharding.tiles import Tiles
from jax_attn._spec.operands import Arrays, Shape, axes, axis_of, batch_shape, wide_dtype

_HEADS = -2  # of queries


@dataclasses.dataclass(frozen=True)
class HeadPartition:
    mesh: Any
    batch: tuple[MeshAxes, ...]
    heads: MeshAxes
    key_heads: MeshAxes  # a prefix of `heads`

    @classmethod
    def of(
        cls, mesh: Any, query: Sequence[MeshAxes], key: MeshAxes, key_heads: int
    ) -> "HeadPartition":
        """Follows the query. Key heads that do not divide among its shards stay on `key`."""
        heads = query[_HEADS]
        if key_heads % math.prod(mesh.shape[axis] for axis in heads) == 0:
            return cls(mesh, tuple(query[:-3]), heads, heads)
        is_prefix = heads[: len(key)] == key
        return cls(mesh, tuple(query[:-3]), heads, key if is_prefix else ())

    def sharding(self, name: str, shape: Shape) -> NamedSharding:
        spec = (placement or None for placement in self._placements(name, shape))
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def without_collectives(self, results: dict[str, Any], key_heads: int) -> "HeadPartition":
        """Less the mesh axes over which shards would have to sum, or to know their own place."""
        shared = {axis for name, x in results.items() for axis in self._sharing(name, x.shape)}
        if key_heads != 1:
            shared.update(self.heads[len(self.key_heads) :])

        def kept(placement: MeshAxes) -> MeshAxes:
            return tuple(itertools.takewhile(lambda axis: axis not in shared, placement))

        return HeadPartition(
            self.mesh, tuple(map(kept, self.batch)), kept(self.heads), kept(self.key_heads)
        )

    def on_shard(
        self, compute: Callable[[Arrays], Arrays], results: dict[str, Any]
    ) -> Callable[[Arrays], Arrays]:
        def run(operands: Arrays) -> Arrays:
            key_heads = _key_heads(operands)
            picks = self._key_heads_in_use(operands["query"].shape[_HEADS], key_heads)
            if picks is None:
                parts = compute(operands)
            else:
                picked = {name: _picked(name, x, picks) for name, x in operands.items()}
                parts = {
                    name: _put_back(x, picks, key_heads) if axis_of(name, "k") else x
                    for name, x in compute(picked).items()
                }
            return {name: self._summed(name, parts[name], x.shape) for name, x in results.items()}

        return run

    def _placements(self, name: str, shape: Shape) -> list[MeshAxes]:
        by_letter = {"n": self.heads, "k": self.key_heads}
        placements = (*self.batch, *(by_letter.get(letter, ()) for letter in axes(name).lower()))
        return [() if size == 1 else x for size, x in zip(shape, placements, strict=True)]

    def _key_heads_in_use(self, heads: int, key_heads: int) -> Array | None:
        """Where shards hold the same key heads: one for each run of this shard's query heads."""
        sharing = self.heads[len(self.key_heads) :]
        if not sharing or key_heads == 1:
            return None
        group = heads * jax.lax.axis_size(sharing) // key_heads
        runs = jnp.arange(0, heads, math.gcd(heads, group), dtype=jnp.int32)
        return (jax.lax.axis_index(sharing) * heads + runs) // group

    def _sharing(self, name: str, shape: Shape) -> MeshAxes:
        own = sum(self._placements(name, shape), ())
        return tuple(axis for axis in sum(self.batch, self.heads) if axis not in own)

    def _summed(self, name: str, part: Array, shape: Shape) -> Array:
        """A result that several shards hold is the gradient of something that they share."""
        sharing = self._sharing(name, shape)
        if not sharing:
            return part
        # XLA's CPU back end in JAX 0.10.2 can abort on a sum of bfloat16, which rounds badly too.
        return jax.lax.psum(part.astype(wide_dtype(part)), sharing).astype(part.dtype)


class _ByHeads:
    leader = "query"

    def from_placements(
        self, mesh: Any, placements: dict[str, list[MeshAxes]], operands: Types
    ) -> HeadPartition:
        key, axis = _key_of(operands)
        return HeadPartition.of(
            mesh, placements["query"], placements[key][axis], _key_heads(operands)
        )

    def from_xla(
        self, devices: Sequence[jax.Device], operands: Types, results: Types, may_sum: bool
    ) -> HeadPartition:
        query, first_result = operands["query"], next(iter(results.values()))
        heads = query.ndim + _HEADS
        tiles = Tiles.finest((query, first_result), (*range(heads - 1), heads), len(devices))
        mesh = tiles.fitting_mesh(devices)
        name, axis = _key_of(operands)
        key, key_heads = operands[name], _key_heads(operands)
        placement = Tiles.of(key, len(devices)).only([key.ndim + axis]).placements(mesh)[axis]
        partition = HeadPartition.of(mesh, tiles.placements(mesh), placement, key_heads)
        return partition if may_sum else partition.without_collectives(results, key_heads)

    def propagation_rule(self, operands: Types, results: Types, devices: int) -> SdyShardingRule:
        heads, key_heads = operands["query"].shape[_HEADS], _key_heads(operands)
        factor_of: dict[str, Any] = {"n": "heads", "k": "key_heads"}
        sizes: dict[str, Any] = {}
        if heads == key_heads:
            factor_of["k"] = "heads"
        elif key_heads > 1 and key_heads % math.gcd(heads, devices) == 0:  # whole groups in a shard
            factor_of["n"] = CompoundFactor("key_heads", "group")
            sizes["group"] = heads // key_heads

        def factors_of(name: str, array: Any) -> list[Any]:
            batch = [f"batch{axis}" for axis in range(len(batch_shape(name, array)))]
            return [*batch, *(factor_of.get(letter) for letter in axes(name).lower())]

        return rule_from_factors(operands, results, factors_of, **sizes)


BY_HEADS = _ByHeads()


def _key_of(operands: Types) -> tuple[str, int]:
    """The keys' name, and the axis of their heads from the end."""
    name = "key" if "key" in operands else "key_pools"
    return name, axes(name).index("k") - len(axes(name))


def _key_heads(operands: Types) -> int:
    name, axis = _key_of(operands)
    return operands[name].shape[axis]


def _picked(name: str, array: Array, picks: Array) -> Array:
    axis = axis_of(name, "k")
    is_shared = axis is None or array.shape[axis] == 1
    return array if is_shared else jnp.take(array, picks, axis, mode="clip")


def _put_back(gradient: Array, picks: Array, key_heads: int) -> Array:
    shape = (*gradient.shape[:_HEADS], key_heads, gradient.shape[-1])
    return jnp.zeros(shape, gradient.dtype).at[..., picks, :].add(gradient)
