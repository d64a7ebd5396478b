"""`vmap`: every operand and result starts with the batch axis, so a mapped axis folds into it."""

import functools
from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.interpreters import batching

from jax_attn._options import Options
from jax_attn._primitives.definitions import OPERATIONS, Names, Operation
from jax_attn._primitives.operands import AXES, derivative, primal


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

    result_names = operation.result_names(names, options)
    folded, own_batches = [], {}
    for name, x, mapped in zip(names, arrays, mapped_axes, strict=True):
        # One plane of a bias or a mask serves any batch, unless each entry has its own derivative.
        is_shared = mapped is None and AXES[primal(name)][0] == "B" and x.shape[0] == 1
        if not is_shared or derivative(primal(name)) in (*names, *result_names):
            x = batching.bdim_at_front(x, mapped, axis.size, mesh_axis=axis.explicit_mesh_axis)
            own_batches[name] = x.shape[1]
            x = x.reshape(axis.size * x.shape[1], *x.shape[2:])
        folded.append(x)

    unfolded = [
        x.reshape(axis.size, own_batches.get(primal(name), own_batches["query"]), *x.shape[1:])
        for name, x in zip(result_names, bind(*folded), strict=True)
    ]
    return unfolded, [0] * len(unfolded)
