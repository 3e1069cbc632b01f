"""A trainer's config as a launch of a run."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from milepost.core.run.launch import MEASURES, Launch
from milepost.core.store.labels import wanted_labels
from milepost.core.store.plain_data.plain import Difference, flatten, to_plain
from milepost.core.store.records import Retention
from milepost.core.training.config import LABEL_KEYS, Config
from milepost.core.training.hooks.callback_dict import CallbackDict
from milepost.core.training.hooks.callback_specs import arguments_at_default
from milepost.core.training.method import Method
from milepost.core.training.targets import refuse_training_on_import

_RETENTION_KEYS = {"keep_last", "keep_every", "keep_best", "keep_first", "best_metric", "best_mode"}
_CADENCE_KEYS = (
    "max_iter",
    "max_epochs",
    "limit_test_batches",
    "num_sanity_val_steps",
    "save_ckpt_iter",
    "save_ckpt_minutes",
    "ema_snapshot_iter",
    "validation_iter",
    "logging_iter",
)
_MACHINE_KEYS = ("batch_size_global", "grad_accum_rounds", "ddp", "fsdp", "device", "deterministic")
FREE_KEYS = (
    *("name", "tags", "dataloader_train.batch_size", "dataloader_train.num_workers", "trainer.store_once"),
    "trainer.guard",
    *(f"trainer.{key}" for key in (*_CADENCE_KEYS, *sorted(_RETENTION_KEYS), *_MACHINE_KEYS)),
)


def trainer_launch(config: Config, root: Path, name: str, method: type[Method], callbacks: CallbackDict) -> Launch:
    """`name` is the experiment's."""
    refuse_training_on_import()
    fields = type(config).model_fields
    labels = {key: getattr(config, key) for key in LABEL_KEYS if fields[key].annotation == str | None}
    return Launch(
        name=config.name,
        root=root,
        config=to_plain(config, "the config"),
        experiment=name,
        method=name,
        classes=method._class_records(config.model),
        warm_start=config.trainer.warm_start,
        labels=wanted_labels(**labels),
        given_config=config,
        free_keys=(*FREE_KEYS, *labels, *(f"trainer.callbacks.{watcher}" for watcher in callbacks.watchers)),
        default_keys=_default_keys(config),
        invariants=partial(_invariants, measures=_measures(config, callbacks)),
        meta=_measures_of_objects(config, callbacks),
        name_key="name",
        length_key="trainer.max_iter",
        save_every=config.trainer.save_ckpt_iter,
        save_minutes=config.trainer.save_ckpt_minutes,
        retention=Retention(**config.trainer.model_dump(include=_RETENTION_KEYS)),
        guard=config.trainer.guard.build(),
        store_once=config.trainer.store_once,
        fork_command=_fork_with_trainer,
    )


def _fork_with_trainer(reference: str, changes: Sequence[Difference]) -> str:
    return f"milepost.Trainer({{**config, 'name': NEW_NAME}}, fork={reference!r}, …)"


def _measures(config: Config, callbacks: CallbackDict) -> dict[str, Any]:
    """The keys that decide what the watchers' curves measure, with this launch's values."""
    return {
        f"trainer.callbacks.{name}.{argument}": entry[argument]
        for name, entry in config.trainer.callbacks.items()
        for argument in callbacks[name]._measured_by
        if argument in entry
    }


def _measures_of_objects(config: Config, callbacks: CallbackDict) -> dict[str, Any]:
    """The same for watchers that were given as objects, which no config describes. They go into the attempt's meta."""
    scorers = [one for name, one in callbacks.items() if one._measured_by and name not in config.trainer.callbacks]
    measures = {}
    for index, scorer in enumerate(scorers):  # Not by their names, which change as other callbacks come and go.
        for argument in scorer._measured_by:
            measures[f"{type(scorer).__name__}[{index}].{argument}"] = getattr(scorer, argument)
    return {MEASURES: measures} if measures else {}


def _invariants(config: Mapping[str, Any], measures: Mapping[str, Any]) -> dict[str, Any]:
    trainer = config["trainer"]
    of_one_rank = config["dataloader_train"]["batch_size"] * trainer["grad_accum_rounds"]
    invariants = {"trainer.batch_size_global": trainer["batch_size_global"] or of_one_rank}
    if isinstance(trainer.get("limit_train_batches"), int):  # It counts micro-batches, so epochs would move.
        invariants["trainer.grad_accum_rounds"] = trainer["grad_accum_rounds"]
    values = flatten(config)
    for key, value in measures.items():
        invariants[key] = values.get(key, value)  # A watcher that the run did not have may be added.
    return invariants


def _default_keys(config: Config) -> frozenset[str]:
    keys = flatten(config.model_dump()).keys() - flatten(config.model_dump(exclude_defaults=True)).keys()
    for name, entry in config.trainer.callbacks.items():
        keys.update(f"trainer.callbacks.{name}.{argument}" for argument in arguments_at_default(name, entry))
    return frozenset(keys)
