"""A `lightning.Trainer`'s settings: the run's config, what of it may change, and what cannot be made exact."""

import inspect
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from packaging.version import Version

from milepost.adapters.lightning.packages import callbacks_of_kind, part_of
from milepost.core.errors import UsageError
from milepost.core.store.plain_data.plain import flatten, to_plain

OLDEST = "2.2"  # Before it, nothing is called between making the training loaders and their first iterator.
MAX_ITEMS = 1000  # A longer hyperparameter is data.

_LENGTHS = ("max_epochs", "max_steps", "min_epochs", "min_steps")
_HOW_OFTEN = ("log_every_n_steps", "check_val_every_n_epoch", "val_check_interval", "num_sanity_val_steps")
_STEERING = (
    "accumulate_grad_batches",
    "gradient_clip_val",
    "limit_train_batches",
    "limit_val_batches",
    "overfit_batches",
    "precision",
    "reload_dataloaders_every_n_epochs",
)
_WHERE = ("accelerator", "devices", "num_nodes")
# `save_hyperparameters(args)` takes the trainer's arguments along. But a module's `max_time` may be its own.
_FREE_ANYWHERE = (*_HOW_OFTEN, *_WHERE, "max_epochs", "max_steps")
_FREE = (*_FREE_ANYWHERE, "min_epochs", "min_steps", "max_time", "strategy", "callbacks")
_FREE_HYPERPARAMETER = re.compile("|".join((*_FREE_ANYWHERE, r"\w*_dir|num_workers|pin_memory|prefetch_factor")))


def config_of(trainer: Any) -> tuple[dict[str, Any], list[str]]:
    """The module's hyperparameters, with `datamodule` and `trainer` beside them; and the keys that may change."""
    config = _hyperparameters(trainer.lightning_module)
    if trainer.datamodule is not None:
        _add_section(config, "datamodule", _hyperparameters(trainer.datamodule))
    free = [key for key in flatten(config) if _FREE_HYPERPARAMETER.fullmatch(key.rpartition(".")[2])]
    settings = {name: getattr(trainer, name, None) for name in (*_LENGTHS, *_HOW_OFTEN, *_STEERING)}
    seconds = validation_seconds(trainer)
    if seconds is not None:
        settings["val_check_interval"] = f"{seconds:g} seconds"
    settings |= {
        "gradient_clip_algorithm": getattr(trainer.gradient_clip_algorithm, "value", None),
        "max_time": _time_limit(trainer),
        "accelerator": trainer.strategy.root_device.type,
        "strategy": type(trainer.strategy).__name__,
        "devices": trainer.num_devices,
        "num_nodes": trainer.num_nodes,
        "callbacks": [type(one).__name__ for one in trainer.callbacks if type(one).__module__ != __package__],
    }
    section = _add_section(config, "trainer", to_plain(settings, "the trainer's settings"))
    return config, [*free, *(f"{section}.{name}" for name in _FREE)]


def length_of_training(trainer: Any) -> list[Any]:
    return [*(getattr(trainer, name) for name in _LENGTHS), _time_limit(trainer)]


def expected_steps(trainer: Any) -> int:
    """0 if there is no telling."""
    steps = trainer.estimated_stepping_batches
    return 0 if math.isinf(steps) else max(steps, 0)


def best_metric(trainer: Any) -> tuple[str, str] | None:
    for callback in callbacks_of_kind(trainer, "ModelCheckpoint") + callbacks_of_kind(trainer, "EarlyStopping"):
        if callback.monitor is not None:
            return callback.monitor, callback.mode
    return None


def validation_seconds(trainer: Any) -> float | None:
    return getattr(trainer, "_val_check_time_interval", None)  # Lightning parses `val_check_interval` into this.


def refuse_inexact(trainer: Any) -> None:
    """At `attach`, and again as `fit` begins, when the module and the callbacks that it adds are known."""
    version = part_of(trainer).__version__
    if Version(version).release < Version(OLDEST).release:
        raise UsageError(f"attach() needs Lightning {OLDEST} or newer, and this is {version}")
    strategy = trainer.strategy
    kinds = {kind.__name__ for kind in type(strategy).__mro__}
    is_usual = bool(kinds & {"SingleDeviceStrategy", "DDPStrategy"}) and not any("XLA" in kind for kind in kinds)
    step = getattr(trainer.lightning_module, "training_step", None)
    causes = {
        "DeepSpeed, which keeps the optimizer's state to itself": "DeepSpeedStrategy" in kinds,
        f"{type(strategy).__name__}, where only one device and DDP are supported": not is_usual,
        "a strategy that spawns or forks its ranks within fit(), where strategy='ddp' would do": (
            type(strategy.launcher).__name__ == "_MultiProcessingLauncher"
        ),
        # DDPStrategy has no public name for this argument.
        "ddp_comm_state, which no checkpoint holds": getattr(strategy, "_ddp_comm_state", None) is not None,
        "LearningRateFinder or BatchSizeFinder, which train within fit(). Call Tuner's methods before fit() instead": (
            bool(callbacks_of_kind(trainer, "LearningRateFinder", "BatchSizeFinder"))
        ),
        "ModelPruning, which gives the model other tensors than a relaunch builds": (
            bool(callbacks_of_kind(trainer, "ModelPruning"))
        ),
        "training_step(dataloader_iter), which hides where a step begins": (
            step is not None and "dataloader_iter" in inspect.signature(step).parameters
        ),
    }
    found = [cause for cause, applies in causes.items() if applies]
    if found:
        raise UsageError(f"attach() cannot make this trainer exact, since it uses {', and '.join(found)}")


def doubts(trainer: Any) -> list[str]:
    """What lets a resume go on from the right state, but maybe not to the same bits."""
    found = []
    if validation_seconds(trainer):
        found.append(
            "val_check_interval is a time, so no two launches validate at the same steps. "
            "That shifts the random numbers of later steps. Give it a number of batches"
        )
    options = getattr(trainer.strategy, "_ddp_kwargs", None)  # What it will construct DistributedDataParallel with.
    if trainer.world_size > 2 and options is not None and not options.get("find_unused_parameters"):
        found.append(
            "beyond two ranks, DDP sums gradients in another order in the first step of each launch. "
            "strategy='ddp_find_unused_parameters_true' keeps one order"
        )
    return found


def is_rehearsal(trainer: Any) -> bool:
    """Whether this `fit` is no real training: `fast_dev_run`, or one that `Tuner` makes and then cuts short."""
    finders = callbacks_of_kind(trainer, "LearningRateFinder", "BatchSizeFinder")
    return bool(trainer.fast_dev_run) or any(one._early_exit for one in finders)


def _time_limit(trainer: Any) -> float | None:
    return next((one._duration for one in callbacks_of_kind(trainer, "Timer")), None)  # All that `max_time` leaves.


def _hyperparameters(owner: Any) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for key, value in owner.hparams.items():
        stand_in = f"<{type(value).__name__}>"
        if _is_data(value):
            value = stand_in
        try:
            plain |= to_plain({key: value}, "a hyperparameter")
        except UsageError:
            plain[str(key)] = stand_in
    return plain


def _is_data(value: Any) -> bool:
    """`save_hyperparameters` takes every argument, a backbone or a data set too."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return math.prod(value.shape) > MAX_ITEMS
    return isinstance(value, torch.nn.Module | torch.utils.data.Dataset | torch.utils.data.DataLoader)


def _add_section(config: dict[str, Any], name: str, section: Mapping[str, Any]) -> str:
    """Returns its name. The script's own config often has such a section, for the same settings."""
    if not isinstance(config.get(name, {}), dict):
        name = f"lightning_{name}"
    config[name] = {**section, **config.get(name, {})}
    return name
