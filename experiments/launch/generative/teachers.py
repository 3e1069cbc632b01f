"""Finding a student's teacher, or training one."""

import json
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash

from milepost.core.checkpoint.weights import Keep, file_digest, is_ours, read_weights
from milepost.core.errors import MilepostError, UsageError, concerning
from milepost.core.notices import logger
from milepost.core.run.opening.held_run import RunIsLiveError
from milepost.core.run.opening.resuming import is_under
from milepost.core.store.checkpoints.checkpoint_digest import checkpoint_digest
from milepost.core.store.checkpoints.checkpoint_file import read_meta
from milepost.core.store.checkpoints.holding import holding
from milepost.core.store.folder import RunFolder
from milepost.core.store.plain_data.plain import flatten
from milepost.core.store.records import COMPLETED
from milepost.core.store.references import find_checkpoint
from milepost.core.training.config import LABEL_KEYS
from milepost.core.training.launching import FREE_KEYS
from milepost.experiments.launch.generative.published import Published, find_published

_DECISIVE_KEYS = ("trainer.max_iter", "trainer.max_epochs", "dataloader_train.batch_size", "trainer.grad_accum_rounds")
# Keys that 0.1.0 lacked, with the values that train as it did. These stay out of a name, or its teachers would be lost.
_LATER_KEYS = {
    "model.sigma_distribution": "lognormal",
    "model.sample_sigmas": [],
    "model.net.noise_level_scale": 1.0,
    "model.net.dit.patch_size": 2,
    "model.net.dit.width": 64,
    "model.net.dit.depth": 4,
    "model.net.dit.heads": 4,
    "trainer.max_epochs": None,
    "trainer.limit_train_batches": None,
    "trainer.limit_val_batches": None,
}


class Teacher(NamedTuple):
    weights: dict[str, torch.Tensor]
    record: dict[str, str]  # What the student's run keeps about it.
    always_labelled: bool = False  # Whether it is known never to have been trained without a label.
    data: str | None = None  # Its `dataloader_train.path`, if that is known.


@concerning("model.teacher")
def find_teacher(root: Path, text: str) -> Path | Published:
    return find_published(root, text) or find_checkpoint(root, text)


@concerning("model.teacher")
def teacher_network(root: Path, text: str, null_class: int | None) -> dict[str, Any] | None:
    """The `model.net` that a teacher was trained with, if its files say."""
    path = find_teacher(root, text)
    if isinstance(path, Published):
        return path.network(null_class)
    if null_class is not None:
        raise UsageError(
            f"model.teacher_null_class is for a diffusers teacher, which {text} is not",
            keys=["model.teacher_null_class", "model.teacher"],
        )
    if not is_ours(path):
        return None
    net: dict[str, Any] | None = read_meta(path).get("config", {}).get("model", {}).get("net")
    if isinstance(net, dict) and net.get("type") == "method":
        raise UsageError(f"{text} cannot be a teacher: its method built a net of its own, which is no denoiser")
    return net


def network_record(root: Path, text: str) -> Any:
    """What a teacher's checkpoint says of the class of its network, unchecked."""
    classes = read_meta(find_checkpoint(root, text)).get("classes")
    return classes.get("net") if isinstance(classes, dict) else None


@concerning("model.teacher")
def load_teacher(place: Path | Published, keep: Keep | None = None) -> Teacher:
    """A published model's weights; a checkpoint's EMA weights if it has them, and else its net's."""
    if isinstance(place, Published):
        weights, digest = place.weights(keep)
        teacher = Teacher(weights, {"source": place.name, "digest": digest})
    else:
        with holding(lambda: place):
            teacher = _from_checkpoint(place, keep)
    if not all(tensor.isfinite().all() for tensor in teacher.weights.values()):
        raise UsageError(f"the teacher {teacher.record['source']} has weights that are not finite")
    return teacher


def _from_checkpoint(path: Path, keep: Keep | None) -> Teacher:
    weights = read_weights(path, module=None, keep=keep)
    if not is_ours(path):
        return Teacher(weights, {"source": path.name, "digest": file_digest(path)})
    meta = read_meta(path)
    source = f"{meta['run']}@{meta['step']}" if "run" in meta else path.name
    config = meta.get("config", {})
    data = config.get("dataloader_train", {}).get("path")
    return Teacher(weights, {"source": source, "digest": checkpoint_digest(path)}, _always_labelled(config), data)


def _always_labelled(config: Mapping[str, Any]) -> bool:
    return "net" in config.get("model", {}) and not config["model"].get("label_dropout")


def was_always_labelled(root: Path, record: Mapping[str, str]) -> bool:
    """`Teacher.always_labelled` of the teacher that a student's `record` describes, if the root still has it."""
    source = record.get("source")
    if source is None or not is_same_teacher(root, source, record):
        return False
    return _always_labelled(read_meta(find_checkpoint(root, source)).get("config", {}))


def is_same_teacher(root: Path, text: str, record: Mapping[str, str]) -> bool:
    """Whether `text` leads to the checkpoint that a student's `record` describes, as after that run was renamed."""
    try:
        path = find_checkpoint(root, text)
    except UsageError:
        return False
    return is_ours(path) and checkpoint_digest(path) == record.get("digest")


def teacher_name(config: Mapping[str, Any], watchers: list[str]) -> str:
    """A name that depends on all that decides the teacher's weights, and on nothing else."""
    free = (*FREE_KEYS, *LABEL_KEYS, *(f"trainer.callbacks.{name}" for name in watchers))
    decisive = {
        key: value for key, value in flatten(config).items() if key in _DECISIVE_KEYS or not is_under(key, free)
    }
    decisive = {key: value for key, value in decisive.items() if (key, value) not in _LATER_KEYS.items()}
    return f"teacher-{xxhash.xxh3_64_hexdigest(json.dumps(decisive, sort_keys=True).encode())[:10]}"


def finished_checkpoint(folder: RunFolder, step: int) -> Path | None:
    if not folder.exists() or not any(attempt.status == COMPLETED for attempt in folder.attempts()):
        return None
    return next((checkpoint.path for checkpoint in folder.checkpoints() if checkpoint.step == step), None)


def trained_teacher(folder: RunFolder, step: int, train: Callable[[], object]) -> Path:
    """The teacher's last checkpoint: there already, trained now, or awaited from a launch that is training it."""
    waiting = False
    while (path := finished_checkpoint(folder, step)) is None:
        if folder.lock.is_held():
            if not waiting:
                logger.info(f"waiting for another launch to finish training the teacher {folder.name!r}")
            waiting = True
            time.sleep(0.2)
            continue
        try:
            train()
        except RunIsLiveError:
            continue
        if finished_checkpoint(folder, step) is None:
            raise MilepostError(f"the teacher {folder.name!r} ended without a checkpoint at step {step}")
    return path
