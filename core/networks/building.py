"""Building the denoiser that `model.net.type` names."""

from milepost.core.networks.config import NetConfig
from milepost.core.networks.denoiser import Denoiser
from milepost.core.networks.diffusers_unet import DiffusersDenoiser
from milepost.core.networks.edm2 import EDM2UNet
from milepost.core.networks.unet import UNet


def build_denoiser(config: NetConfig) -> Denoiser:
    """A denoiser with new weights, drawn from the global generator."""
    if config.type == "diffusers":
        return DiffusersDenoiser(config)
    if config.type == "edm2":
        return Denoiser(EDM2UNet(config), config)
    return Denoiser(UNet(config), config)
