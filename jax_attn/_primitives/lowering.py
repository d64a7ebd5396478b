"""Lowering: an FFI call where the platform has a kernel for the call, and the formula otherwise."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import mlir

from jax_attn._backends import BACKENDS, Backend, fall_back
from jax_attn._options import Options
from jax_attn._primitives import kernel_call
from jax_attn._primitives.definitions import (
    OPERATIONS,
    Names,
    Operation,
    backward,
    by_name,
    forward,
)
from jax_attn._primitives.operands import Arrays, abstract_result

_KERNEL_CALLS = {forward: kernel_call.forward, backward: kernel_call.backward}


def register() -> None:
    for operation in OPERATIONS:
        for platform in (None, *BACKENDS):
            compute = functools.partial(_compute, operation, platform)
            mlir.register_lowering(operation.primitive, mlir.lower_fun(compute), platform=platform)


def _compute(
    operation: Operation, platform: str | None, *arrays: Array, names: Names, options: Options
) -> list[Array]:
    operands = by_name(names, arrays)
    if 0 in operands["query"].shape:  # as after a vmap over nothing
        avals = by_name(names, [jax.typeof(x) for x in arrays])
        empty = [abstract_result(name, avals) for name in operation.result_names(names, options)]
        return [jnp.zeros(aval.shape, aval.dtype) for aval in empty]
    if operation in _KERNEL_CALLS and (backend := _choose_backend(platform, operands, options)):
        results = _KERNEL_CALLS[operation](backend, operands, options)
    else:
        results = operation.formula(operands, options)
    return operation.in_order(results, names, options)


def _choose_backend(platform: str | None, operands: Arrays, options: Options) -> Backend | None:
    if platform is None:
        reason: str | None = "this platform has no kernels"
        on_gpu = jax.default_backend() == "gpu"
    else:
        reason = BACKENDS[platform].refusal(
            max(operands[name].shape[-1] for name in ("key", "value"))
        )
        on_gpu = platform != "cpu"
        if reason is None:
            return BACKENDS[platform]
    fall_back(str(reason), required=options.requires_kernel, on_gpu=on_gpu)
    return None
