"""Traces a user's function, separates what it captures, and has JAX differentiate it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal

from jax_attn._backends.native import plan
from jax_attn._mods.arrays import Index, Lazy, flat_index
from jax_attn._mods.builder import UncompilableError, too_large
from jax_attn._mods.reduction import Reduction, stored_dtype
from jax_attn._spec.functions import Function, Uncompiled
from jax_attn._spec.program import Indices, Partial, Program

_INPUTS = ("score", *Indices._fields)


class Traced(NamedTuple):
    function: Function | None  # None for a mask of which nothing is left
    captures: list[Array]
    reach: tuple[int | None, int | None] = (None, None)  # a mask's bounds on key - query


def trace_score(score_mod: Callable[..., Any], dtype: Any) -> Traced:
    """`dtype` is that of the logits."""

    def checked(*inputs: Array) -> Array:
        result = _scalar(score_mod(*inputs), "score_mod")
        if not jnp.issubdtype(result.dtype, jnp.floating):
            raise TypeError(f"score_mod must return a float, got {result.dtype}")
        return result.astype(dtype)

    return _Tracing(checked, "score_mod", dtype).traced(_Tracing.as_score)


def trace_mask(mask_mod: Callable[..., Any], *, splits_off_band: bool) -> Traced:
    def checked(_: Array, *indices: Array) -> Array:
        result = _scalar(mask_mod(*indices), "the mask function")
        if result.dtype != jnp.bool_:
            raise TypeError(f"the mask function must return a bool, got {result.dtype}")
        return result

    tracing = _Tracing(checked, "the mask function", np.float32)
    return tracing.traced(functools.partial(_Tracing.as_mask, splits_off_band=splits_off_band))


def _scalar(result: Any, name: str) -> Array:
    if not isinstance(result, jax.Array | np.ndarray | np.generic | int | float) or jnp.shape(
        result
    ):
        raise TypeError(f"{name} must return one scalar, got {result!r}")
    return jnp.asarray(result)


class _Tracing:
    def __init__(self, function: Callable[..., Array], name: str, dtype: Any) -> None:
        self._name = name
        self._inputs = [np.zeros((), dtype), *np.zeros(len(Indices._fields), np.int32)]
        self._jaxpr, self._captures = _hoisted(jax.make_jaxpr(function)(*self._inputs))
        self._reduction = Reduction()
        self._build = self._reduction.build

    def traced(self, compile_it: Callable[["_Tracing"], Traced]) -> Traced:
        try:
            return compile_it(self)
        except UncompilableError as error:
            shapes = tuple(map(jnp.shape, self._captures))
            return Traced(Uncompiled(self._jaxpr, f"{self._name} {error}", shapes), self._captures)

    def as_mask(self, splits_off_band: bool) -> Traced:
        result = self._reduce(self._jaxpr)
        if not splits_off_band:
            return self._finish(result)
        result, reach = self._build.split_off_band(result)
        traced = Traced(None, []) if self._build.known(result) else self._finish(result)
        return traced._replace(reach=reach)

    def as_score(self) -> Traced:
        if self._inputs[0].dtype != jnp.float32:
            raise UncompilableError(f"is applied to scores of {self._inputs[0].dtype}")
        result = self._reduce(self._jaxpr)
        one = self._build.constant(1.0)
        by_score = self._derivative_by(len(self._captures))
        slope = self._reduce(by_score, self._reduction.scalar(jax.typeof(self._inputs[0]), one))
        partials = [
            partial
            for number, array in enumerate(self._captures)
            if jnp.issubdtype(array.dtype, jnp.floating)
            for partial in self._partials(array, self._derivative_by(number))
        ]
        return self._finish(result, None if slope == one else slope, tuple(partials))

    def _partials(self, array: Array, derivative: Any) -> list[Partial]:
        """One for each place that is read. The tangent is then 1 there, and 0 at the others."""
        aval = jax.typeof(array)
        places: dict[Any, Any] = {}

        def along(chosen: int | None) -> int:
            def tangent_at(index: Index) -> int:
                place = flat_index(self._build, index, aval.shape)
                places[place] = None
                return self._build.constant(float(place == chosen))

            return self._reduce(derivative, Lazy.of(aval, tangent_at))

        along(None)
        partials = [Partial(self._reduction.load(array, x), along(x)) for x in list(places)]
        return [x for x in partials if self._build.known(x.derivative) != 0]

    def _derivative_by(self, number: int) -> Any:
        """A jaxpr with one more input: the tangent of that one."""

        def tangent_of(*arguments: Array) -> Array:
            *given, tangent = arguments

            def function(own: Array) -> Array:
                inputs = [*given[:number], own, *given[number + 1 :]]
                return jax.core.eval_jaxpr(self._jaxpr, [], *inputs)[0]

            return jax.jvp(function, (given[number],), (tangent,))[1]

        arguments = [*self._captures, *self._inputs]
        return jax.make_jaxpr(tangent_of)(*arguments, arguments[number])

    def _reduce(self, jaxpr: Any, *more: Lazy) -> int:
        reduction = self._reduction
        inputs = [
            reduction.scalar(jax.typeof(x), self._build.add(name))
            for name, x in zip(_INPUTS, self._inputs, strict=True)
        ]
        (result,) = reduction.run(jaxpr, [*map(reduction.captured, self._captures), *inputs, *more])
        return result.at(())

    def _finish(self, result: int, *derivatives: Any) -> Traced:
        program = Program(tuple(self._build.instructions), result, *derivatives).pruned()
        if len(program.instructions) > plan.max_instructions:
            raise too_large()
        arrays = map(jnp.asarray, self._reduction.captures)
        return Traced(program, [x.astype(stored_dtype(x.dtype)) for x in arrays])


def _hoisted(closed: Any) -> tuple[Any, list[Array]]:
    """A jaxpr of the captures and the inputs, and those captures.

    Whatever does not depend on the inputs is computed here and now, by JAX, and becomes a capture.
    So it may use any operation. Only scalars that are made of literals stay, as constants.
    """
    jaxpr = closed.jaxpr
    early, late = [], []
    is_captured = dict.fromkeys(jaxpr.constvars, True)  # for all that is known without the inputs
    for equation in jaxpr.eqns:
        variables = [x for x in equation.invars if not isinstance(x, Literal)]
        if all(x in is_captured for x in variables) and not equation.effects:
            early.append(equation)
            has_arrays = any(x.aval.shape for x in (*equation.invars, *equation.outvars))
            leaves = has_arrays or any(map(is_captured.get, variables)) or not equation.invars
            is_captured |= dict.fromkeys(equation.outvars, leaves)
            if leaves:
                continue
        late.append(equation)
    used = (x for variables in (*(own.invars for own in late), jaxpr.outvars) for x in variables)
    captures = list(
        dict.fromkeys(x for x in used if not isinstance(x, Literal) and is_captured.get(x))
    )
    debug_info = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
    before = jaxpr.replace(invars=[], eqns=early, outvars=captures, debug_info=debug_info)
    after = jaxpr.replace(
        constvars=[], invars=[*captures, *jaxpr.invars], eqns=late, debug_info=debug_info
    )
    return after, [jnp.asarray(x) for x in jax.core.eval_jaxpr(before, closed.consts)]
