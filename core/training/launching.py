"""A trainer's config as a launch of a run, and whether that launch has anything left to do."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from milepost.core.errors import DamageError
from milepost.core.run.opening.launch import Launch, config_changes, is_new_rewind
from milepost.core.run.opening.naming import automatic_name
from milepost.core.store.checkpoints.checkpoint_file import verify_checkpoint
from milepost.core.store.folder import RunFolder
from milepost.core.store.plain_data.plain import flatten, to_plain
from milepost.core.store.records import COMPLETED, Retention
from milepost.core.training.config import Config
from milepost.core.training.hooks.callback_specs import arguments_at_default

_RETENTION_KEYS = ("keep_last", "keep_every", "keep_best", "keep_first", "best_metric", "best_mode")
_CADENCE_KEYS = (
    "max_iter",
    "save_ckpt_iter",
    "save_ckpt_minutes",
    "ema_snapshot_iter",
    "validation_iter",
    "logging_iter",
)
_MACHINE_KEYS = ("batch_size_global", "grad_accum_rounds", "ddp", "fsdp", "device", "deterministic")
FREE_KEYS = (
    *("name", "tags", "dataloader_train.batch_size", "dataloader_train.num_workers"),
    *(f"trainer.{key}" for key in (*_CADENCE_KEYS, *_RETENTION_KEYS, *_MACHINE_KEYS)),
)


def _invariants(config: Mapping[str, Any]) -> dict[str, Any]:
    trainer = config["trainer"]
    of_one_rank = config["dataloader_train"]["batch_size"] * trainer["grad_accum_rounds"]
    return {"trainer.batch_size_global": trainer["batch_size_global"] or of_one_rank}


def _default_keys(config: Config) -> frozenset[str]:
    keys = flatten(config.model_dump()).keys() - flatten(config.model_dump(exclude_defaults=True)).keys()
    for name, entry in config.trainer.callbacks.items():
        keys.update(f"trainer.callbacks.{name}.{argument}" for argument in arguments_at_default(name, entry))
    return frozenset(keys)


def trainer_launch(config: Config, root: Path, method: str, watchers: Iterable[str], **more: Any) -> Launch:
    """`watchers` are the names of the callbacks that do not steer."""
    plain = to_plain(config, "the config")
    name = config.name or automatic_name(root, method, plain)
    return Launch(
        name=name,
        root=root,
        config={**plain, "name": name},
        given_config=config.model_copy(update={"name": name}),
        experiment=method,
        method=method,
        free_keys=(*FREE_KEYS, *(f"trainer.callbacks.{watcher}" for watcher in watchers)),
        default_keys=_default_keys(config),
        invariants=_invariants,
        save_every=config.trainer.save_ckpt_iter,
        save_minutes=config.trainer.save_ckpt_minutes,
        retention=Retention(**{key: getattr(config.trainer, key) for key in _RETENTION_KEYS}),
        **more,
    )


def is_finished(folder: RunFolder, launch: Launch) -> bool:
    """Whether the run is complete, sound, and asked for nothing new."""
    attempts, checkpoints = folder.attempts(), folder.checkpoints()
    last = attempts[-1]
    if last.status != COMPLETED or is_new_rewind(attempts, launch.rewind) or not checkpoints:
        return False
    changed = {change.key for change in config_changes(last, launch)}
    if launch.config["trainer"]["max_iter"] <= checkpoints[-1].step:
        changed.discard("trainer.max_iter")  # The line that began a run which has been extended since.
    try:
        verify_checkpoint(checkpoints[-1].path)
    except DamageError:
        return False
    return not changed and checkpoints[-1].step == last.step


def is_outgrown(folder: RunFolder, launch: Launch) -> bool:
    """Whether this repeats an earlier line of a run that has reached that line's last step and been extended since."""
    attempts, checkpoints = folder.attempts(), folder.checkpoints()
    asked = launch.config["trainer"]["max_iter"]
    lengths = [attempt.config["trainer"]["max_iter"] for attempt in attempts if attempt.inherited_from is None]
    reached = bool(checkpoints) and asked <= checkpoints[-1].step
    return reached and asked in lengths and asked < lengths[-1] and not is_new_rewind(attempts, launch.rewind)
