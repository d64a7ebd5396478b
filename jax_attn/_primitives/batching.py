"""`vmap`: every operand and result starts with the batch axis, so a mapped axis folds into it."""

import functools
from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.interpreters import batching

from jax_attn._options import Options
from jax_attn._primitives.definitions import OPERATIONS, Names, Operation


def register() -> None:
    for operation in OPERATIONS:
        batching.fancy_primitive_batchers[operation.primitive] = functools.partial(
            _fold_into_batch, operation
        )


def _fold_into_batch(
    operation: Operation,
    axis: Any,
    arrays: Sequence[Array],
    mapped_axes: Sequence[int | None],
    *,
    names: Names,
    options: Options,
) -> tuple[list[Array], list[int | None]]:
    bind = functools.partial(operation.primitive.bind, names=names, options=options)
    if all(mapped is None for mapped in mapped_axes):
        results = bind(*arrays)
        return results, [None] * len(results)

    stacked = [
        batching.bdim_at_front(x, mapped, axis.size, mesh_axis=axis.explicit_mesh_axis)
        for x, mapped in zip(arrays, mapped_axes, strict=True)
    ]
    size, batch = stacked[0].shape[:2]
    results = bind(*(x.reshape(size * batch, *x.shape[2:]) for x in stacked))
    return [x.reshape(size, batch, *x.shape[1:]) for x in results], [0] * len(results)
