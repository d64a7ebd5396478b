"""Presents the benchmark's results."""

import dataclasses
import importlib
import statistics
from collections.abc import Sequence
from pathlib import Path

from jax_attn._cli.bench.contestants import OURS
from jax_attn._cli.bench.workloads import Workload

MODES = ("forward", "step")


@dataclasses.dataclass
class Result:
    workload: str
    mode: str
    contestant: str
    seconds: float | None = None
    flops_per_second: float | None = None
    bytes_per_second: float | None = None  # in decoding, of live cache
    relative_errors: list[float] | None = None  # of out, and in a step of each gradient
    temporary_bytes: int | None = None
    failure: str | None = None
    refusal: str | None = None  # why our kernels leave the call to plain JAX


def markdown(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _times(speedups: Sequence[float | None]) -> str:
    """The geometric mean of those that were measured."""
    measured = [speedup for speedup in speedups if speedup]
    return f"{statistics.geometric_mean(measured):.2f}x" if measured else ""


class Report:
    def __init__(self, workloads: Sequence[Workload], results: Sequence[Result], unit: str) -> None:
        self.workloads = [workload for workload in workloads if workload.is_task_of_peers]
        self.variants = [workload for workload in workloads if not workload.is_task_of_peers]
        self.unit = unit
        self.results = {(r.workload, r.mode, r.contestant): r for r in results}
        self.contestants = list(dict.fromkeys(result.contestant for result in results))

    def rate(self, workload: Workload, mode: str, contestant: str) -> float | None:
        rate = self._result(workload, mode, contestant).flops_per_second
        return rate and rate / {"TFLOP/s": 1e12, "GFLOP/s": 1e9}[self.unit]

    def tables(self) -> list[str]:
        """In Markdown."""
        tables = [self._against_peers(mode) for mode in MODES if self.workloads]
        return [*tables, self._costs_of_options()] if self.variants else tables

    def _result(self, workload: Workload, mode: str, contestant: str) -> Result:
        name = workload.name if contestant == OURS else workload.varies or workload.name
        return self.results[name, mode, contestant]

    def _costs_of_options(self) -> str:
        """Beside each variant's rate stands its time, over that of the workload that it varies."""

        def cell(variant: Workload, mode: str) -> str:
            own, plain = (
                self.results[name, mode, OURS].seconds
                for name in (variant.name, str(variant.varies))
            )
            return self._cell(variant, mode, OURS) + (
                f" ({own / plain:.2f})" if own and plain else ""
            )

        rows = [[f"{self.unit} (relative time)", *MODES]]
        return markdown(
            rows + [[v.name, *(cell(v, mode) for mode in MODES)] for v in self.variants]
        )

    def _against_peers(self, mode: str) -> str:
        """Beside each peer's rate stands how many times faster ours is."""
        rows = [[f"{mode}, {self.unit}", *self.contestants]]
        rows += [
            [workload.name, *(self._cell(workload, mode, name) for name in self.contestants)]
            for workload in self.workloads
        ]
        rows.append(["geometric mean", *(self._mean(mode, name) for name in self.contestants)])
        rows.append(["largest error", *(self._error(mode, name) for name in self.contestants)])
        ratios = {workload: self._over_the_fastest(workload, mode) for workload in self.workloads}
        last_column = [
            "over the fastest",
            *(_times([ratio]) for ratio in ratios.values()),
            _times([ratio for workload, ratio in ratios.items() if workload.in_mean]),
            "",
        ]
        return markdown([[*row, cell] for row, cell in zip(rows, last_column, strict=True)])

    def _over_the_fastest(self, workload: Workload, mode: str) -> float | None:
        speedups = (self._speedup(workload, mode, peer) for peer in self.contestants)
        return min(filter(None, speedups), default=None)

    def _speedup(self, workload: Workload, mode: str, peer: str) -> float | None:
        ours, theirs = self.rate(workload, mode, OURS), self.rate(workload, mode, peer)
        return ours / theirs if ours and theirs and peer != OURS else None

    def _cell(self, workload: Workload, mode: str, contestant: str) -> str:
        rate, speedup = (
            self.rate(workload, mode, contestant),
            self._speedup(workload, mode, contestant),
        )
        if rate is None:
            return "wrong" if self._result(workload, mode, contestant).relative_errors else "-"
        return f"{rate:.0f}" + (f" ({speedup:.2f}x)" if speedup else "")

    def _mean(self, mode: str, peer: str) -> str:
        return _times([self._speedup(w, mode, peer) for w in self.workloads if w.in_mean])

    def _error(self, mode: str, contestant: str) -> str:
        results = (self._result(workload, mode, contestant) for workload in self.workloads)
        errors = [error for result in results for error in result.relative_errors or ()]
        return f"{max(errors):.2e}" if errors else ""

    def plot(self, path: Path, title: str) -> None:
        """Needs matplotlib."""
        if not self.workloads:
            raise ValueError("only the workloads with a training step are plotted")
        figure = importlib.import_module("matplotlib.figure").Figure(
            figsize=(max(6, 0.9 * len(self.workloads)), 7), layout="constrained"
        )
        width = 0.8 / len(self.contestants)
        for axes, mode in zip(figure.subplots(len(MODES), sharex=True), MODES, strict=True):
            for index, name in enumerate(self.contestants):
                places = [i - 0.4 + (index + 0.5) * width for i in range(len(self.workloads))]
                rates = [self.rate(workload, mode, name) or 0 for workload in self.workloads]
                axes.bar(places, rates, width, label=name)
            axes.set_ylabel(f"{mode}, {self.unit}")
            names = [workload.name for workload in self.workloads]
            axes.set_xticks(range(len(names)), names, rotation=20, ha="right")
        figure.legend(
            *axes.get_legend_handles_labels(),
            loc="outside lower center",
            ncols=len(self.contestants),
        )
        figure.suptitle(title)
        figure.savefig(path, dpi=110)
