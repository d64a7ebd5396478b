"""Lowering: an FFI call where the platform has a kernel for the call, and the formula otherwise."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import mlir

from jax_attn import _reference
from jax_attn._backends import BACKENDS, Backend, Sizes, fall_back
from jax_attn._options import Options
from jax_attn._primitives.definitions import (
    OPERATIONS,
    Names,
    Operation,
    backward,
    by_name,
    forward,
    tangent,
)
from jax_attn._primitives.operands import AXES, Arrays, abstract_result, primal

# The calling convention of cpp/ffi/call.h. Exported programs store it, so it never changes.
_OPERANDS = {
    forward: ("query", "key", "value"),
    backward: ("query", "key", "value", "out", "lse", "d_out"),
}
_OPTIONAL_OPERANDS = ("scales", "query_lengths", "key_lengths", "bands", "d_lse")
_RESULTS = {forward: ("out", "lse"), backward: ("d_query", "d_key", "d_value")}


def register() -> None:
    for operation in OPERATIONS:
        for platform in (None, *BACKENDS):
            compute = functools.partial(_compute, operation, platform)
            mlir.register_lowering(operation.primitive, mlir.lower_fun(compute), platform=platform)


def _compute(
    operation: Operation, platform: str | None, *arrays: Array, names: Names, options: Options
) -> list[Array]:
    operands = by_name(names, arrays)
    if 0 in operands["query"].shape:  # as after a vmap over nothing
        avals = by_name(names, [jax.typeof(x) for x in arrays])
        empty = [abstract_result(name, avals) for name in operation.result_names(names)]
        return [jnp.zeros(aval.shape, aval.dtype) for aval in empty]
    backend = None if operation is tangent else _choose_backend(platform, operands, options)
    if backend is None:
        return operation.in_order(operation.formula(operands, options), names)
    results = _call_kernel(backend, operation, operands, options)
    if operation is backward and "scales" in operands:
        results |= _split_scaled_query_gradient(results["d_query"], operands)
    return operation.in_order(results, names)


def _choose_backend(platform: str | None, operands: Arrays, options: Options) -> Backend | None:
    query, value = operands["query"], operands["value"]
    if platform is None:
        reason: str | None = "this platform has no kernels"
        on_gpu = jax.default_backend() == "gpu"
    else:
        reason = BACKENDS[platform].refusal(query.dtype, Sizes.of(query, value))
        on_gpu = platform != "cpu"
        if reason is None:
            return BACKENDS[platform]
    fall_back(str(reason), required=options.requires_kernel, on_gpu=on_gpu)
    return None


def _call_kernel(
    backend: Backend, operation: Operation, operands: Arrays, options: Options
) -> Arrays:
    padded = {name: _pad_head(name, x, backend.head_size_multiple) for name, x in operands.items()}
    optional = [name for name in _OPTIONAL_OPERANDS if name in operands]
    result_types = _result_types(operation, padded)
    workspace = backend.workspace_floats(operation.name, Sizes.of(padded["query"], padded["value"]))
    if workspace is not None:
        result_types.append(jax.ShapeDtypeStruct((workspace,), jnp.float32))

    results = jax.ffi.ffi_call(f"{backend.target_prefix}_{operation.name}_v1", result_types)(
        *(padded[name] for name in (*_OPERANDS[operation], *optional)),
        optional_operands=np.uint32(sum(1 << _OPTIONAL_OPERANDS.index(name) for name in optional)),
        scale=np.float32(options.scale),
        lower=np.int32(options.lower),
        upper=np.int32(options.upper),
    )
    wanted = _result_types(operation, operands)
    return {
        name: x[..., : unpadded.shape[-1]]
        for name, x, unpadded in zip(_RESULTS[operation], results, wanted, strict=False)
    }


def _result_types(operation: Operation, operands: Arrays) -> list[Any]:
    avals = {name: jax.typeof(x) for name, x in operands.items()}
    results = [abstract_result(name, avals) for name in _RESULTS[operation]]
    return [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in results]


def _pad_head(name: str, array: Array, multiple: int) -> Array:
    missing = -array.shape[-1] % multiple if AXES[primal(name)][-1] in "hv" else 0
    return jnp.pad(array, ((0, 0), (0, 0), (0, 0), (0, missing))) if missing else array


def _split_scaled_query_gradient(gradient: Array, operands: Arrays) -> Arrays:
    """Given `scales`, a kernel returns the gradient of `scale * query`. Both follow from it."""
    query = _reference.zero_padding(operands["query"], operands.get("query_lengths"))
    wide = gradient.astype(jnp.float32)
    return {
        "d_query": (wide * operands["scales"][:, None, None, None]).astype(gradient.dtype),
        "d_scales": jnp.sum(wide * query.astype(jnp.float32), axis=(1, 2, 3)),
    }
