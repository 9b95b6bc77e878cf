"""Timing contenders fairly: interleaved, with the first call apart, and by the median."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

# Thread pools spin for a while after their work is done, which would slow the next contender.
_COOL_DOWN = 0.1
_SECONDS_A_ROUND = 0.1


def timed(function: Callable[[], Any], calls: int = 1) -> tuple[float, Any]:
    """Seconds per call, with the last result waited for, and that result."""
    start = time.perf_counter()
    for _ in range(calls):
        result = function()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls, result


def race(
    title: str,
    contenders: dict[str, Callable[[], Any]],
    check: Callable[[dict[str, Any]], Any],
    *,
    rounds: int = 7,
) -> dict[str, float]:
    """Print each contender's median time for a call, and its ratio to the first's.

    `check` gets every contender's first result before anything is timed, and may return a note for each.
    """
    first = {name: timed(function) for name, function in contenders.items()}
    notes = check({name: result for name, (_, result) in first.items()}) or {}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):  # The first finds out how many calls fill a round.
        for name, function in contenders.items():
            time.sleep(_COOL_DOWN)
            latest = samples[name][-1] if samples[name] else first[name][0]
            samples[name].append(timed(function, max(1, round(_SECONDS_A_ROUND / latest)))[0])
    medians = {name: statistics.median(times[1:]) for name, times in samples.items()}
    ours = next(iter(medians.values()))
    print(f"\n{title}\n  {'':34}{'median':>10}{'÷ first':>9}{'first call':>12}")
    for name, median in medians.items():
        print(f"  {name:34}{show(median):>10}{median / ours:>9.2f}{show(first[name][0]):>12}  {notes.get(name, '')}")
    return medians


def show(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"
