"""From a primitive's operands to one call of a kernel, and from its results to the primitive's."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._backends import KERNEL_DTYPES, Backend, convention, workspace
from jax_attn._primitives import (
    functions,
    quantize,
    ranges,
    segment_runs,
    selection,
    short_sequences,
)
from jax_attn._primitives.folding import Folding
from jax_attn._spec import centring, debugging, visibility
from jax_attn._spec.operands import (
    Arrays,
    captures_among,
    ceil_div,
    derivative,
    packed_sequences,
    primal,
    result_type,
)
from jax_attn._spec.options import Options

TOKENS = ("query", "key", "value")
_WITH_HEAD_SIZE = (*TOKENS, "out", "centres")  # and their derivatives

_WORD_BITS = 32
_BIAS_TILE = 64
_MIN_TERMS_OF_A_PART = 16
_QUERIES_OF_A_CENTRE = 256  # without a pattern; see cpp/core/key_sample.h
_PATTERNED_QUERIES_OF_A_CENTRE = 64
_FAR_LOGIT = 64  # from which on a row's log-sum-exp needs its remainder


def forward(backend: Backend, operands: Arrays, options: Options) -> Arrays:
    call = functools.partial(_forward, backend)
    return (
        quantize.in_bounded_memory(call, operands, options)
        if options.quantize
        else call(operands, options)
    )


def _forward(backend: Backend, operands: Arrays, options: Options) -> Arrays:
    call = _Call(backend, operands, options)
    return call.unfold(call.run("forward", call.types_of(*options.forward_results(operands))))


def backward(backend: Backend, operands: Arrays, options: Options) -> Arrays:
    call = _Call(backend, debugging.from_bits(operands), options)
    operands, options = call.operands, call.options
    wanted = call.types_of(*(derivative(x) for x in TOKENS if x in operands))
    if "sinks" in options.extra_gradients:
        wanted["delta"] = jax.ShapeDtypeStruct(operands["lse"].shape, jnp.float32)
    if "bias" in options.extra_gradients:
        wanted["d_bias"] = _bias_gradient_parts(operands, backend.parallel_tiles)
    if operands["query"].dtype == jnp.float16:
        operands["gains"] = ranges.gains(operands, options, call.key_sharers)
    if "scales" in operands:
        operands["query_gradient_scales"] = ranges.query_gradient_scales(operands["scales"])
    if options.score_function is not None:
        magnitudes = jnp.abs(operands["lse"])
        operands["has_far_rows"] = jnp.any((magnitudes > _FAR_LOGIT) & (magnitudes < jnp.inf))
    arrays = {} if "indices" in operands else _centring_arrays(operands, options)
    results = call.run(
        "backward", wanted | arrays | convention.capture_gradients(operands, options)
    )
    for name in captures_among(operands, "score"):
        if name in options.extra_gradients:
            gradient = results.get(derivative(name), jnp.zeros_like(operands[name]))
            results[derivative(name)] = gradient.astype(operands[name].dtype)

    sums = {name: results.pop(name) for name in arrays}
    if options.is_part:
        results["d_query"] = results["d_query"].astype(jnp.float32)
    if "scales" in operands:
        results |= _split_query_gradient(results["d_query"], operands)
    if options.is_part:
        results = _with_centring_terms(results, sums, operands, options)
    if "delta" in results:
        results["d_sinks"] = _sink_gradient(_without_gain(results.pop("delta"), operands), operands)
    if "d_bias" in results:
        bias = operands["bias"]
        folded = [axis + 1 for axis in (2, 3) if bias.shape[axis] == 1]
        total = results["d_bias"].sum((0, *folded), keepdims=True)
        results["d_bias"] = total[0].astype(bias.dtype)
    return call.unfold(results)


def tangent(backend: Backend, operands: Arrays, options: Options) -> Arrays:
    call = _Call(backend, for_tangent_kernel(debugging.from_bits(operands)), options)
    return call.unfold(call.run("tangent", call.types_of("d_out", "d_lse")))


def for_tangent_kernel(operands: Arrays) -> Arrays:
    """It takes all three tangents, and sums the output again."""
    zeros = {derivative(name): jnp.zeros_like(operands[name]) for name in TOKENS}
    return zeros | {name: x for name, x in operands.items() if name != "out"}


class _Call:
    def __init__(self, backend: Backend, operands: Arrays, options: Options) -> None:
        self._backend = backend
        operands, self.options = functions.for_kernel(operands, options)
        self._folding = Folding(operands)
        self.key_sharers = self._folding.key_sharers
        self.operands = {name: self._folding.fold(name, x) for name, x in operands.items()}
        if "query_segments" in operands and operands["query_segments"].dtype != jnp.int32:
            self.operands |= _ranked_ids(self.operands)

    def types_of(self, *names: str) -> dict[str, Any]:
        return {name: result_type(name, self.operands, self.options.value_size) for name in names}

    def unfold(self, results: Arrays) -> Arrays:
        return {name: self._folding.unfold(name, x) for name, x in results.items()}

    def run(self, operation: str, wanted: dict[str, Any]) -> Arrays:
        backend, options = self._backend, self.options
        if "indices" in self.operands:
            return selection.run(
                backend, operation, self.operands, wanted, options, self.key_sharers
            )
        given = {
            name: _for_kernel(name, x, self._padding(name, x)) for name, x in self.operands.items()
        }
        types = {
            name: x.update(shape=(*x.shape[:-1], x.shape[-1] + self._padding(name, x)))
            for name, x in wanted.items()
        }

        def bind(own: Arrays) -> Sequence[Array]:
            bound = functools.partial(workspace.attention_floats, operation, own, options)
            call = convention.attention_call(operation, own, types, options, self.key_sharers)
            return short_sequences.bind(backend, call, bound, own)

        results = segment_runs.run(backend, bind, given, options)
        return {
            name: x[..., : unpadded.shape[-1]]
            for (name, unpadded), x in zip(wanted.items(), results, strict=True)
        }

    def _padding(self, name: str, array: Any) -> int:
        has_head = primal(name) in _WITH_HEAD_SIZE
        return -array.shape[-1] % self._backend.head_size_multiple() if has_head else 0


def _for_kernel(name: str, array: Array, head_padding: int) -> Array:
    if name in convention.BIT_MASKS:
        return _as_bits(array)
    if name == "bias" and array.dtype not in KERNEL_DTYPES:
        return array.astype(jnp.float32)
    return jnp.pad(array, ((0, 0),) * 3 + ((0, head_padding),)) if head_padding else array


def _ranked_ids(operands: Arrays) -> Arrays:
    """Kernels compare 32 bits, so each wider id is replaced by its rank within its entry."""
    queries = operands["query_segments"].shape[1]
    ids = jnp.concatenate([operands["query_segments"], operands["key_segments"]], axis=1)
    ordered, places = jax.lax.sort_key_val(ids, jax.lax.broadcasted_iota(jnp.int32, ids.shape, 1))
    ranks = jax.lax.cumsum((ordered != jnp.roll(ordered, 1, axis=1)).astype(jnp.int32), axis=1)
    _, ranks = jax.lax.sort_key_val(places, ranks)
    return {"query_segments": ranks[:, :queries], "key_segments": ranks[:, queries:]}


def _as_bits(mask: Array) -> Array:
    """XLA fuses this with what makes the mask, and does it once for all calls that share one."""
    *others, keys = mask.shape
    if keys == 1:
        return jnp.where(mask, np.uint32(2**_WORD_BITS - 1), np.uint32(0))
    words = ceil_div(keys, _WORD_BITS)
    padded = jnp.pad(mask, ((0, 0),) * 3 + ((0, words * _WORD_BITS - keys),))
    grouped = padded.reshape(*others, words, _WORD_BITS).astype(jnp.uint32)
    places = jax.lax.broadcasted_iota(jnp.uint32, grouped.shape, grouped.ndim - 1)
    return jnp.sum(grouped << places, axis=-1, dtype=jnp.uint32)


def _bias_gradient_parts(operands: Arrays, parallel_tiles: int) -> Any:
    """The shape of cpp/core/buffers.h. A small bias is summed in parts, to occupy the device."""
    batch, queries, heads, _ = operands["query"].shape
    keys, bias = operands["key"].shape[1], operands["bias"]
    rows, columns = (
        jax.core.min_dim(whole, _BIAS_TILE) if own == 1 else own
        for own, whole in zip(bias.shape[2:], (queries, keys), strict=True)
    )

    def tiles(planes: int, rows: int, columns: int) -> Any:
        return planes * ceil_div(rows, _BIAS_TILE) * ceil_div(columns, _BIAS_TILE)

    own = tiles(bias.shape[0] * bias.shape[1], rows, columns)
    terms = tiles(batch * heads, queries, keys)
    parts = 1
    if isinstance(own, int) and isinstance(terms, int):
        parts = max(min(parallel_tiles, terms // _MIN_TERMS_OF_A_PART) // own, 1)
    shape = (parts, *bias.shape[:2], rows, columns)
    # Where float32 costs little room, a kernel may add up the entries that share the bias in it.
    excess = bias.size - operands["query"].size
    is_small = bias.shape[0] != batch and isinstance(excess, int) and excess <= 0
    is_final = shape == (1, *bias.shape) and bias.dtype in KERNEL_DTYPES and not is_small
    return jax.ShapeDtypeStruct(shape, bias.dtype if is_final else jnp.float32)


def _centring_arrays(operands: Arrays, options: Options) -> dict[str, Any]:
    """The types of `Centring` in cpp/core/buffers.h."""
    query, rows = operands["query"], operands["lse"].shape
    batch, queries, _, head_size = query.shape
    key_heads = operands["key"].shape[2]
    count = queries
    hiding = operands.keys() & {"mask", "query_segments", "bias", "score_origins", "mask_origins"}
    block_queries, block_keys = options.block_shape or (1, 1)
    if not hiding:
        tiles = queries // _QUERIES_OF_A_CENTRE + 2 + packed_sequences(operands)
        count = jax.core.min_dim(tiles, queries)
    elif hiding == {"mask"} and block_queries >= _PATTERNED_QUERIES_OF_A_CENTRE and block_keys > 1:
        count = jax.core.min_dim(2 * (queries // _PATTERNED_QUERIES_OF_A_CENTRE + 2), queries)
    types = {
        "row_sums": jax.ShapeDtypeStruct(rows, jnp.float32),
        "centres": jax.ShapeDtypeStruct((batch, count, key_heads, head_size), query.dtype),
        "centre_of_query": jax.ShapeDtypeStruct((batch, key_heads, queries), jnp.int32),
    }
    if options.is_nonlinear:
        types["slope_sums"] = jax.ShapeDtypeStruct((*rows, 2), jnp.float32)
    return types


def _with_centring_terms(
    gradients: Arrays, sums: Arrays, operands: Arrays, options: Options
) -> Arrays:
    """Puts back what a part's kernel took out before it rounded dQ. See _spec/centring.py."""
    indices = sums["centre_of_query"].swapaxes(1, 2)[..., None]
    centres = jnp.take_along_axis(sums["centres"], jnp.maximum(indices, 0), 1, mode="clip")
    group = operands["query"].shape[2] // centres.shape[2]
    centres = jnp.where(indices < 0, 0, centres).repeat(group, axis=2)
    taken = _without_gain(sums["row_sums"], operands)
    terms = {"centres": centres, "row_sums": taken, "slopes": jnp.zeros_like(taken)}
    if "slope_sums" in sums:
        lost, terms["slopes"] = jnp.unstack(sums["slope_sums"], axis=-1)
        terms["row_sums"] += _without_gain(lost, operands)
    return centring.along_centres(gradients, taken, centres, operands, options) | terms


def _without_gain(per_row: Array, operands: Arrays) -> Array:
    return per_row / operands["gains"][:, None, None] if "gains" in operands else per_row


def _split_query_gradient(gradient: Array, operands: Arrays) -> Arrays:
    """The gradients of the query and of a traced scale both follow from a kernel's dQ."""
    is_live = visibility.live(operands, "query", visibility.positions(gradient.shape[1]))
    query = visibility.zero_padding(operands["query"], is_live)
    wide, applied = gradient.astype(jnp.float32), operands["query_gradient_scales"]
    remaining = jnp.where(applied == operands["scales"], 1, operands["scales"] / applied)
    return {
        "d_query": (wide * remaining[:, None, None, None]).astype(gradient.dtype),
        "d_scales": jnp.sum(wide * query.astype(jnp.float32), axis=(1, 2, 3)) / applied,
    }


def _sink_gradient(delta: Array, operands: Arrays) -> Array:
    """A sink is a key whose value is zero, so each row gives it its weight times -delta."""
    sinks = operands["sinks"][:, :, None]
    log_weights = sinks - operands["lse"] - operands.get("lse_remainder", 0.0)
    return jnp.sum(jnp.where(jnp.isinf(sinks), 0.0, -jnp.exp(log_weights) * delta), axis=-1)
