"""Small generative methods with weights that matter, and a batch for them."""

import torch

SMALL_NET = {"model_channels": 8, "channel_mult": [1, 2]}


def scramble(module):
    """New networks have layers of zeros, behind which most faults would hide."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return module


def small_method(method_class, net=None, **config):
    torch.manual_seed(0)
    return scramble(method_class({"net": {**SMALL_NET, **(net or {})}, **config}))


def image_batch(size=6):
    real = torch.rand(size, 1, 8, 8, generator=torch.Generator().manual_seed(1)) * 2 - 1
    return {"real": real, "condition": torch.arange(size) % 10, "neg_condition": torch.full((size,), -1)}


def record_calls(module):
    """A list that receives `(arguments, output)` for each call of the module."""
    calls = []
    module.register_forward_hook(lambda _, arguments, output: calls.append((arguments, output)))
    return calls


MEAN, DEVIATION = 0.3, 0.8


class ExactDenoiser(torch.nn.Module):
    """D* for pixels from N(`MEAN`, `DEVIATION`²)."""

    sigma_range = (0.002, 80.0)

    def forward(self, x, sigma, labels=None):
        return MEAN + DEVIATION**2 * (x - MEAN) / (DEVIATION**2 + sigma**2)


def gaussian_batch(size):
    return {"real": MEAN + DEVIATION * torch.randn(size, 1, 8, 8)}
