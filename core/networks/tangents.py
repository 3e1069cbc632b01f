"""How a network's output changes along a direction: the Jacobian-vector product that MeanFlow and sCM train on."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel


def tangent_of(function: Callable[..., Tensor], at: Sequence[Tensor], along: Sequence[Tensor]) -> Tensor:
    """The derivative of `function` at one point along one direction, without gradients and outside autocast.

    The generators are put back, so the pass that follows for the gradients has the same dropout mask. One pass cannot
    serve both, since backward through the forward derivative of a recomputed block raises.
    """
    device = at[0].device
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        torch.autocast(device.type, enabled=False),
        sdpa_kernel(SDPBackend.MATH),  # No other attention kernel has a forward derivative.
        # Unlike `torch.func.jvp`, dual tensors let FSDP gather its weights and batch norm keep its statistics.
        forward_ad.dual_level(),
    ):
        output = function(*(forward_ad.make_dual(x, v) for x, v in zip(at, along, strict=True)))
        tangent = forward_ad.unpack_dual(output).tangent
    assert tangent is not None
    return tangent
