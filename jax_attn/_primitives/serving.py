"""The primitive of attention to a paged or a quantised cache. It calls the forward target."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.export import is_symbolic_dim

from jax_attn._backends import Backend, convention, workspace
from jax_attn._primitives import batching, functions, lowering
from jax_attn._primitives.definitions import choose_backend
from jax_attn._primitives.folding import Folding
from jax_attn._primitives.operation import Operation
from jax_attn._sharding.heads import BY_HEADS
from jax_attn._sharding.scheme import Types
from jax_attn._spec import blocks, cache, serving
from jax_attn._spec.operands import RESULTS, Arrays, axes, batch_shape, wide_dtype
from jax_attn._spec.options import Options

# The operands that have an axis of sequences, by their names in the calling convention.
_OF_SEQUENCES = {
    "page_tables": "page_table",
    "cache_lengths": "key_lengths",
    "draft_masks": "draft_mask",
}


def result_type(name: str, operands: Types, _: Any = None) -> jax.ShapeDtypeStruct:
    query = operands["query"]
    *batch, tokens, heads, _ = query.shape
    if name != "out":
        return jax.ShapeDtypeStruct((*batch, heads, tokens), wide_dtype(query))
    channels = cache.channels_of(operands["value_pools"])
    return jax.ShapeDtypeStruct((*batch, tokens, heads, channels), query.dtype)


serve = Operation("serve", serving.attention, lambda *_: RESULTS, result_type, BY_HEADS)


def _call_of(operands: Arrays, options: Options, key_sharers: int = 1) -> convention.Call:
    """Of operands with one batch axis."""
    has_pages, heads_first = "page_tables" in operands, cache.has_heads_first(operands["key_pools"])
    given = {}
    for name, x in operands.items():
        if name in _OF_SEQUENCES:
            given[_OF_SEQUENCES[name]] = x if "query_offsets" in operands else x.squeeze(1)
        elif "k" in axes(name):
            stored = cache.as_stored(x, has_pages=has_pages, heads_first=heads_first)
            given[name.removesuffix("_pools")] = stored
        else:
            given[name] = x
    results = {name: result_type(name, operands) for name in options.forward_results(operands)}
    call = convention.attention_call("forward", given, results, options, key_sharers)
    return call._replace(
        attributes=call.attributes | ({"heads_first": True} if heads_first else {})
    )


def _with_padded_heads(backend: Backend, operands: Arrays) -> Arrays:
    def pad(array: Array, count: int) -> Array:
        return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, count)]) if count else array

    padded = {}
    for side in ("key", "value"):
        pools, format = operands[f"{side}_pools"], cache.format_of(operands[f"{side}_pools"])
        channels = -cache.channels_of(pools) % backend.head_size_multiple(format)
        padded[f"{side}_pools"] = pad(pools, channels // 2 if format == "nvfp4" else channels)
        if format == "nvfp4":
            scales = operands[f"{side}_scales"]
            padded[f"{side}_scales"] = pad(scales, channels // blocks.NVFP4_BLOCK)
        if side == "key":
            padded["query"] = pad(operands["query"], channels)
    return operands | padded


def _call_kernel(backend: Backend, operands: Arrays, options: Options) -> Arrays:
    operands, options = functions.for_kernel(operands, options)
    folding = Folding(operands)
    given = _with_padded_heads(
        backend, {name: folding.fold(name, x) for name, x in operands.items()}
    )
    pools = given["value_pools"]
    sequences, pages = given["page_tables"].shape[1:] if "page_tables" in given else (1, 1)
    sizes = pages * cache.page_size_of(pools), pools.shape[-3], cache.channels_of(pools), sequences
    bound = functools.partial(workspace.split_floats, given["query"].shape, *sizes)
    out, lse, *_ = backend.bind(_call_of(given, options, folding.key_sharers), bound)
    out = out[..., : cache.channels_of(operands["value_pools"])]
    return {"out": folding.unfold("out", out), "lse": folding.unfold("lse", lse)}


def _smallest_like(operands: Types, options: Options) -> convention.Call:
    """As `convention.smallest_like`. The size of a page matters too."""
    operands, options = functions.types_for_kernel(operands, options)
    has_pages = "page_tables" in operands

    def size(letter: str, given: Any) -> int:
        if letter == "j":
            return given
        if letter in "hvx":
            return workspace.head_size_bound(given) if is_symbolic_dim(given) else given
        if letter in "nk":
            return 1 if is_symbolic_dim(operands["query"].shape[-2]) else given
        return given if letter in "ac" and has_pages else 2 if letter in "eo" else 1

    small = {
        name: jax.ShapeDtypeStruct(
            (1, *map(size, axes(name), x.shape[len(batch_shape(name, x)) :])), x.dtype
        )
        for name, x in operands.items()
    }
    calls = []

    def describe(given: Arrays) -> None:
        call = _call_of(given, options)
        calls.append(call._replace(operands=[jax.typeof(x) for x in call.operands]))

    jax.eval_shape(describe, small)
    return calls[0]


def _choose_kernel(platform: str | None, avals: Types, options: Options) -> lowering.Choice:
    backend = choose_backend(platform, functools.partial(_smallest_like, avals), options)
    return lowering.Choice(options, _call_kernel, backend) if backend else lowering.Choice(options)


batching.register(serve, lambda name, _: name == "query")
lowering.register(serve, _choose_kernel)
