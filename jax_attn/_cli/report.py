"""Presents the benchmark's results."""

import dataclasses
import importlib
import statistics
from collections.abc import Sequence
from pathlib import Path

from jax_attn._cli.contestants import OURS
from jax_attn._cli.workloads import Workload

MODES = ("forward", "step")


@dataclasses.dataclass
class Result:
    workload: str
    mode: str
    contestant: str
    seconds: float | None = None
    flops_per_second: float | None = None
    relative_errors: list[float] | None = None  # of out, and in a step of dq, dk and dv
    failure: str | None = None


class Report:
    def __init__(self, workloads: Sequence[Workload], results: Sequence[Result], unit: str) -> None:
        self.workloads = workloads
        self.unit = unit
        self.results = {(r.workload, r.mode, r.contestant): r for r in results}
        self.contestants = list(dict.fromkeys(result.contestant for result in results))

    def rate(self, workload: Workload, mode: str, contestant: str) -> float | None:
        rate = self.results[workload.name, mode, contestant].flops_per_second
        return rate and rate / {"TFLOP/s": 1e12, "GFLOP/s": 1e9}[self.unit]

    def table(self, mode: str) -> str:
        """Markdown. Beside each peer's rate stands how many times faster ours is."""
        rows = [[f"{mode}, {self.unit}", *self.contestants]]
        rows += [
            [workload.name, *(self._cell(workload, mode, name) for name in self.contestants)]
            for workload in self.workloads
        ]
        rows.append(["geometric mean", *(self._mean(mode, name) for name in self.contestants)])
        rows.append(["largest error", *(self._error(mode, name) for name in self.contestants)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)

    def _speedup(self, workload: Workload, mode: str, peer: str) -> float | None:
        ours, theirs = self.rate(workload, mode, OURS), self.rate(workload, mode, peer)
        return ours / theirs if ours and theirs and peer != OURS else None

    def _cell(self, workload: Workload, mode: str, contestant: str) -> str:
        rate, speedup = (
            self.rate(workload, mode, contestant),
            self._speedup(workload, mode, contestant),
        )
        if rate is None:
            return "wrong" if self.results[workload.name, mode, contestant].relative_errors else "-"
        return f"{rate:.0f}" + (f" ({speedup:.2f}x)" if speedup else "")

    def _mean(self, mode: str, peer: str) -> str:
        speedups = [self._speedup(w, mode, peer) for w in self.workloads if w.in_mean]
        measured = [speedup for speedup in speedups if speedup]
        return f"{statistics.geometric_mean(measured):.2f}x" if measured else ""

    def _error(self, mode: str, contestant: str) -> str:
        results = (self.results[workload.name, mode, contestant] for workload in self.workloads)
        errors = [error for result in results for error in result.relative_errors or ()]
        return f"{max(errors):.2e}" if errors else ""

    def plot(self, path: Path, title: str) -> None:
        """Needs matplotlib."""
        figure = importlib.import_module("matplotlib.figure").Figure(
            figsize=(max(6, 1.2 * len(self.workloads)), 7), layout="constrained"
        )
        width = 0.8 / len(self.contestants)
        for axes, mode in zip(figure.subplots(len(MODES), sharex=True), MODES, strict=True):
            for index, name in enumerate(self.contestants):
                places = [i - 0.4 + (index + 0.5) * width for i in range(len(self.workloads))]
                rates = [self.rate(workload, mode, name) or 0 for workload in self.workloads]
                axes.bar(places, rates, width, label=name)
            axes.set_ylabel(f"{mode}, {self.unit}")
            axes.set_xticks(
                range(len(self.workloads)), [w.name for w in self.workloads], rotation=20
            )
        figure.legend(
            *axes.get_legend_handles_labels(),
            loc="outside lower center",
            ncols=len(self.contestants),
        )
        figure.suptitle(title)
        figure.savefig(path, dpi=110)
