"""Attention and its gradients in float64 NumPy. It shares no code with the package."""

import itertools
from typing import NamedTuple

import jax
import numpy as np


class Results(NamedTuple):
    out: object
    lse: object
    d_query: object = None
    d_key: object = None
    d_value: object = None
    d_bias: object = None
    d_sinks: object = None
    d_captures: object = None  # flattened, one after the other


class Logits(NamedTuple):
    """All that makes logits and weights of the scores, as dense arrays."""

    visible: object
    scale: float
    soft_cap: object = None
    bias: object = None
    sinks: object = None
    dropout: object = None  # each weight's factor
    score_mod: object = None  # a jax.tree_util.Partial, whose arguments are differentiated
    indices: object = None  # that it gets


def visible_pairs(
    batch,
    queries,
    keys,
    *,
    is_causal=False,
    local_window_size=None,
    query_offset=0,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    mask=True,
    segment_ids=None,
    cu_seqlens_q=None,
    cu_seqlens_k=None,
):
    """A dense (B, 1 or N, T, S) mask, straight from the definitions."""
    if cu_seqlens_q is not None:
        band = {"is_causal": is_causal, "local_window_size": local_window_size}
        key_offsets = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
        return mask & _packed_pairs(
            extents(cu_seqlens_q, queries), extents(key_offsets, keys), queries, keys, band
        )

    def per_sequence(values):
        return np.broadcast_to(np.asarray(values, np.int64), (batch,))[:, None, None, None]

    row, column = np.arange(queries)[:, None], np.arange(keys)
    position = per_sequence(query_offset) + row
    visible = np.ones((batch, 1, queries, keys), bool) & mask
    if is_causal:
        visible &= column <= position
    if local_window_size is not None:
        left, right = np.broadcast_to(np.asarray(local_window_size, np.int64), 2)
        visible &= (position - left <= column) & (column <= position + right)
    if query_seq_lengths is not None:
        visible &= row < per_sequence(query_seq_lengths)
    if key_value_seq_lengths is not None:
        visible &= column < per_sequence(key_value_seq_lengths)
    if segment_ids is not None:
        rows, columns = segment_ids if isinstance(segment_ids, tuple) else (segment_ids,) * 2
        visible &= rows[:, None, :, None] == columns[:, None, None, :]
    return visible


def indices_of(shape, *, query_offset=0, cu_seqlens_q=None, cu_seqlens_k=None):
    """The b, h, i and j that a function gets, as arrays that broadcast to `shape`."""
    b, h, i, j = np.ogrid[*map(slice, shape)]
    i = i + np.reshape(query_offset, (-1, 1, 1, 1))
    if cu_seqlens_q is not None:
        b, j = np.zeros_like(i), j.copy()
        key_extents = extents(cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k, shape[3])
        for number, (rows, columns) in enumerate(
            zip(extents(cu_seqlens_q, shape[2]), key_extents, strict=True)
        ):
            b[:, :, rows] = number
            i[:, :, rows] += columns.stop - columns.start - rows.stop
            j[..., columns] -= columns.start
    return tuple(x.astype(np.int32) for x in (b, h, i, j))


def on_grid(function, *arrays):
    """A function of scalars, for every element."""
    function = (
        jax.tree.map(jax.numpy.asarray, function)
        if isinstance(function, jax.tree_util.Partial)
        else function
    )
    arrays = jax.numpy.broadcast_arrays(*arrays)
    return jax.vmap(lambda *own: function(*own))(*(x.ravel() for x in arrays)).reshape(
        arrays[0].shape
    )


def flattened(gradients):
    return jax.numpy.concatenate(
        [jax.numpy.zeros(0, "float32"), *(x.ravel() for x in jax.tree.leaves(gradients))]
    )


def _modified(logits, rules):
    """By JAX in float64: the new logits, their slopes, and what pulls back to the captures."""
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        function = jax.tree.map(lambda x: np.asarray(x, np.float64), rules.score_mod)
        results, pull_back = jax.vjp(
            lambda f, x: on_grid(f, x, *rules.indices).astype("float64"), function, logits
        )
        slopes = pull_back(np.ones_like(logits))[1]

    def to_captures(d_logits):
        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            return np.asarray(flattened(pull_back(d_logits)[0]))

    return np.asarray(results), np.asarray(slopes), to_captures


def extents(offsets, tokens):
    ordered = np.maximum.accumulate(np.clip(offsets, 0, tokens))
    return [slice(*ends) for ends in itertools.pairwise(ordered.tolist())]


def _packed_pairs(query_extents, key_extents, queries, keys, band):
    visible = np.zeros((1, 1, queries, keys), bool)
    for rows, columns in zip(query_extents, key_extents, strict=True):
        height, width = rows.stop - rows.start, columns.stop - columns.start
        visible[..., rows, columns] = visible_pairs(
            1, height, width, query_offset=width - height, **band
        )
    return visible


def dropout_factors(shape, *, dropout_rate, dropout_rng, broadcast_dropout=False):
    """The pattern as docs/usage.md defines it."""
    *_, queries, keys = shape
    rows, columns = (
        np.asarray(jax.random.bits(key, size, "uint32")).astype(np.uint64) | 1
        for key, size in zip(
            jax.random.split(dropout_rng),
            ((queries,) if broadcast_dropout else shape[:3], (keys,)),
            strict=True,
        )
    )
    kept = rows[..., None] * columns % 2**32 > round(dropout_rate * 2**32)
    return np.broadcast_to(kept / (1 - dropout_rate), shape)


def sum_to_shape(x, shape):
    full = (1,) * (x.ndim - len(shape)) + shape
    return x.sum(tuple(axis for axis, size in enumerate(full) if size == 1)).reshape(shape)


def attention(query, key, value, d_out, d_lse, rules):
    """Returns the results, the size of their terms, and the largest logit.

    The size is the root of the sum of squares of the terms that make up each element. Times a unit
    roundoff, it is the error that rounding the terms leaves, even where they cancel to nothing.
    Without cotangents there are no gradients.
    """
    batch, queries, heads, _ = query.shape
    key_heads = key.shape[2]

    def heads_first(x):
        return np.asarray(x, np.float64).swapaxes(1, 2)

    # The queries of a group's heads are the rows of one matrix, so that no key is repeated.
    def by_groups(x):
        return x.reshape(batch, key_heads, heads // key_heads * queries, x.shape[-1])

    def product(of_queries, of_keys):
        return (by_groups(of_queries) @ of_keys).reshape(batch, heads, queries, of_keys.shape[-1])

    query, key, value = map(heads_first, (query, key, value))
    logits, slope = product(rules.scale * query, key.mT), rules.scale
    if rules.soft_cap is not None:
        tanh = np.tanh(logits / rules.soft_cap)
        logits, slope = rules.soft_cap * tanh, slope * (1 - tanh**2)
    if rules.bias is not None:
        logits = logits + rules.bias.astype(np.float64)
    inner_slope = 1
    if rules.score_mod is not None:
        logits, inner_slope, to_captures = _modified(logits, rules)
    largest_logit = np.abs(np.where(rules.visible, logits, 0)).max()
    logits = np.where(rules.visible, logits, -np.inf)
    sinks = -np.inf if rules.sinks is None else rules.sinks.astype(np.float64)[:, None, None]
    lse = np.logaddexp(np.logaddexp.reduce(logits, axis=-1, keepdims=True), sinks)
    weights, sink_weights = (
        np.exp(x - np.where(np.isfinite(lse), lse, 0)) for x in (logits, sinks)
    )

    dropout = 1 if rules.dropout is None else rules.dropout
    kept = weights * dropout
    forward = product(kept, value), lse[..., 0]
    squared_forward = product(kept**2, value**2), np.ones_like(lse[..., 0])
    if d_out is None:
        results, squared_sizes = (Results(*map(heads_first, x)) for x in (forward, squared_forward))
        return results, jax.tree.map(np.sqrt, squared_sizes), largest_logit

    d_out, d_lse = heads_first(d_out), heads_first(d_lse)[..., None]
    d_weights = dropout * product(d_out, value.mT)
    delta = (weights * d_weights).sum(-1, keepdims=True) - d_lse
    d_logits = weights * (d_weights - delta)

    def as_results(forward, d_scores, weights, query, key, d_out, d_bias, d_sinks):
        d_key = by_groups(d_scores).mT @ by_groups(query)
        d_value = by_groups(weights).mT @ by_groups(d_out)
        return Results(
            *(x.swapaxes(1, 2) for x in (*forward, product(d_scores, key), d_key, d_value)),
            None if rules.bias is None else sum_to_shape(d_bias, rules.bias.shape),
            None if rules.sinks is None else d_sinks.sum((0, 2, 3)),
        )

    results = as_results(
        *(forward, slope * inner_slope * d_logits, kept, query, key, d_out),
        *(inner_slope * d_logits, -sink_weights * delta),
    )
    squared_d_weights = dropout**2 * product(d_out**2, value.mT**2)
    squared_d_logits = weights**2 * (squared_d_weights + d_lse**2)
    squared_d_scores = (slope * inner_slope) ** 2 * squared_d_logits
    squared_delta = (weights**2 * squared_d_weights).sum(-1, keepdims=True) + d_lse**2
    squared_sizes = as_results(
        *(squared_forward, squared_d_scores, kept**2, query**2, key**2, d_out**2),
        *(inner_slope**2 * squared_d_logits, sink_weights**2 * squared_delta),
    )
    if rules.score_mod is not None:
        # With random signs on the terms, a sum's square is on average the sum of their squares.
        signs = np.random.default_rng(0).choice([-1, 1], (4, *logits.shape))
        sums = [to_captures(x * np.sqrt(squared_d_logits)) for x in signs]
        results = results._replace(d_captures=to_captures(d_logits))
        squared_sizes = squared_sizes._replace(d_captures=np.mean(np.square(sums), 0))
    return results, jax.tree.map(np.sqrt, squared_sizes), largest_logit
