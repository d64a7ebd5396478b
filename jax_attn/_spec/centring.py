"""The correction of cpp/core/centring.h, for a backward pass whose keys come in parts.

A row of dS sums to a known value only over all its keys, so no part can correct its own share of
dQ. Each gives that share unrounded, with these terms, and the total is corrected once:

    centres    a mean of keys that the query sees in this part, or zeros if it found none
    row_sums   the sum of the row's gradients of the logits
    slopes     the sum of the row's weights times the nonlinearity's slope, if there is one

In exact arithmetic the correction is zero, and so are its derivatives.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jax_attn._spec import reference
from jax_attn._spec.operands import Arrays, inputs_among
from jax_attn._spec.options import Options


def merged(earlier: Arrays, part: Arrays) -> Arrays:
    """A query keeps the first centre that it gets."""
    has_centre = earlier["centres"].any(-1, keepdims=True)
    sums = {name: earlier[name] + part[name] for name in ("row_sums", "slopes")}
    return sums | {"centres": jnp.where(has_centre, earlier["centres"], part["centres"])}


def corrected(gradients: Arrays, terms: Arrays, operands: Arrays, options: Options) -> Arrays:
    """`terms` are merged over all parts, and `operands` those of the backward pass."""
    excess = jnp.where(operands["lse"] == -jnp.inf, 0, terms["row_sums"] - operands["d_lse"])
    if options.is_nonlinear:
        excess *= terms["slopes"]
    return along_centres(gradients, -excess, terms["centres"], operands, options)


def along_centres(
    gradients: Arrays, amounts: Array, centres: Array, operands: Arrays, options: Options
) -> Arrays:
    """The gradients, had each row of dS given so much more to a key that equals its centre."""
    change = amounts.swapaxes(-1, -2)[..., None] * centres.astype(amounts.dtype)
    changes = {"d_query": change * _scale(operands, options, axes=3)}
    if "scales" in operands:
        query = jnp.where(change == 0, 0, operands["query"].astype(change.dtype))  # padding
        changes["d_scales"] = (change * query).sum((-3, -2, -1))
    return gradients | {
        name: gradients[name] + jax.lax.stop_gradient(x) for name, x in changes.items()
    }


def in_plain_jax(out: Array, share: Array, operands: Arrays, options: Options) -> Arrays:
    """The terms of a part that has this output, and this share of each row's weight."""
    keys_as_values = inputs_among(operands) | {"value": operands["key"]}
    centres, _ = reference.chunked_attention(
        keys_as_values, dataclasses.replace(options, dropout_rate=0.0)
    )

    def per_row(x: Array) -> Array:
        return jnp.where(share == 0, 0, x.sum(-1).swapaxes(-1, -2))

    d_share = per_row(operands["d_out"] * (out - operands["out"])) + operands.get("d_lse", 0)
    terms = {"centres": centres, "row_sums": share * d_share, "slopes": share}
    if options.is_nonlinear and options.score_function is not None:
        # The mean of the slopes is how fast the log-sum-exp follows a shift of all scores.
        def lse_after(shift: Array) -> Array:
            return reference.chunked_attention(inputs_among(operands) | {"bias": shift}, options)[1]

        one = jnp.ones([1] * operands["query"].ndim, share.dtype)
        terms["slopes"] *= jax.jvp(lse_after, (0 * one,), (one,))[1]
    elif options.is_nonlinear:
        logits = per_row(operands["query"] * centres) * _scale(operands, options, axes=2)
        terms["slopes"] *= jax.grad(lambda x: reference.nonlinearity(x, options).sum())(logits)
    return jax.lax.stop_gradient(terms)


def _scale(operands: Arrays, options: Options, axes: int) -> Array | float:
    if "scales" not in operands:
        return options.scale
    return jnp.expand_dims(operands["scales"], range(-axes, 0))
