"""Copying a live module, as for an EMA or a teacher."""

import copy
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

_Module = TypeVar("_Module", bound=nn.Module)


def copy_of(net: _Module) -> _Module:
    """A deep copy, also of layers that keep a computed weight as an attribute, as under the old `weight_norm`."""
    attributes = [value for layer in net.modules() for value in vars(layer).values()]
    computed = [one for one in attributes if isinstance(one, Tensor) and not one.is_leaf]
    memo: dict[int, Any] = {id(one): one.detach().clone() for one in computed}
    for one in net.buffers():
        if is_lazy(one):  # Unlike a lazy parameter, it cannot copy itself.
            memo[id(one)] = nn.UninitializedBuffer(device=one.device, dtype=one.dtype)  # type: ignore[call-arg]
    return copy.deepcopy(net, memo)
