"""Trying a config on a model that is thrown away, to refuse early what only a model can show to be wrong."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from milepost.core.errors import UsageError
from milepost.core.methods.generative import GenerativeMethod
from milepost.core.notices import silenced
from milepost.core.ranks.group import alone, place
from milepost.core.rng import private_rng
from milepost.core.run.batches.batches import Batches
from milepost.core.run.opening.claim import claim
from milepost.core.store.callback_names import BUILT_IN_CALLBACKS
from milepost.core.store.plain_data.plain import flatten, to_plain
from milepost.core.training.callbacks.early_stopping import EarlyStopping
from milepost.core.training.config import Config
from milepost.core.training.devices import choose_device
from milepost.core.training.hooks.callback_dict import CallbackDict
from milepost.core.training.method import Method
from milepost.core.training.targets import TARGET
from milepost.core.training.trainer import BaseTrainer
from milepost.experiments.launch.planning import Plan
from milepost.observers.inception import is_inception
from milepost.observers.outlets.mirrors import NO_MIRRORS
from milepost.observers.samples import SampleQualityCallback


def doubtful_monitors(plan: Plan) -> list[str]:
    """The early stops of a new run whose `monitor` the user has set, and which one rehearsed validation can check."""
    if plan.request.stored is not None or place()[1] > 1:
        return []
    given = {key for layer in plan.layers if not layer.is_preset for key in flatten(layer.values)}
    if not any(key.endswith(".monitor") for key in given):
        return []
    if not all(map(_is_built_in, plan.config.trainer.callbacks.values())):
        return []  # Any other callback might log the metric.
    callbacks = CallbackDict(plan.config)
    scorers = [one for one in callbacks.values() if isinstance(one, SampleQualityCallback)]
    fid_names = [name for scorer in scorers for name in scorer._fid_names()]
    return [
        name
        for name, one in callbacks.items()
        if isinstance(one, EarlyStopping) and _is_doubtful(one.monitor, fid_names)
    ]


def _is_doubtful(monitor: str, fid_names: list[str]) -> bool:
    """FID and KID take too long to be rehearsed, so their names are checked here."""
    if not (fid_names and monitor.lower().startswith(("eval/fid", "eval/kid"))):
        return monitor.lower().startswith(("val", "eval"))
    if monitor not in fid_names:
        raise UsageError(
            f"EarlyStopping: this run logs no {monitor!r}, but {' and '.join(fid_names)}",
            keys=["trainer.callbacks.*.monitor"],
        )
    return False


def rehearse(plan: Plan, build: type[Method], dataset: Any, validation: Any) -> None:
    """Set a run up, and take it through one step and one validation if a monitor is in doubt. Nothing is recorded."""
    choose_device(plan.config.trainer.device)
    config = _rehearsed_config(plan.config, doubtful_monitors(plan), build)
    if isinstance(dataset, Batches):
        dataset = dataset.dataset  # Its position belongs to the run.
    with alone(), private_rng(), silenced():  # The run itself will say it all again.
        trainer = BaseTrainer(config, root=plan.request.root)
        model = build(config.model)
        with claim(dataclasses.replace(trainer.launch_for(model), recorded=False), NO_MIRRORS) as claimed:
            trainer.train_in(claimed, model, dataset, validation)


def _rehearsed_config(config: Config, monitors: list[str], method: type[Method]) -> Config:
    entries = config.trainer.callbacks
    callbacks = CallbackDict(config)
    needs_scores = any(str(entries[name]["monitor"]).lower().startswith("eval") for name in monitors)

    def takes_part(name: str) -> bool:
        """Watchers would speak and upload, and a user's callback may do anything."""
        callback = callbacks[name]
        if isinstance(callback, EarlyStopping):
            return name in monitors
        if isinstance(callback, SampleQualityCallback):
            return needs_scores
        return callback.steers and _is_built_in(entries[name])

    changes: dict[str, Any] = {
        "callbacks": {name: _without_fid(entry) for name, entry in entries.items() if takes_part(name)},
        "max_iter": 1,
        "max_epochs": None,
        "validation_iter": 1,
    }
    if not monitors:
        changes["max_iter"] = 0
        # The whole model may not fit on one GPU. But set-up calls a user's network, whose kernels may need one.
        if not (issubclass(method, GenerativeMethod) and method._runs_own_code(config.model)):
            changes["device"] = "cpu"
    if not all(map(_is_built_in, entries.values())):
        changes["ema_snapshot_iter"] = None  # One that is left out may be the power EMA.
    trainer = config.trainer.model_copy(update=changes)
    data = config.dataloader_train.model_copy(update={"num_workers": 0})
    return config.model_copy(update={"trainer": trainer, "dataloader_train": data})


def _without_fid(entry: dict[str, Any]) -> dict[str, Any]:
    if is_inception(entry.get("features")):
        return {**entry, "features": None}
    return entry


def _is_built_in(entry: Mapping[str, Any]) -> bool:
    return to_plain(entry[TARGET], "the config") in BUILT_IN_CALLBACKS
