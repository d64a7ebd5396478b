"""Collects a program's instructions. Equal ones are merged, and trivial ones never appear.

A value is the number of the instruction that gives it.
"""

import operator
from typing import Any, NamedTuple

import numpy as np

from jax_attn._backends.native import plan
from jax_attn._spec.program import Instruction

# The derivatives go over a function several times, and much of that is merged or dropped.
_MOST_ATTEMPTS = 64 * plan.max_instructions
_NEAR = 2**29  # a constant that cannot make a comparison of positions overflow

_FOLDS: dict[str, Any] = {
    **{
        f"{x}_{kind}": getattr(operator, x)
        for x in ("add", "sub", "mul")
        for kind in ("s32", "f32")
    },
    "min_s32": min,
    "max_s32": max,
    "eq_s32": operator.eq,
    "lt_s32": operator.lt,
    "not_bool": operator.not_,
    "neg_f32": operator.neg,
    "f32_from_s32": np.float32,
}
_IDENTITIES = {
    "add_s32": 0,
    "mul_s32": 1,
    "add_f32": 0,
    "mul_f32": 1,
    "and_bool": True,
    "or_bool": False,
}
_ABSORBERS = {"mul_s32": 0, "and_bool": False, "or_bool": True}


class UncompilableError(Exception):
    """Its text follows "the function"."""


def too_large() -> UncompilableError:
    return UncompilableError(f"has more than {plan.max_instructions} operations")


class _Affine(NamedTuple):
    """So many times the query's position, plus so many times the key's, plus a constant."""

    query: int
    key: int
    constant: int


class Builder:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._numbers: dict[Instruction, int] = {}
        self._attempts = 0
        self._magnitudes: dict[int, int] = {}  # to the value whose magnitude it is
        self._affine = {
            self.add("query"): _Affine(1, 0, 0),
            self.add("key"): _Affine(0, 1, 0),
            self.add("distance"): _Affine(1, -1, 0),
        }

    def add(self, operation: str, *operands: int, immediate: int = 0) -> int:
        """As it is."""
        self.count_attempt()
        instruction = Instruction(operation, operands, immediate)
        if instruction not in self._numbers:
            self._numbers[instruction] = len(self.instructions)
            self.instructions.append(instruction)
        return self._numbers[instruction]

    def count_attempt(self) -> None:
        self._attempts += 1
        if self._attempts > _MOST_ATTEMPTS:
            raise too_large()

    def constant(self, number: Any) -> int:
        """Of a bool, an int, which wraps, or a float."""
        if isinstance(number, bool | np.bool_):
            return self.add("const_bool", immediate=int(number))
        if isinstance(number, int | np.integer):
            wrapped = (int(number) + 2**31) % 2**32 - 2**31
            value = self.add("const_s32", immediate=wrapped)
            self._affine[value] = _Affine(0, 0, wrapped)
            return value
        with np.errstate(over="ignore"):
            return self.add("const_f32", immediate=int(np.float32(number).view(np.int32)))

    def known(self, value: int) -> Any:
        """The number that a constant is, and None for any other value."""
        operation, _, bits = self.instructions[value]
        numbers = {"const_bool": bool(bits), "const_s32": bits}
        return (
            float(np.int32(bits).view("f4")) if operation == "const_f32" else numbers.get(operation)
        )

    def __call__(self, operation: str, *operands: int) -> int:
        """The operation's value, by the simplest instructions that give it."""
        numbers = [self.known(value) for value in operands]
        if operation in _FOLDS and None not in numbers:
            return self.constant(_FOLDS[operation](*numbers))
        for number, own, other in zip(numbers, operands, reversed(operands), strict=True):
            if number is not None and number == _IDENTITIES.get(operation):
                return other
            if number is not None and number == _ABSORBERS.get(operation):
                return own
        if operation.startswith("select") and (
            numbers[0] is not None or operands[1] == operands[2]
        ):
            return operands[1 if numbers[0] else 2]
        if operation == "lt_s32" and self._magnitudes.keys() & set(operands):
            return self._two_sided(*operands)
        if operation == "f32_from_s32" and self._is_absolute_distance(operands[0]):
            # A float's magnitude costs the GPU no instruction. No distance is -2^31.
            return self.add("abs_f32", self(operation, self._magnitudes[operands[0]]))
        if operation in ("add_s32", "sub_s32", "mul_s32") and self._affine.keys() >= set(operands):
            return self._of_affine(operation, *operands)
        return self.add(operation, *operands)

    def _is_absolute_distance(self, value: int) -> bool:
        inner = self._magnitudes.get(value)
        return inner is not None and self._affine.get(inner) in ((1, -1, 0), (-1, 1, 0))

    def magnitude(self, value: int) -> int:
        result = self("max_s32", value, self("sub_s32", self.constant(0), value))
        if self.known(result) is None:
            self._magnitudes[result] = value
        return result

    def _two_sided(self, left: int, right: int) -> int:
        """ptxas 13.0 miscompiles `(abs(a) <= 6) & (abs(b) <= 6)`, but not the same without `abs`.

        Only for -2^31 do the two differ, whose magnitude here does not wrap.
        """
        inner = self._magnitudes.get(left)
        negated = self("sub_s32", self.constant(0), left if inner is None else right)
        if inner is not None:
            return self("and_bool", self("lt_s32", inner, right), self("lt_s32", negated, inner))
        inner = self._magnitudes[right]
        return self("or_bool", self("lt_s32", left, inner), self("lt_s32", inner, negated))

    def _of_affine(self, operation: str, left: int, right: int) -> int:
        """What depends on the positions only by their distance is computed from that."""
        a, b = self._affine[left], self._affine[right]
        if operation != "mul_s32":
            form = _Affine(*map(_FOLDS[operation], a, b))
        elif not any(a[:2]) or not any(b[:2]):
            form = _Affine(
                a.query * b.constant + b.query * a.constant,
                a.key * b.constant + b.key * a.constant,
                a.constant * b.constant,
            )
        else:
            return self.add(operation, left, right)
        if form.query == -form.key:
            value = self.add("distance")
            if form.query != 1:
                value = self.add("mul_s32", value, self.constant(form.query))
            if form.constant != 0:
                value = self.add("add_s32", value, self.constant(form.constant))
        else:
            value = self.add(operation, left, right)
        self._affine[value] = form
        return value

    def split_off_band(self, mask: int) -> tuple[int, tuple[int | None, int | None]]:
        """The rest of a mask, and the bounds on key - query that it is a conjunction with."""
        rest = self.constant(True)
        lows: list[int] = []
        highs: list[int] = []
        unread, seen = [(mask, True)], set()
        while unread:
            value, holds = term = unread.pop()
            if term in seen:
                continue
            seen.add(term)
            operation, operands, _ = self.instructions[value]
            if operation == "not_bool":
                unread.append((operands[0], not holds))
            elif operation == ("and_bool" if holds else "or_bool"):
                unread += [(operand, holds) for operand in operands]
            elif operation == "lt_s32" and (
                gap := self._gap(*(operands if holds else operands[::-1]))
            ):
                # sign * (key - query) + constant is at least 1, or where that fails, at least 0.
                sign, constant = gap
                (lows if sign > 0 else highs).append(sign * (int(holds) - constant))
            else:
                rest = self("and_bool", rest, value if holds else self("not_bool", value))
        return rest, (max(lows, default=None), min(highs, default=None))

    def _gap(self, left: int, right: int) -> tuple[int, int] | None:
        """right - left as sign * (key - query) + constant, if it is that."""
        forms = [self._affine[x] for x in (left, right) if x in self._affine]
        if len(forms) < 2 or any(
            max(map(abs, x[:2])) > 1 or abs(x.constant) > _NEAR for x in forms
        ):
            return None
        query, key, constant = map(operator.sub, forms[1], forms[0])
        return (key, constant) if abs(key) == 1 and query == -key else None
