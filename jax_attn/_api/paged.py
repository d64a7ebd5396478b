"""Attention to a cache that is kept in pages."""

import dataclasses
import functools
from typing import Any, Literal, NoReturn, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_attn._api import arguments
from jax_attn._api.attention import attend
from jax_attn._spec.conversions import as_array, as_int32, static_flag
from jax_attn._spec.debugging import expecting_infinities
from jax_attn._spec.keywords import with_keywords
from jax_attn._spec.operands import Arrays
from jax_attn._spec.options import Implementation, Options, PagedKeywords

_PAGE_SIZE_MULTIPLE = 16
_MOST_TOKENS = 2**30 - 1024  # kMaxPosition


@overload
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[PagedKeywords],
) -> Array: ...


@overload
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[PagedKeywords],
) -> tuple[Array, Array]: ...


@expecting_infinities()
@with_keywords
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    return_lse: bool = False,
    **keywords: Unpack[PagedKeywords],
) -> Array | tuple[Array, Array]:
    """Causal attention of each sequence's last tokens to its pages of a cache, for inference.

    The queries' own keys and values must already be in the cache. Only keys that some query sees
    are read, so other table entries may hold anything, and other slots NaN. The other options are
    those of `dot_product_attention`.

    Args:
      query: (B, T, N, H).
      key_pages: (P, page size, K, H). The page size is a multiple of 16.
      value_pages: (P, page size, K, Hv).
      page_table: (B, pages of a sequence) integers. Token j of sequence b lies in the page
        `page_table[b, j // page size]`. An id out of range acts as the nearest that exists.
      lengths: (B,) integers, the tokens of each sequence, its queries included.
      query_seq_lengths: (B,) integers. Only so many of a sequence's queries, the first, are its
        last tokens. The others give zeros.
      return_lse: also return the log-sum-exp, (B, T, N), in float32.

    Returns:
      The output, (B, T, N, Hv), and the log-sum-exp if it was asked for.
    """
    query = _of_rank(as_array(query, "query"), "query", "batch", "queries", "heads", "head size")
    keys, values, page_size = _pools(key_pages, value_pages)
    batch, queries = query.shape[:2]
    table = _table(page_table, batch, page_size, keys.shape[1])
    capacity = table.shape[1] * page_size
    key_lengths = jnp.clip(arguments.lengths(lengths, "lengths", batch), 0, capacity)
    live_queries: Any = queries
    if (query_seq_lengths := keywords.get("query_seq_lengths")) is not None:
        given = arguments.lengths(query_seq_lengths, "query_seq_lengths", batch)
        live_queries = jnp.clip(given, 0, queries)

    operands, options = arguments.normalise(
        query,
        keys,
        values,
        is_causal=True,
        key_value_seq_lengths=key_lengths,
        query_offset=key_lengths - live_queries,
        keys_are_pool=True,
        **keywords,
    )
    if "score_scales" in operands:
        raise ValueError("scale must be one number, or one for each entry of the batch, with pages")
    options = dataclasses.replace(options, page_size=page_size)
    out, lse = _attend(operands | {"page_table": table}, options, keywords.get("implementation"))
    return (out, lse.swapaxes(1, 2)) if static_flag(return_lse, "return_lse") else out


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _attend(
    operands: Arrays, options: Options, implementation: Implementation
) -> tuple[Array, Array]:
    return attend(operands, options, implementation)


@_attend.defjvp
def _refuse_derivative(*_: Any) -> NoReturn:
    raise TypeError(
        "paged_attention cannot be differentiated; train with dot_product_attention or "
        "varlen_attention, or put its arguments through jax.lax.stop_gradient"
    )


def _of_rank(array: Array, name: str, *axes: str) -> Array:
    if array.ndim != len(axes):
        raise ValueError(f"{name} must have shape ({', '.join(axes)}), got {array.shape}")
    return array


def _pools(key_pages: ArrayLike, value_pages: ArrayLike) -> tuple[Array, Array, int]:
    """As keys and values of one long sequence, which the whole batch shares."""
    keys, values = (
        _of_rank(as_array(x, name), name, "pages", "page size", "key heads", "head size")
        for name, x in (("key_pages", key_pages), ("value_pages", value_pages))
    )
    if values.shape[:3] != keys.shape[:3]:
        raise ValueError(
            f"value_pages must begin with the axes of key_pages, {keys.shape[:3]}, "
            f"got {values.shape}"
        )
    page_size = keys.shape[1]
    if not isinstance(page_size, int) or page_size == 0 or page_size % _PAGE_SIZE_MULTIPLE != 0:
        raise ValueError(
            f"the page size, axis 1 of key_pages, must be a positive multiple of "
            f"{_PAGE_SIZE_MULTIPLE}, got {page_size}"
        )
    _check_tokens(keys.shape[0] * page_size, "key_pages")
    return jax.lax.collapse(keys, 0, 2)[None], jax.lax.collapse(values, 0, 2)[None], page_size


def _table(page_table: ArrayLike, batch: int, page_size: int, pool_tokens: int) -> Array:
    table = as_int32(page_table, "page_table")
    if table.ndim != 2 or table.shape[0] != batch:
        raise ValueError(f"page_table must have shape ({batch}, pages), got {table.shape}")
    _check_tokens(table.shape[1] * page_size, "a row of page_table")
    return table[:, :0] if pool_tokens == 0 else table


def _check_tokens(tokens: Any, name: str) -> None:
    if isinstance(tokens, int) and tokens > _MOST_TOKENS:
        raise ValueError(f"{name} may hold {_MOST_TOKENS} tokens, got {tokens}")
