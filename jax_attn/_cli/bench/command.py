"""Time the kernels beside every peer that imports."""

import argparse
import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jax_attn._backends import NoKernelError, local_platform
from jax_attn._cli import records
from jax_attn._cli.bench import (
    accuracy,
    contestants,
    decoding,
    exponentials,
    floors,
    races,
    timing,
)
from jax_attn._cli.bench.cache_workloads import CPU_DECODING, GPU_DECODING, GPU_SERVING
from jax_attn._cli.bench.contestants import CONTESTANTS, OURS, Contestant
from jax_attn._cli.bench.decoding import Decoding
from jax_attn._cli.bench.fp8 import GPU_FP8
from jax_attn._cli.bench.latent import GPU_LATENT
from jax_attn._cli.bench.races import Race
from jax_attn._cli.bench.report import MODES, Report, Result
from jax_attn._cli.bench.swiglu import GPU_SWIGLU
from jax_attn._cli.bench.tangents import GPU_TANGENTS
from jax_attn._cli.bench.workloads import (
    CPU_WORKLOADS,
    CUDA_VARIANTS,
    GPU_PATTERNS,
    GPU_SHORT,
    GPU_WIDE,
    GPU_WORKLOADS,
    RANDOM_WORKLOADS,
    ROCM_VARIANTS,
    Workload,
)
from jax_attn._version import __version__

_Workloads = tuple[Workload | Decoding | Race, ...]
_BY_DEFAULT: dict[str, _Workloads] = {
    "cuda": GPU_WORKLOADS + CUDA_VARIANTS + GPU_DECODING + GPU_SERVING + GPU_FP8 + GPU_SWIGLU,
    "rocm": GPU_WORKLOADS + ROCM_VARIANTS + GPU_DECODING,
    "cpu": CPU_WORKLOADS + CPU_DECODING,
}
_GROUPS: dict[str, _Workloads] = {
    "random": RANDOM_WORKLOADS[-12:],
    "short": GPU_SHORT,
    "tangents": GPU_TANGENTS,
    "serving": GPU_SERVING,
    "patterns": GPU_PATTERNS,
    "wide": GPU_WIDE + GPU_LATENT,
}
_WORKLOADS = {
    w.name: w for own in (*_BY_DEFAULT.values(), RANDOM_WORKLOADS, *_GROUPS.values()) for w in own
}


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise ValueError(text)
        return kind(text)

    return positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    peers = [contestant.name for contestant in CONTESTANTS if contestant.name != OURS]
    add, names = parser.add_argument, [*_WORKLOADS, *_GROUPS]
    add("probe", nargs="?", choices=["exp2"], help="time an NVIDIA GPU's exponentials instead")
    add("--workloads", nargs="+", choices=names, metavar="NAME", help=", ".join(names))
    add("--peers", nargs="*", choices=peers, default=peers, metavar="NAME", help=", ".join(peers))
    add("--seconds", type=_positive(float), default=0.2, help="untimed, then timed, in each round")
    add("--rounds", type=_positive(int), default=3)
    add("--json", type=records.new_file, default="bench.json", help="default: %(default)s")
    add("--plot", type=records.new_file, default="bench.png", help="default: %(default)s")


def _progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def _title() -> str:
    device = jax.local_devices()[0].device_kind
    return f"{device}, JAX {jax.__version__}, jax_attn {__version__}"


def _write_record(options: argparse.Namespace, **parts: Any) -> None:
    record = {"device": jax.local_devices()[0].device_kind}
    record |= {"seconds": options.seconds, "rounds": options.rounds, **parts}
    records.write(options.json, record)
    _progress(f"wrote {options.json}")


def run(options: argparse.Namespace) -> int:
    return _run_exponentials(options) if options.probe else _run_workloads(options)


def _run_exponentials(options: argparse.Namespace) -> int:
    if reason := exponentials.refusal():
        _progress(f"cannot time the exponentials of {jax.local_devices()[0].device_kind}: {reason}")
        return 1
    rates = exponentials.measure(exponentials.FORMS, options.seconds, options.rounds)
    print(_title(), exponentials.table(rates), sep="\n\n")
    _write_record(options, exponentials=rates)
    return 1 if any(rate.is_wrong for rate in rates) else 0


def _chosen_workloads(names: Sequence[str]) -> list[Workload | Decoding | Race]:
    named = [w for name in names for w in _GROUPS.get(name) or [_WORKLOADS[name]]]
    chosen = named or _BY_DEFAULT.get(local_platform(), ())
    # A variant brings the workload that it varies.
    families = [(workload.varies or workload.name, workload.name) for workload in chosen]
    return [_WORKLOADS[name] for name in dict.fromkeys(itertools.chain(*families))]


def _run_workloads(options: argparse.Namespace) -> int:
    device = jax.local_devices()[0]
    on_cpu = device.platform == "cpu"
    workloads = _chosen_workloads(options.workloads or ())
    bases = [workload for workload in workloads if workload.varies is None]
    modules = _load_contestants(device.platform, options.peers)
    if not modules:
        _progress(f"there are no kernels for {device.platform}")
        return 1

    results: list[Result] = []
    for number, base in enumerate(bases, 1):
        _progress(f"[{number}/{len(bases)}] {base.name}")
        family: list[Any] = [w for w in workloads if base.name in (w.name, w.varies)]
        if isinstance(base, Race):
            results += _measure_race(base, modules, options)
        else:
            measure = _measure_decoding if isinstance(base, Decoding) else _measure
            results += measure(family, modules, options)

    trained = [workload for workload in workloads if isinstance(workload, Workload)]
    report = Report(
        trained,
        [result for result in results if result.mode in MODES],
        "GFLOP/s" if on_cpu else "TFLOP/s",
    )
    print(_title(), *report.tables(), sep="\n\n")
    limits = floors.measure(trained, options.seconds, options.rounds) if trained else None
    if limits:
        print(f"\n{floors.table(limits, trained, results)}")
    for mode, table in ((decoding.MODE, decoding.table), (races.MODE, races.table)):
        if own := [result for result in results if result.mode == mode]:
            print(f"\n{table(own)}")
    versions = {c.module: getattr(module, "__version__", None) for c, module in modules.items()}
    versions["jax"] = jax.__version__
    _write_record(options, versions=versions, limits=limits, workloads=workloads, results=results)
    try:
        report.plot(options.plot, _title())
        _progress(f"wrote {options.plot}")
    except (ImportError, ValueError) as error:
        _progress(f"no plot: {_first_line(error)}")
    return 1 if any(result.failure for result in results if result.contestant == OURS) else 0


def _load_contestants(platform: str, peers: Sequence[str]) -> dict[Contestant, Any]:
    modules = {}
    for contestant in CONTESTANTS:
        if platform in contestant.platforms and contestant.name in (OURS, *peers):
            try:
                modules[contestant] = contestant.load()
            except Exception as error:  # a peer may fail to import in any way
                _progress(f"without {contestant.name}: {_first_line(error)}")
    return modules


def _measure(
    family: Sequence[Workload], modules: dict[Contestant, Any], options: argparse.Namespace
) -> list[Result]:
    """Races a workload's contestants and its variants in the same rounds."""
    inputs = {workload: workload.draw() for workload in family}
    expected = {
        workload: accuracy.expected_sample(workload, inputs[workload]) for workload in family
    }
    entrants = [
        (w, c, c.build)
        for w in family
        for c in modules
        if c.build and (c.name == OURS or w.varies is None)
    ]
    results: list[Result] = []
    for mode in MODES:
        entries, runners = {}, {}
        for workload, contestant, build in entrants:
            label = workload.name if workload.varies else contestant.name
            entry = Result(workload.name, mode, contestant.name)
            entries[label] = entry, workload
            with _entering(label, entry):
                runner = build(modules[contestant], workload, mode, inputs[workload])
                errors = contestants.errors(runner, workload, expected[workload])
                _judge(entry, errors, accuracy.largest_error(workload.dtype))
                runners[label] = runner
        times = timing.race(runners, options.seconds, options.rounds)
        for label, seconds in times.items():
            entry, workload = entries[label]
            entry.seconds, entry.flops_per_second = seconds, workload.flops(mode) / seconds
        _progress(f"  {mode}: " + ", ".join(f"{label} {x:.3g} s" for label, x in times.items()))
        results += [entry for entry, _ in entries.values()]
    return results


def _measure_decoding(
    family: Sequence[Decoding], modules: dict[Contestant, Any], options: argparse.Namespace
) -> list[Result]:
    """Likewise, and a plain read of memory runs in those rounds too."""
    by_name = {contestant.name: module for contestant, module in modules.items()}
    reader, read_bytes = decoding.reader(jax.local_devices()[0].platform)
    runners = {decoding.READING: reader}
    reading = Result(family[0].name, decoding.MODE, decoding.READING)
    entries = {decoding.READING: (reading, read_bytes, 0.0, 1)}
    for workload in family:
        query, cache = workload.draw()
        for name in filter(by_name.__contains__, decoding.entrants(workload)):
            label = workload.name if workload.varies else name
            entry = Result(workload.name, decoding.MODE, name)
            entries[label] = entry, workload.live_bytes, workload.flops, workload.calls
            with _entering(label, entry):
                build = decoding.CONTESTANTS[name]
                runner = build(by_name[name], workload, query, workload.as_given(cache))
                out = runner.to_numpy(runner.start()["out"])
                errors = decoding.errors(out, workload, query, cache)
                _judge(entry, errors, accuracy.largest_error(workload.dtype))
                runners[label] = runner
    for label, seconds in timing.race(runners, options.seconds, options.rounds).items():
        entry, size, flops, calls = entries[label]
        entry.seconds, entry.bytes_per_second = seconds / calls, size * calls / seconds
        entry.flops_per_second = flops * calls / seconds
        _progress(f"  {label}: {entry.seconds:.3g} s")
    return [entry for entry, *_ in entries.values()]


def _measure_race(
    race: Race, modules: dict[Contestant, Any], options: argparse.Namespace
) -> list[Result]:
    entries, runners = {}, {}
    for label, enter in race.entrants({c.name: module for c, module in modules.items()}).items():
        entry = entries[label] = Result(race.name, races.MODE, label)
        with _entering(label, entry):
            runner, errors, largest_error = enter()
            _judge(entry, errors, largest_error)
            runners[label], entry.temporary_bytes = runner, runner.temporary_bytes
    for label, seconds in timing.race(runners, options.seconds, options.rounds).items():
        entry = entries[label]
        entry.seconds = seconds / race.calls
        entry.flops_per_second = race.flops / entry.seconds
        _progress(f"  {label}: {entry.seconds:.3g} s")
    return list(entries.values())


@contextlib.contextmanager
def _entering(label: str, entry: Result) -> Iterator[None]:
    try:
        yield
    except NoKernelError as error:
        entry.refusal = error.reason
        _progress(f"  {entry.mode}, {label}: {entry.refusal}")
    except Exception as error:  # peers refuse with exceptions of every kind
        entry.failure = _first_line(error)
        _progress(f"  {entry.mode}, {label}: {entry.failure}")


def _judge(entry: Result, relative_errors: list[float], largest: float) -> None:
    entry.relative_errors = relative_errors
    if max(relative_errors) > largest:
        raise ArithmeticError(f"relative error {max(relative_errors):.1e}")
