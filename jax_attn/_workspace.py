"""The scratch memory of the GPU kernels, in floats and from shapes alone.

It covers every kernel family that is taken by default, as a program may run on another GPU than it
was lowered for. A launcher plans within what it is given.
"""

from typing import Any, NamedTuple

from jax.core import max_dim, min_dim
from jax.export import is_symbolic_dim

from jax_attn._operands import Arrays, Shape
from jax_attn._options import INT32_MAX, Options

HEAD_SIZE_BUCKETS = (64, 128, 256)
FP8_HEAD_SIZE_BUCKETS = ROCM_HEAD_SIZE_BUCKETS = (64, 128)

_FEATURES = {"mask", "query_segments", "bias", "query_words"}
_ALIGNMENT = 64  # of every piece
_COUNTER_AND_ALIGNMENT = 4 * _ALIGNMENT
_STATISTICS_PER_QUERY = 2

# Of cpp/core/decoding.h and key_split.h.
MAX_DECODING_QUERIES = 16
_KEY_TILE = 16
_FEWEST_JOB_ROWS, _MOST_JOB_ROWS = 16, 64
_JOB_COST, _SMALLEST_SHARE, _TEAM_SLOTS = 2, 2, 2

# Of cpp/core/tail_split.h. A part of fewer keys does not pay.
_FEWEST_KEYS_OF_A_PART = 512

_FP8_TILE_KEYS = _BLACKWELL_TILE = 128

# The sizes of RowGroups (cpp/core/slots.h).
_HOPPER_SUM_ROWS, _HOPPER_STATISTICS_ROWS, _PORTABLE_SUM_ROWS, _ROCM_VALUE_ROWS = 2, 4, 16, 4


class _Limits(NamedTuple):
    """Of a platform's largest GPUs."""

    resident_blocks: int  # of the decoding kernel
    resident_rows: int  # in those blocks
    tallest_tile: int
    tail_rows: int  # two waves of parts are enough


_CUDA = _Limits(resident_blocks=1280, resident_rows=36864, tallest_tile=192, tail_rows=40960)
_ROCM = _Limits(resident_blocks=2432, resident_rows=77824, tallest_tile=384, tail_rows=233472)


def ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor)


def room_for_either(first: Any, second: Any) -> Any:
    """JAX can take half a minute to compare two symbolic sizes of this many terms."""
    if is_symbolic_dim(first) or is_symbolic_dim(second):
        return first + second
    return max(first, second)


def cuda_floats(operation: str, operands: Arrays, options: Options) -> int:
    floats = _COUNTER_AND_ALIGNMENT + _tables(operands, "query", "key")
    if options.quantize:
        return floats + _split_tail(operands, options, _CUDA) + _fp8_tiles(operands)
    if operation == "forward":
        return _forward(floats, operands, options, _CUDA)
    floats += _tables(operands, "key", "query")
    batch, queries, heads, _ = operands["query"].shape
    is_hopper_dtype = operands["query"].dtype.itemsize == 2
    if not is_hopper_dtype or options.reproducible or "bias" in options.extra_gradients:
        floats += _STATISTICS_PER_QUERY * (batch * heads * queries + _ALIGNMENT)
    return floats + (batch * _gradient_sums(operands, options) if is_hopper_dtype else 0)


def rocm_floats(operation: str, operands: Arrays, options: Options) -> int:
    """What cpp/rocm/gfx942/launch.cc takes."""
    floats = _COUNTER_AND_ALIGNMENT + _tables(operands, "query", "key")
    if operation == "forward":
        return _forward(floats + _value_groups(operands, options), operands, options, _ROCM)
    batch, queries, heads, _ = operands["query"].shape
    statistics = _STATISTICS_PER_QUERY * batch * heads * queries
    return floats + _tables(operands, "key", "query") + statistics


def blackwell_sums(operands: Arrays) -> Any:
    """What cpp/cuda/sm100/backward.cu takes for dQ, with the statistics and the tables."""
    batch, queries, heads, _ = operands["query"].shape
    channels = next(size for size in HEAD_SIZE_BUCKETS if size >= widest_head(operands))
    tables = _COUNTER_AND_ALIGNMENT + _tables(operands, "key", "query")
    return tables + batch * heads * queries * (channels + _STATISTICS_PER_QUERY)


def swiglu_floats(activations: Shape, format: str | None) -> Any:
    """What cpp/cuda/swiglu/activations.cu takes, or sm100/block_quantiser.cu."""
    rows, channels = activations
    if format in (None, "fp8"):
        return rows * (channels // 4 + 1 if format else channels // 2) + _COUNTER_AND_ALIGNMENT
    terms_of_a_word, terms_of_scales = (8, 64) if format == "nvfp4" else (4, 128)
    scales = ceil_div(rows, _BLACKWELL_TILE) * _BLACKWELL_TILE * ceil_div(channels, terms_of_scales)
    return rows * (channels // terms_of_a_word) + scales + _COUNTER_AND_ALIGNMENT


def widest_head(operands: Arrays) -> int:
    return max(operands["query"].shape[-1], operands["value"].shape[-1])


def _forward(floats: Any, operands: Arrays, options: Options, limits: _Limits) -> Any:
    with_tail = floats + _split_tail(operands, options, limits)
    return room_for_either(with_tail, _decoding(operands, options, limits))


def _always_decodes(operands: Arrays, options: Options) -> bool:
    batch, queries, heads, _ = operands["query"].shape
    rows = batch * queries * heads
    has_few = isinstance(rows, int) and rows < 2**28 and queries <= MAX_DECODING_QUERIES
    is_free = not options.reproducible and "query_offsets" not in operands
    return bool(options.page_size) or (has_few and is_free)


def _value_groups(operands: Arrays, options: Options) -> Any:
    if _always_decodes(operands, options):
        return 0
    entries, keys, key_heads, _ = operands["value"].shape
    if operands.keys() & {"key_lengths", "query_offsets"}:
        entries = operands["query"].shape[0]
    channels = next(size for size in ROCM_HEAD_SIZE_BUCKETS if size >= widest_head(operands))
    return entries * key_heads * (keys + _padding(operands, _ROCM_VALUE_ROWS)) * channels // 2


def _decoding(operands: Arrays, options: Options, limits: _Limits) -> Any:
    """What cpp/gpu/teams.h takes, with whichever tiles need more."""
    batch, queries, heads, _ = operands["query"].shape
    _, keys, key_heads, value_head_size = operands["value"].shape
    has_many_queries = isinstance(queries, int) and queries > MAX_DECODING_QUERIES
    if options.page_size:
        keys = operands["page_table"].shape[1] * options.page_size
    elif has_many_queries or options.reproducible or "query_offsets" in operands:
        return 0
    else:
        queries = min_dim(queries, MAX_DECODING_QUERIES)
    rows, tiles = queries * (heads // key_heads), ceil_div(keys, _KEY_TILE)
    jobs = batch * ceil_div(rows, _FEWEST_JOB_ROWS)
    has_pattern = "mask" in operands or "query_segments" in operands
    tables = jobs * (3 + (tiles if has_pattern else 0))

    job_rows = min_dim(rows, _MOST_JOB_ROWS)
    useful_teams = ceil_div(jobs * (tiles + _JOB_COST), _SMALLEST_SHARE)
    resident = min_dim(limits.resident_blocks * job_rows, limits.resident_rows)
    resident = max_dim(resident, key_heads * job_rows)
    partial_rows = _TEAM_SLOTS * min_dim(useful_teams * key_heads * job_rows, resident)
    return tables + partial_rows * (value_head_size + 2) + 5 * _ALIGNMENT


def _split_tail(operands: Arrays, options: Options, limits: _Limits) -> Any:
    """Room for the parts, wherever cpp/gpu/tail_rows.h might split."""
    batch, queries, heads, _ = operands["query"].shape
    _, keys, _, value_head_size = operands["value"].shape
    has_features = operands.keys() & {*_FEATURES, "query_offsets"} or options.soft_cap is not None
    if has_features or options.reproducible or options.page_size:
        return 0
    rows = batch * heads * (queries + limits.tallest_tile)
    has_band = "bands" in operands or (options.lower, options.upper) != (-INT32_MAX, INT32_MAX)
    is_decoding = isinstance(queries, int) and queries <= MAX_DECODING_QUERIES
    is_short = isinstance(keys, int) and keys < 2 * _FEWEST_KEYS_OF_A_PART
    has_many_waves = isinstance(rows, int) and batch * heads * queries > limits.tail_rows
    if is_decoding or is_short or (has_band and has_many_waves):
        return 0
    parts = keys // _FEWEST_KEYS_OF_A_PART
    return min_dim(rows * parts, limits.tail_rows) * (value_head_size + 2)


def _fp8_tiles(operands: Arrays) -> Any:
    """What cpp/cuda/fp8/quantise.cu takes."""
    batch, (_, keys, key_heads, _) = operands["query"].shape[0], operands["key"].shape
    channels = next(size for size in FP8_HEAD_SIZE_BUCKETS if size >= widest_head(operands))
    tiles = ceil_div(keys, _FP8_TILE_KEYS) + packed_sequences(operands)
    tile, label, summaries = 2 * _FP8_TILE_KEYS * channels // 4, 32, 4 * channels
    means_and_scales = max_dim(packed_sequences(operands), 1) * 3 * channels
    per_head = tiles * (tile + label + summaries) + means_and_scales
    return batch * key_heads * per_head + 3 * _ALIGNMENT


def packed_sequences(operands: Arrays) -> int:
    return operands["query_offsets"].shape[1] + 1 if "query_offsets" in operands else 0


def _padding(operands: Arrays, group_rows: int) -> Any:
    """The most rows that RowGroups add to one entry of the batch."""
    return max_dim(packed_sequences(operands), 1) * (group_rows - 1)


def _gradient_sums(operands: Arrays, options: Options) -> int:
    """Of one entry of the batch in 16 bits: the statistics, dQ, and then dK and dV."""
    _, queries, heads, head_size = operands["query"].shape
    _, keys, key_heads, value_head_size = operands["value"].shape
    bucket = next(size for size in HEAD_SIZE_BUCKETS if size >= widest_head(operands))
    has_features = bool(_FEATURES & operands.keys()) or options.soft_cap is not None
    per_query = _STATISTICS_PER_QUERY + has_features  # and a word for dropout
    statistics = heads * (queries + _padding(operands, _HOPPER_STATISTICS_ROWS)) * per_query
    if options.reproducible:
        return statistics
    # Where the portable kernel's padding would be large, that family takes its two kernels, which
    # need no sums.
    portable = min_dim(_padding(operands, _PORTABLE_SUM_ROWS), queries // 8 + 1024)
    rows = queries + room_for_either(portable, _padding(operands, _HOPPER_SUM_ROWS))
    # A group of heads may be split between blocks.
    split = keys * key_heads * (head_size + value_head_size) if heads != key_heads else 0
    return statistics + heads * rows * bucket + split


def _tables(operands: Arrays, held: str, streamed: str) -> int:
    """What cpp/gpu/planning.h takes, with the smallest tiles that a kernel may have."""
    has_pattern = "mask" in operands or "query_segments" in operands
    if not has_pattern and "query_offsets" not in operands:
        return 0
    has_short_rows = widest_head(operands) * operands["query"].dtype.itemsize <= 256
    held_tile, streamed_tile = (64, 32) if has_short_rows else (32, 16)
    batch = operands["query"].shape[0]
    slots = ceil_div(operands[held].shape[1], held_tile) + 1 + packed_sequences(operands)
    tiles = ceil_div(operands[streamed].shape[1], streamed_tile)

    place, count, map_word, summary = 2, 1, 2, 4
    per_slot = place + (count + map_word * ceil_div(tiles, 32) if has_pattern else 0)
    heads = operands["mask"].shape[1] if "mask" in operands else 1
    summaries = (
        summary * (slots + tiles + ceil_div(tiles, 32)) if "query_segments" in operands else 0
    )
    return batch * (heads * slots * per_slot + summaries) + 5 * _ALIGNMENT
