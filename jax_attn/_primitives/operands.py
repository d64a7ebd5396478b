"""The table of operands and results, from which the primitives' rules are derived."""

from typing import Any

import jax.numpy as jnp
from jax import Array

Arrays = dict[str, Array]

# b batch, t queries, s keys, n query heads, k key heads, h and v head sizes, e a band's edges,
# o the offsets of packed sequences. An axis in capitals may be 1 instead; B may be any divisor.
# "d_<name>" is a tangent or cotangent, and has the axes of <name>.
AXES = {
    "query": "btnh",
    "key": "bskh",
    "value": "bskv",
    "scales": "b",
    "query_lengths": "b",
    "key_lengths": "b",
    "bands": "be",
    "query_offsets": "bo",
    "key_offsets": "bo",
    "query_segments": "bt",
    "key_segments": "bs",
    "sinks": "bn",
    "mask": "BNTS",
    "bias": "BNTS",
    "query_words": "bnt",
    "key_words": "bs",
    "out": "btnv",
    "lse": "bnt",
    "lse_remainder": "bnt",
}
DIFFERENTIABLE = ("query", "key", "value", "scales", "sinks", "bias")
# Their gradients cost extra work, and are computed only where they are asked for.
EXTRA_GRADIENTS = ("sinks", "bias")
RESULTS = ("out", "lse")
# What float32 rounded off the log-sum-exp, which a huge bias makes matter to the backward kernel.
REMAINDER = "lse_remainder"


def derivative(name: str) -> str:
    return f"d_{name}"


def primal(name: str) -> str:
    return name.removeprefix("d_")


def inputs_among(operands: dict[str, Any]) -> dict[str, Any]:
    """What the forward primitive was given, out of a later primitive's operands."""
    inputs = AXES.keys() - {*RESULTS, REMAINDER}
    return {name: x for name, x in operands.items() if name in inputs}


def abstract_result(name: str, avals: dict[str, Any]) -> Any:
    """Derived from the operands' types, so that sharding and varying axes carry over."""
    if primal(name) in avals:
        return avals[primal(name)].update(weak_type=False)
    size: dict[str, Any] = {}
    placement: dict[str, Any] = {}
    for operand in ("value", "query"):
        size.update(zip(AXES[operand], avals[operand].shape, strict=True))
        placement.update(zip(AXES[operand], avals[operand].sharding.spec, strict=True))
    query = avals["query"]
    spec = query.sharding.spec.update(partitions=[placement[axis] for axis in AXES[name]])
    return query.update(
        shape=tuple(size[axis] for axis in AXES[name]),
        dtype=query.dtype if name == "out" else jnp.dtype(jnp.float32),
        sharding=query.sharding.update(spec=spec),
        weak_type=False,
    )
