"""Bounds on the workspace, in floats, for calls whose sizes are symbolic.

The plan gives the exact size of any other. These only have to be large enough, on every GPU and
for every value of the sizes; tests/plan holds them against the plan.
"""

from typing import Any

from jax.core import max_dim, min_dim

from jax_attn._spec.operands import Shape, ceil_div, packed_sequences
from jax_attn._spec.options import Options

_ALIGNMENT = 16 * 64  # sixteen pieces, which each begin on 256 bytes
_MAX_TILE = 384  # rows that a block holds
_MAX_SELECTED_ROWS = 128
_MAX_SPLIT_ROWS = 233_472  # of partial results; two waves of blocks on the largest GPU


def head_size_bound(size: Any) -> int:
    """The tile that a head is padded to, or more than any GPU kernel takes."""
    return next((x for x in (64, 128, 256, 512, 576) if max_dim(size, x) == x), 2**20)


def attention_floats(operation: str, operands: dict[str, Any], options: Options) -> Any:
    """Of operands that have one batch axis."""
    batch, queries, heads, head_size = operands["query"].shape
    _, keys, key_heads, value_size = operands["value"].shape
    channels = max(head_size_bound(head_size), head_size_bound(value_size))
    sequences = packed_sequences(operands) + 1

    floats = _ALIGNMENT + _tables(operands, queries, keys)
    if operation == "backward":
        # Each query's statistics and sums of dQ, and the sums of dK and dV: of all keys where a
        # group is split, and else of those in a last wave.
        sums = batch * heads * (queries + 16 * sequences) * (channels + 5)
        sums += min_dim(batch * heads, 2**12) * 256 * channels  # whole heads' ragged tiles
        key_rows = batch * key_heads * (keys + 256)
        key_rows = key_rows if heads != key_heads else min_dim(key_rows, _MAX_SPLIT_ROWS)
        return (
            floats + _tables(operands, keys, queries) + sums + key_rows * (head_size + value_size)
        )

    if operation == "tangent":
        return floats

    if options.quantize:
        floats += batch * key_heads * (ceil_div(keys, 128) + sequences) * 72 * channels
    else:  # AMD's kernels repack the values
        floats += batch * key_heads * (keys + 3 * sequences) * channels // 2

    lists = ceil_div(keys, 16) if operands.keys() & {"mask", "query_segments"} else 0
    return (
        floats
        + batch * heads * lists
        + split_floats(operands["query"].shape, keys, key_heads, value_size)
    )


def split_floats(
    query: Shape, keys: Any, key_heads: Any, value_size: Any, sequences: Any = 1
) -> Any:
    """For split-KV: the tables of the decoding jobs or of the requests, and the partial results."""
    batch, queries, heads, _ = query
    tables = batch * (3 * heads * ceil_div(queries, 16) + 5 * (sequences + 2))
    parts = min_dim(batch * heads * (queries + _MAX_TILE) * (keys // 8 + 8), _MAX_SPLIT_ROWS)
    return _ALIGNMENT + tables + (parts + 128 * key_heads) * (value_size + 2)


def selection_floats(
    operation: str, query: Shape, count: Any, key_heads: Any, value_size: Any
) -> Any:
    """For a call of cpp/core/selection.h, whose queries each have a list of `count` keys."""
    lists, _, heads, _ = query
    packed = lists * (count + 1)
    if operation == "forward":
        return packed + split_floats(query, count, key_heads, value_size)
    # P and dS of one task at least, and of as many as fit the launcher's budget.
    task = _MAX_SELECTED_ROWS * (count + 136)
    return _ALIGNMENT + packed + 2 * lists * heads + task + min_dim(lists * key_heads * task, 2**26)


def _tables(operands: dict[str, Any], held: Any, streamed: Any) -> Any:
    """Those of cpp/gpu/work_list.h, with the smallest tiles that any kernel has."""
    mask = operands.get("mask", operands.get("shown_blocks"))
    has_pattern = mask is not None or "query_segments" in operands
    if not has_pattern and "query_offsets" not in operands:
        return 0
    slots, tiles = ceil_div(held, 32) + 1 + packed_sequences(operands), ceil_div(streamed, 16)
    planes = 1 if mask is None else mask.shape[1]
    per_slot = 3 + 2 * ceil_div(tiles, 32) * has_pattern
    return operands["query"].shape[0] * (planes * slots * per_slot + 4 * (slots + 2 * tiles))


def swiglu_floats(activations: Shape) -> Any:
    """In bfloat16. Any quantised format is smaller, but pads its scales to 128 rows."""
    rows, channels = activations
    return (rows + 128) * (channels // 2) + _ALIGNMENT
