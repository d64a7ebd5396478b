"""A loop over chunks of queries whose derivatives, of every order, save nothing but its inputs.

A `scan` over a `jax.checkpoint` does that only up to the second derivative. The third keeps an
array of the keys' size for every chunk. Here the loop is a primitive, and its derivatives are such
loops again: the transpose of sharing an input between chunks is a sum over them, and the reverse.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

_primitive = Primitive("jax_attn_chunk_loop")
_primitive.multiple_results = True


@dataclasses.dataclass(frozen=True)
class _Body:
    """So many of its first inputs are a chunk's own, and so are so many of its first outputs."""

    jaxpr: ClosedJaxpr
    own_inputs: int
    own_outputs: int

    def __call__(self, own: Sequence[Any], shared: Sequence[Any]) -> tuple[Any, Any]:
        return _split(jaxpr_as_fun(self.jaxpr)(*own, *shared), self.own_outputs)

    def of_some(self, own: Sequence[Any], shared: Sequence[Any]) -> Callable[..., Any]:
        """As a function of two dictionaries, which take the places that they name."""
        return lambda *some: self(
            *(
                [new.get(i, x) for i, x in enumerate(old)]
                for old, new in zip((own, shared), some, strict=True)
            )
        )


def chunk_loop(function: Callable[[Any, Any], tuple[Any, Any]], chunks: Any, shared: Any) -> Any:
    """Calls `function(chunk, shared)` for each along the first axis of `chunks`.

    That gives a pair, whose first parts are stacked and whose second are summed. It must not close
    over traced values.
    """
    types = jax.tree.map(lambda x: jax.lax.index_in_dim(x, 0, keepdims=False), chunks)
    jaxpr, results = jax.make_jaxpr(function, return_shape=True)(types, shared)
    body = _Body(jaxpr, len(jax.tree.leaves(chunks)), len(jax.tree.leaves(results[0])))
    flat = _primitive.bind(*jax.tree.leaves((chunks, shared)), body=body)
    return jax.tree.unflatten(jax.tree.structure(results), flat)


def _split(items: Sequence[Any], count: int) -> tuple[list[Any], list[Any]]:
    return list(items[:count]), list(items[count:])


def _by_place(items: Sequence[Any], is_kept: Callable[[Any], bool]) -> dict[int, Any]:
    return {i: x for i, x in enumerate(items) if is_kept(x)}


def _run(*arrays: Array, body: _Body) -> list[Array]:
    chunks, shared = _split(arrays, body.own_inputs)

    def step(sums: list[Array], chunk: list[Array]) -> tuple[list[Array], list[Array]]:
        own, terms = body(chunk, shared)
        return jax.tree.map(jax.lax.add, sums, terms), own

    zeros = list(map(ad.zeros_like_aval, body.jaxpr.out_avals[body.own_outputs :]))
    sums, stacked = jax.lax.scan(step, zeros, chunks)
    return stacked + sums


def _abstract_eval(*avals: Any, body: _Body) -> list[Any]:
    def stacked(aval: Any) -> Any:
        sharding = aval.sharding.update(spec=(None, *aval.sharding.spec))
        return aval.update(shape=(avals[0].shape[0], *aval.shape), sharding=sharding)

    own, sums = _split(body.jaxpr.out_avals, body.own_outputs)
    return [*map(stacked, own), *sums]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, body: _Body) -> Any:
    def derivative(*both: tuple[list[Array], dict[int, Array]]) -> Any:
        arrays, directions = zip(*both, strict=True)
        point = tuple({i: own[i] for i in varied} for own, varied in both)
        return jax.jvp(body.of_some(*arrays), point, directions)[1]

    nonzero = (
        _by_place(x, lambda x: type(x) is not ad.Zero) for x in _split(tangents, body.own_inputs)
    )
    stacked, sums = chunk_loop(
        derivative, *zip(_split(primals, body.own_inputs), nonzero, strict=True)
    )
    return _primitive.bind(*primals, body=body), stacked + sums


def _transpose(cotangents: Sequence[Any], *arguments: Any, body: _Body) -> list[Any]:
    inputs = _split(arguments, body.own_inputs)
    linear = [_by_place(x, ad.is_undefined_primal) for x in inputs]
    avals = _split(body.jaxpr.in_avals, body.own_inputs)

    def adjoint(*both: tuple[list[Any], list[Array]]) -> Any:
        arrays, given = zip(*both, strict=True)
        origin = (
            {i: ad.zeros_like_aval(own[i]) for i in places}
            for own, places in zip(avals, linear, strict=True)
        )
        return jax.vjp(body.of_some(*arrays), *origin)[1](given)

    known = ([None if ad.is_undefined_primal(x) else x for x in own] for own in inputs)
    given = _split(list(map(ad.instantiate_zeros, cotangents)), body.own_outputs)
    results = chunk_loop(adjoint, *zip(known, given, strict=True))
    return [
        found.get(i) for found, own in zip(results, inputs, strict=True) for i in range(len(own))
    ]


def _batch(_: Any, arrays: Sequence[Array], axes: Sequence[Any], *, body: _Body) -> Any:
    if all(axis is None for axis in axes):
        return _primitive.bind(*arrays, body=body), [None] * len(body.jaxpr.out_avals)
    (chunks, shared), (chunk_axes, shared_axes) = (
        _split(x, body.own_inputs) for x in (arrays, axes)
    )
    chunks = [
        x if axis is None else jax.numpy.moveaxis(x, axis, 1)
        for x, axis in zip(chunks, chunk_axes, strict=True)
    ]
    in_axes = [None if axis is None else 0 for axis in chunk_axes], shared_axes
    stacked, sums = chunk_loop(jax.vmap(body.__call__, in_axes), chunks, shared)
    return stacked + sums, [1] * len(stacked) + [0] * len(sums)


_primitive.def_impl(_run)
_primitive.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_primitive, mlir.lower_fun(_run))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batch
