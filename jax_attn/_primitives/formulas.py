"""What each primitive computes, in plain JAX.

The derivatives start again from the inputs and ignore `out` and `lse`. Differentiating them
therefore accounts for the whole dependence, with no rule for those two. Only where the keys are
one part of a row's do they use both, which then are the whole row's.
"""

from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp

from jax_attn import _reference
from jax_attn._operands import (
    DIFFERENTIABLE,
    EXTRA_GRADIENTS,
    REMAINDER,
    RESULTS,
    Arrays,
    derivative,
    inputs_among,
    result_type,
)
from jax_attn._options import Options


def differentiated(names: Collection[str], options: Options) -> list[str]:
    """The operands whose gradients the backward primitive gives."""
    unasked = set(EXTRA_GRADIENTS) - set(options.extra_gradients)
    return [name for name in DIFFERENTIABLE if name in names and name not in unasked]


def forward(operands: Arrays, options: Options) -> Arrays:
    results = _results(operands, options)
    # Only a backward kernel reads it, and that follows only a forward kernel.
    return results | {REMAINDER: jnp.zeros_like(results["lse"])}


def tangent(operands: Arrays, options: Options) -> Arrays:
    point, direction = {}, {}
    for name in DIFFERENTIABLE:
        if derivative(name) in operands:
            pair = jnp.broadcast_arrays(operands[name], operands[derivative(name)])
            point[name], direction[name] = pair
    _, tangents = jax.jvp(_as_function(operands, options), (point,), (direction,))
    return {derivative(name): x for name, x in tangents.items()}


def backward(operands: Arrays, options: Options) -> Arrays:
    point = {
        name: jnp.broadcast_to(operands[name], result_type(derivative(name), operands).shape)
        for name in differentiated(operands, options)
    }
    results, pull_back = jax.vjp(_as_function(operands, options), point)
    (gradients,) = pull_back(
        {name: operands.get(derivative(name), jnp.zeros_like(x)) for name, x in results.items()}
    )
    return {derivative(name): x for name, x in gradients.items()}


def _results(operands: Arrays, options: Options) -> Arrays:
    return dict(zip(RESULTS, _reference.chunked_attention(operands, options), strict=True))


def _as_function(operands: Arrays, options: Options) -> Callable[[Arrays], Arrays]:
    """Of the inputs that it is given, with the others held fixed."""

    def function(varied: Arrays) -> Arrays:
        results = _results(inputs_among(operands) | varied, options)
        return _effect_on_whole(results, operands) if options.is_part else results

    return function


def _effect_on_whole(part: Arrays, whole: Arrays) -> Arrays:
    """Has the same first derivatives as merging the part with the others would."""
    lse = whole["lse"]
    share = jnp.exp(part["lse"] - jnp.where(lse == -jnp.inf, 0, lse))
    difference = part["out"].astype(lse.dtype) - whole["out"].astype(lse.dtype)
    out = share.swapaxes(-1, -2)[..., None] * difference
    return {"out": out.astype(whole["out"].dtype), "lse": share}
