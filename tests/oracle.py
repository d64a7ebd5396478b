"""Attention and its gradients in float64 NumPy. It shares no code with the package."""

from typing import NamedTuple

import numpy as np


class Results(NamedTuple):
    out: object
    lse: object
    d_query: object
    d_key: object
    d_value: object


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
):
    """A dense (B, 1 or N, T, S) mask, straight from the definitions."""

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
    return visible


def attention(query, key, value, d_out, d_lse, visible, scale):
    """Returns the results, the size of their terms, and the largest logit.

    The size is the root of the sum of squares of the terms that make up each element. Times a unit
    roundoff, it is the error that rounding the terms leaves, even where they cancel to nothing.
    """
    key_heads = key.shape[2]
    group = query.shape[2] // key_heads
    query, key, value, d_out = (
        np.asarray(x, np.float64).swapaxes(1, 2) for x in (query, key, value, d_out)
    )
    key, value = key.repeat(group, axis=1), value.repeat(group, axis=1)
    d_lse = np.asarray(d_lse, np.float64).swapaxes(1, 2)[..., None]

    logits = scale * query @ key.mT
    lse = np.logaddexp.reduce(np.where(visible, logits, -np.inf), axis=-1, keepdims=True)
    weights = np.exp(np.where(visible, logits - np.where(np.isfinite(lse), lse, 0), -np.inf))
    d_weights = d_out @ value.mT
    d_logits = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True) + d_lse)

    def as_queries(x):
        return x.swapaxes(1, 2)

    def as_keys(x):
        return x.reshape(len(x), key_heads, group, *x.shape[2:]).sum(2).swapaxes(1, 2)

    results = Results(
        as_queries(weights @ value),
        as_queries(lse[..., 0]),
        as_queries(scale * d_logits @ key),
        as_keys(scale * d_logits.mT @ query),
        as_keys(weights.mT @ d_out),
    )
    squared_d_logits = (scale * weights) ** 2 * (d_out**2 @ value.mT**2 + d_lse**2)
    squared_sizes = Results(
        as_queries(weights**2 @ value**2),
        np.ones_like(results.lse),
        as_queries(squared_d_logits @ key**2),
        as_keys(squared_d_logits.mT @ query**2),
        as_keys(weights.mT**2 @ d_out**2),
    )
    return results, Results(*map(np.sqrt, squared_sizes)), np.abs(logits * visible).max()
