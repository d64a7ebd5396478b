"""Which tokens are live and which keys a query sees, as dense arrays for plain JAX."""

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._spec.operands import Arrays
from jax_attn._spec.options import Options


def positions(length: int) -> Array:
    return jnp.arange(length, dtype=jnp.int32)


def _packed_sequence(offsets: Array, tokens: Array) -> Array:
    """(B, tokens): the index of the offset at which a token's sequence ends."""
    return jax.vmap(lambda own: jnp.searchsorted(own, tokens, side="right"))(offsets)


def live(operands: Arrays, side: str, tokens: Array) -> Array | None:
    """(B, tokens): whether they hold data, for the side "query" or "key". None if all do."""
    if (lengths := operands.get(f"{side}_lengths")) is not None:
        return tokens[None] < lengths[:, None]
    if (offsets := operands.get(f"{side}_offsets")) is not None:
        return (offsets[:, :1] <= tokens[None]) & (tokens[None] < offsets[:, -1:])
    return None


def zero_padding(array: Array, is_live: Array | None) -> Array:
    """Clears the other positions of a (B, T, N, H) array, NaN included."""
    return array if is_live is None else jnp.where(is_live[:, :, None, None], array, 0)


def visible(operands: Arrays, options: Options, rows: Array, keys: int) -> Array:
    """(B or 1, 1, rows, S): all but the mask. `query_segments` is of those rows only."""
    columns = positions(keys)
    distance = (columns[None, :] - rows[:, None])[None]
    conditions = []
    if "query_offsets" in operands:
        query_offsets, key_offsets = operands["query_offsets"], operands["key_offsets"]
        own = _packed_sequence(query_offsets, rows)
        conditions.append(own[:, :, None] == _packed_sequence(key_offsets, columns)[:, None, :])
        to_bottom_right = jnp.take_along_axis(key_offsets - query_offsets, own, 1, mode="clip")
        distance -= to_bottom_right[:, :, None]
    if "query_segments" in operands:
        ids = operands["query_segments"][:, :, None], operands["key_segments"][:, None, :]
        conditions.append(ids[0] == ids[1])
    if (live_rows := live(operands, "query", rows)) is not None:
        conditions.append(live_rows[:, :, None])
    if (live_columns := live(operands, "key", columns)) is not None:
        conditions.append(live_columns[:, None, :])

    edges = (options.lower, options.upper)
    lower, upper = operands["bands"].T[:, :, None, None] if "bands" in operands else edges
    result = (lower <= distance) & (distance <= upper)
    for condition in conditions:
        result &= condition
    return result[:, None]
