"""Everything that a trainer's checkpoint holds, and how a fork's changes meet the parent's state."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from milepost.core.checkpoint.encode import describe
from milepost.core.checkpoint.state import RESERVED, capture
from milepost.core.errors import StateError, UsageError
from milepost.core.notices import logger
from milepost.core.ranks.group import place
from milepost.core.rng import capture_rng, derive_seed, private_rng
from milepost.core.run.saving.origin import Origin
from milepost.core.store.plain_data.plain import to_plain
from milepost.core.training.callbacks.ema import EMACallback
from milepost.core.training.config import Config
from milepost.core.training.epochs import offset_of_fork
from milepost.core.training.hooks.callback_dict import CallbackDict
from milepost.core.training.method import Method
from milepost.core.training.metrics.metric_log import MetricLog
from milepost.core.training.optimization.schedule import Schedule
from milepost.core.training.stream import DataPosition

_FORK_STREAM = 3
_ADD_BUFFERS = ("momentum", "centered", "amsgrad")  # torch makes their buffers only at a parameter's first update.


@dataclass
class LoopState:
    resume_iter: int = 0
    should_stop: bool = False
    validation_due: bool = False  # A stop signal cut this step's validation short.
    steering: list[str] = field(default_factory=list)  # The callbacks that must not come or go on resume.
    epoch_offset: int = 0  # See `Epochs.offset`.

    def state_dict(self) -> dict[str, Any]:
        state = asdict(self)
        if not self.epoch_offset:  # So that a run of 0.1.0 goes on to the checkpoints that it would have had.
            del state["epoch_offset"]
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        vars(self).update(state_dict)


class MethodState:
    """The parameters, buffers and extra state that a method holds itself, outside its modules."""

    def __init__(self, model: Method) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in self._model.state_dict().items() if "." not in key}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        own = sorted(self.state_dict())
        if own != sorted(state_dict):
            raise StateError(
                f"{type(self._model).__name__} holds {own} itself, but the checkpoint {sorted(state_dict)}"
            )
        torch.nn.Module.load_state_dict(self._model, state_dict, strict=False)


def average_names(callbacks: CallbackDict) -> set[str]:
    return {one.ema_name for one in callbacks.values() if isinstance(one, EMACallback)}


def _carries_over(saved: Mapping[str, Any], name: str, schedule: Schedule) -> bool:
    """Whether a fork's optimizer can go on from the state of its parent's."""
    was = saved["scheduler"][name].get("optimizer")
    if was not in (None, schedule.kind) and {was, schedule.kind} != {"Adam", "AdamW"}:
        return False
    if isinstance(schedule.optimizer, torch.optim.SGD):  # It makes a missing buffer at any step.
        return True
    if schedule.config.target is None:
        return True
    before = saved["optimizer"][name]["param_groups"][0]
    now = schedule.optimizer.param_groups[0]
    needs_new_buffer = any(now.get(key) and not before.get(key) for key in _ADD_BUFFERS)
    return not needs_new_buffer


def _adapt_to_world_size(metrics: dict[str, Any], size_before: int) -> None:
    """With another number of ranks, the first takes over the half-finished epoch of all."""
    rank, size = place()
    if size == size_before:
        return
    if rank == 0:
        metrics["epoch"] = metrics.get("epoch_of_all", metrics["epoch"])
    else:
        metrics["epoch"] = {}
    if rank >= size_before:
        metrics["objects"] = {}


def _match_members(group: str, saved: dict[str, Any], own: Mapping[str, Any]) -> None:
    """What only the fork has starts afresh, and what only its parent had is left out."""
    for name in {**saved, **own}:
        if name not in saved:
            saved[name] = capture({name: own[name]})[name]
            outcome = "starts afresh"
        elif name not in own:
            del saved[name]
            outcome = "is left out"
        else:
            continue
        if group not in ("scheduler", "master_weights"):
            logger.info(f"{group}.{name} {outcome}")


class TrainerState:
    def __init__(
        self, config: Config, model: Method, callbacks: CallbackDict, log: MetricLog, masters: Mapping[str, Any]
    ) -> None:
        self._config = config
        self._model = model
        self._callbacks = callbacks
        steering = [name for name, callback in callbacks.items() if callback.steers]
        self.loop = LoopState(config.trainer.resume_iter, steering=steering)
        self.data = DataPosition()
        self.objects: dict[str, Any] = {
            "model": model.model_dict,
            "optimizer": model.optimizer_dict,
            "scheduler": model.scheduler_dict,
            "callbacks": callbacks,
            "method": MethodState(model),
            "data": self.data,
            "metrics": log,
            "trainer": self.loop,
        }
        if model.grad_scaler:
            self.objects["grad_scaler"] = model.grad_scaler
        if masters:
            self.objects["master_weights"] = masters

    def adapt(self, origin: Origin, forking: bool) -> None:
        saved = origin.state
        before = origin.meta["config"]
        for name, entry in before["trainer"]["callbacks"].items():
            target = self._config.trainer.callbacks.get(name, entry).get("_target_")
            if to_plain(target, name) != entry.get("_target_"):
                saved["callbacks"].pop(name, None)  # One class's state means nothing to another.
        _adapt_to_world_size(saved["metrics"], origin.meta.get("world_size", 1))
        if forking:
            self._adapt_to_fork(saved, before, origin.position.step)
            return
        changed = set(saved["trainer"]["steering"]) ^ set(self.loop.steering)
        if changed:
            raise StateError(
                f"the callback {', '.join(map(repr, sorted(changed)))} steers training, so it cannot be added or "
                "removed on resume. Fork the run, or give it `steers = False` if it only watches."
            )

    def _adapt_to_fork(self, saved: dict[str, Any], before: Mapping[str, Any], step: int) -> None:
        config = self._config
        for name in self._model._pretrained:
            if name in self._model.model_dict and name not in saved["model"]:
                raise UsageError(
                    f"this fork needs the trained weights of model.{name}, and its parent has not kept them. "
                    "Start a new run instead, and name the parent's checkpoint in trainer.warm_start"
                )
        if config.strategy.precision != before["strategy"]["precision"]:
            self._change_precision(saved)
        averages = average_names(self._callbacks)
        for name in sorted(averages - saved["model"].keys()):
            saved["model"][name] = saved["model"]["net"]
            logger.info(f"model.{name} starts as a copy of the net")
        for name, schedule in self._model.scheduler_dict.items():
            if name in saved["scheduler"] and not _carries_over(saved, name, schedule):
                del saved["optimizer"][name], saved["scheduler"][name]
                saved[RESERVED]["constructed"]["objects"].pop(describe(("optimizer", name)))
        for group in ("model", "optimizer", "scheduler", "callbacks", "master_weights"):
            own = self.objects.get(group)
            if own is not None:
                _match_members(group, saved[group], own)
        saved["trainer"].update(steering=self.loop.steering, should_stop=False)
        if config.trainer.resume_iter != before["trainer"]["resume_iter"]:
            saved["trainer"]["resume_iter"] = config.trainer.resume_iter
        offset = saved["trainer"].get("epoch_offset", 0)
        if config.trainer.max_epochs is not None or offset:
            saved["trainer"]["epoch_offset"] = offset_of_fork(config, before, saved["data"]["length"], step, offset)
        if config.seed != before["seed"] or config.dataloader_train.path != before["dataloader_train"]["path"]:
            saved["data"] = {"position": saved["data"]["position"]}
        if config.seed != before["seed"]:
            with private_rng(derive_seed(config.seed, step, place()[0], _FORK_STREAM)):
                saved[RESERVED]["rng"] = capture_rng()

    def _change_precision(self, saved: dict[str, Any]) -> None:
        """The best copy of each weight carries over: the master's, if the parent had one."""
        for name, masters in saved.pop("master_weights", {}).items():
            saved["model"][name].update(masters)
        if self._model.master_weights:
            saved["master_weights"] = {
                name: {key: saved["model"][name][key] for key in masters}
                for name, masters in self._model.master_weights.items()
                if name in saved["model"]
            }
        for name, own in capture(self._model.model_dict).items():
            for key, value in saved["model"].get(name, {}).items():
                if isinstance(value, torch.Tensor) and key in own:
                    saved["model"][name][key] = value.to(own[key].dtype)
        scaler = saved.pop("grad_scaler", None)
        if self._model.grad_scaler:
            saved["grad_scaler"] = scaler or self._model.grad_scaler.state_dict()
