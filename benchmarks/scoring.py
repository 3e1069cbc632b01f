"""The peak memory of an FID at two counts, beside holding its samples. It needs Linux.

A random projection stands in for Inception and noise for a network, since those cost the same at every count.
"""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from benchmarks.measure import Row, listed, reset_peak, resident
from milepost.core.methods.edm import EDM
from milepost.observers.fid import FidScorer
from milepost.observers.inception import torch_fidelity
from milepost.observers.samples import Sampler, draw_samples
from milepost.observers.team import Team

FEW = 5_000
MANY = 50_000
NET = {"img_channels": 3, "img_resolution": 32, "model_channels": 8, "channel_mult": [1]}


class Noise(EDM):
    def run_sampler(self, net: Any, noise: torch.Tensor, labels: Any, steps: Any) -> torch.Tensor:
        return noise


class Projection:
    label = "_projected"
    identity = "projection"
    width = 512

    def __init__(self) -> None:
        self._matrix = torch.randn(3 * 32 * 32, self.width) / 32

    def on(self, device: Any) -> Any:
        return nullcontext(lambda images: images.flatten(1) @ self._matrix)


def scoring(count: int) -> int:
    sys.path.append(str(Path(__file__).parents[1] / ".tools" / "fidelity"))  # The Makefile says why it lies apart.
    torch_fidelity()
    method = Noise({"net": NET})
    scorer = FidScorer([{"real": image} for image in torch.rand(2000, 3, 32, 32)], Projection())
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCH_HOME"] = folder
        before = reset_peak()
        scorer(Sampler(method, method.net, 0, None, 250).batch, count, 250, Team())
        return resident("VmHWM") - before


def holding(count: int) -> int:
    method = Noise({"net": NET})
    before = reset_peak()
    draw_samples(method, method.net, count, 0)
    return resident("VmHWM") - before


def in_new_process(measure: Callable[[int], int], count: int) -> int:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, count).result()


def rows() -> Iterator[Row]:
    # Or glibc keeps freed blocks of up to 32 MiB, which adds to the peak by chance.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**17)
    few = in_new_process(scoring, FEW)
    many = in_new_process(scoring, MANY)
    held = in_new_process(holding, MANY)
    yield Row(
        f"peak memory of FID and KID, {MANY:,} samples of 3×32×32",
        f"{many / few:.2f}× that of {FEW:,}; {held / many:.0f}× less than holding the samples",
        "within 1.2×",
        many / few <= 1.2,
        listed({f"{FEW:,}": few, f"{MANY:,}": many, "held": held}, "MiB", 2**-20),
    )
