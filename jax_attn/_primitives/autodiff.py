"""JVP and transpose rules."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import ad

from jax_attn._primitives.definitions import backward, forward, tangent
from jax_attn._primitives.operation import Names, Operation, by_name, nonzero
from jax_attn._sharding import explicit
from jax_attn._spec import debugging
from jax_attn._spec.operands import (
    CENTRING,
    RESULTS,
    Arrays,
    costs_extra_work,
    derivative,
    differentiable_among,
    is_per_score,
    primal,
    sum_to,
)
from jax_attn._spec.options import Options

RESIDUAL_NAME = "jax_attn_residuals"


def register() -> None:
    ad.primitive_jvps[forward.primitive] = _forward_jvp
    for linear, adjoint in ((tangent, backward), (backward, tangent)):
        ad.primitive_jvps[linear.primitive] = functools.partial(_jvp_of_formula, linear)
        ad.primitive_transposes[linear.primitive] = functools.partial(_transpose, linear, adjoint)


def _named_forward(inputs: Arrays, options: Options) -> Arrays:
    """A remat policy spares the second forward pass only if all results are named, in the JVP."""
    return {name: checkpoint_name(x, RESIDUAL_NAME) for name, x in forward(inputs, options).items()}


def _forward_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, names: Names, options: Options
) -> tuple[list[Array], list[Array]]:
    inputs = by_name(names, primals)
    results = _named_forward(inputs, options)
    residuals = {name: x for name, x in results.items() if name != "max_logits"}
    options = dataclasses.replace(options, max_logits=False)
    if options.quantize:
        # The backward kernel's weights are exp(logit - lse). With an FP8 lse they would be off by
        # the exponential of its error, which grows with the logits.
        options = dataclasses.replace(options, quantize=None)
        residuals = _named_forward(inputs, options)
    residuals = residuals | {
        "lse": checkpoint_name(debugging.as_bits(residuals["lse"]), RESIDUAL_NAME)
    }
    directions = {
        derivative(name): x
        for name, x in nonzero(names, tangents).items()
        if name in differentiable_among(names)
    }
    changes: list[Any] = list(tangent(inputs | residuals | directions, options).values())
    changes += [
        ad.Zero(jax.typeof(x).to_tangent_aval())
        for name, x in results.items()
        if name not in RESULTS
    ]
    return list(results.values()), changes


def _jvp_of_formula(
    operation: Operation,
    primals: Sequence[Array],
    tangents: Sequence[Any],
    *,
    names: Names,
    options: Options,
) -> tuple[list[Array], list[Array]]:
    operands, directions = by_name(names, primals), nonzero(names, tangents)
    results, result_tangents = jax.jvp(
        lambda varied: operation.in_plain_jax(operands | varied, options),
        ({name: operands[name] for name in directions},),
        (directions,),
    )
    in_order = functools.partial(operation.in_order, names=names, options=options)
    return in_order(results), in_order(result_tangents)


def _transpose(
    operation: Operation,
    adjoint: Operation,
    cotangents: Sequence[Any],
    *arguments: Any,
    names: Names,
    options: Options,
) -> list[Array | None]:
    """Each of the two linear operations takes what the other gives, under the same names."""
    point = {name: x for name, x in by_name(names, arguments).items() if primal(name) == name}
    given = nonzero(operation.result_names(names, options), cotangents)
    given = {name: x for name, x in given.items() if name not in CENTRING}
    if adjoint is backward:
        given["d_out"] = ad.instantiate_zeros(cotangents[0])  # the kernels always read it
    asked = {
        name: x.aval for name, x in by_name(names, arguments).items() if ad.is_undefined_primal(x)
    }
    for name in filter(is_per_score, asked):  # its tangent may be mapped where it is not
        shape = jnp.broadcast_shapes(point[primal(name)].shape, asked[name].shape)
        point[primal(name)] = jnp.broadcast_to(point[primal(name)], shape)
    extra = tuple(
        name
        for name in differentiable_among(point)
        if costs_extra_work(name) and derivative(name) in asked
    )
    results = adjoint(point | given, dataclasses.replace(options, extra_gradients=extra))
    return [
        explicit.placed_like(
            sum_to(results[name], asked[name].shape).astype(asked[name].dtype), asked[name]
        )
        if name in asked
        else None
        for name in names
    ]
