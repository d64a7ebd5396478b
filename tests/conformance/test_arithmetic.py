"""Each operation of a program gives what XLA's does, on the edges of its range too."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_attn

INTEGERS = [0, 1, -1, 2, 5, -7, 31, 32, 33, 127, 200, -129, 2**31 - 1, -(2**31) + 1, -(2**31)]
FLOATS = [
    0,
    0.5,
    -0.5,
    1,
    1.5,
    2.5,
    -2.5,
    3e-6,
    7.3,
    -40,
    300.7,
    65519,
    65520,
    3e9,
    -5e9,
    np.inf,
    -np.inf,
    np.nan,
]

COMPARISONS = [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge]
OF_INTEGERS = [
    lax.add,
    lax.sub,
    lax.mul,
    lax.div,
    lax.rem,
    lax.min,
    lax.max,
    lax.shift_left,
    *COMPARISONS,
]
OF_INTEGERS += [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, jnp.floor_divide, jnp.remainder]
OF_INTEGERS += [lambda a, b: ~a, lambda a, b: a**3, lambda a, b: a // 8, lambda a, b: a % 8]
OF_INTEGERS += [
    lambda a, b: jnp.sign(a),
    lambda a, b: jnp.abs(a),
    lambda a, b: a.astype("float32") > 2.0**30,
]
OF_WORDS = [lax.shift_right_logical, lax.shift_right_arithmetic]
OF_WORDS += [lambda a, b: lax.population_count(a), lambda a, b: lax.clz(a)]


def of_one(*functions):
    return [lambda a, b, function=function: function(a) for function in functions]


def cast(dtype):
    return lambda a: a.astype(dtype)


EXACT_OF_FLOATS = [lax.add, lax.sub, lax.mul, lax.rem, lax.min, lax.max, *COMPARISONS]
EXACT_OF_FLOATS += of_one(
    lax.neg, lax.abs, lax.sign, lax.floor, lax.ceil, lax.round, jnp.rint, lax.is_finite
)
EXACT_OF_FLOATS += of_one(
    *map(cast, ("int32", "uint32", "int8", "uint16", "bool", "bfloat16", "float16"))
)
ROUNDED = [
    lax.div,
    lax.pow,
    lambda a, b: a**-2,
    *of_one(lax.sqrt, lax.rsqrt, lax.exp, lax.exp2, lax.expm1),
]
ROUNDED += of_one(
    lax.log, lax.log1p, lax.tanh, lax.logistic, lax.sin, lax.cos, lax.erf, jax.nn.softplus
)
ROUNDED += of_one(jnp.log2, jnp.log10)
OF_BOOLS = [*COMPARISONS, lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lax.min, lax.max]

TABLES = {
    "int32": ("int32", INTEGERS, OF_INTEGERS + OF_WORDS, 0),
    "uint32": ("uint32", INTEGERS, OF_INTEGERS + OF_WORDS, 0),
    "int8": ("int8", INTEGERS, OF_INTEGERS, 0),
    "bool": ("bool", [0, 1, 1, 0, 1], OF_BOOLS, 0),
    "float32": ("float32", FLOATS, EXACT_OF_FLOATS, 0),
    "transcendental": ("float32", FLOATS, ROUNDED, 1e-5),
}


def as_logit(x, upper_half):
    """A logit must be finite, and holds only half of an int32 exactly."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.where(x != x, -123, jnp.clip(x.astype("float32"), -1e30, 1e30))
    return jnp.where(upper_half, x.astype("int32") >> 16, x.astype("int32") & 0xFFFF).astype(
        "float32"
    )


@pytest.mark.parametrize("table", TABLES)
def test_operations(backend, table):
    """With one key, the largest logit is the only one. Rows have operands, and heads operations."""
    dtype, numbers, operations, tolerance = TABLES[table]
    left, right = jnp.asarray(np.array(list(itertools.product(numbers, repeat=2))).astype(dtype).T)

    def score_mod(score, b, h, i, j):
        results = [operation(left[i], right[i]) for operation in operations]
        floats = {
            n: x.astype("float32")
            for n, x in enumerate(results)
            if jnp.issubdtype(x.dtype, jnp.floating)
        }
        integer, real = jnp.int32(0), jnp.float32(0)
        for number, result in enumerate(results):
            if number in floats:
                real = lax.select(h == number, floats[number], real)
            else:
                integer = lax.select(h == number, result.astype("int32"), integer)
        return as_logit(real, False) + as_logit(integer, b == 1)

    query = jnp.zeros((2, left.size, len(operations), 64), jnp.bfloat16)
    key = query[:, :1, :1]
    *_, got = jax_attn.attention_with_lse(
        query, key, key, score_mod=score_mod, return_max_logits=True, implementation="fused"
    )
    with jax.default_device(jax.devices("cpu")[0]):
        given = np.asarray(left), np.asarray(right)
        results = [operation(*map(jnp.asarray, given)) for operation in operations]
        expected = [[as_logit(x, half) for x in results] for half in (False, True)]
    np.testing.assert_allclose(
        got,
        np.transpose(expected, (0, 2, 1)),
        rtol=tolerance,
        atol=tolerance / 1e3,
    )
