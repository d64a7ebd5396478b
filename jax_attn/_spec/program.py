"""What a user's function is reduced to (cpp/core/program.h), and its meaning in plain JAX."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero


class Indices(NamedTuple):
    """A function's integer inputs. They have one rank, and broadcast against one another."""

    batch: Array
    head: Array
    query: Array
    key: Array


class Instruction(NamedTuple):
    operation: str
    operands: tuple[int, ...] = ()  # the numbers of earlier instructions
    immediate: int = 0  # a constant's bits as an int32, or the capture that a load reads


class Partial(NamedTuple):
    load: int
    derivative: int  # of the result, by what that instruction loaded


@dataclasses.dataclass(frozen=True)
class Program:
    instructions: tuple[Instruction, ...]
    result: int
    slope: int | None = None  # the result's derivative by the score, unless that is 1
    partials: tuple[Partial, ...] = ()

    def capture_of(self, partial: Partial) -> int:
        return self.instructions[partial.load].immediate

    def reads(self, input_name: str) -> bool:
        return Instruction(input_name) in self.instructions

    def with_derivatives(self, *, slope: bool, captures: Collection[int]) -> Self:
        """Only with these, and without the instructions that the others needed."""
        partials = tuple(x for x in self.partials if self.capture_of(x) in captures)
        kept = dataclasses.replace(self, slope=self.slope if slope else None, partials=partials)
        return kept.pruned()

    def pruned(self) -> Self:
        needed = {self.result, self.slope, *sum(self.partials, ())}
        for number, instruction in reversed(list(enumerate(self.instructions))):
            if number in needed:
                needed.update(instruction.operands)
        new = {old: i for i, old in enumerate(sorted(x for x in needed if x is not None))}
        kept = (self.instructions[old] for old in new)
        return type(self)(
            tuple(x._replace(operands=tuple(new[old] for old in x.operands)) for x in kept),
            new[self.result],
            None if self.slope is None else new[self.slope],
            tuple(Partial(new[load], new[derivative]) for load, derivative in self.partials),
        )

    def mask(self, indices: Indices, captures: Sequence[Array]) -> Array:
        """A capture is flat, after as many of the indices' first axes as it needs."""
        return jnp.asarray(_values(self, np.float32(0), indices, captures)[self.result])

    def logits(
        self, scores: Array, indices: Indices, captures: Sequence[Array], is_seen: Array
    ) -> Array:
        return _logits(self, scores, list(captures), indices, is_seen)


def _values(
    program: Program, scores: Any, indices: Indices, captures: Sequence[Array]
) -> list[Any]:
    values: list[Any] = []
    for operation, operands, immediate in program.instructions:
        given = [values[number] for number in operands]
        if operation in _OPERATIONS:
            values.append(_OPERATIONS[operation](*jnp.broadcast_arrays(*given)))
        elif operation.startswith("load_"):
            values.append(_load(captures[immediate], given[0], indices.key.ndim))
        elif operation.startswith("const_"):
            bits = np.int32(immediate)
            values.append({"bool": bits != 0, "s32": bits, "f32": bits.view("f4")}[operation[6:]])
        elif operation == "distance":
            values.append(indices.query - indices.key)
        else:
            values.append(scores if operation == "score" else getattr(indices, operation))
    return values


def _load(capture: Array, index: Array, rank: int) -> Array:
    *copies, size = capture.shape
    index = jnp.clip(index, 0, size - 1)
    if (count := math.prod(copies)) != 1:
        starts = jnp.arange(count, dtype=jnp.int32) * size
        index += starts.reshape(*copies, *[1] * (rank - len(copies)))
    is_float = jnp.issubdtype(capture.dtype, jnp.floating)
    return (capture.astype(jnp.float32) if is_float else capture).ravel()[index]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _logits(
    program: Program, scores: Array, captures: list[Array], indices: Indices, is_seen: Array
) -> Array:
    result = _values(program, scores, indices, captures)[program.result]
    return jnp.broadcast_to(result, scores.shape)


@functools.partial(_logits.defjvp, symbolic_zeros=True)
def _logits_jvp(program: Program, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """As in the kernels: by the program's derivatives, which may be NaN where nothing is seen."""
    scores, captures, indices, is_seen = primals
    d_scores, d_captures, *_ = tangents
    values = _values(program, scores, indices, captures)
    terms = []
    if not isinstance(d_scores, SymbolicZero):
        slope = None if program.slope is None else jnp.where(is_seen, values[program.slope], 0)
        terms.append(d_scores if slope is None else slope * d_scores)
    for partial in program.partials:
        if not isinstance(d_capture := d_captures[program.capture_of(partial)], SymbolicZero):
            (index,) = program.instructions[partial.load].operands
            d_loaded = _load(d_capture, values[index], indices.key.ndim)
            terms.append(jnp.where(is_seen, values[partial.derivative], 0) * d_loaded)
    total = functools.reduce(jnp.add, terms) if terms else np.float32(0)
    return _logits(program, *primals), jnp.broadcast_to(total, scores.shape)


def _unsigned(operation: Callable[..., Array]) -> Callable[..., Array]:
    def on_bits(*operands: Array) -> Array:
        result = operation(*(x.astype(jnp.uint32) for x in operands))
        return result.astype(jnp.int32) if result.dtype == jnp.uint32 else result

    return on_bits


# Those of cpp/core/operations.h.
_OPERATIONS: dict[str, Callable[..., Array]] = {
    **{
        f"{x}_{kind}": getattr(lax, x)
        for kind in ("s32", "f32")
        for x in ("add", "sub", "mul", "div", "rem", "min", "max", "eq", "lt")
    },
    **{
        f"{x}_f32": getattr(lax, x)
        for x in (
            "le",
            "pow",
            "neg",
            "abs",
            "floor",
            "sqrt",
            "exp",
            "expm1",
            "log",
            "log1p",
            "sin",
            "cos",
            "erf",
            "tanh",
        )
    },
    **{f"{x}_u32": _unsigned(getattr(lax, x)) for x in ("div", "rem", "lt")},
    **dict.fromkeys(("and_bool", "and_s32"), lax.bitwise_and),
    **dict.fromkeys(("or_bool", "or_s32"), lax.bitwise_or),
    **dict.fromkeys(("select_s32", "select_f32"), lax.select),
    "not_bool": lax.bitwise_not,
    "xor_s32": lax.bitwise_xor,
    "popcount_s32": lax.population_count,
    "clz_s32": lax.clz,
    "shl_s32": lax.shift_left,
    "shr_s32": lax.shift_right_arithmetic,
    "shr_u32": lax.shift_right_logical,
    "rint_f32": jnp.rint,
    "detach_f32": lax.stop_gradient,
    "f32_from_s32": lambda x: x.astype(jnp.float32),
    "f32_from_u32": _unsigned(lambda x: x.astype(jnp.float32)),
    "f32_from_bits": lambda x: lax.bitcast_convert_type(x, jnp.float32),
    "bits_from_f32": lambda x: lax.bitcast_convert_type(x, jnp.int32),
    "s32_from_f32": lambda x: x.astype(jnp.int32),
    "u32_from_f32": lambda x: x.astype(jnp.uint32).astype(jnp.int32),
    "round_to_bf16": lambda x: x.astype(jnp.bfloat16).astype(jnp.float32),
    "round_to_f16": lambda x: x.astype(jnp.float16).astype(jnp.float32),
}
