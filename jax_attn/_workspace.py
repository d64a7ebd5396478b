"""The scratch memory of the CUDA kernels, in floats and from shapes alone.

It covers every kernel family, as a program may run on another GPU than it was lowered for. A
launcher plans within what it is given.
"""

from jax_attn._operands import Arrays
from jax_attn._options import Options

HEAD_SIZE_BUCKETS = (64, 128, 256)

_FEATURES = {"mask", "query_segments", "bias", "query_words"}
_ALIGNMENT = 64  # of every piece
_COUNTER_AND_ALIGNMENT = 4 * _ALIGNMENT
_STATISTICS_PER_QUERY = 2


def ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor)


def cuda_floats(operation: str, operands: Arrays, options: Options) -> int:
    floats = _COUNTER_AND_ALIGNMENT + _tables(operands, "query", "key")
    if operation == "forward":
        return floats
    floats += _tables(operands, "key", "query")
    batch, queries, heads, _ = operands["query"].shape
    is_hopper_dtype = operands["query"].dtype.itemsize == 2
    if not is_hopper_dtype or options.reproducible or "bias" in options.extra_gradients:
        floats += _STATISTICS_PER_QUERY * (batch * heads * queries + _ALIGNMENT)
    return floats + (batch * _hopper_sums(operands, options) if is_hopper_dtype else 0)


def _widest_head(operands: Arrays) -> int:
    return max(operands["query"].shape[-1], operands["value"].shape[-1])


def _packed_sequences(operands: Arrays) -> int:
    return operands["query_offsets"].shape[1] + 1 if "query_offsets" in operands else 0


def _hopper_sums(operands: Arrays, options: Options) -> int:
    """Of one entry of the batch: whole tiles of statistics and of dQ, and then dK and dV."""
    _, queries, heads, head_size = operands["query"].shape
    _, keys, key_heads, value_head_size = operands["value"].shape
    bucket = next(size for size in HEAD_SIZE_BUCKETS if size >= _widest_head(operands))
    has_features = bool(_FEATURES & operands.keys()) or options.soft_cap is not None
    tile = 64 if bucket > 64 else 96 if has_features else 128
    rows = (ceil_div(queries, tile) + _packed_sequences(operands)) * tile
    per_query = _STATISTICS_PER_QUERY + has_features  # and a word for dropout
    if options.reproducible:
        return heads * rows * per_query
    # A group of heads may be split between blocks.
    split = keys * key_heads * (head_size + value_head_size) if heads != key_heads else 0
    return heads * rows * (bucket + per_query) + split


def _tables(operands: Arrays, held: str, streamed: str) -> int:
    """What cpp/cuda/passes/planning.cu takes, with the smallest tiles that a kernel may have."""
    has_pattern = "mask" in operands or "query_segments" in operands
    if not has_pattern and "query_offsets" not in operands:
        return 0
    has_short_rows = _widest_head(operands) * operands["query"].dtype.itemsize <= 256
    held_tile, streamed_tile = (64, 32) if has_short_rows else (32, 16)
    batch = operands["query"].shape[0]
    slots = ceil_div(operands[held].shape[1], held_tile) + 1 + _packed_sequences(operands)
    tiles = ceil_div(operands[streamed].shape[1], streamed_tile)

    place, count, map_word, summary = 2, 1, 2, 4
    per_slot = place + (count + map_word * ceil_div(tiles, 32) if has_pattern else 0)
    heads = operands["mask"].shape[1] if "mask" in operands else 1
    summaries = summary * (slots + tiles) if "query_segments" in operands else 0
    return batch * (heads * slots * per_slot + summaries) + 4 * _ALIGNMENT
