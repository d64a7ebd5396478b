"""Arrays within a function, and JAX's primitives that only move their elements.

A program has only scalars. So an array is a rule that gives its element at any index, and a slice,
a reshape or a gather is a rule for the index. Nothing is emitted for elements that nobody reads.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.lax import GatherScatterMode

from jax_attn._mods import arithmetic
from jax_attn._mods.builder import Builder, UncompilableError

Index = tuple[int, ...]  # a value for each axis, which lies within that axis


class Lazy(NamedTuple):
    aval: Any
    at: Callable[[Index], int]

    @classmethod
    def of(cls, aval: Any, at: Callable[[Index], int]) -> "Lazy":
        """A scalar is worked out at once, so that a long function needs no deep recursion."""
        if not all(isinstance(size, int) for size in aval.shape):
            raise UncompilableError("reads an array whose size is symbolic")
        cached = functools.cache(at)
        if not aval.shape:
            cached(())
        return cls(aval, cached)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape


class Movements:
    """A method has a primitive's name. It takes an index of the result, and then the operands."""

    def __init__(self, build: Builder, result: Any) -> None:
        self._build = build
        self._result = result

    def broadcast_in_dim(
        self, index: Index, x: Lazy, *, broadcast_dimensions: Any, **_: Any
    ) -> int:
        return element(self._build, x, tuple(index[axis] for axis in broadcast_dimensions))

    def transpose(self, index: Index, x: Lazy, *, permutation: Any, **_: Any) -> int:
        return x.at(tuple(index[permutation.index(axis)] for axis in range(len(index))))

    def reshape(self, index: Index, x: Lazy, *, dimensions: Any, **_: Any) -> int:
        if dimensions is not None:
            raise UncompilableError("uses a reshape that also transposes")
        return self.squeeze(index, x)

    def squeeze(self, index: Index, x: Lazy, **_: Any) -> int:
        """Any change of shape that keeps the order of the elements."""
        build, shape = self._build, self._result.shape
        if [size for size in shape if size != 1] == [size for size in x.shape if size != 1]:
            kept = (i for i, size in zip(index, shape, strict=True) if size != 1)
            return x.at(tuple(build.constant(0) if size == 1 else next(kept) for size in x.shape))
        rest, own = flat_index(build, index, shape), []
        for size in reversed(x.shape):
            own.append(build("rem_u32", rest, build.constant(size)))
            rest = build("div_u32", rest, build.constant(size))
        return x.at(tuple(reversed(own)))

    def rev(self, index: Index, x: Lazy, *, dimensions: Any, **_: Any) -> int:
        own = list(index)
        for axis in dimensions:
            own[axis] = self._build("sub_s32", self._build.constant(x.shape[axis] - 1), own[axis])
        return x.at(tuple(own))

    def slice(self, index: Index, x: Lazy, *, start_indices: Any, strides: Any, **_: Any) -> int:
        build = self._build
        steps = zip(index, start_indices, strides or [1] * len(index), strict=True)
        return x.at(
            tuple(
                build("add_s32", build("mul_s32", i, build.constant(stride)), build.constant(start))
                for i, start, stride in steps
            )
        )

    def dynamic_slice(self, index: Index, x: Lazy, *starts: Lazy, **_: Any) -> int:
        sizes = zip(index, starts, x.shape, self._result.shape, strict=True)
        return x.at(
            tuple(
                self._build("add_s32", self._clamp(start, (), whole - size), i)
                for i, start, whole, size in sizes
            )
        )

    def gather(
        self,
        index: Index,
        x: Lazy,
        starts: Lazy,
        *,
        dimension_numbers: Any,
        slice_sizes: Any,
        mode: Any,
        fill_value: Any,
        **_: Any,
    ) -> int:
        build, numbers = self._build, dimension_numbers
        if numbers.operand_batching_dims:
            raise UncompilableError("uses a batched gather")
        batch = tuple(i for axis, i in enumerate(index) if axis not in numbers.offset_dims)
        offsets = (index[axis] for axis in numbers.offset_dims)
        own = [
            build.constant(0) if axis in numbers.collapsed_slice_dims else next(offsets)
            for axis in range(len(x.shape))
        ]
        is_within = build.constant(True)
        for number, axis in enumerate(numbers.start_index_map):
            place = (*batch, build.constant(number))
            start = self._clamp(starts, place, x.shape[axis] - slice_sizes[axis])
            is_within = build("and_bool", is_within, build("eq_s32", start, starts.at(place)))
            own[axis] = build("add_s32", start, own[axis])
        if mode != GatherScatterMode.FILL_OR_DROP:
            return x.at(tuple(own))
        filling = arithmetic.constant(build, fill_value, x.aval.dtype)
        return self._apply("select_n", is_within, filling, x.at(tuple(own)))

    def concatenate(self, index: Index, *parts: Lazy, dimension: int, **_: Any) -> int:
        build, result, end = self._build, None, 0
        for part in (part for part in parts if part.shape[dimension] > 0):
            within = build("sub_s32", index[dimension], build.constant(end))
            end += part.shape[dimension]
            inside = self._clamp_value(within, part.shape[dimension] - 1)
            value = part.at((*index[:dimension], inside, *index[dimension + 1 :]))
            is_earlier = build("lt_s32", within, build.constant(0))
            result = value if result is None else self._apply("select_n", is_earlier, value, result)
        assert result is not None
        return result

    def stack(self, index: Index, *parts: Lazy, axis: int, **_: Any) -> int:
        rest, result = (*index[:axis], *index[axis + 1 :]), None
        for number, part in enumerate(parts):
            is_own = self._build("eq_s32", index[axis], self._build.constant(number))
            result = (
                part.at(rest)
                if result is None
                else self._apply("select_n", is_own, result, part.at(rest))
            )
        assert result is not None
        return result

    def iota(self, index: Index, *, dimension: int, **_: Any) -> int:
        return arithmetic.apply(
            self._build,
            "convert_element_type",
            [index[dimension]],
            np.dtype(np.int32),
            self._result,
            {},
        )

    def reduce(self, operation: str, index: Index, x: Lazy, *, axes: Any, **_: Any) -> int:
        """Unrolled, so only over a few elements."""

        def term(along_axes: Sequence[int]) -> int:
            given, kept = dict(zip(axes, along_axes, strict=True)), iter(index)
            return x.at(
                tuple(
                    self._build.constant(given[axis]) if axis in given else next(kept)
                    for axis in range(len(x.shape))
                )
            )

        if 0 in x.shape:
            raise UncompilableError("reduces an empty array")
        terms = map(term, itertools.product(*(range(x.shape[axis]) for axis in axes)))
        return functools.reduce(functools.partial(self._apply, operation), terms)

    def _apply(self, name: str, *values: int) -> int:
        return arithmetic.apply(
            self._build, name, list(values), self._result.dtype, self._result, {}
        )

    def _clamp(self, starts: Lazy, place: Index, most: int) -> int:
        build, start = self._build, starts.at(place)
        if arithmetic.kind_of(starts.aval.dtype) == "u32":
            highest = build.constant(most)
            return build("select_s32", build("lt_u32", start, highest), start, highest)
        return self._clamp_value(start, most)

    def _clamp_value(self, value: int, most: int) -> int:
        build = self._build
        if most == 0:
            return build.constant(0)
        return build("min_s32", build("max_s32", value, build.constant(0)), build.constant(most))


def element(build: Builder, x: Lazy, index: Index) -> int:
    """With broadcasting: along an axis of 1, or of a scalar, any index stands for the first."""
    own = zip(index, x.shape, strict=False)
    return x.at(tuple(build.constant(0) if size == 1 else i for i, size in own))


def flat_index(build: Builder, index: Index, shape: Sequence[int]) -> int:
    flat = build.constant(0)
    for i, size in zip(index, shape, strict=True):
        flat = build("add_s32", build("mul_s32", flat, build.constant(size)), i)
    return flat
