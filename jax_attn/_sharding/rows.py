"""For a computation on rows. They stay where they are, and any other axis is gathered.

Every array begins with the axes of the rows of `x`, along each of which it is whole or 1.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import SdyShardingRule
from jax.sharding import NamedSharding, PartitionSpec

from jax_attn._sharding.auto import rule_from_factors
from jax_attn._sharding.scheme import MeshAxes, Types
from jax_attn._sharding.tiles import Tiles
from jax_attn._spec.operands import Arrays, Shape


@dataclasses.dataclass(frozen=True)
class RowPartition:
    mesh: Any
    rows: tuple[MeshAxes, ...]

    def sharding(self, name: str, shape: Shape) -> NamedSharding:
        placements = self.rows + ((),) * (len(shape) - len(self.rows))
        spec = (x if x and size != 1 else None for size, x in zip(shape, placements, strict=True))
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def on_shard(
        self, compute: Callable[[Arrays], Arrays], results: Types
    ) -> Callable[[Arrays], Arrays]:
        return compute


class ByRows:
    leader = "x"

    def from_placements(
        self, mesh: Any, placements: dict[str, list[MeshAxes]], operands: Types
    ) -> RowPartition:
        return RowPartition(mesh, tuple(placements["x"][:-1]))

    def from_xla(
        self, devices: Sequence[jax.Device], operands: Types, results: Types, may_sum: bool
    ) -> RowPartition:
        x = operands["x"]
        tiles = Tiles.finest((x, *results.values()), range(x.ndim - 1), len(devices))
        mesh = tiles.fitting_mesh(devices)
        return RowPartition(mesh, tuple(tiles.placements(mesh)[:-1]))

    def propagation_rule(self, operands: Types, results: Types, devices: int) -> SdyShardingRule:
        rows = [f"rows{axis}" for axis in range(operands["x"].ndim - 1)]
        return rule_from_factors(
            operands, results, lambda _, array: rows + [None] * (array.ndim - len(rows))
        )
