"""The kernels' mathematics in plain JAX."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn import _dropout
from jax_attn._conversions import wide_dtype
from jax_attn._options import Options
from jax_attn._visibility import Arrays, live, positions, visible, zero_padding

# How many logits `chunked_attention` holds at once, unless the smallest chunk has more.
_CHUNK_LOGITS = 2**24
_SMALLEST_CHUNK = 64

# The axis of queries, in the operands that have one.
_QUERY_AXES = {"query": 1, "query_segments": 1, "query_words": 2, "bias": 2, "mask": 2}


def attention(operands: Arrays, options: Options, rows: Array | None = None) -> tuple[Array, Array]:
    """Returns the output, (B, T, N, Hv), and the log-sum-exp, (B, N, T).

    If the operands hold only some of the queries, `rows` gives their positions.
    """
    query, value = operands["query"], operands["value"]
    batch, queries, heads, head_size = query.shape
    _, keys, key_heads, value_head_size = value.shape
    groups = (key_heads, heads // key_heads)
    rows = positions(queries) if rows is None else rows
    live_queries, live_keys = live(operands, "query", rows), live(operands, "key", positions(keys))
    multiply = functools.partial(
        jnp.einsum, precision=options.precision, preferred_element_type=wide_dtype(query)
    )

    scores = multiply(
        "btkgh,bskh->bkgts",
        zero_padding(query, live_queries).reshape(batch, queries, *groups, head_size),
        zero_padding(operands["key"], live_keys),
    ).reshape(batch, heads, queries, keys)
    weights, lse = _weights(_logits(scores, operands, options, rows), operands, options)
    out = multiply(
        "bkgts,bskh->btkgh",
        weights.astype(value.dtype).reshape(batch, *groups, queries, keys),
        zero_padding(value, live_keys),
    ).reshape(batch, queries, heads, value_head_size)
    return zero_padding(out, live_queries).astype(query.dtype), lse


def _logits(scores: Array, operands: Arrays, options: Options, rows: Array) -> Array:
    batch, _, _, keys = scores.shape
    if (scales := operands.get("scales")) is None:
        logits = scores * options.scale
    else:
        scales = scales[:, None, None, None] if scales.ndim == 1 else scales
        logits = scores * scales.astype(scores.dtype)
    if options.soft_cap is not None:
        logits = options.soft_cap * jnp.tanh(logits / options.soft_cap)
    if "bias" in operands:
        logits += _for_each_entry(operands["bias"].astype(scores.dtype), batch)
    is_seen = visible(operands, options, rows, keys)
    if "mask" in operands:
        is_seen &= _for_each_entry(operands["mask"], batch)
    return jnp.where(is_seen, logits, -jnp.inf)


def _for_each_entry(array: Array, batch: int) -> Array:
    """After `vmap`, neighbouring entries of the batch may share one of a bias or a mask."""
    own = array.shape[0]
    return array if own in (1, batch) else jnp.repeat(array, batch // own, axis=0)


def _weights(logits: Array, operands: Arrays, options: Options) -> tuple[Array, Array]:
    if "sinks" in operands:
        sinks = operands["sinks"].astype(logits.dtype)[:, :, None, None]
        sinks = jnp.broadcast_to(sinks, (*logits.shape[:3], 1))
        weights, lse = _softmax(jnp.concatenate([logits, sinks], axis=-1))
        weights = weights[..., :-1]
    else:
        weights, lse = _softmax(logits)
    if rate := options.dropout_rate:
        kept = _dropout.kept(rate, operands["query_words"], operands["key_words"])
        weights = jnp.where(kept, weights * _dropout.gain(rate), 0)
    return weights, lse


@jax.custom_jvp
def _softmax(logits: Array) -> tuple[Array, Array]:
    """Weights and log-sum-exp; zeros and -inf, with zero gradients, for a row that is all -inf."""
    maximum = jnp.max(logits, axis=-1, keepdims=True, initial=-jnp.inf)
    empty = maximum == -jnp.inf
    exponentials = jnp.exp(logits - jnp.where(empty, 0, maximum))
    total = jnp.where(empty, 1, exponentials.sum(axis=-1, keepdims=True))
    return exponentials / total, (maximum + jnp.log(total))[..., 0]


@_softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> Any:
    # Left to itself, JAX differentiates the division into a broadcast product, a sum and a
    # negation, which XLA's CPU back end in JAX 0.10.2 compiles to wrong numbers.
    weights, lse = _softmax(*primals)
    mean = jnp.einsum("...s,...s->...", weights, tangents[0], precision="highest")
    return (weights, lse), (
        weights * (tangents[0] - mean[..., None]),
        jnp.where(lse == -jnp.inf, 0, mean),
    )


def chunked_attention(operands: Arrays, options: Options) -> tuple[Array, Array]:
    """`attention`, some queries at a time. Memory is linear in T and S, in derivatives too."""
    batch, queries, heads, _ = operands["query"].shape
    keys = operands["key"].shape[1]
    if not all(isinstance(size, int) for size in (batch, queries, heads, keys)):
        return attention(operands, options)
    size = max(_CHUNK_LOGITS // (batch * heads * keys), _SMALLEST_CHUNK)
    if queries <= size:
        return attention(operands, options)

    count = -(-queries // size)
    chunks, shared = {}, {}
    for name, x in operands.items():
        if name in _QUERY_AXES and x.shape[_QUERY_AXES[name]] > 1:
            chunks[name] = _split(x, _QUERY_AXES[name], count, size)
        else:
            # The loop sums its gradient over the chunks, which 16 bits would do badly.
            shared[name] = x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x

    @jax.checkpoint
    def attend(chunk_and_rows: tuple[Arrays, Array]) -> Any:
        chunk, rows = chunk_and_rows
        narrow = {name: x.astype(operands[name].dtype) for name, x in shared.items()}
        return attention(narrow | chunk, options, rows)

    out, lse = jax.lax.map(attend, (chunks, positions(count * size).reshape(count, size)))
    out = jnp.moveaxis(out, 0, 1).reshape(batch, count * size, heads, -1)
    lse = jnp.moveaxis(lse, 0, 2).reshape(batch, heads, count * size)
    return out[:, :queries], lse[:, :, :queries]


def _split(array: Array, axis: int, count: int, size: int) -> Array:
    padding = [(0, count * size - array.shape[axis] if i == axis else 0) for i in range(array.ndim)]
    shape = (*array.shape[:axis], count, size, *array.shape[axis + 1 :])
    return jnp.moveaxis(jnp.pad(array, padding).reshape(shape), axis, 0)
