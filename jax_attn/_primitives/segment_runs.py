"""Segment ids that come in runs are packed sequences, whose tiles begin with each sequence."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._backends import Backend
from jax_attn._spec.operands import Arrays
from jax_attn._spec.options import Options

_IDS = ("query_segments", "key_segments")

# What a packed call does not take, or would count from each sequence's start.
_OBSTACLES = {"mask", "bias", "query_lengths", "key_lengths", "score_origins", "mask_origins"}

# Room for a run costs time whether it is used or not.
_TOKENS_OF_A_RUN, _MOST_RUNS = 512, 256
_LEAST_TOKENS = 8192  # of the whole batch; with fewer, the choice costs more than it gains


def run(
    backend: Backend, call: Callable[[Arrays], Sequence[Array]], operands: Arrays, options: Options
) -> Sequence[Array]:
    """Gives `call` the operands, with offsets for the ids if the device finds that it may."""
    if not backend.gains_from_offsets or not _may_be_packed(operands, options):
        return call(operands)
    query_ids, key_ids = (operands[name] for name in _IDS)
    room = min(query_ids.shape[1] // _TOKENS_OF_A_RUN + 4, _MOST_RUNS)
    offsets, are_runs = jax.vmap(_offsets_of, (0, None))(query_ids, room)
    packed = {name: x for name, x in operands.items() if name not in _IDS}
    packed |= {"query_offsets": offsets, "key_offsets": offsets}
    fits = are_runs.all() & (query_ids == key_ids).all()
    return jax.lax.cond(fits, lambda: call(packed), lambda: call(operands))


def _may_be_packed(operands: Arrays, options: Options) -> bool:
    """All entries choose together, which must change no bit of a reproducible or quantised one."""
    if _IDS[0] not in operands or operands.keys() & _OBSTACLES:
        return False
    if options.reproducible or options.quantize or options.is_part:
        return False
    queries, keys = (operands[name] for name in _IDS)
    return (
        isinstance(queries.size, int)
        and queries.shape == keys.shape
        and queries.size >= _LEAST_TOKENS
    )


def _offsets_of(ids: Array, room: int) -> tuple[Array, Array]:
    """Of so many runs, and whether there are no more and each has an id of its own."""
    numbers = jnp.cumsum(jnp.diff(ids, prepend=ids[:1]) != 0, dtype=jnp.int32)
    offsets = jnp.sum(
        numbers < jnp.arange(room + 1, dtype=jnp.int32)[:, None], axis=1, dtype=jnp.int32
    )
    own = ids.at[offsets[:-1]].get(mode="clip")
    repeats = jnp.tril(own[:, None] == own, -1) & (offsets[:-1] < ids.size)[:, None]
    return offsets, (numbers[-1] < room) & ~repeats.any()
