"""The modules of a model, which may be a `Method` or any object that holds some."""

from typing import Any

from torch import nn


def modules_of(model: Any) -> dict[str, nn.Module]:
    held = {**getattr(model, "__dict__", {}), **getattr(model, "_modules", {}), "net": getattr(model, "net", None)}
    return {name: module for name, module in held.items() if isinstance(module, nn.Module)}
