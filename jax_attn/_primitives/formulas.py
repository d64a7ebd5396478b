"""What each primitive computes, in plain JAX.

The derivatives start again from the inputs and ignore `out` and `lse`. Differentiating them
therefore accounts for the whole dependence, with no rule for those two.
"""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp

from jax_attn import _reference
from jax_attn._options import Options
from jax_attn._primitives.operands import (
    DIFFERENTIABLE,
    RESULTS,
    Arrays,
    derivative,
    inputs_among,
)


def forward(operands: Arrays, options: Options) -> Arrays:
    return dict(zip(RESULTS, _reference.chunked_attention(options, **operands), strict=True))


def tangent(operands: Arrays, options: Options) -> Arrays:
    perturbed = [name for name in DIFFERENTIABLE if derivative(name) in operands]
    function, point = _as_function_of(perturbed, operands, options)
    direction = {name: operands[derivative(name)] for name in perturbed}
    _, tangents = jax.jvp(function, (point,), (direction,))
    return {derivative(name): x for name, x in tangents.items()}


def backward(operands: Arrays, options: Options) -> Arrays:
    function, point = _as_function_of(operands.keys() & DIFFERENTIABLE, operands, options)
    results, pull_back = jax.vjp(function, point)
    (gradients,) = pull_back(
        {name: operands.get(derivative(name), jnp.zeros_like(x)) for name, x in results.items()}
    )
    return {derivative(name): x for name, x in gradients.items()}


def _as_function_of(
    names: Iterable[str], operands: Arrays, options: Options
) -> tuple[Callable[[Arrays], Arrays], Arrays]:
    inputs = inputs_among(operands)
    return (
        lambda varied: forward(inputs | varied, options),
        {name: inputs[name] for name in names},
    )
