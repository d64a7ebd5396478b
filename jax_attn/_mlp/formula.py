"""What the primitive computes, in plain JAX and with the kernels' rounding points.

Every operand begins with the axes of x's rows, along each of which it is whole or 1. They are
followed by:

    x, norm_weight   D
    scale, shift     R, D       without an index R is 1, and D may be
    index
    weight           D, 2F      or the values of a quantised weight, which has 2F first
    weight_scales    2F         in FP8
    block_scales     4 axes     in MXFP8 and NVFP4
    gains            2          in NVFP4
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jax_attn._spec import blocks, float8
from jax_attn._spec.operands import Arrays, ceil_div, wide_dtype


def format_of(operands: dict[str, Any]) -> str | None:
    """Of the weight, if it is quantised."""
    marks = {"gains": "nvfp4", "block_scales": "mxfp8", "weight_scales": "fp8"}
    return next((format for name, format in marks.items() if name in operands), None)


def result_type(name: str, operands: dict[str, Any]) -> jax.ShapeDtypeStruct:
    x, width = operands["x"], operands["weight"].shape[-2 if format_of(operands) else -1]
    return jax.ShapeDtypeStruct((*x.shape[:-1], width // 2), x.dtype)


def adaln_swiglu(operands: Arrays, options: float) -> Arrays:
    """`options` is the norm's epsilon."""
    dtype = operands["x"].dtype
    multiply = {None: _product, "fp8": _quantised_product}.get(
        format_of(operands), _product_in_blocks
    )
    gate, up = jnp.split(
        _rounded(multiply(_activations(operands, options), operands), dtype), 2, -1
    )
    return {"out": (_rounded(jax.nn.silu(gate), dtype) * up).astype(dtype)}


def _rounded(wide: Array, dtype: Any) -> Array:
    """XLA may drop a conversion that is undone later, but keeps `reduce_precision`."""
    if dtype == jnp.bfloat16:
        return jax.lax.reduce_precision(wide, exponent_bits=8, mantissa_bits=7)
    return wide.astype(dtype).astype(wide.dtype)


def _activations(operands: Arrays, epsilon: float) -> Array:
    wide = wide_dtype(operands["x"])
    rounded = functools.partial(_rounded, dtype=operands["x"].dtype)
    x, is_live = operands["x"].astype(wide), jnp.bool_(True)
    if "index" in operands:
        index = operands["index"][..., None]
        is_live = (index >= 0) & (index < operands["scale"].shape[-2])
        x = jnp.where(is_live, x, 1.0)  # or a NaN there would reach the gradients

    def row_of(name: str) -> Array:
        table = operands[name].astype(wide)
        if "index" in operands:
            table = jnp.take_along_axis(table, index[..., None], -2, mode="clip")
        return table[..., 0, :]

    inverse_rms = jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon)
    normed = rounded(x * inverse_rms * operands["norm_weight"].astype(wide))
    if "scale" not in operands:
        return normed
    return jnp.where(is_live, rounded(normed * rounded(1 + row_of("scale")) + row_of("shift")), 0.0)


def _product(activations: Array, operands: Arrays) -> Array:
    weight = operands["weight"]
    product = jnp.einsum("...d,...df->...f", activations.astype(weight.dtype), weight)
    return product.astype(activations.dtype)


def _quantised_product(activations: Array, operands: Arrays) -> Array:
    """Derivatives pass straight through the quantiser."""
    wide = activations.dtype
    values, scales = float8.quantise(stop_gradient(activations))
    values = values.astype(wide) + (activations - stop_gradient(activations)) / scales
    weight = jax.lax.bitcast_convert_type(operands["weight"], float8.DTYPE)
    return _exact_product(values, weight, operands) * (scales * operands["weight_scales"])


def _product_in_blocks(activations: Array, operands: Arrays) -> Array:
    """Likewise. A value times its block's scale has at most six bits."""
    fixed, channels = stop_gradient(activations), activations.shape[-1]
    change = activations - fixed
    is_nvfp4 = "gains" in operands
    size = blocks.NVFP4_BLOCK if is_nvfp4 else blocks.MXFP8_BLOCK
    scales = blocks.from_tiles(
        operands["block_scales"], operands["weight"].shape[-2], ceil_div(channels, size)
    )
    stored = blocks.Quantised(operands["weight"], scales)

    def product(values: Array, change: Array, weight: Array) -> Array:
        values = values[..., :channels].astype(change.dtype) + change
        return _exact_product(values, weight[..., :channels], operands)

    if not is_nvfp4:
        return product(blocks.from_mxfp8(blocks.to_mxfp8(fixed)), change, blocks.from_mxfp8(stored))
    own_gain, weight_gain = jnp.split(stop_gradient(operands["gains"]), 2, -1)
    values = blocks.from_nvfp4(blocks.to_nvfp4(fixed, own_gain))
    gain, both = (x.astype(change.dtype) for x in (own_gain, own_gain * weight_gain))
    return product(values, change * gain, blocks.from_nvfp4(stored)) / both


def _exact_product(values: Array, transposed_weight: Array, operands: Arrays) -> Array:
    """Of quantised numbers, all of which bfloat16 holds."""
    exact = jnp.bfloat16 if operands["x"].dtype.itemsize == 2 else values.dtype
    return jnp.einsum(
        "...d,...fd->...f",
        values.astype(exact),
        transposed_weight.astype(exact),
        preferred_element_type=values.dtype,
    )
