"""Quantisation-aware training: Linear and Conv layers see their weights and inputs rounded to int8.

Every scale comes from the tensor at hand, so there is no state to save, and none for validation to disturb.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import make_dual, unpack_dual

_MARK = "_milepost_quantised"
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED)
_SMALLEST_SCALE = 1e-30  # For a row of zeros. Its reciprocal must be finite.


def apply_qat(module: nn.Module) -> list[str]:
    """Returns the names of the layers that are now quantised."""
    # Attention reads the weight of its output layer, and never calls it.
    uncalled = {one.out_proj for one in module.modules() if isinstance(one, nn.MultiheadAttention)}
    for layer in module.modules():
        if isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False  # The quantiser takes only dense tensors.
        plain = isinstance(layer, _LAYERS) and "weight" in layer._parameters
        if plain and layer not in uncalled and not hasattr(layer, _MARK):
            # A hook also keeps torch's transformer layers off their fused path, which would skip the layer.
            layer.register_forward_pre_hook(_quantise_input, with_kwargs=True)
            layer.forward = partial(_forward, layer, layer.forward)
            setattr(layer, _MARK, True)
    return [name for name, layer in module.named_modules() if hasattr(layer, _MARK)]


def is_quantised(module: nn.Module) -> bool:
    return any(hasattr(layer, _MARK) for layer in module.modules())


def unquantised(module: nn.Module) -> list[str]:
    """The layers with weight matrices that stay in floating point. Biases and norms always do, and are not listed."""
    return [
        name or type(layer).__name__
        for name, layer in module.named_modules()
        if not hasattr(layer, _MARK) and any(one.ndim > 1 for one in layer.parameters(recurse=False))
    ]


def _forward(layer: Any, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    vars(layer)["weight"] = _quantised_weight(layer)  # Found before the parameter, which stays registered.
    try:
        return forward(*args, **kwargs)
    finally:
        del vars(layer)["weight"]


def _quantised_weight(layer: Any) -> Tensor:
    """Symmetric, with one scale for each output channel."""
    weight = layer.weight
    if not isinstance(layer, _TRANSPOSED):
        return _round_rows(weight, weight.ndim - 1, symmetric=True)
    by_output = weight.unflatten(0, (layer.groups, -1)).transpose(1, 2)
    return _round_rows(by_output, weight.ndim - 1, symmetric=True).transpose(1, 2).reshape(weight.shape)


def _quantise_input(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Asymmetric, with one scale for each vector or image, so that no sample depends on the rest of its batch."""
    rounded = partial(_round_rows, row_dims=layer.weight.ndim - 1, symmetric=False)
    if args:
        return (rounded(args[0]), *args[1:]), kwargs
    first = next(iter(kwargs))
    return args, {**kwargs, first: rounded(kwargs[first])}


def _round_rows(x: Tensor, row_dims: int, symmetric: bool) -> Tensor:
    """Round to int8 and back, where the last `row_dims` dimensions share a scale. Gradients pass straight through."""
    if x.numel() == 0:
        return x
    primal, tangent = unpack_dual(x)
    if tangent is not None:  # So do the forward derivatives of MeanFlow and sCM, which torch's rounding lacks.
        return make_dual(_round_rows(primal, row_dims, symmetric), tangent)
    rows = x.float().reshape(-1, x.shape[-row_dims:].numel())
    low = rows.detach().amin(1).clamp(max=0)
    high = rows.detach().amax(1).clamp(min=0)
    if symmetric:
        scale = (torch.maximum(-low, high) / 127).clamp(min=_SMALLEST_SCALE)
        zero = torch.zeros_like(scale)
    else:
        scale = ((high - low) / 255).clamp(min=_SMALLEST_SCALE)
        zero = -128 - (low / scale).round()
    # Whole numbers as floats: torch would read integer zero points on the host, to check them.
    return torch.fake_quantize_per_channel_affine(rows, scale, zero, 0, -128, 127).reshape(x.shape).to(x.dtype)
