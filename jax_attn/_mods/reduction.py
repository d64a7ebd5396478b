"""Reduces a jaxpr to the instructions of a program."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal

from jax_attn._backends.native import plan
from jax_attn._mods import arithmetic
from jax_attn._mods.arrays import Index, Lazy, Movements, element, flat_index
from jax_attn._mods.builder import Builder, UncompilableError

_MOVEMENTS = (
    "broadcast_in_dim",
    "transpose",
    "reshape",
    "squeeze",
    "rev",
    "slice",
    "dynamic_slice",
    "gather",
    "concatenate",
    "stack",
    "iota",
)
_REDUCTIONS = {"sum": "add", "prod": "mul", "min": "min", "max": "max", "and": "and", "or": "or"}
_IDENTITIES = ("copy", "pvary", "name", "reshard", "mesh_cast", "sharding_constraint")
_CALLS = (
    "jit",
    "pjit",
    "closed_call",
    "remat2",
    "checkpoint",
    "custom_jvp_call",
    "custom_vjp_call",
)
_LOADS = {
    "bool": "load_bool",
    "int32": "load_s32",
    "float32": "load_f32",
    "bfloat16": "load_bf16",
    "float16": "load_f16",
}
_MOST_ELEMENTS = 2**30 - 1024  # kMaxPosition


def stored_dtype(dtype: Any) -> Any:
    """In which a kernel gets a capture."""
    if dtype.name in _LOADS:
        return dtype
    return jnp.dtype(jnp.float32 if arithmetic.kind_of(dtype) == "f32" else jnp.int32)


class Reduction:
    def __init__(self) -> None:
        self.build = Builder()
        self.captures: list[Array] = []  # those that something has loaded from

    def scalar(self, aval: Any, value: int) -> Lazy:
        return Lazy.of(aval, lambda _: value)

    def captured(self, array: Any) -> Lazy:
        aval = jax.typeof(array)
        return Lazy.of(
            aval, lambda index: self.load(array, flat_index(self.build, index, aval.shape))
        )

    def load(self, array: Any, index: int) -> int:
        aval = jax.typeof(array)
        if arithmetic.is_wide_integer(aval):
            raise UncompilableError(f"reads an array of {aval.dtype}")
        if not 0 < aval.size <= _MOST_ELEMENTS:
            raise UncompilableError(f"reads an array of {aval.size} elements")
        if not any(array is x for x in self.captures):
            self.captures.append(array)
        if len(self.captures) > plan.max_captures:
            raise UncompilableError(f"reads more than {plan.max_captures} arrays")
        number = next(i for i, x in enumerate(self.captures) if x is array)
        return self.build.add(_LOADS[stored_dtype(aval.dtype).name], index, immediate=number)

    def run(self, closed: Any, arguments: Sequence[Lazy]) -> list[Lazy]:
        """Of a jaxpr, with or without constants."""
        jaxpr = getattr(closed, "jaxpr", closed)
        constants = map(self.captured, getattr(closed, "consts", ()))
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(variable: Any) -> Lazy:
            if not isinstance(variable, Literal):
                return values[variable]
            aval: Any = variable.aval
            if aval.shape:
                return self.captured(variable.val)
            number = arithmetic.constant(self.build, variable.val, aval.dtype)
            return self.scalar(aval, number)

        for equation in jaxpr.eqns:
            self.build.count_attempt()
            results = self._equation(equation, [read(x) for x in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(x) for x in jaxpr.outvars]

    def _equation(self, equation: Any, operands: list[Lazy]) -> list[Lazy]:
        name, params = equation.primitive.name, equation.params
        if name in _IDENTITIES:
            return operands
        if name in _CALLS:
            results = self.run(params.get("jaxpr") or params["call_jaxpr"], operands)
            return self._by_bits(params.get("name"), operands, results) or results
        if name == "cond":
            which, *given = operands
            cases = zip(*(self.run(branch, given) for branch in params["branches"]), strict=True)
            return [self._elementwise("select_n", [which, *own], own[0].aval, {}) for own in cases]
        if len(equation.outvars) != 1:
            raise UncompilableError(f"uses {name}, which no kernel can compute")

        aval = equation.outvars[0].aval
        movements = Movements(self.build, aval)
        if name in _MOVEMENTS:
            rule = getattr(movements, name)
        elif operation := _REDUCTIONS.get(
            name.removeprefix("reduce_") * name.startswith("reduce_")
        ):
            rule = functools.partial(movements.reduce, operation)
        elif operands:
            return [self._elementwise(name, operands, aval, params)]
        else:
            raise UncompilableError(f"uses {name}, which no kernel can compute")
        return [Lazy.of(aval, lambda index: rule(index, *operands, **params))]

    def _elementwise(self, name: str, operands: list[Lazy], aval: Any, params: Any) -> Lazy:
        dtypes = [x.aval.dtype for x in operands]
        wanted = list(dtypes)
        if name == "select_n":
            wanted[0] = np.dtype(bool if len(operands) == 3 else np.int32)
        elif name == "pow":
            wanted[1] = dtypes[0]

        def at(index: Index) -> int:
            values = [element(self.build, x, index) for x in operands]
            for i, (given, dtype) in enumerate(zip(dtypes, wanted, strict=True)):
                if given != dtype:
                    converted = aval.update(dtype=dtype)
                    values[i] = arithmetic.apply(
                        self.build, "convert_element_type", [values[i]], given, converted, {}
                    )
            return arithmetic.apply(self.build, name, values, wanted[-1], aval, params)

        return Lazy.of(aval, at)

    def _by_bits(self, name: Any, operands: list[Lazy], results: list[Lazy]) -> list[Lazy] | None:
        """`//` or `%` by a power of two takes one instruction, where JAX's own rule takes ten."""
        avals = [x.aval for x in (*operands, *results)]
        if (
            name not in ("floor_divide", "remainder")
            or len(avals) != 3
            or any(x.shape for x in avals)
        ):
            return None
        if any(x.dtype != jnp.int32 for x in avals[::2]) or not jnp.issubdtype(
            avals[1].dtype, jnp.integer
        ):
            return None
        build, (number, divisor, result) = self.build, (x.at(()) for x in (*operands, *results))
        size = build.known(divisor)
        if size is None or size <= 0 or size.bit_count() != 1:
            return None
        # The name proves nothing, but equal instructions do.
        (theirs,) = self.run(_jaxpr_of(name), operands)
        if theirs.at(()) != result:
            return None
        if name == "remainder":
            return [self.scalar(avals[2], build("and_s32", number, build.constant(size - 1)))]
        return [
            self.scalar(avals[2], build("shr_s32", number, build.constant(size.bit_length() - 1)))
        ]


@functools.cache
def _jaxpr_of(name: str) -> Any:
    """The body of that function of `jax.numpy`, for two int32."""
    (call,) = jax.make_jaxpr(getattr(jnp, name))(np.int32(0), np.int32(0)).eqns
    return call.params["jaxpr"]
