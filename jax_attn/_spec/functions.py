"""A user's score and mask functions among a call's operands, in plain JAX.

Each has a `kind`, "score" or "mask", which begins the names of its operands: its captures, and its
shifts, which are the positions of each entry's query 0.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._spec.operands import Arrays, Shape, captures_among, ceil_div
from jax_attn._spec.program import Indices, Program

SUMMARY_BLOCK = 64  # queries and keys
_CHUNK_SCORES = 2**26  # that are summarised at once


@dataclasses.dataclass(frozen=True, eq=False)
class Uncompiled:
    """In the place of a Program, for a function that cannot become one. It takes plain JAX."""

    jaxpr: Any  # of the captures, the score and the indices
    reason: str
    shapes: tuple[Shape, ...]  # that the captures had before they were flattened

    def reads(self, input_name: str) -> bool:
        variable = self.jaxpr.invars[Indices._fields.index(input_name) - len(Indices._fields)]
        users = [self.jaxpr.outvars, *(equation.invars for equation in self.jaxpr.eqns)]
        return any(x is variable for variables in users for x in variables)

    def mask(self, indices: Indices, captures: Sequence[Array]) -> Array:
        return self.logits(jnp.zeros([1] * indices.key.ndim, jnp.float32), indices, captures)

    def logits(
        self, scores: Array, indices: Indices, captures: Sequence[Array], is_seen: Any = None
    ) -> Array:
        def on_scalars(*arguments: Array) -> Array:
            arrays = map(jnp.reshape, arguments, self.shapes)
            return jax.core.eval_jaxpr(self.jaxpr, [], *arrays, *arguments[len(captures) :])[0]

        rank = scores.ndim
        aligned = [jnp.expand_dims(x, range(x.ndim - 1, rank)) for x in captures]
        result = _over_axes(on_scalars, rank, *aligned, scores, *indices)
        return result if is_seen is None else jnp.broadcast_to(result, scores.shape)


Function = Program | Uncompiled


def _over_axes(function: Callable[..., Array], count: int, *arrays: Array) -> Array:
    """Maps over the first axes. An array whose size along one is 1 is shared."""
    if count == 0:
        return function(*arrays)
    inner = functools.partial(_over_axes, function, count - 1)
    axes = [None if x.shape[0] == 1 else 0 for x in arrays]
    given = [x[0] if axis is None else x for x, axis in zip(arrays, axes, strict=True)]
    return jax.vmap(inner, axes)(*given) if 0 in axes else inner(*given)[None]


def captures(operands: Arrays, kind: str) -> list[Array]:
    return [operands[name] for name in captures_among(operands, kind)]


class Sequences(NamedTuple):
    """For each of some tokens of a packed or ragged batch, about the sequence that it is in."""

    number: Array
    first_query: Array  # among the entry's
    first_key: Array
    shift: Array  # its queries are its last tokens

    @classmethod
    def of(cls, operands: Arrays, tokens: Array, key_offsets: Array) -> "Sequences":
        def of_entry(query_offsets: Array, key_offsets: Array) -> tuple[Array, ...]:
            end = jnp.searchsorted(query_offsets, tokens, side="right", method="scan_unrolled")
            end = end.astype(jnp.int32).clip(1, query_offsets.shape[0] - 1)
            first_query, first_key = query_offsets[end - 1], key_offsets[end - 1]
            shift = (key_offsets[end] - first_key) - (query_offsets[end] - first_query)
            return end - 1, first_query, first_key, shift

        for_entries = jnp.vectorize(of_entry, signature="(o),(o)->(t),(t),(t),(t)")
        return cls(*for_entries(operands["query_offsets"], key_offsets))


def indices(operands: Arrays, kind: str, rows: Array, columns: Array) -> Indices:
    """For (batch axes, heads, rows, columns), of those queries and keys of the operands."""
    head = operands["head_indices"][..., None, None]
    leading = [None] * (head.ndim - 2)
    query, key = rows[*leading, :, None], columns[*leading, None, :]
    if "query_offsets" in operands:
        own = Sequences.of(operands, rows, operands["key_offsets"])
        batch, first_query, first_key, shift = (x[..., None, :, None] for x in own)
        return Indices(batch, head, query - first_query + shift, key - first_key)

    def per_entry(name: str) -> Array:
        return operands[name][..., None, None, None]

    if "key_shifts" in operands:
        key += per_entry("key_shifts")
    return Indices(per_entry("batch_indices"), head, query + per_entry(f"{kind}_shifts"), key)


def mask_of(function: Function, operands: Arrays, rows: Array, columns: Array) -> Array:
    """Along the batch and the heads it is whole only if it depends on them."""
    own = indices(operands, "mask", rows, columns)
    mask = function.mask(own, captures(operands, "mask"))
    planes = mask.shape[:-2] or (1,) * (own.key.ndim - 2)
    return jnp.broadcast_to(mask, (*planes, *rows.shape, *columns.shape))


def planes_of(function: Function, operands: Any) -> Any:
    """How many different T x S masks the function gives. It takes operands or their types."""
    one = jax.ShapeDtypeStruct((1,), jnp.int32)
    return jax.eval_shape(functools.partial(mask_of, function), operands, one, one).size


def summary(function: Function, operands: Arrays, queries: Any, keys: Any) -> Arrays:
    """Which blocks show any score and which show all, from some rows of blocks at a time."""
    size = SUMMARY_BLOCK
    row_blocks, key_blocks = ceil_div(queries, size), ceil_div(keys, size)
    row_scores = planes_of(function, operands) * size * keys
    at_once = 1
    if isinstance(row_scores, int) and isinstance(row_blocks, int):
        at_once = min(max(_CHUNK_SCORES // max(row_scores, 1), 1), max(row_blocks, 1))

    def positions(first: Any, blocks: Any, length: Any) -> Array:
        """A ragged block repeats its last position."""
        return jnp.minimum(first + jnp.arange(blocks * size, dtype=jnp.int32), length - 1)

    def of_chunk(index: Array) -> Array:
        rows = positions(index * (at_once * size), at_once, queries)
        mask = mask_of(function, operands, rows, positions(0, key_blocks, keys))
        occurs = jnp.where(mask, jnp.uint8(1), jnp.uint8(2))
        occurs = occurs.reshape(*mask.shape[:-2], at_once, size, key_blocks, size)
        return jax.lax.reduce_or(occurs, (mask.ndim - 1, mask.ndim + 1))

    count = ceil_div(row_blocks, at_once)
    chunks = jnp.moveaxis(jax.lax.map(of_chunk, jnp.arange(count, dtype=jnp.int32)), 0, -3)
    occurs = chunks.reshape(*chunks.shape[:-3], count * at_once, key_blocks)[..., :row_blocks, :]
    return {"shown_blocks": occurs != 2, "full_blocks": occurs == 1}


def expand_blocks(blocks: Array, shape: tuple[int, int], rows: Array, columns: Array) -> Array:
    """(batch axes, heads, rows, columns) of a mask that is made of whole blocks."""
    of_rows = jnp.take(blocks, rows // shape[0], -2, mode="clip")
    return jnp.take(of_rows, columns // shape[1], -1, mode="clip")
