"""A DMD2 sweep of 16 trials with halving, beside 16 independent full runs of the same settings.

`python -m benchmarks.sweeping FOLDER` keeps the runs there, and goes on where it was stopped.
"""

import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import milepost
from benchmarks.measure import Row
from benchmarks.scripts import completed, demo_words, python
from milepost.analysis.reading.run import Run

METRIC = "eval/fd"
# Neither of the demo's own rates is among them.
RATES = (0.0001, 0.0003, 0.001, 0.003)
KEYS = ("model.net_optimizer.lr", "model.fake_score_optimizer.lr")
SHARED_STEPS = 100  # Of the demo's 1,000, at the demo's rates.
OTHER_SEEDS = (1, 2, 3, 4)
DMD2 = [*demo_words("dmd2"), "trainer.ema_snapshot_iter=None"]

Rates = tuple[float, ...]


def _train(root: Path, name: str, rates: Rates, *settings: str) -> Run:
    words = [f"{key}={rate}" for key, rate in zip(KEYS, rates, strict=True)]
    return completed(root, name, *DMD2, f"name={name}", *words, *settings)


def _score(run: Run) -> float:
    return float(run.curve(METRIC).values[-1])


def _launches(run: Run) -> list[int]:
    """The steps that each launch has executed, as its attempt records them. A fork's inherited history is left out."""
    own = [attempt for attempt in run.attempts if attempt.inherited_from is None]
    return [attempt.step - (attempt.base.step if attempt.base else 0) for attempt in own]


def _sweep(root: Path) -> tuple[Run, Rates, list[int]]:
    """The trial that the command names as the best, its rates, and all launches, that of the beginning included."""
    beginning = completed(root, "beginning", *DMD2, "name=beginning", f"trainer.max_iter={SHARED_STEPS}")
    options = ["--from", f"beginning@{SHARED_STEPS}", "--halving", "--minimize", METRIC, "--json"]
    for key in KEYS:
        options += ["--set", f"{key}={','.join(map(str, RATES))}"]
    command = [sys.executable, *DMD2, *(f"{key}={{{key}}}" for key in KEYS)]
    report = json.loads(python(root, "-m", "milepost", "sweep", "sweep", *options, "--", *command))

    runs = milepost.open(root)
    launches = _launches(beginning)
    for trial in report["trials"]:
        launches += _launches(runs[trial["name"]])
    [best] = [trial for trial in report["trials"] if trial["name"] == report["best"]]
    return runs[best["name"]], tuple(float(best["values"][key]) for key in KEYS), launches


def measure(root: Path) -> Iterator[Row]:
    full = {rates: _train(root, f"full-{number}", rates) for number, rates in enumerate(product(RATES, RATES))}
    scores = {rates: _score(run) for rates, run in full.items()}
    ranked = sorted(scores, key=scores.__getitem__)
    best = ranked[0]
    repeats = [_score(_train(root, f"seed-{seed}", best, f"seed={seed}")) for seed in OTHER_SEEDS]
    repeats.append(scores[best])
    noise = statistics.stdev(repeats)

    winner, rates, launches = _sweep(root)
    if winner.step != full[best].step:
        raise AssertionError(f"the sweep's best trial has ended at step {winner.step}")
    gap = _score(winner) - scores[best]
    as_good = sum(score - scores[best] <= 2 * noise for score in scores.values())
    yield Row(
        f"the best `{METRIC}` of a DMD2 sweep of {len(full)} trials with `--from` and `--halving`",
        f"{gap:+.3f} beside the best of {len(full)} independent full runs: {abs(gap) / noise:.1f}× the seed noise",
        "no worse than by 2× the seed noise",
        gap <= 2 * noise,
        f"sweep {_score(winner):.3f}, with the rates that rank {ranked.index(rates) + 1} among the full runs; "
        f"full runs: best {scores[best]:.3f}, second {scores[ranked[1]]:.3f}, "
        f"median {statistics.median(scores.values()):.3f}, worst {scores[ranked[-1]]:.3f}, "
        f"and {as_good} meet the target; "
        f"the best's rates with {len(repeats)} seeds: mean {statistics.mean(repeats):.3f}, "
        f"standard deviation {noise:.3f}",
    )
    full_steps = sum(run.step for run in full.values())
    share = sum(launches) / full_steps
    yield Row(
        "the steps of that sweep, its shared beginning included",
        f"{share:.1%} of those of the full runs",
        "25% or less",
        share <= 0.25,
        f"steps: sweep {sum(launches):,} in {len(launches)} launches, full runs {full_steps:,} in {len(full)}",
    )


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as root:
        yield from measure(Path(root))


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    for row in measure(folder):
        print(row)
