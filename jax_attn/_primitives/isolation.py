"""Keeps NaN and infinity within their own packed sequence, in plain JAX.

Its products span all sequences, and a weight of zero does not stop a NaN. So such numbers are taken
out beforehand, and the results of the sequences that had any are made NaN afterwards.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jax_attn._spec.operands import Arrays, axes, axis_of
from jax_attn._spec.options import Options
from jax_attn._spec.visibility import positions

Formula = Callable[[Arrays, Options], Arrays]


def between_sequences(formula: Formula) -> Formula:
    @functools.wraps(formula)
    def isolated(operands: Arrays, options: Options) -> Arrays:
        if "query_offsets" not in operands:
            return formula(operands, options)
        is_finite = {name: jnp.isfinite(x) for name, x in operands.items() if axis_of(name, "hv")}
        clean = {name: jnp.where(own, operands[name], 0) for name, own in is_finite.items()}
        tokens = [
            functools.reduce(
                jnp.logical_or,
                (~own.all((-2, -1)) for name, own in is_finite.items() if axis_of(name, side)),
            )
            for side in "ts"
        ]
        spread = jnp.vectorize(_over_sequences, signature="(t),(s),(o),(o)->(t),(s)")
        queries, keys = spread(*tokens, operands["query_offsets"], operands["key_offsets"])
        results = formula(operands | clean, options)
        return {name: _spoilt(name, x, queries, keys) for name, x in results.items()}

    return isolated


def _over_sequences(
    queries: Array, keys: Array, query_offsets: Array, key_offsets: Array
) -> tuple[Array, Array]:
    """Marks all tokens of the sequences that have a marked one. Padding is never marked."""
    count = query_offsets.shape[0] + 1  # with the padding at both ends
    of_queries = jnp.searchsorted(query_offsets, positions(queries.shape[0]), side="right")
    of_keys = jnp.searchsorted(key_offsets, positions(keys.shape[0]), side="right")
    marked = jnp.zeros(count, bool).at[of_queries].max(queries).at[of_keys].max(keys)
    marked = marked.at[0].set(False).at[-1].set(False)
    return marked[of_queries], marked[of_keys]


def _spoilt(name: str, result: Array, queries: Array, keys: Array) -> Array:
    """By a factor, so that further derivatives are NaN as well."""
    marked = keys if axis_of(name, "s") else queries
    if (tokens := axis_of(name, "ts")) is None:
        marked = marked.any(-1)
    others = [axis for axis in range(-len(axes(name)), 0) if axis != tokens]
    return result * jnp.where(jnp.expand_dims(marked, others), jnp.nan, 1).astype(result.dtype)
