"""Dropout's pattern, which is a function of the key and of a weight's four indices alone.

Threefry gives each query of each head, and each key, a random odd word. A weight stays if the
product of its two words, modulo 2^32, exceeds a threshold. The words are ordinary arrays, so they
follow their tokens through `vmap` and any sharding, and every back end sees the same ones.
"""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def checked_rate(rate: Any) -> float:
    if isinstance(rate, jax.core.Tracer):
        raise TypeError("dropout_rate must be a Python number, got a traced value; make it static")
    if not isinstance(rate, numbers.Real) and getattr(rate, "shape", None) != ():
        raise TypeError(f"dropout_rate must be a number, got {rate!r}")
    if not 0 <= float(rate) <= 1:
        raise ValueError(f"dropout_rate must be from 0 to 1, got {rate}")
    return float(rate)


def threshold(rate: float) -> np.uint32:
    return np.uint32(min(round(rate * 2**32), 2**32 - 1))


def gain(rate: float) -> float:
    """Of the weights that stay, so that their expectation does not change."""
    return 1 / (1 - rate) if rate < 1 else 0.0


def draw_words(
    rng: Any,
    logits_shape: tuple[int, ...],
    *,
    broadcast: bool,
    positions: tuple[Array, Array] | None = None,
) -> dict[str, Array]:
    """The words of all queries and keys, or of those at the given positions."""
    batch, heads, queries, keys = logits_shape
    rows, columns = positions or (jnp.arange(queries), jnp.arange(keys))
    for_queries, for_keys = jax.random.split(_as_threefry_key(rng))
    planes = (1, 1) if broadcast else (batch, heads)
    first_rows = jnp.arange(planes[0] * planes[1], dtype=jnp.uint32) * jnp.uint32(queries)
    query_words = _words(
        for_queries, first_rows.reshape(*planes, 1) + rows.astype(jnp.uint32)[None, None]
    )
    return {
        "query_words": jnp.broadcast_to(query_words, (planes[0], heads, rows.shape[0])),
        "key_words": _words(for_keys, columns.astype(jnp.uint32))[None],
    }


def _words(key: Array, indices: Array) -> Array:
    """What `jax.random.bits` has at those places, without drawing the others."""

    def word(index: Array) -> Array:
        halves = jax.random.key_data(jax.random.fold_in(key, index))
        return (halves[0] ^ halves[1]) | np.uint32(1)

    return jax.vmap(word)(indices.ravel()).reshape(indices.shape)


def kept(rate: float, query_words: Array, key_words: Array) -> Array:
    """(B, N, T, S)."""
    return query_words[..., None] * key_words[:, None, None, :] > threshold(rate)


def _as_threefry_key(rng: Any) -> Array:
    """JAX's other generators give other bits on other devices."""
    if rng is None:
        raise ValueError("dropout_rng must be a JAX key when dropout_rate is above 0, got None")
    try:
        words = jax.random.key_data(rng)
    except (TypeError, ValueError) as error:
        raise TypeError(f"dropout_rng must be a JAX key: {error}") from None
    if words.ndim != 1:
        raise ValueError(f"dropout_rng must be a single key, got {words.shape[:-1]} of them")
    key = jax.random.wrap_key_data(jnp.resize(words, (2,)), impl="threefry2x32")
    for index in range(2, len(words)):
        key = jax.random.fold_in(key, words[index])
    return key
