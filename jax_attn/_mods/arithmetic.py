"""JAX's elementwise primitives, in the operations of a program.

A program has only bool, int32 and float32. A narrower number is kept in those, and is wrapped or
rounded after each operation.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_attn._mods.builder import Builder, UncompilableError

_AS_THEY_ARE = {
    "f32": "add sub mul rem pow min max neg abs floor sqrt eq lt le "
    "exp expm1 log log1p sin cos erf tanh",
    "s32": "add sub mul div rem min max and or xor eq lt",
    "u32": "div rem lt",
    "bool": "not and or",
}
_RENAMED = {
    "shift_left": "shl_s32",
    "shift_right_arithmetic": "shr_s32",
    "shift_right_logical": "shr_u32",
    "population_count": "popcount_s32",
    "clz": "clz_s32",
}
# These move a value or choose one, so that its dtype's range is no concern.
_EXACT = ("select_n", "min", "max", "clamp", "stop_gradient")


def kind_of(dtype: Any) -> str:
    if jnp.issubdtype(dtype, jnp.floating) and dtype.name in (
        "bfloat16",
        "float16",
        "float32",
        "float64",
    ):
        return "f32"
    if jnp.issubdtype(dtype, jnp.integer) and jnp.iinfo(dtype).bits >= 8:
        return "s32" if jnp.issubdtype(dtype, jnp.signedinteger) else "u32"
    if dtype == jnp.bool_:
        return "bool"
    raise UncompilableError(f"uses {dtype}")


def is_wide_integer(aval: Any) -> bool:
    """Python's own integers are weakly typed, and count as int32."""
    return (
        jnp.issubdtype(aval.dtype, jnp.integer) and aval.dtype.itemsize > 4 and not aval.weak_type
    )


def constant(build: Builder, number: Any, dtype: Any) -> int:
    kind = kind_of(dtype)
    if (
        kind in ("s32", "u32")
        and dtype.itemsize > 4
        and not -(2**31) * (kind == "s32") <= int(number) < 2**31
    ):
        raise UncompilableError(f"uses the {dtype} {number}")
    return build.constant({"f32": float, "bool": bool}.get(kind, int)(number))


def apply(
    build: Builder, name: str, values: list[int], dtype: Any, result: Any, params: Mapping[str, Any]
) -> int:
    """`dtype` is that of the last operand, and `result` the type of the result."""
    arithmetic = _Arithmetic(build, dtype)
    if name == "convert_element_type":
        return arithmetic.convert(values[0], result.dtype)
    if name == "bitcast_convert_type" and dtype.itemsize == result.dtype.itemsize == 4:
        is_float = [kind_of(x) == "f32" for x in (dtype, result.dtype)]
        if is_float[0] == is_float[1]:
            return values[0]
        return build("bits_from_f32" if is_float[0] else "f32_from_bits", *values)
    value = arithmetic.compute(name, *values, **params)
    if name in _EXACT:
        return value
    # Indexing under jax_enable_x64 adds a size to a negative index.
    if is_wide_integer(result) and not (name == "add" and build.known(values[1]) is not None):
        raise UncompilableError(f"computes in {result.dtype}")
    return _Arithmetic(build, result.dtype).narrow(value)


class _Arithmetic:
    """On values of one dtype."""

    def __init__(self, build: Builder, dtype: Any) -> None:
        self._build = build
        self._dtype = dtype
        self._kind = kind_of(dtype)

    def compute(self, name: str, *values: int, **params: Any) -> int:
        kind, build = self._kind, self._build
        if name in _AS_THEY_ARE[kind].split():
            return build(f"{name}_{kind}", *values)
        if kind == "u32" and name in ("add", "sub", "mul", "and", "or", "xor", "eq"):
            return build(f"{name}_s32", *values)
        if name in _RENAMED and (self._dtype.itemsize >= 4 or name == "shift_left"):
            return build(_RENAMED[name], *values)
        if (rule := self._rules(params).get(name)) is None:
            raise UncompilableError(f"uses {name}, which no kernel can compute in {self._dtype}")
        return rule(*values)

    def _rules(self, params: Mapping[str, Any]) -> dict[str, Callable[..., int]]:
        """Those of its own kind go before the others."""
        do, number, build = self.compute, self._number, self._build
        negation = functools.partial(build, "not_bool")
        rules: dict[str, Callable[..., int]] = {
            "add_any": lambda a, b: do("add", a, b),
            "ne": lambda a, b: negation(do("eq", a, b)),
            "gt": lambda a, b: do("lt", b, a),
            "le": lambda a, b: negation(do("lt", b, a)),
            "ge": lambda a, b: do("le", b, a),
            "min": lambda a, b: self._select(do("lt", b, a), b, a),
            "max": lambda a, b: self._select(do("lt", a, b), b, a),
            "clamp": lambda low, x, high: do("min", do("max", x, low), high),
            "select_n": self._select_n,
            "stop_gradient": lambda x: x,
            "square": lambda x: do("mul", x, x),
            "integer_pow": lambda x: self._power(x, params["y"]),
            "sign": lambda x: self._select(
                do("lt", number(0), x),
                number(1),
                self._select(do("lt", x, number(0)), number(-1), x),
            ),
        }
        if self._kind == "bool":
            return rules | {
                "xor": lambda a, b: self._select(a, negation(b), b),
                "eq": lambda a, b: self._select(a, b, negation(b)),
                "lt": lambda a, b: do("and", negation(a), b),
            }
        if self._kind != "f32":
            return rules | {
                "neg": lambda x: do("sub", number(0), x),
                "not": lambda x: do("xor", x, number(-1)),
                "abs": build.magnitude,
            }
        return rules | {
            "div": self._divide,
            "stop_gradient": lambda x: build("detach_f32", x),
            "ceil": lambda x: do("neg", do("floor", do("neg", x))),
            "round": lambda x: self._round(x, params["rounding_method"]),
            "rsqrt": lambda x: do("div", number(1), do("sqrt", x)),
            "exp2": lambda x: do("exp", do("mul", x, number(math.log(2)))),
            "log2": lambda x: do("mul", do("log", x), number(1 / math.log(2))),
            "one_minus_square": lambda x: do(
                "mul", do("add", number(1), x), do("sub", number(1), x)
            ),
            "fma": lambda a, b, c: do("add", do("mul", a, b), c),
            "fmuladd": lambda a, b, c: do("fma", a, b, c),
            "polynomial": lambda x, *lowest_first: functools.reduce(
                lambda higher, coefficient: do("fma", higher, x, coefficient), lowest_first[::-1]
            ),
            "logistic": lambda x: do(
                "div", number(1), do("add", number(1), do("exp", do("neg", x)))
            ),
            "erfc": lambda x: do("sub", number(1), do("erf", x)),
            "is_finite": lambda x: do("lt", do("abs", x), number(math.inf)),
        }

    def _number(self, number: float) -> int:
        return self._build.constant(float(number) if self._kind == "f32" else int(number))

    def _select(self, condition: int, a: int, b: int) -> int:
        build = self._build
        if self._kind != "bool":
            return build("select_f32" if self._kind == "f32" else "select_s32", condition, a, b)
        otherwise = build("and_bool", build("not_bool", condition), b)
        return build("or_bool", build("and_bool", condition, a), otherwise)

    def _select_n(self, which: int, *cases: int) -> int:
        """`which` has been made an int32 if there are more than two cases, and else a bool."""
        if len(cases) == 2:
            return self._select(which, cases[1], cases[0])
        result, build = cases[0], self._build
        for number, case in enumerate(cases[1:]):
            result = self._select(build("lt_s32", build.constant(number), which), case, result)
        return result

    def _divide(self, a: int, b: int) -> int:
        """Like XLA, by the reciprocal of a constant."""
        if (divisor := self._build.known(b)) is not None and 1e-30 < abs(divisor) < 1e30:
            return self._build("mul_f32", a, self._number(1 / divisor))
        return self._build("div_f32", a, b)

    def _power(self, base: int, exponent: int) -> int:
        if exponent < 0:
            return self.compute("div", self._number(1), self._power(base, -exponent))
        if exponent == 0:
            return self._number(1)
        half = self._power(base, exponent // 2)
        square = self.compute("mul", half, half)
        return self.compute("mul", square, base) if exponent % 2 else square

    def _round(self, x: int, method: Any) -> int:
        do = self.compute
        even = self._build("rint_f32", x)
        if method == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
            return even
        half = self._number(0.5)
        is_tie = do("eq", do("abs", do("sub", x, even)), half)
        return self._select(is_tie, do("add", x, do("mul", do("sign", x), half)), even)

    def convert(self, value: int, dtype: Any) -> int:
        build, target = self._build, _Arithmetic(self._build, dtype)
        if target._kind == "bool":
            return value if self._kind == "bool" else self.compute("ne", value, self._number(0))
        if self._kind == "bool":
            return target._select(value, target._number(1), target._number(0))
        is_unsigned_word = "u32" in (self._kind, target._kind) and self._dtype.itemsize >= 4
        if (
            target._kind != "f32"
            and dtype.itemsize > 4
            and (self._kind == "f32" or is_unsigned_word)
        ):
            raise UncompilableError(f"computes in {dtype}")
        if self._kind == "f32" and target._kind != "f32":
            value = build(f"{target._kind}_from_f32", value)
            if dtype.itemsize == 4:
                return value
            limits = np.iinfo(dtype)
            return target.compute(
                "clamp", build.constant(limits.min), value, build.constant(limits.max)
            )
        if self._kind != "f32" and target._kind == "f32":
            value = build(f"f32_from_{self._kind}", value)
        return target.narrow(value)

    def narrow(self, value: int) -> int:
        build, spare_bits = self._build, 32 - 8 * self._dtype.itemsize
        if spare_bits <= 0 or self._kind == "bool":
            return value
        if self._kind == "f32":
            return build("round_to_f16" if self._dtype == jnp.float16 else "round_to_bf16", value)
        shift = build.constant(spare_bits)
        return build(f"shr_{self._kind}", build("shl_s32", value, shift), shift)
