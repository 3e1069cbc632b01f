"""What a run's config takes from its data set, and whether that data is still the same."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from milepost.core.checkpoint.decode import load_checkpoint
from milepost.core.data.digits import Digits
from milepost.core.data.images import Images
from milepost.core.data.sources import load_dataset
from milepost.core.errors import DamageError, UsageError, concerning
from milepost.core.networks.config import NetConfig
from milepost.core.store.files import refuse_url
from milepost.core.store.folder import RunFolder
from milepost.core.training.config import Config
from milepost.core.training.targets import TARGET
from milepost.experiments.launch.config_layers import merge
from milepost.experiments.launch.planning import Plan
from milepost.experiments.launch.request import Request


def with_data(values: dict[str, Any], request: Request) -> dict[str, Any]:
    """Values that are not checked yet, with an absolute path, and what they leave open of the images' shape."""
    path = _group(values, "dataloader_train").get("path")
    if not isinstance(path, str | int | os.PathLike) or path == "":
        return values
    with concerning("dataloader_train.path"):
        refuse_url(str(path), "dataloader_train.path")
    path = os.path.abspath(os.path.expanduser(str(path)))  # A resume or `milepost eval` may start in another folder.
    values = merge(values, {"dataloader_train": {"path": path}})
    net = _group(_group(values, "model"), "net")
    if request.stored is not None or {"img_resolution", "img_channels", "num_classes"} <= net.keys():
        return values
    dataset = load_dataset(path)
    channels, side, _ = dataset.image_shape
    levels = net.get("channel_mult")
    unit = 2 ** max(len(levels if isinstance(levels, list | tuple) else NetConfig().channel_mult) - 1, 0)
    if net.get(TARGET) is not None:
        unit = 1
    found = {"img_resolution": max(side - side % unit, unit), "img_channels": channels}
    return merge({"model": {"net": {**found, "num_classes": dataset.num_classes}}}, values)


def fitted_dataset(config: Config, trained_on: str | None = None) -> Digits | Images:
    """The config's data set, as its network takes it."""
    net, path = config.model_dump()["model"]["net"], config.dataloader_train.path
    dataset = load_dataset(path, (net["img_channels"], net["img_resolution"], net["img_resolution"]), trained_on)
    if net["num_classes"] and not 0 < dataset.num_classes <= net["num_classes"]:
        raise UsageError(
            f"the network has model.net.num_classes={net['num_classes']}, "
            f"but {path or 'the set of digits'} has {dataset.num_classes or 'no'} classes. "
            "Leave that key out, and give a teacher only data with classes that it knows",
            keys=["model.net.num_classes", "dataloader_train.path"],
        )
    return dataset


def fingerprint_at(path: str | None, trained_on: str | None = None) -> str | None:
    return None if path is None else getattr(load_dataset(path, trained_on=trained_on), "fingerprint", None)


def has_moved(plan: Plan) -> bool:
    """Whether the run's data is now under another path, and is the same."""
    stored, folder, path = plan.request.stored, plan.request.source, plan.config.dataloader_train.path
    if stored is None or not isinstance(folder, RunFolder) or path in (None, stored["dataloader_train"]["path"]):
        return False
    trained_on = stored_fingerprint(plan)
    return trained_on is not None and trained_on == fingerprint_at(path, trained_on)


def stored_fingerprint(plan: Plan) -> str | None:
    """That of the data in the newest sound checkpoint of the run that this launch continues, if it has one."""
    source = plan.request.source
    if source is None or plan.config.dataloader_train.path is None:
        return None
    for checkpoint in reversed(source.checkpoints()):
        with suppress(DamageError):
            fingerprint: str | None = load_checkpoint(checkpoint.path, only=("data",)).get("fingerprint")
            return fingerprint
    return None


def _group(values: Mapping[str, Any], key: str) -> dict[str, Any]:
    group = values.get(key)
    return group if isinstance(group, dict) else {}
