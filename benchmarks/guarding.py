"""The guard: how often its rule fires on healthy curves, which glitches it catches, and what watching costs."""

import statistics
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

import milepost
from benchmarks.measure import Row, listed
from benchmarks.scripts import PROJECT, completed, demo_words
from milepost.analysis.reading.run import Run
from milepost.core.run.guarding.rule import WINDOW, judge, limit
from tests.support.compare import assert_same_run

# The rule was shaped on seed 0.
SEEDS = (0, 1, 2)
ONE_SEED = ("dmd2", "consistency", "with_transformers")  # These take a minute each.
QUIET = ("edm", "dmd2", "consistency", "language_model", "with_transformers")
LOSS = "loss/total_loss"
FACTORS = (3, 10, 100, 10_000)
FIRST_JUDGED = 10
NOISE_CURVES, NOISE_VALUES = 500, 1000
STEPS, PAIRS = 1000, 100

Curves = dict[str, list[list[float]]]  # By script, one for each seed.


def _seeds(script: str) -> Sequence[int]:
    return SEEDS[:1] if script in ONE_SEED else SEEDS


def _example(root: Path, script: Path, seed: int) -> Run:
    name = f"{script.stem}-{seed}"
    text = script.read_text().replace(f'"{script.stem}"', f'"{name}"')
    for seeding in ("seed(", "seed=", "seed_everything(", "default_rng("):
        text = text.replace(f"{seeding}0)", f"{seeding}{seed})")
    text = text.replace("logging_steps=4", "logging_steps=1")  # The guard sees each step's loss, not a mean of four.
    copy = root / f"{name}.py"
    copy.write_text(text)
    return completed(root, name, copy)


def _experiment(root: Path, script: str, name: str, *settings: str) -> Run:
    return completed(root, name, *demo_words(script), f"name={name}", *settings)


def _healthy_curves(root: Path) -> Curves:
    curves: Curves = {}
    for script in ("dmd2", "consistency", "classify"):
        runs = [_experiment(root, script, f"{script}-{seed}", f"seed={seed}") for seed in _seeds(script)]
        curves[script] = [run.curve(LOSS).values.tolist() for run in runs]
    [teacher] = [run for name, run in milepost.open(root).items() if name.startswith("teacher-")]
    curves["edm"] = [teacher.curve(LOSS).values.tolist()]
    for path in sorted((PROJECT / "examples").glob("*.py")):
        curves[path.stem] = [_example(root, path, seed).curve("loss").values.tolist() for seed in _seeds(path.stem)]
    return curves


def _moments(curves: Sequence[Sequence[float]]) -> Iterator[tuple[float, deque[float]]]:
    """Each value that could be a spike, and the history that the guard has then."""
    for curve in curves:
        history = deque(curve[:FIRST_JUDGED], WINDOW)
        for value in curve[FIRST_JUDGED:]:
            yield value, history
            history.append(value)


def _usual(history: deque[float]) -> float:
    return statistics.median(list(history)[-20:])


def _fires(curves: Sequence[Sequence[float]]) -> int:
    return sum(judge(value, history) is not None for value, history in _moments(curves))


def _closest(curves: Sequence[Sequence[float]]) -> float:
    """The greatest share of the way from the usual value to the limit."""
    return max((value - _usual(history)) / (limit(history) - _usual(history)) for value, history in _moments(curves))


def _caught(curves: Sequence[Sequence[float]], factor: float) -> float:
    """The share of steps at which one value of `factor` times the usual size is a spike."""
    return statistics.mean(judge(factor * abs(_usual(history)), history) is not None for _, history in _moments(curves))


def _rule(by_script: Curves) -> Iterator[Row]:
    curves = [curve for some in by_script.values() for curve in some]
    fires = _fires(curves)
    closest = {script: _closest(some) for script, some in by_script.items()}
    yield Row(
        "the guard's rule on the losses of the demo, the classifier and every example",
        f"{fires} spikes in {sum(map(len, curves)):,} values of {len(curves)} runs",
        "none",
        fires == 0,
        "the closest value, in % of the way to the limit: "
        + ", ".join(f"{script} {100 * share:.0f}" for script, share in closest.items()),
    )
    for kind, is_quiet in (("diffusion and language models", True), ("the other, noisier losses", False)):
        some = [curve for script in by_script if (script in QUIET) == is_quiet for curve in by_script[script]]
        caught = {factor: _caught(some, factor) for factor in FACTORS}
        yield Row(
            f"a glitch at any one step after the tenth: {kind}",
            f"caught at {caught[10]:.1%} of the steps if it is 10× the usual loss",
            figures="% caught: " + ", ".join(f"{factor:,}× {100 * share:.1f}" for factor, share in caught.items()),
        )


def _noise() -> Row:
    """Tails that are heavier than any of the project's own curves."""
    random = np.random.default_rng(0)
    kinds = {
        "Gaussian": random.standard_normal,
        "squared Gaussian": partial(random.chisquare, 1),
        "log-normal with σ=1": partial(random.lognormal, 0, 1),
        "Student's t with ν=3": partial(random.standard_t, 3),
        "log-normal with σ=2": partial(random.lognormal, 0, 2),
        "Pareto with α=2": partial(random.pareto, 2),
    }
    fires = {kind: _fires(draw((NOISE_CURVES, NOISE_VALUES)).tolist()) for kind, draw in kinds.items()}
    return Row(
        f"the rule on pure noise, {NOISE_CURVES} curves of {NOISE_VALUES:,} values of each kind",
        f"at worst one false spike in {NOISE_CURVES * NOISE_VALUES / max(*fires.values(), 1):,.0f} values",
        figures="spikes: " + ", ".join(f"{kind} {count}" for kind, count in fires.items()),
    )


def _guarded_demo(root: Path) -> Row:
    guarded = _experiment(root, "dmd2", "guarded", f"trainer.guard.metric={LOSS}")
    assert_same_run(guarded, milepost.open(root)["dmd2-0"])
    return Row(
        "the DMD2 demo with the guard on",
        f"{len(guarded.incidents)} incidents, with the same bits and curves as without",
        "none",
        not guarded.incidents,
    )


def _step_seconds(guard: milepost.Guard | None) -> float:
    """The training thread's processor time, in a loop whose step is about as short as one can be."""
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    state = {"model": model, "optimizer": optimizer}
    with tempfile.TemporaryDirectory() as root, milepost.start("a", state=state, root=root, guard=guard) as run:
        for step in run.steps(STEPS + 1):
            loss = (model(torch.randn(8, 8)) - torch.randn(8, 1)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log({"loss": loss})
            if step == 1:
                began = time.thread_time()
            ended = time.thread_time()
    return (ended - began) / STEPS


def _cost() -> Row:
    torch.set_num_threads(1)
    guards = {"guarded": milepost.Guard("loss"), "unguarded": None}
    seconds: dict[str, list[float]] = {name: [] for name in guards}
    # The cost is far smaller than the machine's drift, so each run is compared with its neighbour.
    for pair in range(PAIRS):
        for name in sorted(guards, reverse=bool(pair % 2)):
            seconds[name].append(_step_seconds(guards[name]))
    low, middle, high = np.percentile(np.divide(seconds["guarded"], seconds["unguarded"]) - 1, [25, 50, 75])
    medians = {name: statistics.median(values) for name, values in seconds.items()}
    return Row(
        "a step of a linear model in an own loop, with the guard on",
        f"{middle:+.1%} over the same without",
        figures=f"{listed(medians, 'µs a step', 1e6)}; quartiles {low:+.1%} and {high:+.1%}",
    )


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        yield from _rule(_healthy_curves(root))
        yield _noise()
        yield _guarded_demo(root)
    yield _cost()
