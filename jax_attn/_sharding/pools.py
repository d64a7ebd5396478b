"""For a write to a cache. The pools stay where they are, by their batch axes and their heads. Each
shard of them gets every new token, so any other axis is gathered."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import SdyShardingRule
from jax.sharding import NamedSharding, PartitionSpec

from jax_attn._sharding.auto import rule_from_factors
from jax_attn._sharding.scheme import MeshAxes, Types
from jax_attn._sharding.tiles import Tiles
from jax_attn._spec.operands import Arrays, Shape, axes, batch_shape

_LEADER = "key_pools"


def _along_axes(name: str, batch: Sequence[Any], heads: Any, other: Any) -> list[Any]:
    return [*batch, *(heads if letter == "k" else other for letter in axes(name))]


@dataclasses.dataclass(frozen=True)
class PoolPartition:
    mesh: Any
    batch: tuple[MeshAxes, ...]
    heads: MeshAxes

    @classmethod
    def of(cls, mesh: Any, pools: Sequence[MeshAxes]) -> "PoolPartition":
        batch = len(pools) - len(axes(_LEADER))
        return cls(mesh, tuple(pools[:batch]), pools[batch + axes(_LEADER).index("k")])

    def sharding(self, name: str, shape: Shape) -> NamedSharding:
        placements = _along_axes(name, self.batch, self.heads, ())
        spec = (x if x and size != 1 else None for size, x in zip(shape, placements, strict=True))
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def on_shard(
        self, compute: Callable[[Arrays], Arrays], results: Types
    ) -> Callable[[Arrays], Arrays]:
        return compute


class ByPools:
    leader = _LEADER

    def from_placements(
        self, mesh: Any, placements: dict[str, list[MeshAxes]], operands: Types
    ) -> PoolPartition:
        return PoolPartition.of(mesh, placements[_LEADER])

    def from_xla(
        self, devices: Sequence[jax.Device], operands: Types, results: Types, may_sum: bool
    ) -> PoolPartition:
        pools = operands[_LEADER]
        is_kept = _along_axes(_LEADER, [True] * len(batch_shape(_LEADER, pools)), True, False)
        kept = [axis for axis, own in enumerate(is_kept) if own]
        tiles = Tiles.finest((pools, results[_LEADER]), kept, len(devices))
        mesh = tiles.fitting_mesh(devices)
        return PoolPartition.of(mesh, tiles.placements(mesh))

    def propagation_rule(self, operands: Types, results: Types, devices: int) -> SdyShardingRule:
        batch = [f"batch{axis}" for axis in range(len(batch_shape(_LEADER, operands[_LEADER])))]
        return rule_from_factors(
            operands, results, lambda name, _: _along_axes(name, batch, "heads", None)
        )
