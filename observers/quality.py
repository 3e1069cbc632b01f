"""How close samples are to the real images: Fréchet distance (FD) in pixels or features, class accuracy, FID, KID."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Subset

from milepost.core.data.images import spread
from milepost.core.data.sources import reference_images
from milepost.core.errors import UsageError
from milepost.core.networks.denoiser import NO_LABEL
from milepost.core.rng import private_rng
from milepost.observers.features import feature_model, features_label
from milepost.observers.fid import FidScorer
from milepost.observers.inception import Inception
from milepost.observers.team import Team

_PIXEL_VALUES = 1024
_READ_AT_ONCE = 64
_SVM_IMAGES = 2000
_SVM_CLASSES = 100  # It fits one classifier for each pair of classes.


def frechet_distance(a: Any, b: Any) -> float:
    """‖μa − μb‖² + tr(Σa + Σb − 2·(Σa·Σb)^½) between two sets of images or vectors; NaN if any is not finite."""
    a = _rows(a)
    b = _rows(b)
    if min(len(a), len(b)) < 2:
        raise UsageError(f"FD needs at least 2 samples on each side, not {len(a)} and {len(b)}")
    if a.shape[1] != b.shape[1]:
        raise UsageError(f"FD needs samples of one size, but these have {a.shape[1]} and {b.shape[1]} values")
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        return math.nan
    # With Σ = RᵀR, the trace of the root is the sum of the singular values of Ra·Rbᵀ. Unlike a matrix square root,
    # this is exact for singular covariances, and some pixels of the digits never change.
    root_a = _covariance_root(a)
    root_b = _covariance_root(b)
    spread = np.square(root_a).sum() + np.square(root_b).sum() - 2 * np.linalg.norm(root_a @ root_b.T, "nuc")
    return max(float(np.square(a.mean(axis=0) - b.mean(axis=0)).sum() + spread), 0.0)


def fd_name(features: str | None) -> str:
    """The metric that holds the Fréchet distance in these features, or in pixels."""
    if features is None:
        return "eval/fd"
    return f"eval/fd_{features_label(features)}"


def rebatched(batches: Iterable[Tensor], size: int) -> Iterator[Tensor]:
    """The same rows in batches of `size`, and then what is left."""
    held: list[Tensor] = []
    for batch in batches:
        held.append(batch)
        if sum(map(len, held)) >= size:
            held = list(torch.cat(held).split(size))
            while held and len(held[0]) == size:
                yield held.pop(0)
    if held:
        yield torch.cat(held)


class QualityScorer:
    """Scores samples against real images, which it reads at the first score.

    Args:
        dataset: The real images.
        num_real: How many of them to take, from all over the data set. FID and KID take all.
        features: A model whose features are scored too, as in `SampleQualityCallback`.
        device: The device that runs that model.
    """

    def __init__(
        self, dataset: Any, num_real: int = 5000, features: str | None = None, device: torch.device | str = "cpu"
    ) -> None:
        self._dataset = dataset
        self._num_real = num_real
        self._spaces: dict[str, Callable[[Tensor], Tensor]] = {fd_name(None): _pixels}
        self._real: dict[str, Tensor] = {}
        self._real_labels = torch.empty(0)
        self.fid: FidScorer | None = None
        if features is not None:
            model = feature_model(features)
            if isinstance(model, Inception):
                self.fid = FidScorer(dataset, model, device)
            else:
                self._spaces[fd_name(features)] = partial(model, device=device)

    def __call__(self, images: Any, labels: Any = None) -> dict[str, float]:
        """The distances of `images` and, given `labels`, `eval/class_accuracy`: how often an SVM sees that class."""
        images = torch.as_tensor(images).detach()
        if len(images) < 2:
            raise UsageError(f"FD needs at least 2 samples, not {len(images)}")
        with Team() as team:
            scores = self.score_batches([images], labels, team)
            if self.fid is not None:
                scores |= self.fid(lambda part: images[part.start : part.stop], len(images), _READ_AT_ONCE, team)
        return scores

    def score_batches(self, batches: Iterable[Tensor], labels: Any, team: Team) -> dict[str, float]:
        """All scores but FID and KID, which every rank computes in full."""
        # A model's bits may depend on how it is given the images, so that must not follow the batches.
        points = self._embedded(rebatched(batches, _READ_AT_ONCE), team)
        if not self._real:
            self._read_real(team)
        scores = {name: frechet_distance(points[name], real) for name, real in self._real.items()}
        if labels is not None and self._classifier is not None:
            samples = _rows(points[fd_name(None)])
            finite = np.isfinite(samples).all(axis=1)  # The other samples count as wrong.
            wanted = torch.as_tensor(labels).cpu().numpy()[finite]
            right = 0
            if finite.any():
                right = (self._classifier.predict(samples[finite]) == wanted).sum()
            scores["eval/class_accuracy"] = float(right / len(samples))
        return scores

    def _embedded(self, batches: Iterable[Tensor], team: Team) -> dict[str, Tensor]:
        """The images in each space. Only a few are ever held at their full size."""
        points: dict[str, list[Tensor]] = {name: [] for name in self._spaces}
        for images in batches:
            team.check()
            for name, embed in self._spaces.items():
                points[name].append(embed(images))
        return {name: torch.cat(parts) for name, parts in points.items()}

    def _read_real(self, team: Team) -> None:
        chosen = spread(len(self._dataset), self._num_real)
        classes = []

        def batches() -> Iterator[Tensor]:
            for start in range(0, len(chosen), _READ_AT_ONCE):
                part = Subset(self._dataset, chosen[start : start + _READ_AT_ONCE])
                images, labels = reference_images(part, len(part))
                if labels is None:
                    labels = torch.full((len(images),), NO_LABEL)
                elif labels.ndim != 1:
                    labels = labels.argmax(dim=1)
                classes.append(labels)
                yield images

        with private_rng(0):  # A data set may augment.
            self._real = self._embedded(batches(), team)
        self._real_labels = torch.cat(classes)

    @cached_property
    def _classifier(self) -> Any:
        labels = self._real_labels
        labelled = (labels != NO_LABEL).nonzero().flatten()
        # At random, since an even stride could fall in step with labels that cycle.
        chosen = labelled[np.sort(np.random.default_rng(0).permutation(len(labelled))[:_SVM_IMAGES])]
        if not 2 <= len(labels[chosen].unique()) <= _SVM_CLASSES:
            return None
        from sklearn.svm import SVC  # Slow to import.

        # Without a seed of its own, fitting would draw one from NumPy's global generator.
        return SVC(random_state=0).fit(_rows(self._real[fd_name(None)][chosen]), labels[chosen].numpy())


def _pixels(images: Tensor) -> Tensor:
    """The images, halved by averaging until each has at most `_PIXEL_VALUES` values: the cost is cubic in them."""
    while images.ndim == 4 and images.shape[1:].numel() > _PIXEL_VALUES and images.shape[2:].numel() > 1:
        images = F.adaptive_avg_pool2d(images.float(), (math.ceil(images.shape[2] / 2), math.ceil(images.shape[3] / 2)))
    return images


def _covariance_root(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(np.linalg.qr(rows - rows.mean(axis=0), mode="r")) / math.sqrt(len(rows) - 1)


def _rows(samples: Any) -> NDArray[np.float64]:
    if isinstance(samples, torch.Tensor):
        samples = samples.detach().cpu().double().numpy()
    array = np.asarray(samples, dtype=np.float64)
    return array.reshape(len(array), math.prod(array.shape[1:]))
