"""Times contestants against one another on a device that throttles itself."""

import random
import statistics
import time

from jax_attn._cli.bench.contestants import Runner


def _seconds_per_call(runner: Runner, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = runner.start()
    runner.wait(result)
    return (time.perf_counter() - start) / calls


def _run_for(runner: Runner, seconds: float, estimate: float) -> float:
    return _seconds_per_call(runner, max(1, round(seconds / estimate)))


def race(runners: dict[str, Runner], seconds: float, rounds: int) -> dict[str, float]:
    """The median seconds a call.

    A GPU at its power limit runs a short burst faster than steady work, and inherits its clock from
    whatever ran before. So each contestant runs untimed for as long as it is then timed, and the
    order is shuffled in every round.
    """
    estimates = {name: _seconds_per_call(runner, 2) for name, runner in runners.items()}
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name in random.sample(list(runners), len(runners)):
            estimates[name] = _run_for(runners[name], seconds, estimates[name])
            times[name].append(_run_for(runners[name], seconds, estimates[name]))
    return {name: statistics.median(values) for name, values in times.items()}
