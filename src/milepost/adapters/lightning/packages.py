"""Finding Lightning's classes, of which `lightning` and `pytorch_lightning` each have their own."""

import importlib
from typing import Any


def part_of(trainer: Any, module: str = "") -> Any:
    """A module such as `callbacks`, from the one of Lightning's two packages that this trainer is of."""
    is_copy = any(kind.__module__.startswith("pytorch_lightning.") for kind in type(trainer).__mro__)
    package = "pytorch_lightning" if is_copy else "lightning.pytorch"
    return importlib.import_module(f"{package}.{module}".rstrip("."))


def callbacks_of_kind(trainer: Any, *kinds: str) -> list[Any]:
    """Those that derive from Lightning's callbacks of these names, which an older version need not have."""
    classes = tuple(getattr(part_of(trainer, "callbacks"), kind, ()) for kind in kinds)
    return [one for one in trainer.callbacks if isinstance(one, classes)]
