"""The primitives themselves. They take and give arrays by name, since many are optional."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive

from jax_attn._operands import REMAINDER, RESULTS, Arrays, derivative, result_type
from jax_attn._options import Options
from jax_attn._primitives import formulas
from jax_attn._sharding import explicit

Names = tuple[str, ...]


def by_name(names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(names, values, strict=True))


class Operation:
    """A primitive with two parameters: `names`, of the operands that are present, and `options`."""

    def __init__(
        self,
        name: str,
        formula: Callable[..., Arrays],
        result_names: Callable[[Collection[str], Options], Names],
    ) -> None:
        self.name = name
        self.formula = formula
        self.result_names = result_names
        self.primitive = Primitive(f"jax_attn_{name}")
        self.primitive.multiple_results = True
        self.primitive.def_abstract_eval(self._abstract_eval)
        self.primitive.def_impl(self._run_eagerly)

    def __call__(self, operands: Arrays, options: Options) -> Arrays:
        results = self.primitive.bind(*operands.values(), names=tuple(operands), options=options)
        return by_name(self.result_names(operands, options), results)

    def in_order(self, results: dict[str, Any], names: Names, options: Options) -> list[Any]:
        return [results[name] for name in self.result_names(names, options)]

    def result_types(self, operands: dict[str, Any], options: Options) -> dict[str, Any]:
        return {name: result_type(name, operands) for name in self.result_names(operands, options)}

    def _abstract_eval(self, *avals: Any, names: Names, options: Options) -> list[Any]:
        operands = by_name(names, avals)
        partition = explicit.partition_of(operands)
        # Derived from the query's type, so that the axes over which it varies carry over.
        return [
            operands["query"].update(
                shape=x.shape,
                dtype=x.dtype,
                sharding=partition.sharding(name, x.shape),
                weak_type=False,
            )
            for name, x in self.result_types(operands, options).items()
        ]

    def _run_eagerly(self, *arrays: Array, names: Names, options: Options) -> list[Array]:
        # Under `disable_jit`, the jitted function would come straight back here.
        with jax.disable_jit(False):
            return _jitted(self.primitive, names, options)(*arrays)


@functools.lru_cache(maxsize=256)
def _jitted(primitive: Primitive, names: Names, options: Options) -> Callable[..., list[Array]]:
    return jax.jit(functools.partial(primitive.bind, names=names, options=options))


def _forward_results(names: Collection[str], _: Options) -> Names:
    return (*RESULTS, REMAINDER) if "bias" in names else RESULTS


def _gradients(names: Collection[str], options: Options) -> Names:
    return tuple(map(derivative, formulas.differentiated(names, options)))


forward = Operation("forward", formulas.forward, _forward_results)
tangent = Operation("tangent", formulas.tangent, lambda *_: tuple(map(derivative, RESULTS)))
backward = Operation("backward", formulas.backward, _gradients)
OPERATIONS = (forward, tangent, backward)
