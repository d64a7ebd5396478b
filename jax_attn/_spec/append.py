"""Writes new tokens to their pages, in plain JAX."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._spec import blocks, cache
from jax_attn._spec.operands import Arrays, over_outer_batch_axes
from jax_attn._spec.visibility import positions


class AppendOptions(NamedTuple):
    computes_scales: bool  # or else they are fixed


def result_names(options: AppendOptions) -> tuple[str, ...]:
    return ("key_pools", "key_scales")[: 1 + options.computes_scales]


@over_outer_batch_axes("key_pools")
def append(operands: Arrays, options: AppendOptions) -> Arrays:
    """The pages go by the names of the keys', whichever they hold."""
    pools, rows = operands["key_pools"], operands["new"]
    pool = positions(pools.shape[0])[:, None]
    tables, lengths, offsets = (
        jnp.broadcast_to(operands[name], (pools.shape[0], *operands[name].shape[1:]))
        for name in ("page_tables", "cache_lengths", "query_offsets")
    )
    page, slot, exists = jax.vmap(_places, (0, 0, 0, None, None))(
        tables,
        lengths,
        offsets,
        positions(rows.shape[1]),
        cache.page_size_of(pools),
    )
    exists &= (page >= 0) & (page < pools.shape[1])

    def written(array: Array, new: Array) -> Array:
        _, *within_pool = cache.index_of(array, pool, page, slot)
        return array.at[jnp.where(exists, pool, array.shape[0]), *within_pool].set(new, mode="drop")

    format = cache.format_of(pools)
    if not format:
        return {"key_pools": written(pools, rows)}
    scales = operands["key_scales"]
    if not options.computes_scales:
        fixed = scales.at[cache.index_of(scales, pool, page, slot)].get(mode="clip")
        return {"key_pools": written(pools, cache.in_8_bits(rows, fixed, format))}
    if format == "nvfp4":
        values, own = cache.quantise(rows, format)
    else:
        largest = blocks.largest_magnitude(rows.astype(jnp.float32))
        largest = largest.max(-2, keepdims=True) if scales.shape[-3] == 1 else largest
        own = cache.row_scales(largest, format).clip(float(jnp.finfo(scales.dtype).tiny))
        own = jax.lax.optimization_barrier(own.astype(scales.dtype))
        values = cache.in_8_bits(rows, own, format)
    return {"key_pools": written(pools, values), "key_scales": written(scales, own)}


def _places(
    table: Array, lengths: Array, offsets: Array, tokens: Array, page_size: int
) -> tuple[Array, Array, Array]:
    """Each token's page and slot, and whether it has a place in the table."""
    sequence = (jnp.searchsorted(offsets, tokens, side="right") - 1).clip(0, lengths.shape[0] - 1)
    position = lengths[sequence].clip(0) - (offsets[sequence + 1] - tokens)
    exists = (offsets[0] <= tokens) & (tokens < offsets[-1])
    exists &= (position >= 0) & (position < table.shape[1] * page_size)
    return table.at[sequence, position // page_size].get(mode="clip"), position % page_size, exists
