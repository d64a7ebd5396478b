"""The quantisers with a scale for each block of terms, in plain JAX.

cpp/cuda/device/sm100/swiglu/quantiser.h gives the same bits. Devices round the quotients of floats
differently, so nothing here depends on one.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_attn._spec import float8
from jax_attn._spec.operands import ceil_div

MXFP8_BLOCK, NVFP4_BLOCK = 32, 16
TILE_ROWS, TILE_BLOCKS = 128, 4

_FLOAT4_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_FLOAT4_SIGN = 8
_FRACTION_BITS, _BIAS, _NAN_SCALE = 23, 127, 0xFF
_TILE_LANES = 32


class Quantised(NamedTuple):
    """As bytes. The terms are padded with zeros to whole blocks."""

    values: Array
    scales: Array  # one for each block


def _in_blocks(rows: Array, size: int) -> Array:
    padded = _padded(rows, -1, size)
    return padded.reshape(*rows.shape[:-1], padded.shape[-1] // size, size)


def _padded(array: Array, axis: int, multiple: int) -> Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, widths)


def _joined(blocks: Array) -> Array:
    return jax.lax.collapse(blocks, -2)


def _to_e4m3(x: Array) -> Array:
    return jnp.clip(x, -float8.LARGEST, float8.LARGEST).astype(float8.DTYPE).view(jnp.uint8)


def _from_e4m3(bits: Array) -> Array:
    # XLA may drop a conversion that is undone later.
    return jax.lax.optimization_barrier(bits).view(float8.DTYPE).astype(jnp.float32)


def _power_of_two(biased_exponents: Array) -> Array:
    return (biased_exponents.astype(jnp.int32) << _FRACTION_BITS).view(jnp.float32)


def largest_magnitude(blocks: Array) -> Array:
    """By their bits, so that a NaN wins on every device."""
    return jnp.abs(blocks).view(jnp.int32).max(-1, keepdims=True, initial=0).view(jnp.float32)


def to_mxfp8(rows: Array) -> Quantised:
    """A scale is the least power of two, from 2^-126, under which its block fits E4M3."""
    blocks = _in_blocks(rows.astype(jnp.float32), MXFP8_BLOCK)
    largest = largest_magnitude(blocks)
    up_to_next_power, largest_exponent = 0x1FFFFF, 8  # as 448 is 1.75 * 2^8
    rounded_up = (largest.view(jnp.uint32) + up_to_next_power >> _FRACTION_BITS).astype(jnp.int32)
    exponents = jnp.maximum(rounded_up - largest_exponent, 1)
    scales = jnp.where(jnp.isfinite(largest), exponents, _NAN_SCALE).astype(jnp.uint8)
    return Quantised(
        _joined(_to_e4m3(blocks * _power_of_two(2 * _BIAS - exponents))), scales[..., 0]
    )


def from_mxfp8(quantised: Quantised) -> Array:
    scales = jnp.where(quantised.scales == _NAN_SCALE, jnp.nan, _power_of_two(quantised.scales))
    return _joined(_in_blocks(_from_e4m3(quantised.values), MXFP8_BLOCK) * scales[..., None])


def nvfp4_gain(amax: Array) -> Array:
    """The factor that takes `amax` to the largest value under the largest scale."""
    largest = float8.LARGEST * float(_FLOAT4_MAGNITUDES[-1])
    return _rounded_quotient(largest, jnp.maximum(amax, float8.SMALLEST_AMAX))


def _rounded_quotient(dividend: float, divisors: Array) -> Array:
    """By long division of the significands, which takes as many bits at a time as int32 can."""
    digits, digit_bits, unit = 4, 7, 2 ** (_FRACTION_BITS + 1)
    fraction, exponent = math.frexp(dividend)
    fractions, exponents = jnp.frexp(divisors)
    significands = (fractions * unit).astype(jnp.int32)
    quotients, remainders = jnp.divmod(int(fraction * unit), significands)
    for _ in range(digits):
        digit, remainders = jnp.divmod(remainders << digit_bits, significands)
        quotients = quotients << digit_bits | digit
    # The last bit breaks what would look like a tie.
    rounded = (quotients | jnp.minimum(remainders, 1)).astype(jnp.float32) * 2.0 ** -(
        digits * digit_bits
    )
    exact = rounded * _power_of_two(_BIAS + exponent - exponents)
    return jnp.where(jnp.isfinite(divisors), exact, dividend / divisors)


def to_nvfp4(rows: Array, gain: Array) -> Quantised:
    """Of `rows * gain`. Both scales and values saturate."""
    blocks = _in_blocks(rows.astype(jnp.float32) * gain, NVFP4_BLOCK)
    scale_bits = _to_e4m3(largest_magnitude(blocks) * (1 / _FLOAT4_MAGNITUDES[-1]))
    scales, magnitudes = _from_e4m3(scale_bits), jnp.abs(blocks)
    codes = jnp.zeros_like(blocks, jnp.uint8)
    for code, tie in enumerate((_FLOAT4_MAGNITUDES[:-1] + _FLOAT4_MAGNITUDES[1:]) / 2):
        is_past = magnitudes >= tie * scales if code % 2 else magnitudes > tie * scales
        codes += (is_past & (scales > 0)).astype(jnp.uint8)
    codes = _joined(codes | jnp.signbit(blocks).astype(jnp.uint8) * _FLOAT4_SIGN)
    return Quantised(codes[..., ::2] | codes[..., 1::2] << 4, scale_bits[..., 0])


def from_nvfp4(quantised: Quantised) -> Array:
    """With the gain still in it."""
    codes = _joined(jnp.stack([quantised.values & 0xF, quantised.values >> 4], -1))
    signed = np.concatenate([_FLOAT4_MAGNITUDES, -_FLOAT4_MAGNITUDES])
    values = jnp.take(signed, codes.astype(jnp.int32), mode="clip")
    return _joined(_in_blocks(values, NVFP4_BLOCK) * _from_e4m3(quantised.scales)[..., None])


def shape_of_tiles(rows: int, blocks: int) -> tuple[int, ...]:
    """For scales of a weight's transpose, whose first half of `rows` is the gate's."""
    return 2, ceil_div(rows // 2, TILE_ROWS), ceil_div(blocks, TILE_BLOCKS), TILE_ROWS * TILE_BLOCKS


def as_tiles(scales: Array) -> Array:
    """Row r and block b of a tile lie at its byte r % 32 * 16 + r // 32 * 4 + b."""
    *stack, rows, blocks = scales.shape
    shape = shape_of_tiles(rows, blocks)
    halves = _padded(
        _padded(scales.reshape(*stack, 2, rows // 2, blocks), -2, TILE_ROWS), -1, TILE_BLOCKS
    )
    split = halves.reshape(
        *stack, *shape[:2], TILE_ROWS // _TILE_LANES, _TILE_LANES, shape[2], TILE_BLOCKS
    )
    return split.swapaxes(-4, -2).reshape(*stack, *shape)


def from_tiles(tiles: Array, rows: int, blocks: int) -> Array:
    *stack, _, down, across, _ = tiles.shape
    split = tiles.reshape(*tiles.shape[:-1], _TILE_LANES, TILE_ROWS // _TILE_LANES, TILE_BLOCKS)
    halves = split.swapaxes(-4, -2).reshape(*stack, 2, down * TILE_ROWS, across * TILE_BLOCKS)
    return halves[..., : rows // 2, :blocks].reshape(*stack, rows, blocks)
