"""Forward-mode derivatives of a Case, and their judge."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from tests import baseline, cases
from tests.compiling import QUICKLY


def directions_of(case):
    return tuple(cases.normal([8, i], x.shape, x.dtype) for i, x in enumerate(case.inputs))


def run(case, directions):
    """The tangents of the output and of the log-sum-exp."""

    @functools.partial(jax.jit, compiler_options=QUICKLY)
    def tangents(inputs, directions, traced):
        options = case.options | traced | {"implementation": "fused"}
        return jax.jvp(lambda *own: cases._attend(own, options), inputs, directions)[1]

    return jax.device_get(tangents(case.inputs, directions, case._traced))


def oracle(inputs, directions, rules):
    """In float64 NumPy: both tangents, and the root of the sum of squares of their terms."""
    group = inputs[0].shape[2] // inputs[1].shape[2]
    (query, key, value), (d_query, d_key, d_value) = (
        [
            np.asarray(x, np.float64).swapaxes(1, 2).repeat(n, 1)
            for x, n in zip(own, (1, group, group), strict=True)
        ]
        for own in (inputs, directions)
    )
    logits = np.where(rules.visible, rules.scale * query @ key.mT, -np.inf)
    d_logits = rules.scale * (d_query @ key.mT + query @ d_key.mT)
    sinks = -np.inf if rules.sinks is None else rules.sinks.astype(np.float64)[:, None, None]
    lse = np.logaddexp(np.logaddexp.reduce(logits, axis=-1, keepdims=True), sinks)
    weights = np.exp(logits - np.where(np.isfinite(lse), lse, 0))
    d_lse = (weights * d_logits).sum(-1, keepdims=True)
    d_weights = weights * (d_logits - d_lse)
    results = d_weights @ value + weights @ d_value, d_lse[..., 0]
    squares = d_weights**2 @ value**2 + weights**2 @ d_value**2, (weights * d_logits**2).sum(-1)
    roundoff = np.finfo(np.float32).eps * (1 + np.abs(np.where(rules.visible, logits, 0)).max())
    return (
        [x.swapaxes(1, 2) for x in results],
        [np.sqrt(x).swapaxes(1, 2) for x in squares],
        roundoff,
    )


@functools.partial(jax.jit, static_argnames="in_tf32", compiler_options=QUICKLY)
def in_plain_jax(inputs, directions, rules, *, in_tf32):
    """The textbook formula, with the roundings of `jax.nn.dot_product_attention`."""

    def product(formula, *sides):
        rounded = map(baseline._as_tf32, sides) if in_tf32 else sides
        return baseline._exact_product(formula, *rounded, preferred_element_type="float32")

    def attention(query, key, value):
        key, value = (x.repeat(query.shape[2] // x.shape[2], axis=2) for x in (key, value))
        logits = jnp.where(
            rules.visible, rules.scale * product("btnh,bsnh->bnts", query, key), -1e30
        )
        lse = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
        if rules.sinks is not None:
            lse = jnp.logaddexp(lse, rules.sinks.astype(jnp.float32)[:, None, None])
        weights = (jnp.exp(logits - lse) * rules.visible).astype(value.dtype)
        return product("bnts,bsnh->btnh", weights, value).astype(value.dtype), lse[..., 0].mT

    return jax.jvp(attention, inputs, directions)[1]


def assert_right(case, directions=None):
    """By the bars of `cases.assert_right`."""
    directions = directions_of(case) if directions is None else directions
    rules = case.rules
    expected, sizes, logit_roundoff = oracle(case.inputs, directions, rules)
    plain = in_plain_jax(case.inputs, directions, rules, in_tf32=case.in_tf32)
    for name, *arrays in zip(
        ("out", "lse"), run(case, directions), expected, sizes, plain, strict=True
    ):
        cases.assert_array_is_right(case, rules, name, *arrays, logit_roundoff)
