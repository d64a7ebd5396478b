"""What each primitive computes, in plain JAX.

The derivatives start again from the inputs and ignore `out` and `lse`. Differentiating them
therefore accounts for the whole dependence, with no rule for those two.
"""

from collections.abc import Callable, Collection, Iterable

import jax
import jax.numpy as jnp

from jax_attn import _reference
from jax_attn._options import Options
from jax_attn._primitives.operands import (
    DIFFERENTIABLE,
    EXTRA_GRADIENTS,
    REMAINDER,
    RESULTS,
    Arrays,
    derivative,
    inputs_among,
)


def differentiated(names: Collection[str], options: Options) -> list[str]:
    """The operands whose gradients the backward primitive gives."""
    unasked = set(EXTRA_GRADIENTS) - set(options.extra_gradients)
    return [name for name in DIFFERENTIABLE if name in names and name not in unasked]


def forward(operands: Arrays, options: Options) -> Arrays:
    results = _results(operands, options)
    # Only a backward kernel reads it, and that follows only a forward kernel.
    return results | {REMAINDER: jnp.zeros_like(results["lse"])}


def tangent(operands: Arrays, options: Options) -> Arrays:
    perturbed = [name for name in DIFFERENTIABLE if derivative(name) in operands]
    function, point = _as_function_of(perturbed, operands, options)
    direction = {name: operands[derivative(name)] for name in perturbed}
    _, tangents = jax.jvp(function, (point,), (direction,))
    return {derivative(name): x for name, x in tangents.items()}


def backward(operands: Arrays, options: Options) -> Arrays:
    function, point = _as_function_of(differentiated(operands, options), operands, options)
    results, pull_back = jax.vjp(function, point)
    (gradients,) = pull_back(
        {name: operands.get(derivative(name), jnp.zeros_like(x)) for name, x in results.items()}
    )
    return {derivative(name): x for name, x in gradients.items()}


def _results(operands: Arrays, options: Options) -> Arrays:
    return dict(zip(RESULTS, _reference.chunked_attention(operands, options), strict=True))


def _as_function_of(
    names: Iterable[str], operands: Arrays, options: Options
) -> tuple[Callable[[Arrays], Arrays], Arrays]:
    inputs = inputs_among(operands)
    return (
        lambda varied: _results(inputs | varied, options),
        {name: inputs[name] for name in names},
    )
