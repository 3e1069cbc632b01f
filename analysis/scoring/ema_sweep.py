"""Scoring post-hoc EMAs of several lengths, and the figure of FD against σ_rel."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from matplotlib.figure import Figure

from milepost.analysis.scoring.ema_profiles import sigma_rel_of
from milepost.analysis.scoring.evaluation import Evaluator, Settings
from milepost.analysis.scoring.posthoc_ema import PosthocEMA
from milepost.analysis.scoring.sampling import generator_with, sampled_meta
from milepost.core.errors import MilepostError
from milepost.core.methods.stored import NONE_NAMED, OwnClasses


class SweepPoint(NamedTuple):
    sigma_rel: float
    profile_error: float
    scores: dict[str, float]
    fd: float  # In the features that were chosen, if any.
    metric: str  # Which of the scores that is.


def sweep(
    ema: PosthocEMA,
    sigma_rels: Iterable[float],
    asked: Settings,
    features: str | None = None,
    own: OwnClasses = NONE_NAMED,
) -> list[SweepPoint]:
    """Every length is scored from the same noise, by the run's own settings unless others are asked for."""
    sampled_meta(ema.source, own)
    evaluator = Evaluator(features)
    config = ema.meta["config"]
    lead = evaluator.lead(config, asked)
    points = []
    for sigma_rel in sorted(set(sigma_rels)):
        method = generator_with(ema.source, "ema", own, ema.weights(sigma_rel))
        scored = evaluator.score(method, config, asked)
        scores = scored.scores | scored.fid_scores
        points.append(SweepPoint(sigma_rel, ema.error(sigma_rel), scores, scores[lead], lead))
        del method  # Or it would still be there while the next is mixed.
    return points


def best_of(points: Iterable[SweepPoint]) -> SweepPoint:
    finite = [point for point in points if math.isfinite(point.fd)]
    if not finite:
        raise MilepostError("no EMA of the sweep has a finite FD; the run may have diverged")
    return min(finite, key=lambda point: point.fd)


def plot_sweep(ema: PosthocEMA, points: list[SweepPoint]) -> Figure:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.add_subplot()
    lengths = [point.sigma_rel for point in points]
    distances = [point.fd for point in points]
    axes.plot(lengths, distances, marker="o", markersize=4, label="reconstructed")
    best = best_of(points)
    label = f"best: {best.fd:.4g} at {best.sigma_rel:g}"
    axes.plot(best.sigma_rel, best.fd, "*", color="tab:red", markersize=13, label=label)
    for index, gamma in enumerate(ema.tracked_gammas):
        legend = None if index else "tracked in training"
        axes.axvline(sigma_rel_of(gamma), color="0.55", linestyle=":", label=legend)
    axes.set_title(f"Post-hoc EMA of {ema.run} at step {ema.step}", loc="left", fontsize=10.5, parse_math=False)
    axes.set(xlabel=r"EMA length $\sigma_\mathrm{rel}$", ylabel=best.metric)
    axes.ticklabel_format(useOffset=False)
    axes.grid(color="0.92", linewidth=0.7)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure
