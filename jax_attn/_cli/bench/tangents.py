"""Forward-mode derivatives in the queries, the keys and the values, beside stock attention's."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_attn._api.attention import dot_product_attention
from jax_attn._cli.bench import accuracy, contestants
from jax_attn._cli.bench.races import Entrant, Race
from jax_attn._cli.bench.workloads import Workload


@dataclasses.dataclass(frozen=True)
class Tangents(Race):
    plain: Workload

    @property
    def flops(self) -> float:
        """Two products for the output, and the five that its tangent needs at least."""
        return 3.5 * self.plain.flops("forward")

    def entrants(self, peers: dict[str, Any]) -> dict[str, Callable[[], Entrant]]:
        point = contestants.tokens(self.plain.draw().trained)
        direction = tuple(jnp.flip(x, 1) for x in point)

        def jvp(attend: Callable[..., Any], pair: Any) -> dict[str, Any]:
            out, tangent = jax.jvp(functools.partial(attend, **self.plain.options), *pair)
            return {"primal": out, "out": tangent}

        sample = jax.tree.map(lambda x: x[-1:, :, -1:].astype(jnp.float32), (point, direction))
        exact = functools.partial(dot_product_attention, implementation="xla", precision="highest")
        expected = jax.jit(functools.partial(jvp, exact), compiler_options=accuracy.UNTUNED)(sample)

        def enter(attend: Callable[..., Any]) -> Entrant:
            runner = contestants.compiled_runner(functools.partial(jvp, attend), (point, direction))
            got = {"out": np.asarray(runner.start()["out"][-1:, :, -1:])}
            errors = accuracy.relative_errors(got, expected)
            return Entrant(runner, errors, accuracy.largest_error(self.plain.dtype))

        attends: dict[str, Callable[..., Any]] = {contestants.OURS: dot_product_attention}
        if "jax.nn" in peers:
            attends["jax.nn"] = jax.nn.dot_product_attention
        return {label: functools.partial(enter, attend) for label, attend in attends.items()}


GPU_TANGENTS = (Tangents("jvp-4k", Workload("jvp-4k", 8, 4096, 16, 16, 64)),)
