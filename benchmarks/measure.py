"""Timing contenders side by side, and the rows that come of it."""

import gc
import os
import re
import statistics
import time
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import NamedTuple


class Row(NamedTuple):
    """A line of the table. `met` is None where there is no target."""

    work: str
    result: str  # The ratio and what it is to, such as `21× faster than Sacred`.
    target: str = ""
    met: bool | None = None
    figures: str = ""  # The measurements behind it.


def rows_of(benchmark: str) -> list[Row]:
    os.dup2(2, 1)  # What the contenders print stays out of the table.
    return list(import_module(f"benchmarks.{benchmark}").rows())


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def side_by_side(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of what each returns. They take turns in a rotating order, so that drift meets all alike."""
    names = list(contenders)
    results: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            gc.collect()
            results[name].append(contenders[name]())
    return {name: statistics.median(values) for name, values in results.items()}


def resident(field: str) -> int:
    """The bytes of `VmRSS`, or of its peak, `VmHWM`. This needs Linux."""
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def reset_peak() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return resident("VmRSS")


def rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def listed(figures: Mapping[str, float], unit: str, scale: float = 1.0) -> str:
    return f"{unit}: " + ", ".join(f"{name} {rounded(value * scale)}" for name, value in figures.items())
