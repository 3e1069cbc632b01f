"""Tiny diffusers models with random weights, saved by diffusers itself."""

import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

from milepost.core.methods.edm import EDM
from milepost.core.rng import private_rng
from milepost.experiments.launch.generative.published import Published

TINY_UNET = {
    "sample_size": 8,
    "in_channels": 3,
    "out_channels": 3,
    "block_out_channels": (8, 16),
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 2,
}


def publish(folder, unet=None, *, flat=False, pickled=False, **schedule):
    """Save a model as a pipeline, or with all files in one folder. Returns the network and its scheduler."""
    torch.manual_seed(0)
    model = UNet2DModel(**{**TINY_UNET, **(unet or {})}).eval()
    scheduler = DDPMScheduler(clip_sample=False, **schedule)
    if flat:
        model.save_pretrained(folder, safe_serialization=not pickled)
        scheduler.save_pretrained(folder)
    else:
        DDPMPipeline(model, scheduler).save_pretrained(folder, safe_serialization=not pickled)
    return model, scheduler


def sampler_of(folder, null_class=None, **config):
    """EDM, with the model in this folder as its `net`."""
    published = Published(str(folder), folder)
    with private_rng():
        method = EDM({"net": published.network(null_class), **config})
    method.net.load_state_dict(published.weights()[0])
    return method.eval()
