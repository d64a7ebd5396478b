"""`bench exp2`: how fast an NVIDIA GPU takes base-2 exponentials, by cpp/cuda/probes/exp2.cu."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jax import Array

from jax_attn._backends import BACKENDS, CudaBackend, local_platform
from jax_attn._cli.bench import timing
from jax_attn._cli.bench.contestants import Runner, compiled_runner
from jax_attn._cli.bench.report import markdown

IN_FLOAT32 = "MUFU.EX2, f32"
# In the order of Exp2Form, with the relative error that each may have after a few steps.
FORMS = {IN_FLOAT32: 1e-6, "MUFU.EX2, bf16": 2e-2, "MUFU.EX2, bf16x2": 2e-2, "polynomial": 1e-6}

_NUMBERS, _MOST_BLOCKS = 8192, 1024  # of Exp2Probe
# The numbers tend to one fixed point, so only a short run shows that each step is right.
_CHECKED_STEPS = 5
_TIMED_STEPS = 16384  # some milliseconds


@dataclasses.dataclass
class Rate:
    form: str
    per_second: float | None = None
    per_clock_and_multiprocessor: float | None = None
    relative_error: float | None = None
    refusal: str | None = None

    @property
    def is_wrong(self) -> bool:
        return self.relative_error is not None and not self.relative_error <= FORMS[self.form]


def refusal() -> str | None:
    backend = BACKENDS.get(local_platform())
    return backend.device_refusal() if isinstance(backend, CudaBackend) else "it is no NVIDIA GPU"


def _probe(form: str, steps: int, first: Array) -> dict[str, Array]:
    types = jax.ShapeDtypeStruct((_NUMBERS,), "f4"), jax.ShapeDtypeStruct((_MOST_BLOCKS,), "u4")
    last, cycles = jax.ffi.ffi_call(
        f"{BACKENDS[local_platform()].target_prefix}_exp2_probe_v1", types
    )(
        first,
        optional_operands=np.uint32(0),
        form=np.int32(list(FORMS).index(form)),
        steps=np.int32(steps),
    )
    return {"last": last, "cycles": cycles}


def _relative_error(form: str, first: Array) -> float:
    expected = np.asarray(first, np.float64)
    for _ in range(_CHECKED_STEPS):
        expected = np.exp2(-expected)
    last = np.asarray(_probe(form, _CHECKED_STEPS, first)["last"])
    return float(np.abs(last / expected - 1).max())


def measure(forms: Iterable[str], seconds: float, rounds: int) -> list[Rate]:
    first = jax.numpy.linspace(-4, 4, _NUMBERS, dtype="f4")
    rates = {form: Rate(form) for form in forms}
    runners: dict[str, Runner] = {}
    for form, rate in rates.items():
        try:
            rate.relative_error = _relative_error(form, first)
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            if "need compute capability" not in str(error):
                raise
            rate.refusal = "needs compute capability 9.0"
        if not (rate.refusal or rate.is_wrong):
            runners[form] = compiled_runner(functools.partial(_probe, form, _TIMED_STEPS), first)
    for form, time in timing.race(runners, seconds, rounds).items():
        cycles = np.trim_zeros(np.asarray(runners[form].start()["cycles"]))
        rates[form].per_second = len(cycles) * _NUMBERS * _TIMED_STEPS / time
        rates[form].per_clock_and_multiprocessor = float(
            _NUMBERS * _TIMED_STEPS / np.median(cycles)
        )
    return list(rates.values())


def table(rates: Sequence[Rate]) -> str:
    """In Markdown."""
    rows = [["exponentials", "billions a second", "a clock, on a multiprocessor", "error"]]
    for rate in rates:
        speeds = [rate.refusal or "wrong", ""]
        if rate.per_second and rate.per_clock_and_multiprocessor:
            speeds = [f"{rate.per_second / 1e9:.0f}", f"{rate.per_clock_and_multiprocessor:.1f}"]
        rows.append([rate.form, *speeds, "" if rate.refusal else f"{rate.relative_error:.1e}"])
    return markdown(rows)
