"""The time to draw a long, noisy curve from a run folder to a PNG, beside plain matplotlib given the same points."""

import argparse
import statistics
import tempfile
import time

import numpy as np
from matplotlib.figure import Figure

import milepost
from milepost.analysis.figures.plots import figure_bytes


def with_milepost(root: str) -> bytes:
    return figure_bytes(milepost.plot(milepost.open(root)["long"], "loss"), "png")


def with_matplotlib(root: str) -> bytes:
    curve = milepost.open(root)["long"].curve("loss")
    figure = Figure(figsize=(6.7, 5), layout="constrained")
    figure.add_subplot().plot(curve.steps, curve.values)
    return figure_bytes(figure, "png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    values = np.random.default_rng(0).lognormal(0, 0.3, options.points).tolist()
    seconds: dict[str, list[float]] = {"milepost.plot": [], "plain matplotlib": []}
    with tempfile.TemporaryDirectory() as root:
        with milepost.start("long", root=root, save_every=max(options.points // 10, 1)) as run:
            for step in run.steps(options.points):
                run.log({"loss": values[step - 1]})
        for _ in range(options.repeats):
            for taken, draw in zip(seconds.values(), (with_milepost, with_matplotlib), strict=True):
                start = time.perf_counter()
                draw(root)
                taken.append(time.perf_counter() - start)
    ours, plain = map(statistics.median, seconds.values())
    print(f"{options.points:,} points, read and drawn; the median of {options.repeats}")
    print(f"milepost.plot {ours:.2f} s, plain matplotlib {plain:.2f} s, ratio {ours / plain:.2f}")


if __name__ == "__main__":
    main()
