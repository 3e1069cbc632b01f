"""What the built-in callbacks read from a model: a `Method` or, when they are called by hand, any object."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from milepost.core.training.method import Method


class ForeignModel(NamedTuple):
    """The members of a `Method` that callbacks read, taken from a model that may lack any of them."""

    resume_iter: int
    master_weights: Mapping[str, Mapping[str, Tensor]]
    optimizer_dict: Mapping[str, Optimizer]
    optimizer_configs: Callable[[], Collection[str]]
    updated_modules: Callable[[int], Collection[str]]


def as_method(model: Any) -> Method | ForeignModel:
    """Call this in each hook and do not keep the result, since a model's owner may change it between hooks."""
    if isinstance(model, Method):
        return model
    return ForeignModel(
        resume_iter=getattr(model, "resume_iter", 0),
        master_weights=getattr(model, "master_weights", None) or {},
        optimizer_dict=getattr(model, "optimizer_dict", None) or {},
        optimizer_configs=getattr(model, "optimizer_configs", lambda: ()),
        updated_modules=getattr(model, "updated_modules", lambda iteration: ("net",)),
    )


def modules_of(model: Any) -> dict[str, nn.Module]:
    """The modules that a model holds, by name."""
    held = dict(getattr(model, "__dict__", {}))
    if isinstance(model, nn.Module):
        held.update(model._modules)
    held["net"] = getattr(model, "net", None)  # It may be a property.
    return {name: module for name, module in held.items() if isinstance(module, nn.Module)}
