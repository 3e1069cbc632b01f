"""Drawing images from a checkpoint of a generative method."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch

from milepost.core.checkpoint.decode import checkpoint_keys, load_checkpoint
from milepost.core.checkpoint.weights import module_paths, read_weights
from milepost.core.errors import UsageError
from milepost.core.methods.generative import GenerativeMethod, load_weights
from milepost.core.methods.stored import (
    DIFFUSION_MODULES,
    NONE_NAMED,
    OwnClasses,
    built_in_methods,
    require_named,
    stored_method,
)
from milepost.core.store.checkpoints.checkpoint_file import read_meta
from milepost.core.store.checkpoints.ema_snapshots import StoredClass
from milepost.core.store.files import write_output
from milepost.core.store.validation import Count, parse_record
from milepost.core.training.state import MethodState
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
    classes: NotRequired[dict[str, StoredClass]]


def sample_checkpoint(
    path: Path,
    n: int,
    seed: int = 0,
    steps: int | None = None,
    weights: str | None = None,
    own: OwnClasses = NONE_NAMED,
) -> Samples:
    """Sample by the method's own sampler. Without `weights`, from the EMA if there is one, else from `net`."""
    meta = sampled_meta(path, own)
    if weights is None:
        weights = default_weights(path)
    method = generator_with(path, weights, own)
    return Samples(*draw_samples(method, method.net, n, seed, steps), weights, meta["step"])


def default_weights(path: Path) -> str:
    averages = [module for module in module_paths(path) if "ema" in module]
    if "ema" in averages:
        return "ema"
    if averages:
        return averages[0]
    return "net"


def sampled_meta(path: Path, own: OwnClasses) -> dict[str, Any]:
    """The `meta` of a checkpoint that can be sampled from."""
    if path.suffix.lower() in (".pth", ".pt", ".safetensors"):
        raise UsageError(f"cannot sample from {path}: only an .h5 checkpoint says which method and network it holds")
    meta = read_meta(path)
    if meta.get("method") is not None:  # A loop of one's own may have any config.
        parse_record(meta, _Meta, f"checkpoint {path}")
    require_named(meta, own, path)
    return meta


def generator_with(
    path: Path, module: str, own: OwnClasses = NONE_NAMED, weights: Mapping[str, torch.Tensor] | None = None
) -> GenerativeMethod:
    """The checkpoint's method, whose `net` has the weights of `module` and computes as that did in training.

    `own` are the classes that the user has named. `weights` stand in for the stored ones.
    """
    meta = sampled_meta(path, own)
    if weights is None:
        weights = read_weights(path, module)
    method = stored_method(meta, own, module)
    _load(method.net, weights, "the stored weights")
    is_average = module not in (*method.model_dict, *DIFFUSION_MODULES)
    if meta["config"].get("strategy", {}).get("qat") and (module == "net" or is_average):
        apply_qat(method.net)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    method.net.to(device)
    if type(method) not in built_in_methods():  # Their samplers need only `net`.
        _load_the_rest(method, path)
        method.to(device)
    return method


def _load(module: torch.nn.Module, weights: Mapping[str, torch.Tensor], what: str) -> None:
    load_weights(module, weights, what)
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if name in weights:  # A buffer need not be stored.
            tensor.data = tensor.data.to(weights[name].dtype)


def _load_the_rest(method: GenerativeMethod, path: Path) -> None:
    """A user's sampler may also call a decoder, or read a buffer of the method's."""
    stored = module_paths(path)
    of_net = set(map(id, method.net.parameters()))
    for name, module in method.model_dict.items():
        # One that shares weights with `net` would undo the choice of an EMA.
        if name == "net" or not module.state_dict() or not of_net.isdisjoint(map(id, module.parameters())):
            continue
        if name in stored:
            _load(module, read_weights(path, name), f"the stored weights of {name}")
        else:
            for part in module.modules():
                part.register_forward_pre_hook(partial(_refuse_call, name, path))
    state = MethodState(method)
    if "method" in checkpoint_keys(path):
        state.load_state_dict(load_checkpoint(path, only=("method",)))
    elif state.state_dict():
        raise _lacking(next(iter(state.state_dict())), path)


def _refuse_call(name: str, path: Path, *call: Any) -> None:
    raise _lacking(name, path)


def _lacking(name: str, path: Path) -> UsageError:
    return UsageError(
        f"the method needs model.{name}, which {path} does not hold. "
        "For a post-hoc EMA, choose a --step at which the run also has a checkpoint"
    )


def save_samples(samples: Samples, path: Path) -> None:
    """A .png gets a grid of the first images; any other file is an .npz of `images` and `labels`."""
    content = io.BytesIO()
    if path.suffix.lower() == ".png":
        content.write(grid_png(samples.images, samples.labels))
    else:
        np.savez(content, images=samples.images.numpy(), labels=samples.labels.numpy())
    write_output(path, content.getvalue())
