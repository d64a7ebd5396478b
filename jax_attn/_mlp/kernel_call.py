"""One call of the kernels, in the convention of cpp/ffi/swiglu_call.h."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._backends import Backend, workspace
from jax_attn._backends.convention import Call
from jax_attn._mlp.formula import format_of, result_type
from jax_attn._spec.operands import Arrays

_WEIGHTS = ("norm_weight", "weight", "weight_scales", "block_scales", "gains")
_FORMATS = (None, "fp8", "mxfp8", "nvfp4")  # in the order of cpp/core/swiglu.h
_SIZE_MULTIPLE = 64
OPERATION = "adaln_swiglu"


def refusal(backend: Backend, operands: dict[str, Any]) -> str | None:
    """The calling convention has only one dtype, and no place for padding."""
    if reason := format_refusal(backend, format_of(operands)):
        return reason
    x = operands["x"]
    if x.dtype != jnp.bfloat16:
        return f"the kernels of adaln_swiglu take bfloat16, not {x.dtype}"
    sizes = x.shape[-1], result_type("out", operands).shape[-1]
    if any(size % _SIZE_MULTIPLE != 0 for size in sizes):
        return f"the kernels of adaln_swiglu take D and F that are multiples of 64, not {sizes}"
    return None


def format_refusal(backend: Backend, format: str | None) -> str | None:
    """Why the platform has no kernel for such a weight. It asks about the smallest call."""
    size, tile_bytes = _SIZE_MULTIPLE, 512
    block_scales = ((2, 1, 1, tile_bytes), "uint8")
    weights: dict[str | None, list[Any]] = {
        None: [((size, 2 * size), "bfloat16")],
        "fp8": [((2 * size, size), "uint8"), ((2 * size,), "float32")],
        "mxfp8": [((2 * size, size), "uint8"), block_scales],
        "nvfp4": [((2 * size, size // 2), "uint8"), block_scales, ((2,), "float32")],
    }
    types = [((1, size), "bfloat16"), ((size,), "bfloat16"), *weights[format]]
    call = _call([jax.ShapeDtypeStruct(*x) for x in types], size, format, 0.0)
    return backend.device_refusal() or backend.refusal(call)


def _call(operands: list[Any], columns: int, format: str | None, epsilon: float) -> Call:
    """Without a modulation."""
    x = operands[0]
    attributes = {
        "optional_operands": np.uint32(0),
        "epsilon": np.float32(epsilon),
        "format": np.int32(_FORMATS.index(format)),
    }
    return Call(
        OPERATION, operands, [jax.ShapeDtypeStruct((x.shape[0], columns), x.dtype)], attributes
    )


def adaln_swiglu(backend: Backend, operands: Arrays, options: float) -> Arrays:
    weights = [operands[name] for name in _WEIGHTS if name in operands]
    for axis in range(operands["x"].ndim - 1):
        if any(weight.shape[axis] != 1 for weight in weights):
            return _entry_by_entry(backend, operands, options, axis)

    *rows, channels = operands["x"].shape
    norm_weight, *weight = (array.squeeze(range(len(rows))) for array in weights)
    x, out = operands["x"].reshape(-1, channels), result_type("out", operands)
    arrays = [x, _as_table(norm_weight), *weight]
    call = _call(arrays, out.shape[-1], format_of(operands), options)
    if "scale" in operands:
        call.operands.extend(_modulation(operands))
        call.attributes["optional_operands"] = np.uint32(1)
    (flat,) = backend.bind(call, functools.partial(workspace.swiglu_floats, x.shape))
    return {"out": flat.reshape(out.shape)}


def _entry_by_entry(backend: Backend, operands: Arrays, epsilon: float, axis: int) -> Arrays:
    """After a `vmap` over weights, of which a kernel takes one."""
    mapped = {name: jnp.moveaxis(x, axis, 0) for name, x in operands.items() if x.shape[axis] != 1}
    shared = {name: x.squeeze(axis) for name, x in operands.items() if name not in mapped}
    results = jax.lax.map(lambda own: adaln_swiglu(backend, shared | own, epsilon), mapped)
    return {"out": jnp.moveaxis(results["out"], 0, axis)}


def _as_table(array: Array) -> Array:
    return array if array.dtype == jnp.bfloat16 else array.astype(jnp.float32)


def _modulation(operands: Arrays) -> tuple[Array, Array, Array]:
    """Stacks the tables of all rows, and gives each row its place in the stack."""
    *rows, channels = operands["x"].shape
    *tables, table_rows, _ = jnp.broadcast_shapes(operands["scale"].shape, operands["shift"].shape)
    scale, shift = (
        jnp.broadcast_to(_as_table(operands[name]), (*tables, table_rows, channels))
        for name in ("scale", "shift")
    )
    places = table_rows * jnp.arange(math.prod(tables), dtype=jnp.int32).reshape(tables)
    if (index := operands.get("index")) is not None:
        places = jnp.where((index >= 0) & (index < table_rows), places + index, -1)
    flat_places = jnp.broadcast_to(places, rows).reshape(-1)
    return scale.reshape(-1, channels), shift.reshape(-1, channels), flat_places
