"""How a network's output changes along a direction: the Jacobian-vector product that MeanFlow and sCM train on."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.func import functional_call
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from milepost.core.errors import UsageError


def tangent_of(
    function: Callable[..., Tensor], net: nn.Module, at: Sequence[Tensor], along: Sequence[Tensor]
) -> Tensor:
    """The derivative of `function(net, *at)` along one direction, in float32 and without gradients.

    The generators are put back, so the pass that follows for the gradients has the same dropout mask. One pass cannot
    serve both, since backward through the forward derivative of a recomputed block raises.
    """
    device = at[0].device
    gpus = [device] if device.type == "cuda" else []
    autocast_device = "cpu" if device.type == "meta" else device.type
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=gpus),
        torch.autocast(autocast_device, enabled=False),
        sdpa_kernel(SDPBackend.MATH),  # No other attention kernel has a forward derivative.
        _ContiguousGroupNorm(),
        # Unlike `torch.func.jvp`, dual tensors let FSDP gather its weights and batch norm keep its statistics.
        forward_ad.dual_level(),
    ):
        duals = [forward_ad.make_dual(x.contiguous(), change) for x, change in zip(at, along, strict=True)]
        try:
            output = function(_in_float32(net), *duals)
        except NotImplementedError as error:
            raise UsageError(
                "this method needs the network's forward derivative, but one of its operations has none: "
                f"{str(error).splitlines()[0]}",
                keys=["model.net"],
            ) from error
        tangent = forward_ad.unpack_dual(output).tangent
    assert tangent is not None
    return tangent


def draw_dropout_in_float32(net: nn.Module) -> None:
    """Let a pass in half precision have the masks of the tangent's. CUDA deals out its random numbers by dtype."""
    for parent in list(net.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Dropout and child.p and not child.inplace:
                setattr(parent, name, _Float32Dropout(child.p).train(child.training))


class _Float32Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float()).to(x.dtype)


def _in_float32(net: nn.Module) -> Callable[..., Tensor]:
    """The network with float32 copies of its half weights. FSDP swaps in its own, so sharded ones stay as they are."""
    weights = dict(net.named_parameters())
    is_halved = any(one.dtype in (torch.bfloat16, torch.float16) for one in weights.values())
    if not is_halved or any(type(one) is not nn.Parameter for one in weights.values()):
        return net
    tensors = {**weights, **dict(net.named_buffers())}
    copies = {name: one.float() for name, one in tensors.items() if one.is_floating_point()}
    return lambda *arguments, **keywords: functional_call(net, copies, arguments, keywords)


class _ContiguousGroupNorm(TorchFunctionMode):
    """In torch 2.13 the forward derivative of a group norm raises for a channels-last input, in whoever's network.

    Any such mode also keeps torch's transformer layers off their fused path, which has no forward derivative.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.group_norm or args[0].is_contiguous():
            return func(*args, **(kwargs or {}))
        x, *rest = args
        output = func(x.contiguous(), *rest, **(kwargs or {}))
        if x.is_cpu and x.is_contiguous(memory_format=torch.channels_last):
            # As a CPU's own kernel leaves it. A dropout mask is drawn in the order of memory.
            return output.contiguous(memory_format=torch.channels_last)
        return output
