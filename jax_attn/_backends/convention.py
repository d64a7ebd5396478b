"""A custom call in the convention of cpp/ffi/call.h, which exported programs store."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim

from jax_attn._backends import workspace
from jax_attn._backends.native import plan
from jax_attn._spec.operands import axes, capture_name, captures_among, derivative, result_type
from jax_attn._spec.options import Options
from jax_attn._spec.program import Program

_REQUIRED = {
    "forward": plan.forward_operands,
    "backward": plan.backward_operands,
    "tangent": plan.tangent_operands,
}
_RESULTS = {"backward": ("d_query", "d_key", "d_value"), "tangent": ("d_out", "d_lse")}
OPERATIONS = tuple(_REQUIRED)
BIT_MASKS = ("mask", "shown_blocks", "full_blocks")
_OPCODES = {name: number for number, name in enumerate(plan.program_operations)}


class Call(NamedTuple):
    """It lacks the workspace, which a GPU's target has for its last result."""

    operation: str
    operands: list[Any]  # arrays, or only their types
    results: list[Any]
    attributes: dict[str, Any]
    aliases: dict[int, int] | None = None  # from operands updated in place to their results

    def described(self, more_attributes: dict[str, Any]) -> Any:
        """As a device's `plan` takes it."""
        attributes = {name: np.array(x) for name, x in (self.attributes | more_attributes).items()}
        return plan.Call(self.operands, self.results, attributes)

    def with_flag(self, name: str) -> "Call":
        return self._replace(attributes=self.attributes | {name: True})

    def is_symbolic(self) -> bool:
        return any(is_symbolic_dim(n) for x in (*self.operands, *self.results) for n in x.shape)


def attention_call(
    operation: str,
    operands: dict[str, Any],
    results: dict[str, Any],
    options: Options,
    key_sharers: int = 1,
) -> Call:
    """Of operands that have one batch axis, and the dtypes that the kernels take."""
    attributes = options.attributes()
    if "value" not in operands:  # a latent cache
        operands = operands | {"value": operands["key"]}
        attributes["value_size"] = np.int32((operands | results)["out"].shape[-1])
    names = [*_REQUIRED[operation], *(name for name in plan.optional_operands if name in operands)]
    names += captures_among(operands, "score") + captures_among(operands, "mask")
    if unknown := operands.keys() - set(names):
        raise ValueError(f"the calling convention has no place for {sorted(unknown)}")
    attributes["optional_operands"] = _presence(plan.optional_operands, operands)
    if optional_results := _presence(plan.optional_results, results):
        attributes["optional_results"] = optional_results
    for kind, program in (("score", options.score_function), ("mask", options.mask_function)):
        if isinstance(program, Program):
            captures = captures_among(operands, kind)
            wanted = [i for i, name in enumerate(captures) if derivative(name) in results]
            own = program.with_derivatives(slope=operation == "backward", captures=wanted)
            attributes[f"{kind}_program"] = _encoded(own)
            attributes[f"{kind}_captures"] = np.int32(len(captures))
    if key_sharers != 1:
        attributes["key_sharers"] = np.int32(key_sharers)
    return Call(operation, [operands[name] for name in names], list(results.values()), attributes)


def capture_gradients(operands: dict[str, Any], options: Options) -> dict[str, Any]:
    """The types of the backward target's last results. Any other capture's gradient is zero."""
    program = options.score_function
    numbers = set(map(program.capture_of, program.partials)) if isinstance(program, Program) else ()
    names = (capture_name("score", number) for number in sorted(numbers))
    return {
        derivative(name): jax.ShapeDtypeStruct(operands[name].shape, jnp.float32)
        for name in names
        if name in options.extra_gradients
    }


def _encoded(program: Program) -> Any:
    """As cpp/core/program.h lays it out."""
    slope = -1 if program.slope is None else program.slope
    words = [
        plan.program_version,
        len(program.instructions),
        len(program.partials),
        program.result,
        slope,
    ]
    for operation, operands, immediate in program.instructions:
        words += [_OPCODES[operation], *operands, immediate, 0, 0][:4]
    return np.array([*words, *sum(program.partials, ())], np.int32)


def _presence(order: tuple[str, ...], present: Collection[str]) -> np.uint32:
    return np.uint32(sum(1 << bit for bit, name in enumerate(order) if name in present))


def smallest_like(operation: str, operands: dict[str, Any], options: Options) -> Call:
    """A call with the features, the dtype and the heads of a primitive's, but only a few tokens.

    Whether there is a kernel does not depend on the other sizes. Those may be symbolic, and are
    not yet known for a call that is still to be sharded.
    """
    query, value = operands["query"], operands["value"]
    heads, head_size, value_size = query.shape[-2], query.shape[-1], value.shape[-1]
    sizes = {
        "n": 1 if is_symbolic_dim(heads) else heads,
        "h": workspace.head_size_bound(head_size) if is_symbolic_dim(head_size) else head_size,
        "v": workspace.head_size_bound(value_size) if is_symbolic_dim(value_size) else value_size,
        "e": 2,
        "j": 4,
    }
    dtypes = {"bias": jnp.float32, "lse": jnp.float32} | dict.fromkeys(BIT_MASKS, jnp.uint32)
    dtypes |= dict.fromkeys(("query_segments", "key_segments"), jnp.int32)
    small = {
        name: jax.ShapeDtypeStruct(
            (1, *(sizes.get(axis, 1) for axis in axes(name))), dtypes.get(name, x.dtype)
        )
        for name, x in operands.items()
    }
    names = _RESULTS.get(operation) or options.forward_results(small)
    results = {name: result_type(name, small) for name in names}
    results |= capture_gradients(small, options) if operation == "backward" else {}
    return attention_call(operation, small, results, options)
