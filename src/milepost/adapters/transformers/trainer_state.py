"""What a checkpoint holds of a `transformers.Trainer`, besides its model, optimizer and scheduler."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from milepost.adapters.attributes import Attributes, by_class_name
from milepost.adapters.dials import Dials
from milepost.adapters.transformers.settings import FREE_KEYS
from milepost.core.checkpoint.reach import has_state
from milepost.core.store.volatile import is_volatile

_LIBRARYS_LOGGERS = ("transformers.integrations", "transformers.utils.notebook")
_NO_PROGRESS = ("args", "state", "control", "train_dataset", "eval_dataset", "_initial_num_input_tokens_seen")


class Progress:
    """The counters of `trainer.state`, and the running sums on the trainer itself, those of a subclass too."""

    def __init__(self, trainer: Trainer, saved: Collection[Any], volatile: Sequence[str]) -> None:
        self._trainer = trainer
        model: Any = trainer.model
        settings = {"args": vars(trainer.args), "data": getattr(trainer.train_dataset, "__dict__", {})}
        self._parts: dict[str, Any] = {
            "state": Attributes(trainer.state, ignored=("log_history", "stateful_callbacks", "best_model_checkpoint")),
            "attributes": Attributes(trainer, ignored=_NO_PROGRESS, saved=saved),
            "dials": Dials(model, settings, _is_dial),
            "log history": _History(trainer, volatile),
        }
        if trainer.accelerator.scaler is not None:
            self._parts["scaler"] = trainer.accelerator.scaler

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for name in self._parts.keys() & state_dict.keys():  # A fork may turn the loss scaler on or off.
            self._parts[name].load_state_dict(state_dict[name])
        # It divides the tokens since then by the seconds of this launch.
        self._trainer._initial_num_input_tokens_seen = self._trainer.state.num_input_tokens_seen


def _is_dial(holder: str, name: str, value: Any) -> bool:
    if holder == "data":  # Its pass sees to its counters, and a flag may say that a file is open.
        return type(value) is float
    return holder != "args" or name not in FREE_KEYS


class _History:
    """`log_history` as lines of JSON, each made once, so that a save does not slow down as it grows.

    Its readings of the clock are kept apart, under names that tell `milepost diff` to leave them out.
    """

    def __init__(self, trainer: Trainer, volatile: Sequence[str]) -> None:
        self._state = trainer.state
        self._volatile = volatile
        self._lines = bytearray()
        self._count = 0
        self._readings: dict[str, list[float]] = {}

    def state_dict(self) -> dict[str, Any]:
        history = self._state.log_history
        if len(history) < self._count:  # A callback has cut it.
            self._start_over()
        for entry in history[self._count :]:
            timed = [key for key, value in entry.items() if is_volatile(key, self._volatile) and _is_number(value)]
            for key in timed:
                self._readings.setdefault(key, []).append(float(entry[key]))
            line = [{**entry, **dict.fromkeys(timed)}, timed]
            self._lines += json.dumps(line, default=_as_json, skipkeys=True).encode() + b"\n"
        self._count = len(history)
        return {"lines": bytes(self._lines), "readings": self._readings}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        readings = {key: iter(values) for key, values in state_dict["readings"].items()}
        lines = map(json.loads, state_dict["lines"].splitlines())
        self._state.log_history[:] = [entry | {key: next(readings[key]) for key in timed} for entry, timed in lines]
        self._start_over()

    def _start_over(self) -> None:
        self._lines = bytearray()
        self._count = 0
        self._readings = {}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number)


def _as_json(value: Any) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    return f"<{type(value).__name__}>"


class Callbacks:
    """One that a launch adds starts afresh, and one that it drops is forgotten."""

    def __init__(self, callbacks: Sequence[TrainerCallback], saved: Collection[Any]) -> None:
        self.by_name: dict[str, TrainerCallback] = {}  # Those whose attributes are saved.
        self._parts: dict[str, Any] = {}
        for name, callback in by_class_name(callbacks).items():
            if not _only_shows(callback):
                self.by_name[name] = callback
            if has_state(callback):
                self._parts[name] = callback
                continue
            if isinstance(callback, ExportableState):
                self._parts[f"{name} exported"] = _Exported(callback)
            if name in self.by_name:
                self._parts[name] = Attributes(callback, saved=saved)

    def state_dict(self) -> dict[str, Any]:
        states = {name: part.state_dict() for name, part in self._parts.items()}
        return {name: state for name, state in states.items() if state}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for name, part in self._parts.items():
            if name in state_dict or isinstance(part, Attributes):
                part.load_state_dict(state_dict.get(name, {}))


def _only_shows(callback: TrainerCallback) -> bool:
    """The library's bars and loggers, whose attributes say what this launch has set up and shown."""
    return any(
        kind.__module__.startswith(_LIBRARYS_LOGGERS) or kind.__name__ == "ProgressCallback"
        for kind in type(callback).__mro__
    )


class _Exported:
    """The Trainer would build a new callback from this. The script may hold the one that it made."""

    def __init__(self, callback: ExportableState) -> None:
        self._callback = callback

    def state_dict(self) -> dict[str, Any]:
        return dict(self._callback.state().get("attributes", {}))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for name, value in state_dict.items():
            setattr(self._callback, name, value)


class BestWeights:
    """Those that `load_best_model_at_end` will load. The Trainer's folder of them may be gone after a preemption."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._step: int | None = None
        self._weights: dict[str, torch.Tensor] = {}

    def note_save(self) -> None:
        state = self._trainer.state
        if not self._trainer.args.load_best_model_at_end or state.best_global_step != state.global_step:
            return
        model: Any = self._trainer.model
        live = model.state_dict()
        if getattr(model, "peft_config", None):  # The Trainer too loads only the adapter.
            live = {name: one.detach() for name, one in model.named_parameters() if one.requires_grad}
        copies: dict[Any, torch.Tensor] = {}
        self._weights = {}
        for name, tensor in live.items():
            if isinstance(tensor, torch.Tensor):
                place = tensor.data_ptr(), tensor.shape  # Tied weights are copied once.
                if place not in copies:
                    copies[place] = tensor.to("cpu", copy=True)
                self._weights[name] = copies[place]
        self._step = state.global_step

    def before_loading(self) -> None:
        state = self._trainer.state
        if state.best_model_checkpoint is not None and not os.path.isdir(state.best_model_checkpoint):
            state.best_model_checkpoint = None

    def load(self) -> int | None:
        """Returns their step, if it has loaded any."""
        if not self._trainer.args.load_best_model_at_end:
            return None
        model: Any = self._trainer.model
        model.load_state_dict(self._weights, strict=False)
        return self._step

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step, "weights": self._weights}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._step = state_dict["step"]
        self._weights = dict(state_dict["weights"])
        step = self._step or self._trainer.state.best_global_step
        folder = os.path.join(self._trainer.args.output_dir or "", f"{PREFIX_CHECKPOINT_DIR}-{step}")
        self._trainer.state.best_model_checkpoint = None
        if step and os.path.isdir(folder):
            self._trainer.state.best_model_checkpoint = folder
