"""Reduces the ways to ask for a matrix product's precision to one of JAX's three levels."""

from typing import Any

import jax
from jax.lax import DotAlgorithm, DotAlgorithmPreset, Precision

_PRODUCTS_THAT_NEED_SPLITTING = ("F32_F32_F32", "F64_F64_F64", "_X3", "_X6", "_X9")
_TF32_FRACTION_BITS = 10


def level(precision: Any) -> Precision:
    """Takes what `jax.lax.dot` does. An algorithm gets a level that is at least as precise."""
    if precision is None:
        precision = jax.config.jax_default_matmul_precision
    if precision is None:
        return Precision.DEFAULT
    if isinstance(precision, tuple | list) and len(precision) == 2:
        return max(map(level, precision), key=lambda side: side.value)
    if isinstance(precision, str) and precision in DotAlgorithmPreset.__members__:
        precision = DotAlgorithmPreset[precision]
    if isinstance(precision, DotAlgorithmPreset):
        if precision is DotAlgorithmPreset.DEFAULT:
            return Precision.DEFAULT
        return _by_algorithm(precision.name.endswith(_PRODUCTS_THAT_NEED_SPLITTING))
    if isinstance(precision, DotAlgorithm):
        sides = (precision.lhs_precision_type, precision.rhs_precision_type)
        is_wide = any(jax.numpy.finfo(side).nmant > _TF32_FRACTION_BITS for side in sides)
        return _by_algorithm(is_wide or precision.num_primitive_operations > 1)
    try:
        return Precision(precision)
    except (TypeError, ValueError):
        raise ValueError(
            "precision must be None, a jax.lax.Precision or its name, a pair of these, or a dot "
            f"algorithm; got {precision!r}"
        ) from None


def _by_algorithm(exceeds_tf32: bool) -> Precision:
    return Precision.HIGHEST if exceeds_tf32 else Precision.HIGH
