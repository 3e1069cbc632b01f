"""Trying a config on a model that is thrown away, to refuse early what only a model can show to be wrong."""

import io
from collections.abc import Callable
from contextlib import redirect_stderr
from typing import Any

from milepost.core.ranks.group import alone, place
from milepost.core.rng import private_rng
from milepost.core.run.batches.batches import Batches
from milepost.core.run.writer import Writer
from milepost.core.store.plain_data.plain import flatten
from milepost.core.training.callbacks.early_stopping import EarlyStopping
from milepost.core.training.devices import choose_device
from milepost.core.training.hooks.callback_dict import CallbackDict
from milepost.core.training.method import Method
from milepost.core.training.trainer import Trainer
from milepost.experiments.launch.planning import Plan
from milepost.observers.samples import SampleQualityCallback


def doubtful_monitors(plan: Plan) -> list[str]:
    """The early stops of a new run whose metric the user has named, and one validation is sure to log if any does."""
    if plan.request.stored is not None or place()[1] > 1:
        return []
    given = {key for layer in plan.layers if not layer.is_preset for key in flatten(layer.values)}
    if not any(key.endswith(".monitor") for key in given):
        return []
    callbacks = CallbackDict(plan.config)
    if not all(map(_is_ours, callbacks.values())):
        return []  # Any other callback might log the metric.
    return [
        name
        for name, one in callbacks.items()
        if isinstance(one, EarlyStopping) and one.monitor.lower().startswith(("val", "eval"))
    ]


def rehearse(plan: Plan, build: Callable[[Any], Method], dataset: Any, validation: Any) -> None:
    """Set a run up, and take it through one step and one validation if a monitor is in doubt. Nothing is recorded."""
    config, monitors = plan.config, doubtful_monitors(plan)
    choose_device(config.trainer.device)
    callbacks = CallbackDict(config)
    scores = any(str(config.trainer.callbacks[name]["monitor"]).lower().startswith("eval") for name in monitors)

    def takes_part(name: str) -> bool:
        """Watchers would speak and upload, and a user's callback may do anything."""
        one = callbacks[name]
        if isinstance(one, EarlyStopping):
            return name in monitors
        return scores if isinstance(one, SampleQualityCallback) else one.steers and _is_ours(one)

    entries = {name: entry for name, entry in config.trainer.callbacks.items() if takes_part(name)}
    changes = {"callbacks": entries, "max_iter": int(bool(monitors)), "validation_iter": 1}
    if not monitors:
        changes["deterministic"] = False  # A step must keep it, since cuBLAS is set up once, at its first use.
        changes["device"] = "cpu"  # The whole model may not fit on one GPU.
    if not all(map(_is_ours, callbacks.values())):
        changes["ema_snapshot_iter"] = None  # One that is left out may be the power EMA.
    trainer = config.trainer.model_copy(update=changes)
    data = config.dataloader_train.model_copy(update={"num_workers": 0})
    config = config.model_copy(update={"trainer": trainer, "dataloader_train": data})
    dataset = dataset.dataset if isinstance(dataset, Batches) else dataset  # Its position belongs to the run.
    with alone(), private_rng(), redirect_stderr(io.StringIO()), Writer("rehearsal") as writer:
        Trainer(config, root=plan.request.root)._run(build(config.model), dataset, validation, writer)


def _is_ours(callback: object) -> bool:
    return type(callback).__module__.startswith("milepost.")
