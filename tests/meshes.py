"""Four host devices, and what a compiled program sends between them."""

import re

import jax
from jax.sharding import AxisType

COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")


def cpu_mesh(axis_types=AxisType.Auto, **sizes):
    sizes = sizes or {"x": 2, "y": 2}
    types = axis_types if isinstance(axis_types, tuple) else (axis_types,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=jax.devices("cpu"))


def collectives_in(compiled):
    return set(re.findall(rf" ({'|'.join(COLLECTIVES)})(?:-start)?\(", compiled.as_text()))


def kernel_shapes(compiled):
    """Of each kernel call's first result, which is that of its queries."""
    found = re.findall(r'= \(\w+\[([\d,]+)\].*target="jax_attn_\w+_v1"', compiled.as_text())
    return [tuple(map(int, shape.split(","))) for shape in found]
