"""Samples from fixed noise: drawing them, their picture, and the callback that scores them at each validation."""

import inspect
import io
import math
from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from milepost.core.data.blanks import Blanks
from milepost.core.errors import UsageError, concerning, require_whole, suggest
from milepost.core.methods.generative import GenerativeMethod
from milepost.core.rng import derive_seed, private_rng
from milepost.core.training.callbacks.models import modules_of
from milepost.core.training.evaluation import eval_mode
from milepost.core.training.hooks.callback import Callback
from milepost.observers.features import to_picture
from milepost.observers.quality import QualityScorer

_COLUMNS = 16
_MAX_ROWS = 16
_TILE_PIXELS = 40
_GAP_PIXELS = 2
_GAP_GREY = 64


def draw_samples(
    method: GenerativeMethod, net: nn.Module, n: int, seed: int, steps: int | None = None, batch_size: int = 250
) -> tuple[Tensor, Tensor]:
    """`n` images (NCHW, −1…1) and their labels, on the CPU. The global generators and `net` are left as they were.

    The labels cycle through the classes; an unconditional network's are all 0.
    """
    require_whole("the number of samples", n, least=1)
    require_whole("the batch size", batch_size, least=1)
    require_whole("the seed", seed, least=0)
    noise = torch.randn(n, *method.image_shape, generator=torch.Generator().manual_seed(derive_seed(seed, 0)))
    labels = torch.arange(n) % max(method.num_classes, 1)
    device = next(net.parameters()).device
    with eval_mode(net), private_rng(derive_seed(seed, 1)):
        images = [
            method.sample(net, part.to(device), classes.to(device), steps).cpu()
            for part, classes in zip(noise.split(batch_size), labels.split(batch_size), strict=True)
        ]
    return torch.cat(images), labels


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

    It samples from `model.<ema_name>`, or from `net` if it has no `ema`, and always from the same noise.
    `features` is `dinov2`, or a model's hub name or folder, and adds the FD in its features.
    `scores` holds the latest result.
    """

    steers = False
    _keeps_generators = True

    def __init__(
        self,
        num_samples: int = 2000,
        ema_name: str = "ema",
        steps: int | None = None,
        seed: int = 0,
        batch_size: int = 250,
        features: str | None = None,
        num_real: int = 5000,
    ) -> None:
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
        n = self.num_samples
        if self._only_grid:
            n = min(n, _COLUMNS * _MAX_ROWS)
        images, labels = draw_samples(model, net, n, self.seed, self.steps, self.batch_size)
        if self._scorer is not None:
            self.scores = self._scorer(images, labels if model.num_classes else None)
            self.log_dict(self.scores, prog_bar=True)
        if self.trainer is not None:
            self.trainer.add_artifact(f"samples_{iteration:08d}.png", grid_png(images, labels))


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
