"""Exports a generator as a stock diffusers pipeline, and proves that the two draw the same images.

Of diffusers' pipelines only `ConsistencyModelPipeline` takes both a `UNet2DModel` and class labels, and it runs most
schedulers. No method is known here by name: its sampler is watched, and the scheduler follows from what it does.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from milepost.analysis.scoring.sampling import default_weights, generator_with, sampled_meta
from milepost.core.errors import UsageError
from milepost.core.methods.generative import GenerativeMethod
from milepost.core.methods.stored import NONE_NAMED, OwnClasses
from milepost.core.networks.denoiser import DiffusersDenoiser
from milepost.core.networks.diffusers_unet import betas_for
from milepost.core.rng import private_rng
from milepost.core.store.files import filling_folder
from milepost.core.training.strategies.qat import is_quantised

TOLERANCE = 1 / 255  # For pixels in 0…1: one level of an 8-bit image.
_CHECKED_IMAGES = 4
_SEED = 0
# Diffusers multiplies its betas up in float32, where one long stride between two levels would lose ᾱ's digits.
_TIMESTEPS_PER_LEVEL = 8
# Euler's scheduler subtracts σ·noise from itself, so it rounds the image to about σ / 10⁷.
_HIGHEST_FOR_EULER = 1000

_CARD = """\
---
library_name: diffusers
---

Trained and exported with Milepost. Call it with `num_inference_steps={steps}`, the number that it was exported for.

```python
from diffusers import DiffusionPipeline

pipeline = DiffusionPipeline.from_pretrained("path/to/this/folder")
images = pipeline(batch_size=2, num_inference_steps={steps}{labels}).images
```
"""


@dataclass(frozen=True)
class Exported:
    weights: str  # The module that they are from.
    step: int
    steps: int  # To call the pipeline with.
    difference: float  # The most that one of its pixels, in 0…1, differed from the sampler's.


@dataclass(frozen=True)
class _Call:
    """One call of the denoiser by a sampler."""

    x: Tensor
    sigma: float
    span: float
    denoised: Tensor


class _Inexpressible(Exception):
    """Why diffusers cannot draw a method's samples, and what to do."""


def export_pipeline(
    path: Path, folder: Path, weights: str | None = None, steps: int | None = None, own: OwnClasses = NONE_NAMED
) -> Exported:
    """Make `folder` from a checkpoint, or refuse and leave nothing. `weights` and `steps` are as for sampling."""
    meta = sampled_meta(path, own)
    weights = weights or default_weights(path)
    method = generator_with(path, weights, own)
    try:
        return Exported(weights, meta["step"], *_write(method, folder, steps))
    except _Inexpressible as error:
        raise UsageError(
            f"cannot export {path} as diffusers: {error}. To use it elsewhere, export it to a .safetensors file"
        ) from None


def _write(method: GenerativeMethod, folder: Path, steps: int | None) -> tuple[int, float]:
    net = method.net
    if not isinstance(net, DiffusersDenoiser):
        raise _Inexpressible(
            "diffusers has no class for this network. Train with model.net.type=diffusers, "
            "or distil a teacher of that type or one that diffusers saved"
        )
    if is_quantised(net):
        raise _Inexpressible("strategy.qat rounds the inputs of its layers, which diffusers would not do")
    method.cpu()
    net.float()
    labels = None
    if method.num_classes:
        labels = torch.linspace(0, method.num_classes - 1, _CHECKED_IMAGES).long()
    with private_rng(), torch.no_grad():
        images, calls = _watch_sampler(method, labels, steps)
        pipeline = _pipeline(net, calls)
        with filling_folder(folder) as temporary:
            pipeline.save_pretrained(temporary)
            example = "" if labels is None else f", class_labels=[0, {method.num_classes - 1}]"
            (temporary / "README.md").write_text(_CARD.format(steps=len(calls), labels=example))
            difference = float((_draw(temporary, labels, len(calls)) - (images + 1) / 2).abs().max())
            if not difference <= TOLERANCE:
                raise _differing(difference, calls)
    return len(calls), difference


def _watch_sampler(method: GenerativeMethod, labels: Tensor | None, steps: int | None) -> tuple[Tensor, list[_Call]]:
    """The method's images, from the noise that a pipeline draws for `_SEED`, and the calls that made them."""
    calls = []

    def record(_: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], denoised: Tensor) -> None:
        given = dict(zip(("x", "sigma"), arguments, strict=False)) | keywords
        calls.append(_Call(given["x"].clone(), _first(given["sigma"]), _first(given.get("span")), denoised.clone()))

    torch.default_generator.manual_seed(_SEED)
    noise = torch.randn(_CHECKED_IMAGES, *method.image_shape)
    with method.net.register_forward_hook(record, with_kwargs=True):
        images = method.sample(method.net, noise, labels, steps)
    if not images.isfinite().all():
        raise UsageError("the samples are not finite; the run may have diverged. Export an earlier checkpoint")
    if not calls:
        raise _Inexpressible("its sampler does not call net(x, sigma, labels), as diffusers would")
    if any(call.sigma <= following.sigma for call, following in pairwise(calls)):
        raise _Inexpressible(
            "its sampler calls the network more than once for a noise level, as Heun's method and guidance do, "
            "and no stock pipeline does that. Distil it and export the student"
        )
    return images, calls


def _first(value: Tensor | float | None) -> float:
    if isinstance(value, Tensor):
        return float(value.flatten()[0])
    return float(value or 0)


def _pipeline(net: DiffusersDenoiser, calls: Sequence[_Call]) -> Any:
    """The network and the scheduler that make these calls."""
    import diffusers

    first = calls[0]
    config, weights = _stock_unet(net, first.span)
    # A scheduler spaces its steps evenly among its timesteps. So it gets timesteps of its own, on our levels.
    levels = [call.sigma for call in reversed(calls)]
    sigmas = torch.cat([_rising(low, high) for low, high in pairwise([min(levels[0] / 2, 1), *levels])])
    waves = net.backbone.unet.time_proj(net.preconditioning(sigmas.float())[3])
    schedule = {
        "num_train_timesteps": len(sigmas),
        "trained_betas": betas_for(sigmas),
        "prediction_type": net.schedule.prediction_type,
    }

    scheduler: Any
    if len(calls) == 1 and first.sigma < _HIGHEST_FOR_EULER:
        # Only this one starts from σ·noise, as we do. The others take √(σ² + 1)·noise, which needs a high σ to match.
        if math.isclose(first.sigma, net.sigma_range[1], rel_tol=1e-6):
            schedule = net.schedule.model_dump()
        else:  # The last timestep must stand for our level.
            shift = waves[-1] - net.backbone.unet.time_proj(torch.tensor([len(sigmas) - 1]))[0]
            _add(weights, "time_embedding.linear_1.bias", weights["time_embedding.linear_1.weight"] @ shift)
        scheduler = diffusers.EulerDiscreteScheduler(**schedule, timestep_spacing="trailing")
    else:
        config.update(time_embedding_type="learned", num_train_timesteps=len(sigmas))
        weights["time_proj.weight"] = waves
        if any(call.span != first.span for call in calls):
            _tabulate_spans(net, weights, calls)
        if len(calls) > 1 and _is_euler_step(first, calls[1]):
            scheduler = diffusers.DDIMScheduler(**schedule, timestep_spacing="trailing", clip_sample=False)
        else:  # It mixes a share of its input into the image, which this scaling takes to nothing.
            scheduler = diffusers.LCMScheduler(**schedule, original_inference_steps=len(calls), timestep_scaling=1e9)

    with torch.device("meta"):
        unet: Any = diffusers.UNet2DModel(**config)
    unet.load_state_dict({key: value.contiguous() for key, value in weights.items()}, assign=True)
    return diffusers.ConsistencyModelPipeline(unet, scheduler)


def _rising(low: float, high: float) -> Tensor:
    """From just above `low` up to `high`, evenly in ln σ."""
    return low * (high / low) ** torch.linspace(0, 1, _TIMESTEPS_PER_LEVEL + 1, dtype=torch.float64)[1:]


def _is_euler_step(call: _Call, following: _Call) -> bool:
    """Whether the sampler kept its noise, as flow matching does, where a student would draw more."""
    kept = call.denoised + following.sigma / call.sigma * (call.x - call.denoised)
    return bool((following.x - kept).abs().mean() < 0.1 * following.sigma)


def _stock_unet(net: DiffusersDenoiser, span: float) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The arguments and weights of a `UNet2DModel` that computes by itself what our backbone does around its own."""
    backbone = net.backbone
    config = backbone.architecture.model_dump()
    weights = backbone.unet.state_dict()

    config["out_channels"] = config["in_channels"]  # Without a learned variance.
    for key in ("conv_out.weight", "conv_out.bias"):
        weights[key] = weights[key][: config["in_channels"]]

    if backbone.null_class is not None:  # So that the labels are ours, and a random one is a real class.
        rows = weights.pop("class_embedding.weight")
        config["num_class_embeds"] = len(rows) - 1 or None
        if len(rows) > 1:
            weights["class_embedding.weight"] = rows[torch.arange(len(rows)) != backbone.null_class]
        else:
            _add(weights, "time_embedding.linear_2.bias", rows[0])

    if span:  # MeanFlow's second input, which is a constant for a given step.
        _add(weights, "time_embedding.linear_2.bias", backbone.embed_span(torch.tensor([span]))[0])
    return config, weights


def _tabulate_spans(net: DiffusersDenoiser, weights: dict[str, Tensor], calls: Sequence[_Call]) -> None:
    """Turn the time embedding into a table: a level switches on one hidden unit, whose column is its whole embedding.

    Otherwise each step could not have a span of its own, since that is added after the layers which a timestep reaches.
    """
    waves = weights["time_proj.weight"]
    layers = net.backbone.unet.time_embedding
    room = min(layers.linear_1.weight.shape)
    if len(calls) > room:
        raise _Inexpressible(f"this network has room for {room} steps of unequal length. Give fewer --steps")
    spans = net.backbone.embed_span(torch.tensor([call.span for call in reversed(calls)]))
    at_levels = layers(waves[_TIMESTEPS_PER_LEVEL - 1 :: _TIMESTEPS_PER_LEVEL]) - layers.linear_2.bias
    columns = torch.zeros_like(layers.linear_2.weight)
    # The bias has the first call's span already.
    columns[:, : len(calls)] = (at_levels + spans - spans[-1]).T / layers.act(torch.ones(()))
    weights["time_proj.weight"] = torch.eye(len(calls), waves.shape[1]).repeat_interleave(_TIMESTEPS_PER_LEVEL, dim=0)
    weights["time_embedding.linear_1.weight"] = torch.eye(*layers.linear_1.weight.shape)
    weights["time_embedding.linear_1.bias"] = torch.zeros_like(layers.linear_1.bias)
    weights["time_embedding.linear_2.weight"] = columns


def _add(weights: dict[str, Tensor], key: str, term: Tensor) -> None:
    weights[key] = weights[key] + term  # Not in place: the tensor is the live network's.


def _draw(folder: Path, labels: Tensor | None, steps: int) -> Tensor:
    """Images in 0…1, as a user of diffusers gets them from the files."""
    import diffusers

    had_bars = diffusers.utils.logging.is_progress_bar_enabled()
    diffusers.utils.logging.disable_progress_bar()
    try:
        pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, local_files_only=True)
    finally:
        if had_bars:
            diffusers.utils.logging.enable_progress_bar()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(
        batch_size=_CHECKED_IMAGES,
        class_labels=labels,
        num_inference_steps=steps,
        generator=torch.Generator().manual_seed(_SEED),
        output_type="pt",
    ).images


def _differing(difference: float, calls: Sequence[_Call]) -> _Inexpressible:
    advice = "Try --steps 1" if len(calls) > 1 else "Distil it and export the student"
    return _Inexpressible(
        f"no stock pipeline reproduces its sampler: from the same noise, the nearest is off by up to "
        f"{255 * difference:.1f} of 255 levels. {advice}"
    )
