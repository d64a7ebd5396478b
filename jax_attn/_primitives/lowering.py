"""On each shard: an FFI call if the platform has a kernel for it, and else the formula."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.interpreters import mlir

import jax_attn
from jax_attn._backends import BACKENDS, Backend, fall_back, on_gpu
from jax_attn._operands import Arrays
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
from jax_attn._sharding import auto, explicit

_KERNEL_CALLS = {forward: kernel_call.forward, backward: kernel_call.backward}


def register() -> None:
    for operation in OPERATIONS:
        for platform in (None, *BACKENDS):
            rule = functools.partial(_lower, operation, platform)
            mlir.register_lowering(operation.primitive, rule, platform=platform)


def _lower(
    operation: Operation,
    platform: str | None,
    context: mlir.LoweringRuleContext,
    *values: Any,
    names: Names,
    options: Options,
) -> Any:
    avals = by_name(names, context.avals_in)
    results = operation.result_types(avals, options)

    def emit(compute: Callable[[Arrays], Arrays], context: mlir.LoweringRuleContext) -> Any:
        def by_position(*arrays: Array) -> list[Array]:
            return operation.in_order(compute(by_name(names, arrays)), names, options)

        return mlir.lower_fun(by_position)(context, *values)

    if explicit.applies_to(avals):
        # Each shard binds the primitive again, as the mesh may have auto axes too.
        on_shard = functools.partial(operation, options=options)
        return emit(lambda operands: explicit.shard_by_shard(on_shard, operands, results), context)
    if 0 in avals["query"].shape:  # as after a vmap over nothing
        return emit(lambda _: {name: jnp.zeros_like(x) for name, x in results.items()}, context)

    backend = _choose_backend(platform, avals, options) if operation in _KERNEL_CALLS else None
    how = functools.partial(_KERNEL_CALLS[operation], backend) if backend else operation.formula
    compute = functools.partial(how, options=options)
    if (devices := auto.Devices.of(context)) is None:
        return emit(compute, context)
    kernels = backend and (backend.target_prefix, backend.attributes())
    identity = repr((jax_attn.__version__, operation.name, names, options, kernels))
    return emit(
        lambda operands: auto.shard_by_shard(compute, operands, results, devices, identity),
        devices.put_into(context),
    )


def _choose_backend(
    platform: str | None, avals: dict[str, Any], options: Options
) -> Backend | None:
    if options.in_plain_jax:
        return None
    if platform is None:
        fall_back("this platform has no kernels", required=options.requires_kernel, warn=on_gpu())
        return None
    backend = BACKENDS[platform]
    if reason := backend.refusal(max(avals[name].shape[-1] for name in ("key", "value"))):
        fall_back(reason, required=options.requires_kernel, warn=platform != "cpu")
        return None
    return backend
