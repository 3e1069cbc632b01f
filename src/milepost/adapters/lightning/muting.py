"""Keeping Lightning's loggers from recording steps again, which `milepost check` and `replay` only repeat."""

from typing import Any

from milepost.adapters.attachment import disable_wandb
from milepost.adapters.lightning.pickling import Wraps
from milepost.adapters.wandb.unsupported import Unsupported

_WRITING = ("log_metrics", "log_hyperparams", "log_graph", "save", "finalize", "after_save_checkpoint")


def mute(logger: Any, wraps: Wraps) -> None:
    """It stays the trainer's logger, since scripts ask it for its kind and its folder."""
    kind = type(logger)
    members: dict[str, Any] = dict.fromkeys(_WRITING, _do_nothing)
    members["experiment"] = Unsupported("experiment")  # Asking for the real one makes a folder, or a service's run.
    members["__reduce__"] = lambda one: (object.__new__, (kind,), one.__getstate__())
    logger.__class__ = type(kind.__name__, (kind,), members)
    wraps.callback(setattr, logger, "__class__", kind)
    if any(one.__name__ == "WandbLogger" for one in kind.__mro__):
        disable_wandb()


def _do_nothing(*unused: Any, **others: Any) -> None:
    pass
