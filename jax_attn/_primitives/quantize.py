"""Calls in FP8. One that cannot be quantised runs in its own dtype, and says so once."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._backends import warn_once
from jax_attn._backends.native import plan
from jax_attn._spec.operands import Arrays
from jax_attn._spec.options import Options

# Each packed sequence pads its keys to whole tiles. So many may, besides one for so many keys.
_FREE_SEQUENCES, _KEYS_OF_A_SEQUENCE = 32, 512


def unless_refused(options: Options, reason: str | None) -> Options:
    if options.quantize is None or reason is None:
        return options
    warn_once(f"jax_attn is not quantising to FP8, because {reason}")
    return dataclasses.replace(options, quantize=None)


def not_worth_it(operands: Arrays) -> str | None:
    queries, most = operands["query"].shape[1], plan.max_decoding_queries
    if isinstance(queries, int) and queries <= most:
        return f"up to {most} queries take less time than quantising their keys"
    return None


def in_bounded_memory(
    attend: Callable[[Arrays, Options], Arrays], operands: Arrays, options: Options
) -> Arrays:
    """Runs a call in FP8 with scratch that follows its tokens, however many offsets it has.

    Empty sequences are dropped. If too many are left, they are so short that 16 bits are faster.
    """
    names = ("query_offsets", "key_offsets")
    if names[0] not in operands:
        return attend(operands, options)
    room = _FREE_SEQUENCES + operands["key"].shape[-3] // _KEYS_OF_A_SEQUENCE
    excess = operands[names[0]].shape[-1] - 1 - room
    if not isinstance(excess, int) or excess <= 0:
        return attend(operands, options)

    def without_empty(queries: Array, keys: Array) -> tuple[Array, Array, Array]:
        is_used = jnp.diff(queries + keys, prepend=-1) > 0
        (kept,) = jnp.nonzero(is_used, size=room + 1, fill_value=is_used.size - 1)
        return queries[kept], keys[kept], is_used.sum() <= room + 1

    compact = jnp.vectorize(without_empty, signature="(o),(o)->(r),(r),()")
    *offsets, fits = compact(*(operands[name] for name in names))
    return jax.lax.cond(
        fits.all(),
        lambda: attend(operands | dict(zip(names, offsets, strict=True)), options),
        lambda: attend(operands, dataclasses.replace(options, quantize=None)),
    )
