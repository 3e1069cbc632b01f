"""Drawing images from a checkpoint of a built-in method."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch

from milepost.core.checkpoint.weights import module_paths, read_weights
from milepost.core.errors import UsageError
from milepost.core.methods.generative import GenerativeMethod
from milepost.core.methods.registry import DIFFUSION_MODULES, METHODS, generator_from_checkpoint
from milepost.core.store.checkpoints.checkpoint_file import read_meta
from milepost.core.store.files import write_output
from milepost.core.store.validation import Count, parse_record
from milepost.core.training.strategies.qat import apply_qat
from milepost.observers.samples import draw_samples, grid_png


@dataclass(frozen=True)
class Samples:
    """Images (NCHW, −1…1), their labels, and the module and step of the weights that drew them."""

    images: torch.Tensor
    labels: torch.Tensor
    weights: str
    step: int


class _Data(TypedDict, total=False):
    path: str | None


class _Trainer(TypedDict, total=False):
    callbacks: dict[str, dict[str, Any]]


class _Config(TypedDict, total=False):
    model: dict[str, Any]
    strategy: dict[str, Any]
    trainer: _Trainer
    dataloader_train: _Data


class _Meta(TypedDict):
    """What sampling and scoring read of it."""

    step: Count
    config: _Config


def sample_checkpoint(
    path: Path, n: int, seed: int = 0, steps: int | None = None, weights: str | None = None
) -> Samples:
    """Sample by the method's own sampler. Without `weights`, from the EMA if there is one, else from `net`."""
    meta = sampled_meta(path)
    if weights is None:
        weights = default_weights(path)
    method = generator_with(meta, weights, read_weights(path, weights))
    return Samples(*draw_samples(method, method.net, n, seed, steps), weights, meta["step"])


def default_weights(path: Path) -> str:
    averages = sorted((module for module in module_paths(path) if "ema" in module), key=lambda one: one != "ema")
    return averages[0] if averages else "net"


def sampled_meta(path: Path) -> dict[str, Any]:
    """The `meta` of a checkpoint that can be sampled from."""
    if path.suffix.lower() in (".pth", ".pt", ".safetensors"):
        raise UsageError(f"cannot sample from {path}: only an .h5 checkpoint says which method and network it holds")
    meta = read_meta(path)
    method_name(meta, path)
    parse_record(meta, _Meta, f"checkpoint {path}")
    return meta


def method_name(meta: Mapping[str, Any], source: object) -> str:
    """The built-in method that made a checkpoint. An experiment records its own name, and a Trainer the class's."""
    name = meta.get("method")
    for known, method in METHODS.items():
        if name in (known, method.__name__):
            return known
    origin = "in a loop of your own" if name is None else f"by the method {name!r}"
    raise UsageError(
        f"cannot sample from {source}: it was trained {origin}, and only the samplers of {', '.join(METHODS)} "
        "are known. Read its weights with milepost.load_checkpoint, or export them"
    )


def generator_with(meta: Mapping[str, Any], module: str, weights: Mapping[str, torch.Tensor]) -> GenerativeMethod:
    """The checkpoint's method, whose `net` has the weights of `module` and computes as that did in training."""
    config = meta["config"]
    method = generator_from_checkpoint(method_name(meta, "this checkpoint"), config.get("model", {}), weights, module)
    for name, parameter in method.net.named_parameters():
        parameter.data = parameter.data.to(weights[name].dtype)
    is_average = module not in (*method.model_dict, *DIFFUSION_MODULES)
    if config.get("strategy", {}).get("qat") and (module == "net" or is_average):
        apply_qat(method.net)
    method.net.to("cuda" if torch.cuda.is_available() else "cpu")
    return method


def save_samples(samples: Samples, path: Path) -> None:
    """A .png gets a grid of the first images; any other file is an .npz of `images` and `labels`."""
    content = io.BytesIO()
    if path.suffix.lower() == ".png":
        content.write(grid_png(samples.images, samples.labels))
    else:
        np.savez(content, images=samples.images.numpy(), labels=samples.labels.numpy())
    write_output(path, content.getvalue())
