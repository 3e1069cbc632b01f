"""Images as the features of a pretrained model from the Hugging Face hub, or from a folder."""

import functools
import os
import re
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from milepost.core.errors import UsageError, require_extra
from milepost.core.rng import private_rng
from milepost.core.store.files import refuse_url
from milepost.observers.inception import Inception, is_inception

_DINOV2 = "facebook/dinov2-small"
_BATCH_SIZE = 16


def features_label(name: str) -> str:
    """What a metric's name says about the model. The prefix keeps it apart from suffixes such as `_net`."""
    if name in ("dinov2", _DINOV2):
        return "dinov2"
    ending = "_".join(os.path.normpath(name).split(os.sep)[-2:])
    return "features_" + re.sub(r"[\W_]+", "_", ending).strip("_")


def to_picture(image: Tensor) -> Image.Image:
    """A CHW image in −1…1 as 8-bit RGB. Unless it has three channels, the first is shown as grey."""
    pixels = ((image.float().nan_to_num(0).clamp(-1, 1) + 1) * 127.5).round().byte().cpu()
    if len(pixels) == 3:
        pixels = pixels.permute(1, 2, 0)
    else:
        pixels = pixels[0]
    return Image.fromarray(pixels.numpy()).convert("RGB")


class FeatureModel:
    """A model's pooled output for images that its own processor has prepared. DINOv2's is its class token."""

    def __init__(self, name: str) -> None:
        refuse_url(name, "a feature model's folder")
        require_extra("transformers", extra="features", purpose=f"FD in the features of {name!r}")
        source = _DINOV2 if name == "dinov2" else os.path.expanduser(name)
        try:
            with private_rng(0):  # Weights that the file lacks are drawn at random.
                self._processor, self._model = _load(source)
                self(torch.zeros(1, 3, 32, 32))
        except Exception as error:  # Neither transformers nor the hub's client keeps to a few kinds.
            cause = str(error).strip().partition("\n")[0]
            raise UsageError(
                f"cannot use {name!r} for features: {cause}\nGive inception, dinov2, or the hub name or the folder "
                "of a transformers image model with safetensors weights, an image processor and no code of its own",
                keys=["trainer.callbacks.*.features"],
            ) from error

    @torch.no_grad()
    def __call__(self, images: Tensor, device: torch.device | str = "cpu") -> Tensor:
        """A row for each image, on the CPU. An image that is not finite gives NaN."""
        self._model.to(device)
        try:
            rows = torch.cat([self._pooled(part, device) for part in images.split(_BATCH_SIZE)])
        finally:
            self._model.cpu()  # Training needs the GPU's memory more.
        return rows.masked_fill(~images.isfinite().flatten(1).all(dim=1, keepdim=True).cpu(), torch.nan)

    def _pooled(self, images: Tensor, device: torch.device | str) -> Tensor:
        pixels = self._processor([to_picture(image) for image in images], return_tensors="pt")["pixel_values"]
        output = self._model(pixel_values=pixels.to(device))
        pooled = getattr(output, "pooler_output", None)
        if pooled is None:
            pooled = output.last_hidden_state[:, 0]
        return pooled.flatten(1).float().cpu()


@functools.lru_cache(maxsize=1)
def feature_model(name: str) -> FeatureModel | Inception:
    """A launch loads it to check its name, and the scorer then gets the same one."""
    if is_inception(name):
        return Inception(name)
    return FeatureModel(name)


def _load(source: str) -> tuple[Any, Any]:
    from transformers import AutoImageProcessor, AutoModel
    from transformers.utils import logging

    bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        # Left to itself, transformers takes torchvision where that is installed, and the scores would depend on it.
        processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False, backend="pil")
        model, report = AutoModel.from_pretrained(
            source, use_safetensors=True, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
        )
    finally:
        if bars:
            logging.enable_progress_bar()
    missing = sorted(report["missing_keys"])
    untrained = [key for key in missing if not key.startswith("pooler.")]
    if untrained:
        raise UsageError(f"its file lacks {len(untrained)} weights, such as {untrained[0]}")
    if missing:
        model.pooler = None  # A classifier's file has none, and its class token serves.
    return processor, model.eval()
