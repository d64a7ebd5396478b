"""The time of a workload's busiest unit alone, at rates measured on this device."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_attn._cli.bench import decoding, exponentials, timing
from jax_attn._cli.bench.contestants import OURS, Runner, compiled_runner
from jax_attn._cli.bench.report import MODES, Result, markdown
from jax_attn._cli.bench.workloads import Workload

_MATRIX_SIZE = {"cpu": 1024, "gpu": 8192}
_MEMORY = "memory"


@dataclasses.dataclass(frozen=True)
class Limits:
    """All are a second."""

    flops: dict[str, float]  # by dtype
    bytes: float
    exponentials: float | None  # only on NVIDIA GPUs

    def floor(self, workload: Workload, mode: str) -> tuple[float, str]:
        """In seconds, and the unit that sets it."""
        seconds = {
            "matrix": workload.flops(mode) / self.flops[workload.dtype],
            _MEMORY: workload.bytes(mode) / self.bytes,
        }
        if self.exponentials:
            seconds["exp2"] = workload.exponentials(mode) / self.exponentials
        return max((time, unit) for unit, time in seconds.items())


def _multiplier(size: int, dtype: str) -> Runner:
    factors = jax.random.normal(jax.random.key(0), (2, size, size), jnp.float32).astype(dtype)
    return compiled_runner(lambda pair: {"product": pair[0] @ pair[1].T}, tuple(factors))


def measure(workloads: Sequence[Workload], seconds: float, rounds: int) -> Limits:
    platform = jax.local_devices()[0].platform
    size, dtypes = _MATRIX_SIZE[platform], {workload.dtype for workload in workloads}
    runners = {dtype: _multiplier(size, dtype) for dtype in dtypes}
    runners[_MEMORY], read_bytes = decoding.reader(platform)
    times = timing.race(runners, seconds, rounds)
    forms = [] if exponentials.refusal() else [exponentials.IN_FLOAT32]
    return Limits(
        {dtype: 2 * size**3 / times[dtype] for dtype in dtypes},
        read_bytes / times[_MEMORY],
        next((rate.per_second for rate in exponentials.measure(forms, seconds, rounds)), None),
    )


def table(limits: Limits, workloads: Sequence[Workload], results: Sequence[Result]) -> str:
    """In Markdown: the floor over our time, and the unit that sets the floor."""
    times = {(x.workload, x.mode): x.seconds for x in results if x.contestant == OURS}

    def cell(workload: Workload, mode: str) -> str:
        (floor, unit), time = limits.floor(workload, mode), times[workload.name, mode]
        return f"{floor / time:.0%} ({unit})" if time else "-"

    rows = [[w.name, *(cell(w, mode) for mode in MODES)] for w in workloads]
    return markdown([["share of the floor", *MODES], *rows])
