"""The denoiser D(x, σ, labels): a network under the preconditioning of EDM (Karras et al. 2022), or its own."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from milepost.core.errors import UsageError
from milepost.core.networks.config import ImageConfig, NetConfig
from milepost.core.networks.diffusers_unet import DiffusersUNet, described_by, timestep_sigmas
from milepost.core.networks.dit import DiT
from milepost.core.networks.edm2 import EDM2UNet
from milepost.core.networks.own import OwnBackbone, OwnNetConfig
from milepost.core.networks.sampling import SIGMA_RANGE
from milepost.core.networks.unet import UNet

NO_LABEL = -1


def per_sample(value: Tensor | float, x: Tensor) -> Tensor:
    """One float32 value for each image of `x`, shaped to broadcast against it."""
    if isinstance(value, Tensor):
        return value.float().reshape(-1, 1, 1, 1).expand(len(x), 1, 1, 1)
    return torch.full((len(x), 1, 1, 1), value, dtype=torch.float32, device=x.device)


def one_hot(labels: Tensor | None, num_classes: int) -> Tensor | None:
    """Integer or one-hot labels as float32 rows. `NO_LABEL` becomes a row of zeros."""
    if labels is None or num_classes == 0:
        return None
    if labels.ndim == 1 and not labels.is_floating_point():
        return F.one_hot(labels.long() - NO_LABEL, num_classes + 1)[:, 1:].float()
    if labels.ndim == 2 and labels.shape[1] == num_classes:
        return labels.float()
    raise UsageError(
        f"labels must be integers of shape (N,) or one-hot of shape (N, {num_classes}), "
        f"not {labels.dtype} of shape {tuple(labels.shape)}"
    )


class Denoiser(nn.Module):
    """D(x, σ) = c_skip·x + c_out·F(c_in·x, ln σ / 4), in float32 whatever the precision of F.

    F, the `backbone`, maps `(x, c_noise, one-hot labels or None, decode, span or None)` to `(output or None, inner
    features)`, and has `feature_channels`. It is given a span only after its `add_span_input()`, which makes a module
    named `embed_span`. σ and the span are each a number, or a tensor with one value per image.
    """

    def __init__(self, backbone: Any, config: ImageConfig) -> None:
        super().__init__()
        self.backbone = backbone
        self.sigma_data = config.sigma_data
        self.noise_level_scale = config.noise_level_scale
        self.sigma_range = SIGMA_RANGE  # The least and the most noise that it is asked to remove.
        self.num_classes = config.num_classes
        self.image_shape = (config.img_channels, config.img_resolution, config.img_resolution)
        self.feature_channels: int = backbone.feature_channels

    def forward(
        self,
        x: Tensor,
        sigma: Tensor | float,
        labels: Tensor | None = None,
        *,
        span: Tensor | float | None = None,
        return_features: bool = False,
        features_only: bool = False,
    ) -> Any:
        """The denoised images; with `return_features`, those and the inner features; or the features alone."""
        if x.shape[1:] != self.image_shape:
            raise UsageError(
                f"the network takes images of shape {self.image_shape}, not {tuple(x.shape[1:])}. "
                "Set model.net.img_channels and model.net.img_resolution to match the data.",
                keys=["model.net.img_channels", "model.net.img_resolution"],
            )
        x = x.float()
        sigma = per_sample(sigma, x)
        c_skip, c_out, c_in, c_noise = self.preconditioning(sigma)
        if span is not None:
            span = per_sample(span, x).flatten()
        labels = one_hot(labels, self.num_classes)
        output, features = self.backbone(c_in * x, c_noise, labels, not features_only, span)
        if features_only:
            return features
        denoised = c_skip * x + c_out * output.float()
        if return_features:
            return denoised, features
        return denoised

    def preconditioning(self, sigma: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """c_skip, c_out, c_in and c_noise."""
        c_in = (sigma.square() + self.sigma_data**2).rsqrt()
        c_skip = (self.sigma_data * c_in).square()
        c_out = sigma * self.sigma_data * c_in
        c_noise = sigma.log().flatten() * (self.noise_level_scale / 4)
        return c_skip, c_out, c_in, c_noise

    def loss_weight(self, sigma: Tensor) -> Tensor:
        """1 / c_out², which turns the squared error of D into that of F."""
        return sigma**-2 + self.sigma_data**-2


class DiffusersDenoiser(Denoiser):
    """D under a diffusers network's own preconditioning. Between two timesteps, the timestep is linear in ln σ."""

    def __init__(self, config: NetConfig) -> None:
        described = described_by(config)
        super().__init__(DiffusersUNet(described, config.dropout), config)
        self.schedule = described.scheduler
        self.prediction_type = self.schedule.prediction_type
        sigmas = timestep_sigmas(self.schedule)
        if config.diffusers is not None:  # A new network's timesteps span the usual range, but for rounding.
            self.sigma_range = (float(sigmas[0]), float(sigmas[-1]))
        self._log_sigmas = sigmas.log()  # Not a buffer, which `.to(bfloat16)` would round.

    def preconditioning(self, sigma: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        known = sigma.clamp_min(self.sigma_range[0])
        c_in = (known.square() + 1).rsqrt()
        c_skip, c_out = self._output_scales(known)
        # Below the first timestep D fades to x, which is the boundary condition that consistency training rests on.
        fade = sigma / known
        return 1 - fade + fade * c_skip, fade * c_out, c_in, self._timesteps(known.flatten())

    def loss_weight(self, sigma: Tensor) -> Tensor:
        return self._output_scales(sigma)[1] ** -2

    def _output_scales(self, sigma: Tensor) -> tuple[Tensor, Tensor]:
        if self.prediction_type == "epsilon":
            return torch.ones_like(sigma), -sigma
        if self.prediction_type == "sample":
            return torch.zeros_like(sigma), torch.ones_like(sigma)
        signal = 1 / (sigma.square() + 1)
        return signal, -sigma * signal.sqrt()

    def _timesteps(self, sigma: Tensor) -> Tensor:
        self._log_sigmas = self._log_sigmas.to(sigma.device)
        table = self._log_sigmas
        log_sigma = sigma.log()
        above = torch.searchsorted(table, log_sigma).clamp(1, len(table) - 1)
        return above - ((table[above] - log_sigma) / (table[above] - table[above - 1])).clamp(0, 1)


def build_denoiser(config: NetConfig | OwnNetConfig) -> Denoiser:
    """A denoiser with new weights, drawn from the global generator."""
    if isinstance(config, OwnNetConfig):
        return Denoiser(OwnBackbone(config), config)
    if config.type == "method":
        raise UsageError("model.net.type=method describes no denoiser", keys=["model.net.type"])
    if config.type == "diffusers":
        return DiffusersDenoiser(config)
    if config.type == "dit":
        return Denoiser(DiT(config), config)
    if config.type == "edm2":
        return Denoiser(EDM2UNet(config), config)
    return Denoiser(UNet(config), config)
