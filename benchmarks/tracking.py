"""What logging 20 floats a step costs: time on the training thread, processor time with MongoDB, and disk."""

import gc
import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import cycle
from typing import NamedTuple

from benchmarks.measure import Row, listed, rounded, side_by_side
from benchmarks.scratch import Scratch, scratch
from benchmarks.trackers import (
    METRICS,
    Bare,
    Log,
    Milepost,
    Mlflow,
    Sacred,
    TensorBoard,
    Tracker,
    Trackio,
    Wandb,
    random_rows,
    require_points,
)

FLOOR, OURS, MIRRORED = "bare pack and write", "Milepost", "Milepost with MongoDB"
# Slower trackers get fewer steps. Costs are per step, without starting the run.
CONTENDERS: dict[str, tuple[type[Tracker], int]] = {
    FLOOR: (Bare, 100_000),
    OURS: (Milepost, 100_000),
    MIRRORED: (Milepost, 100_000),
    "Sacred": (Sacred, 10_000),
    "Trackio": (Trackio, 20_000),  # Long enough for its background thread to run, as ours does.
    "W&B offline": (Wandb, 2000),
    "TensorBoard": (TensorBoard, 500),
    "MLflow": (Mlflow, 300),
}
ROUNDS = 3
FLAT_OUT_STEPS = 30_000
PACED_SECONDS, PACE = 20, 50  # Steps a second.
_ROWS = random_rows(10_000)


class Cost(NamedTuple):
    """Seconds a step, from the first step on."""

    loop: float  # On the clock, so what background threads take from the loop counts.
    client: float  # Processor time of all threads, until everything is stored.
    server: float


def _record(place: Scratch, tracker: Tracker, steps: int, pause: float = 0) -> Cost:
    marks: list[float] = []

    def loop(numbers: Iterable[int], log: Log) -> None:
        numbers = iter(numbers)
        log(_ROWS[-1], next(numbers))  # Starting the run ends here: Milepost saves its checkpoint 0.
        time.sleep(1 if tracker.url else 0)  # The mirror imports its driver, creates indexes and sends the code.
        marks.extend((place.server_seconds(), time.process_time(), time.perf_counter()))
        for step, values in zip(numbers, cycle(_ROWS)):
            log(values, step)
            if pause:
                time.sleep(pause)
        marks.append(time.perf_counter())

    tracker.record(steps + 1, loop)
    server, client, started, ended = marks
    totals = ended - started, time.process_time() - client, place.server_seconds() - server
    require_points(type(tracker).__name__, tracker.count(), steps + 1)
    return Cost(*(total / steps for total in totals))


def _thread_and_disk(place: Scratch) -> Iterator[Row]:
    sizes: dict[str, list[int]] = {name: [] for name in CONTENDERS}

    def run(name: str, steps: int | None = None) -> float:
        kind, usual = CONTENDERS[name]
        tracker = place.tracker(kind, mongo=kind is Sacred or name == MIRRORED)
        cost = _record(place, tracker, steps or usual)
        sizes[name].append(tracker.size())
        return cost.loop

    for name in CONTENDERS:
        run(name, 1)  # Imports it, and shows the size of a run without points.
    gc.freeze()  # No contender should pay for collecting what the others have imported.
    times = side_by_side({name: partial(run, name) for name in CONTENDERS}, ROUNDS)
    fastest = min((name for name in times if name not in (FLOOR, OURS, MIRRORED)), key=times.__getitem__)
    ratio = times[fastest] / times[OURS]
    yield Row(
        "log 20 floats a step, time on the training thread",
        f"{rounded(ratio)}× faster than {fastest}, the fastest peer; {times[OURS] / times[FLOOR]:.1f}× a bare write",
        "10× faster than the fastest peer",
        ratio >= 10,
        listed(times, "µs a step", 1e6),
    )
    disk = {
        name: (min(full) - empty) / CONTENDERS[name][1] / len(METRICS)
        for name, (empty, *full) in sizes.items()
        if name != MIRRORED
    }
    yield Row(
        "disk per float64 point, at 20 a step",
        f"{rounded(disk[OURS])} bytes",
        "10 bytes or less",
        disk[OURS] <= 10,
        listed(disk, "bytes a point"),
    )


def _processor(place: Scratch) -> Iterator[Row]:
    def total(kind: type[Tracker], steps: int, pause: float = 0) -> float:
        cost = _record(place, place.tracker(kind, mongo=kind is not Bare), steps, pause)
        return cost.client + cost.server

    kinds = {OURS: Milepost, "Sacred": Sacred}
    used = side_by_side({name: partial(total, kind, FLAT_OUT_STEPS) for name, kind in kinds.items()}, ROUNDS)
    ratio = used["Sacred"] / used[OURS]
    yield Row(
        "log 20 floats a step, total CPU with the MongoDB mirror on, the server's included",
        f"{rounded(ratio)}× less than Sacred",
        "5× less",
        ratio >= 5,
        listed(used, "µs a step", 1e6),
    )
    # The floor shows what the sleeping loop and an idle server cost.
    turns = {name: partial(total, kind, PACED_SECONDS * PACE, 1 / PACE) for name, kind in kinds.items()}
    paced = side_by_side(turns, ROUNDS)
    paced[FLOOR] = total(Bare, 4 * PACE, 1 / PACE)
    yield Row(
        f"the same at {PACE} steps a second",
        f"{paced[OURS] / paced['Sacred']:.2f}× the CPU of Sacred",
        "less than Sacred",
        paced[OURS] < paced["Sacred"],
        listed(paced, "% of a core", 100 * PACE),
    )


def rows() -> Iterator[Row]:
    with scratch() as place:
        yield from _processor(place)
        yield from _thread_and_disk(place)
