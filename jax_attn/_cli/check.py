"""Name the device and its kernels, and compare them with the reference."""

import argparse
import dataclasses
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

from jax_attn._backends import (
    BACKENDS,
    KERNEL_DTYPES,
    Backend,
    NoKernelError,
    convention,
    local_platform,
)
from jax_attn._cli import machine, records
from jax_attn._cli.bench import accuracy, contestants, decoding
from jax_attn._cli.bench.decoding import Decoding
from jax_attn._cli.bench.latent import LatentDecoding, SelectedKeys
from jax_attn._cli.bench.races import Race
from jax_attn._cli.bench.swiglu import Swiglu
from jax_attn._cli.bench.workloads import Workload
from jax_attn._mlp.kernel_call import format_refusal
from jax_attn._spec.options import Options
from jax_attn._version import __version__

_WORKLOADS = (
    Workload("dense", 2, 384, 4, 4, 64),
    Workload("causal, grouped", 2, 515, 8, 2, 128, causal=True),
    Workload("window, multi-query", 1, 700, 4, 1, 256, window=(130, 20)),
    Workload("short, bias", 6, 49, 2, 2, 32, bias=True),
    Workload("packed", 1, 600, 2, 2, 128, causal=True, sequences=(250, 30, 320)),
    Workload(
        "bias, mask, dropout",
        2,
        300,
        2,
        2,
        64,
        sequences=(90, 210),
        packed_as="mask",
        bias=True,
        dropout_rate=0.2,
    ),
)
_WIDE = Workload("wide", 1, 150, 2, 1, 512, causal=True)
_LATENT = (
    LatentDecoding("latent cache", 2, 128, 16),
    SelectedKeys("selected keys", 3, 200, 70, 128),
    SelectedKeys("selected keys, dq", 3, 200, 70, 128, is_backward=True),
)
_DECODING = (
    Decoding("decoding, mask", 2, 1024, 8, 2, 64, live=(300, 1000), given_as="mask"),
    Decoding("decoding, pages", 3, 1024, 8, 2, 128, queries=5, live=(300, 1000), given_as="pages"),
    *(
        Decoding(
            f"ragged, {format or 'plain'} cache",
            3,
            1024,
            8,
            2,
            128,
            live=(300, 1000),
            prompts=((70, 600),),
            given_as="ragged",
            format=format,
        )
        for format in (None, "fp8", "int8", "nvfp4")
    ),
)
# For the families that have not run on hardware: the passes that the calls above leave out.
_OF_FEWER_FEATURES = (
    Workload("window, multi-query", 1, 700, 4, 1, 96, window=(130, 20)),
    Workload("mask", 2, 600, 2, 2, 64, sequences=(90, 510), packed_as="mask"),
    Workload("segments", 2, 600, 2, 2, 128, sequences=(90, 510), packed_as="segments"),
    # The kernels with a soft cap take short steps, so that a row of the block map is long.
    Workload(
        "many segments",
        1,
        8400,
        1,
        1,
        64,
        sequences=(70, 130) * 42,
        packed_as="segments",
        soft_cap=30.0,
    ),
    Workload("split keys", 1, 1100, 1, 1, 128),
)
_ROUNDINGS = tuple(
    Workload(mode, 1, 400, 2, 2, size, rounding=mode)
    for mode in ("rtna", "rtz")
    for size in (64, 128)
)
# They have a kernel for each of these sizes, with and without the score hook. A length of
# 16 takes the decoding kernel.
_OF_EACH_HEAD_SIZE: tuple[Any, ...] = tuple(
    workload
    for size, value_size in ((64, 64), (128, 128), (192, 128), (256, 256))
    for workload in (
        *(
            Workload(
                f"{length} tokens{', soft cap' * bool(cap)}",
                1,
                length,
                2,
                1,
                size,
                causal=True,
                value_head_size=value_size,
                soft_cap=cap,
            )
            for length in (16, 280)
            for cap in (None, 3.0)
        ),
        Decoding(
            "ragged",
            2,
            320,
            4,
            1,
            size,
            live=(100, 300),
            prompts=((70, 300),),
            given_as="ragged",
            value_head_size=value_size,
        ),
    )
)
# On Hopper such short calls stay in FP8 only because they are reproducible.
_IN_FP8 = tuple(
    dataclasses.replace(workload, quantize="fp8", reproducible=True)
    for workload in (
        Workload("FP8, causal", 2, 1100, 4, 2, 128, causal=True),
        Workload("FP8, packed", 1, 600, 2, 2, 64, dtype="float16", sequences=(250, 30, 320)),
    )
)
_OF_BLACKWELL = (
    Workload("score function", 1, 300, 2, 2, 128, pattern="alibi"),
    Workload("mask function", 1, 900, 1, 1, 64, pattern="prefix"),
    *(
        Workload(
            "FP8, segments",
            1,
            600,
            2,
            2,
            size,
            value_head_size=min(size, 128),
            sequences=(90, 510),
            packed_as="segments",
            quantize="fp8",
        )
        for size in (64, 128, 192)
    ),
)
_SWIGLU = Swiglu("adaln_swiglu", 300, 1216, 320)

_CHILD, _CHILD_SECONDS = (sys.executable, "-m", "jax_attn", "check"), 900


@dataclasses.dataclass
class _Report:
    """All that is printed, as `--json` writes it."""

    setup: list[str] = dataclasses.field(default_factory=list)
    checks: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    left_to_plain_jax: list[str] = dataclasses.field(default_factory=list)
    opt_in: dict[str, Any] | None = None  # the child's report, as far as it came
    passed: bool | None = None  # until the end
    path: dataclasses.InitVar[Path | None] = None

    def __post_init__(self, path: Path | None) -> None:
        self._path = path

    def describe(self, *lines: str) -> None:
        print(*lines, sep="\n")
        self.setup += (line.strip() for line in lines)
        self.save()

    def judge(self, label: str, errors: list[float], largest_error: float) -> None:
        passed = max(errors) <= largest_error
        columns = "".join(f"{error:9.1e}" for error in errors)
        print(f"{label:42}{columns:45}  {'ok' if passed else 'WRONG'}", flush=True)
        self.checks.append({"name": label, "relative_errors": errors, "passed": passed})
        self.save()

    def save(self) -> None:
        """After each check, as a kernel that faults may end the process."""
        if self._path:
            records.write(self._path, self)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=records.new_file, help="also write a report to this file")


def run(options: argparse.Namespace) -> int:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves room for a child
    report = _Report(path=options.json)
    backend = _backend_with_kernels(report)
    report.passed = backend is not None and _check(backend, report)
    report.save()
    return 0 if report.passed else 1


def _backend_with_kernels(report: _Report) -> Backend | None:
    report.describe(f"jax_attn {__version__}, JAX {jax.__version__}", *machine.describe())
    report.describe(f"device:  {jax.local_devices()[0].device_kind}")
    if cause := machine.overlooked_gpu():
        report.describe(f"\nThis machine has a GPU that JAX does not see, likely because {cause}.")
        return None
    backend = BACKENDS.get(local_platform())
    if backend is None:
        report.describe("kernels: none for this platform; every call takes plain JAX")
        return None

    try:
        reason = backend.device_refusal()
    except ValueError as error:
        report.describe(f"kernels: {error}")
        return None
    if reason:
        report.describe(f"kernels: none; every call takes plain JAX, because {reason}")
        return None
    report.describe(f"kernels: {backend.describe()}")
    return backend


def _check(backend: Backend, report: _Report) -> bool:
    columns = "".join(f"{name:>9}" for name in ("out", "dq", "dk", "dv", "dbias"))
    print(f"\n{'relative error':42}{columns}")
    dtypes = [dtype.dtype.name for dtype in KERNEL_DTYPES]
    workloads: list[Workload | Decoding] = [*_WORKLOADS, *_DECODING]
    in_each = [dataclasses.replace(x, dtype=dtype) for dtype in dtypes for x in workloads]
    more: list[Workload | Decoding] = []
    if backend.describe().startswith(("gfx", "sm100")):
        more += (*_OF_FEWER_FEATURES, *_OF_EACH_HEAD_SIZE)
    if "gfx942" in backend.describe():
        more += _ROUNDINGS
    if not backend.refusal(_call_in_fp8()):
        more += _IN_FP8
    if backend.describe().startswith("sm100"):
        more += _OF_BLACKWELL
    _judge_those_taken([*in_each, _WIDE, *_LATENT, *more], report)
    if not format_refusal(backend, None):
        _judge_swiglu(report)
    passed = [check["passed"] for check in report.checks]
    print(f"\n{sum(passed)} of {len(passed)} checks passed")
    if (family := backend.opt_in_family()) and "JAX_ATTN_KERNELS" not in os.environ:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "report.json")
            passed.append(_try_in_a_child(family, path))
            report.opt_in = json.loads(path.read_text()) if path.exists() else {"passed": False}
    return all(passed)


def _call_in_fp8() -> convention.Call:
    tokens = jax.ShapeDtypeStruct((1, 1, 1, 64), "bfloat16")
    operands = dict.fromkeys(("query", "key", "value"), tokens)
    return convention.smallest_like("forward", operands, Options(quantize="fp8"))


def _training_errors(workload: Workload) -> list[float]:
    inputs = workload.draw()
    attention = functools.partial(contestants.ours, None, workload, inputs.given)
    results = jax.jit(functools.partial(accuracy.training_step, attention))(
        inputs.trained, inputs.d_out
    )
    # The reference compiles in a moment on the CPU, and owes nothing to the device under test.
    expected = accuracy.expected_sample(workload, jax.device_put(inputs, _reference_device()))
    samples = {
        name: accuracy.sample(name, x, workload) for name, x in jax.device_get(results).items()
    }
    return accuracy.relative_errors(samples, expected)


def _decoding_errors(workload: Decoding) -> list[float]:
    query, cache = workload.draw()
    attend = jax.jit(functools.partial(decoding.ours, workload))
    return decoding.errors(attend(query, workload.as_given(cache)), workload, query, cache)


def _judge_those_taken(workloads: Iterable[Workload | Decoding | Race], report: _Report) -> None:
    refusals = set()
    for workload in workloads:
        try:
            _judge(workload, report)
        except NoKernelError as error:
            refusals.add(error.reason)
    report.left_to_plain_jax = sorted(refusals)
    for reason in report.left_to_plain_jax:
        print(f"left to plain JAX: {reason}")


def _judge(workload: Workload | Decoding | Race, report: _Report) -> None:
    if isinstance(workload, Race):
        ours = workload.entrants({})[contestants.OURS]()
        report.judge(f"bfloat16, head 576, {workload.name}", ours.errors, ours.largest_error)
        return
    errors = (
        _training_errors(workload) if isinstance(workload, Workload) else _decoding_errors(workload)
    )
    label = f"{workload.dtype}, head {workload.head_size}, {workload.name}"
    precision = getattr(workload, "quantize", None) or workload.dtype
    report.judge(label, errors, accuracy.largest_error(precision))


def _judge_swiglu(report: _Report) -> None:
    for label, enter in _SWIGLU.entrants({}).items():
        _, errors, largest_error = enter()
        how = "in FP8" if label == contestants.OURS else label
        report.judge(f"adaln_swiglu {how}", errors, largest_error)


def _try_in_a_child(family: str, report: Path) -> bool:
    """A kernel that faults takes its process's GPU context with it."""
    print(f"\nThe {family} kernels for this GPU are off by default, as they have never run on one.")
    print("Trying them in a process of their own:\n", flush=True)
    environment = os.environ | {"JAX_ATTN_KERNELS": family}
    try:
        status = subprocess.run(
            [*_CHILD, "--json", report], env=environment, timeout=_CHILD_SECONDS, check=False
        ).returncode
    except subprocess.TimeoutExpired:
        print(f"\nThey did not finish in {_CHILD_SECONDS} seconds. Leave them off.")
        return False
    advice = f"are right here. To switch them on, set JAX_ATTN_KERNELS={family}"
    print(f"\nThey {advice if status == 0 else 'FAILED here. Leave them off'}.")
    return status == 0


def _reference_device() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out
        return jax.local_devices()[0]
