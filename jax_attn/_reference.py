"""The kernels' mathematics in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._conversions import wide_dtype
from jax_attn._options import Options

# How many logits `chunked_attention` holds at once, unless the smallest chunk has more.
_CHUNK_LOGITS = 2**24
_SMALLEST_CHUNK = 64


def zero_padding(array: Array, lengths: Array | None, first: Array | int = 0) -> Array:
    """Clears the positions of a (B, T, N, H) array past its lengths, NaN included."""
    if lengths is None:
        return array
    live = first + jnp.arange(array.shape[1], dtype=jnp.int32)[None] < lengths[:, None]
    return jnp.where(live[:, :, None, None], array, 0)


def attention(
    options: Options,
    query: Array,
    key: Array,
    value: Array,
    *,
    scales: Array | None = None,
    query_lengths: Array | None = None,
    key_lengths: Array | None = None,
    bands: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    first_query: Array | int = 0,
) -> tuple[Array, Array]:
    """Returns the output, (B, T, N, Hv), and the log-sum-exp, (B, N, T)."""
    batch, queries, heads, head_size = query.shape
    _, keys, key_heads, value_head_size = value.shape
    groups = (key_heads, heads // key_heads)
    wide = wide_dtype(query)

    logits = jnp.einsum(
        "btkgh,bskh->bkgts",
        zero_padding(query, query_lengths, first_query).reshape(batch, queries, *groups, head_size),
        zero_padding(key, key_lengths),
        preferred_element_type=wide,
    ).reshape(batch, heads, queries, keys)
    logits *= options.scale if scales is None else _as_logit_scale(scales).astype(wide)
    if bias is not None:
        logits += bias.astype(wide)

    rows = (first_query + jnp.arange(queries, dtype=jnp.int32))[None, None, :, None]
    columns = jnp.arange(keys, dtype=jnp.int32)[None, None, None, :]
    lower, upper = (options.lower, options.upper) if bands is None else map(_per_sequence, bands.T)
    visible = (lower <= columns - rows) & (columns - rows <= upper)
    if query_lengths is not None:
        visible &= rows < _per_sequence(query_lengths)
    if key_lengths is not None:
        visible &= columns < _per_sequence(key_lengths)
    if mask is not None:
        visible &= mask

    weights, lse = _softmax(jnp.where(visible, logits, -jnp.inf))
    out = jnp.einsum(
        "bkgts,bskh->btkgh",
        weights.astype(value.dtype).reshape(batch, *groups, queries, keys),
        zero_padding(value, key_lengths),
        preferred_element_type=wide,
    ).reshape(batch, queries, heads, value_head_size)
    return zero_padding(out, query_lengths, first_query).astype(query.dtype), lse


def _per_sequence(values: Array) -> Array:
    return values[:, None, None, None]


def _as_logit_scale(scales: Array) -> Array:
    return _per_sequence(scales) if scales.ndim == 1 else scales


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


def chunked_attention(
    options: Options, query: Array, key: Array, value: Array, **per_sequence: Array
) -> tuple[Array, Array]:
    """`attention`, some queries at a time. Memory is linear in T and S, in derivatives too."""
    batch, queries, heads, head_size = query.shape
    if not all(isinstance(size, int) for size in query.shape + key.shape):
        return attention(options, query, key, value, **per_sequence)
    size = max(_CHUNK_LOGITS // (batch * heads * key.shape[1]), _SMALLEST_CHUNK)
    if queries <= size:
        return attention(options, query, key, value, **per_sequence)

    count = -(-queries // size)
    padded = jnp.pad(query, ((0, 0), (0, count * size - queries), (0, 0), (0, 0)))
    chunks = jnp.moveaxis(padded.reshape(batch, count, size, heads, head_size), 1, 0)
    # The loop sums their gradients over the chunks, which 16 bits would do badly.
    wide_key, wide_value = key.astype(jnp.float32), value.astype(jnp.float32)

    @jax.checkpoint
    def attend(chunk_and_start: tuple[Array, Array]) -> Any:
        chunk, start = chunk_and_start
        key, value = wide_key.astype(chunk.dtype), wide_value.astype(chunk.dtype)
        return attention(options, chunk, key, value, first_query=start, **per_sequence)

    out, lse = jax.lax.map(attend, (chunks, size * jnp.arange(count, dtype=jnp.int32)))
    out = jnp.moveaxis(out, 0, 1).reshape(batch, count * size, heads, -1)
    lse = jnp.moveaxis(lse, 0, 2).reshape(batch, heads, count * size)
    return out[:, :queries], lse[:, :, :queries]
