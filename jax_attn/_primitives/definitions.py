"""The primitives of attention, and which kernels they take."""

import dataclasses
import functools
from collections.abc import Callable, Collection

import jax

from jax_attn._backends import Backend, convention, fall_back
from jax_attn._primitives import (
    batching,
    formulas,
    functions,
    head_scales,
    kernel_call,
    lowering,
    quantize,
    selection,
)
from jax_attn._primitives.operation import Names, Operation
from jax_attn._sharding.heads import ByHeads
from jax_attn._sharding.scheme import Types
from jax_attn._spec.operands import (
    CENTRING,
    RESULTS,
    Formula,
    derivative,
    has_whole_batch,
    is_per_score,
    primal,
    result_type,
    wide_dtype,
)
from jax_attn._spec.options import Options


def _forward_results(names: Collection[str], options: Options) -> Names:
    return options.forward_results(names)


def _gradients(names: Collection[str], options: Options) -> Names:
    gradients = tuple(map(derivative, formulas.differentiated(names, options)))
    return gradients + CENTRING if options.is_part else gradients


def _result_type(name: str, operands: Types, options: Options) -> jax.ShapeDtypeStruct:
    own = result_type(name, operands, options.value_size)
    return own.update(dtype=wide_dtype(own)) if options.is_part and name == "d_query" else own


def _operation(name: str, formula: Formula, result_names: Callable[..., Names]) -> Operation:
    scheme = functools.partial(ByHeads, is_forward=name == "forward")
    return Operation(name, formula, result_names, _result_type, scheme)


forward = _operation("forward", formulas.forward, _forward_results)
tangent = _operation("tangent", formulas.tangent, lambda *_: tuple(map(derivative, RESULTS)))
backward = _operation("backward", formulas.backward, _gradients)


def register() -> None:
    for operation in (forward, tangent, backward):
        batching.register(operation, _shapes_a_result)
    lowering.register(forward, functools.partial(_choose_kernel, "forward"))
    lowering.register(tangent, _choose_tangent)
    lowering.register(backward, functools.partial(_choose_kernel, "backward"))


def _shapes_a_result(name: str, results: Names) -> bool:
    return has_whole_batch(name) or (is_per_score(name) and derivative(name) in results)


def _choose_tangent(backend: Backend | None, avals: Types, options: Options) -> lowering.Choice:
    """Without a kernel it takes plain JAX silently, even where the call requires one."""
    if backend is None or options.in_plain_jax:
        reason = None if options.in_plain_jax else "this platform has no kernels"
    elif not (reason := backend.device_refusal() or _tangent_refusal(backend, avals, options)):
        return lowering.Choice(options, kernel_call.tangent, backend)
    if reason:
        fall_back(reason, required=False, warn=False)
    return lowering.Choice(options)


def _tangent_refusal(backend: Backend, avals: Types, options: Options) -> str | None:
    if options.is_part or avals.keys() & {"indices", "score_scales"}:
        return "no tangent kernel takes a ring, selected keys or a scale for each head"
    if others := [
        primal(x) for x in avals if x != primal(x) and primal(x) not in kernel_call.TOKENS
    ]:
        return f"no kernel takes a tangent of the {others[0]}"
    whole = jax.eval_shape(kernel_call.for_tangent_kernel, functions.plain(avals))
    return backend.refusal(
        convention.smallest_like("tangent", *functions.types_for_kernel(whole, options))
    )


def _choose_kernel(
    operation: str, backend: Backend | None, avals: Types, options: Options
) -> lowering.Choice:
    call = getattr(kernel_call, operation)
    if "score_scales" in avals and not options.in_plain_jax:
        avals = jax.eval_shape(head_scales.as_entries, functions.plain(avals))
        call = functools.partial(head_scales.call, call)

    def call_with(options: Options) -> convention.Call:
        if "indices" in avals:
            return selection.smallest_like(operation, avals, options)
        return convention.smallest_like(operation, *functions.types_for_kernel(avals, options))

    if backend and not options.in_plain_jax and functions.may_expand(avals, options):
        # Bits still skip tiles where no kernel takes the function.
        unquantised = dataclasses.replace(options, quantize=None)
        expands = functions.expands_for_decoding(avals) or bool(
            backend.refusal(call_with(unquantised))
        )
        options = dataclasses.replace(options, expands_mask=expands)
    backend = lowering.unless_refused(
        backend, call_with, dataclasses.replace(options, quantize=None)
    )
    if options.quantize:
        reason = backend.refusal(call_with(options)) if backend else "the call takes plain JAX"
        options = quantize.unless_refused(options, reason)
    if backend is None:
        return lowering.Choice(dataclasses.replace(options, replaces_kernel=True))
    return lowering.Choice(options, call, backend)
