"""Samples from fixed noise: drawing them, their picture, and the callback that scores them at each validation."""

import inspect
import io
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from milepost.core.data.blanks import Blanks
from milepost.core.errors import UsageError, concerning, require_whole, suggest
from milepost.core.methods.generative import GenerativeMethod
from milepost.core.ranks.group import ALONE, current_ranks
from milepost.core.rng import derive_seed, private_rng
from milepost.core.training.callbacks.models import modules_of
from milepost.core.training.evaluation import eval_mode
from milepost.core.training.hooks.callback import Callback
from milepost.observers.features import to_picture
from milepost.observers.fid import PAPERS_SAMPLES, fid_name, is_fid_name
from milepost.observers.inception import inception_label, is_inception
from milepost.observers.quality import QualityScorer, fd_name, rebatched
from milepost.observers.team import Team

_COLUMNS = 16
_MAX_ROWS = 16
_TILE_PIXELS = 40
_GAP_PIXELS = 2
_GAP_GREY = 64
_NORMALS_AT_ONCE = 16  # torch turns uniform numbers into normal ones in groups of so many.


def draw_samples(
    method: GenerativeMethod, net: nn.Module, n: int, seed: int, steps: int | None = None, batch_size: int = 250
) -> tuple[Tensor, Tensor]:
    """`n` images (NCHW, −1…1) and their labels, on the CPU. The global generators and `net` are left as they were.

    The labels cycle through the classes; an unconditional network's are all 0.
    """
    require_whole("the number of samples", n, least=1)
    require_whole("the batch size", batch_size, least=1)
    require_whole("the seed", seed, least=0)
    sampler = Sampler(method, net, seed, steps, batch_size)
    with sampler.stream(n) as batches:
        return torch.cat(list(batches)), sampler.labels(range(n))


@dataclass(frozen=True)
class Sampler:
    """Draws from `net` by the method's sampler, a batch at a time and always from the same noise."""

    method: GenerativeMethod
    net: nn.Module
    seed: int
    steps: int | None
    batch_size: int

    def labels(self, indices: range) -> Tensor:
        return torch.arange(indices.start, indices.stop) % max(self.method.num_classes, 1)

    @contextmanager
    def stream(self, n: int) -> Iterator[Iterator[Tensor]]:
        """The batches of `n` images. Each goes on with the random numbers where the last one has left off."""
        noise = rebatched(self._noise(n), self.batch_size)
        labels = self.labels(range(n)).split(self.batch_size)
        with eval_mode(self.net), private_rng(derive_seed(self.seed, 1)):
            yield map(self._sample, noise, labels)

    def batch(self, indices: range) -> Tensor:
        """Images with random numbers of their own, so that any rank can draw any batch."""
        # Under FSDP each forward pass needs every rank, also one for which no image is left.
        drawn = indices or range(1)
        with eval_mode(self.net), private_rng(derive_seed(self.seed, 2, drawn.start)):
            noise = torch.randn(len(drawn), *self.method.image_shape)
            return self._sample(noise, self.labels(drawn))[: len(indices)]

    def _noise(self, n: int) -> Iterator[Tensor]:
        """The bits that one call of `randn` gives for all `n`, in whole groups. The last piece takes the remainder."""
        generator = torch.Generator().manual_seed(derive_seed(self.seed, 0))
        while n:
            count = n if n < 2 * _NORMALS_AT_ONCE else _NORMALS_AT_ONCE
            yield torch.randn(count, *self.method.image_shape, generator=generator)
            n -= count

    def _sample(self, noise: Tensor, labels: Tensor) -> Tensor:
        device = next(self.net.parameters()).device
        return self.method.sample(self.net, noise.to(device), labels.to(device), self.steps).cpu()


class Scored(NamedTuple):
    """`images` and `labels` are the samples that a grid shows. FID and KID stand apart, with their own count."""

    scores: dict[str, float]
    fid_scores: dict[str, float]
    images: Tensor
    labels: Tensor


def score_samples(sampler: Sampler, scorer: QualityScorer, n: int, fid_samples: int, team: Team) -> Scored:
    labels = sampler.labels(range(n))
    is_shown = (labels < _MAX_ROWS) & (torch.arange(n) < _COLUMNS * max(sampler.method.num_classes, _MAX_ROWS))
    shown = []

    def noting(batches: Iterator[Tensor]) -> Iterator[Tensor]:
        for images, wanted in zip(batches, is_shown.split(sampler.batch_size), strict=True):
            shown.append(images[wanted])
            yield images

    classes = labels if sampler.method.num_classes else None
    with team:
        with sampler.stream(n) as batches:
            scores = scorer.score_batches(noting(batches), classes, team)
        fid_scores = {}
        if scorer.fid is not None:
            fid_scores = scorer.fid(sampler.batch, fid_samples, sampler.batch_size, team)
    return Scored(scores, fid_scores, torch.cat(shown), labels[is_shown])


def grid_png(images: Tensor, labels: Tensor) -> bytes:
    """A picture of the first images, enlarged, with a row for each class. Images of one class fill several rows."""
    images = torch.as_tensor(images).cpu()
    labels = torch.as_tensor(labels).cpu()
    classes = labels.unique()[:_MAX_ROWS]
    if len(classes) == 1:
        rows = list(images[: _COLUMNS * _MAX_ROWS].split(_COLUMNS))
    else:
        rows = [images[labels == label][:_COLUMNS] for label in classes]
    zoom = math.ceil(_TILE_PIXELS / images.shape[-1])
    height, width = (side * zoom for side in images.shape[-2:])
    down = height + _GAP_PIXELS
    across = width + _GAP_PIXELS
    size = (max(map(len, rows)) * across + _GAP_PIXELS, len(rows) * down + _GAP_PIXELS)
    picture = Image.new("RGB", size, (_GAP_GREY,) * 3)
    for y, row in enumerate(rows):
        for x, tile in enumerate(row):
            enlarged = to_picture(tile).resize((width, height), Image.Resampling.NEAREST)
            picture.paste(enlarged, (x * across + _GAP_PIXELS, y * down + _GAP_PIXELS))
    file = io.BytesIO()
    picture.save(file, format="PNG")
    return file.getvalue()


class SampleQualityCallback(Callback):
    """At each validation, logs `eval/fd` and `eval/class_accuracy` and stores a grid of the samples.

    It needs the training data, so it does nothing before `Trainer.run`. `scores` holds the latest result.

    Args:
        num_samples: How many samples are scored.
        ema_name: It samples from `model.<ema_name>`. A model without an `ema` is sampled from `net`, and any other name
            must exist.
        steps: The sampler's steps. The default is the method's.
        seed: Chooses the noise, which is the same at every validation.
        batch_size: How many samples are drawn at a time.
        features: `dinov2`, or a model's hub name or folder, adds the FD in its features. `inception` or
            `inception:FILE` adds FID and KID.
        num_real: How many real images the samples are compared with. FID and KID take all.
        fid_samples: How many further samples are drawn for FID and KID.
    """

    steers = False
    _keeps_generators = True
    _joins_sanity = False
    _measured_by = ("num_samples", "num_real", "steps", "ema_name")  # Other features name another curve.

    def __init__(
        self,
        num_samples: int = 2000,
        ema_name: str = "ema",
        steps: int | None = None,
        seed: int = 0,
        batch_size: int = 250,
        features: str | None = None,
        num_real: int = 5000,
        fid_samples: int = PAPERS_SAMPLES,
    ) -> None:
        _require_argument("fid_samples", fid_samples, least=2)
        _require_argument("num_real", num_real, least=2)
        _require_argument("num_samples", num_samples, least=2)
        _require_argument("seed", seed, least=0)
        _require_argument("batch_size", batch_size, least=1)
        if steps is not None:
            _require_argument("steps", steps, least=1)
        self.num_samples = num_samples
        self.ema_name = ema_name
        self.steps = steps
        self.seed = seed
        self.batch_size = batch_size
        self.features = features
        self.num_real = num_real
        self.fid_samples = fid_samples
        self.scores: dict[str, float] = {}
        self._scorer: QualityScorer | None = None
        self._only_grid = False  # There are no real images to score against.

    def on_optimizer_init_end(self, model: Any) -> None:
        """The model has its EMAs, and the run is not recorded yet."""
        if self.ema_name != "ema" and not hasattr(model, self.ema_name):
            hint = suggest(self.ema_name, modules_of(model))
            raise UsageError(
                f"SampleQualityCallback: ema_name={self.ema_name!r} is no module of the model.{hint}",
                keys=["trainer.callbacks.*.ema_name"],
            )

    def on_dataloader_init_end(
        self, model: Any, dataloader_train: Any, dataloader_val: Any, iteration: int = 0
    ) -> None:
        dataset = getattr(dataloader_train, "dataset", None)
        if not isinstance(model, GenerativeMethod) or dataset is None:
            raise UsageError("SampleQualityCallback needs a method that draws images, and a loader with a `dataset`")
        device = "cpu" if self.trainer is None else self.trainer.device
        self._only_grid = isinstance(dataset, Blanks)
        if self._only_grid:
            self._scorer = None
        else:
            self._scorer = QualityScorer(dataset, self.num_real, self.features, device)

    def on_validation_end(self, model: Any, iteration: int = 0, idx: int = 0) -> None:
        ready = self._scorer is not None or self._only_grid
        if idx != 0 or (not ready and self.trainer is not None):  # `Trainer.validate` before any `run`.
            return
        if not ready:
            raise UsageError("SampleQualityCallback has no real images yet: call on_dataloader_init_end first")
        ema = getattr(model, self.ema_name, None)
        net = model.net if ema is None else ema
        if self._scorer is None:
            n = min(self.num_samples, _COLUMNS * _MAX_ROWS)
            images, labels = draw_samples(model, net, n, self.seed, self.steps, self.batch_size)
        else:
            sampler = Sampler(model, net, self.seed, self.steps, self.batch_size)
            scores, fid_scores, images, labels = score_samples(
                sampler, self._scorer, self.num_samples, self.fid_samples, self._team()
            )
            self.scores = scores | fid_scores
            self.log_dict(self.scores, prog_bar=True)
        if self.trainer is not None:
            self.trainer.add_artifact(f"samples_{iteration:08d}.png", grid_png(images, labels))

    def _fid_names(self) -> list[str]:
        """The names of its FID and KID, if it computes them."""
        if self.features is None or not is_inception(self.features):
            return []
        label = inception_label(self.features)
        return [fid_name(label, self.fid_samples, kind) for kind in ("fid", "kid")]

    def _team(self) -> Team:
        """Only FID is shared. Without it the ranks exchange nothing here, and so cannot agree on stopping."""
        if self.trainer is None:
            return Team()
        is_shared = is_inception(self.features)
        ranks = current_ranks() if is_shared else ALONE
        attempt = self.trainer.attempt
        if attempt is None or not attempt.is_open:  # `Trainer.validate`, which has nothing to save.
            return Team(ranks)
        if is_shared:
            return Team(ranks, lambda: attempt.loop.has_signal)
        return Team(ranks, lambda: attempt.loop.stop_requested)


def _require_argument(name: str, value: int, least: int) -> None:
    with concerning(f"trainer.callbacks.*.{name}"):
        require_whole(name, value, least)


def configured_scorer(config: Mapping[str, Any]) -> SampleQualityCallback | None:
    """The callback that a config describes. Its `_target_` is only compared, and never imported."""
    targets = [f"{home}.SampleQualityCallback" for home in ("milepost", __name__)]
    known = inspect.signature(SampleQualityCallback).parameters
    for entry in config.get("trainer", {}).get("callbacks", {}).values():
        if str(entry.get("_target_")).replace(":", ".") in targets:
            return SampleQualityCallback(**{key: value for key, value in entry.items() if key in known})
    return None


def configured_features(config: Mapping[str, Any]) -> str | None:
    scorer = configured_scorer(config)
    return scorer.features if scorer else None


def leading_name(features: str | None, fid_samples: int) -> str:
    """The metric that a run's result, its best checkpoint and a sweep follow."""
    if features is not None and is_inception(features):
        return fid_name(inception_label(features), fid_samples)
    return fd_name(features)


def configured_lead(config: Mapping[str, Any]) -> str:
    scorer = configured_scorer(config) or SampleQualityCallback()
    with concerning("trainer.callbacks.*.features"):
        return leading_name(scorer.features, scorer.fid_samples)


def was_lead(name: str | None, stored: Mapping[str, Any]) -> bool:
    """Whether `name` led under a stored config, whose file of weights may have moved since."""
    scorer = configured_scorer(stored) or SampleQualityCallback()
    if is_inception(scorer.features):
        return is_fid_name(name, scorer.fid_samples)
    return name == fd_name(scorer.features)
