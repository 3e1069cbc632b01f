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
from milepost.core.methods.generative import GenerativeMethod
from milepost.core.networks.config import DiTConfig, NetConfig
from milepost.core.rng import private_rng
from milepost.core.store.files import refuse_url
from milepost.core.store.folder import RunFolder
from milepost.core.training.config import Config
from milepost.core.training.config_checks import validated
from milepost.core.training.targets import TARGET
from milepost.experiments.launch.config_layers import group_at, merge
from milepost.experiments.launch.planning import Plan
from milepost.experiments.launch.request import Request


def with_data(values: dict[str, Any], request: Request) -> dict[str, Any]:
    """Values that are not checked yet, with an absolute path, and what they leave open of the images' shape."""
    path = group_at(values, "dataloader_train").get("path")
    if not isinstance(path, str | int | os.PathLike) or path == "":
        return values
    with concerning("dataloader_train.path"):
        refuse_url(str(path), "dataloader_train.path")
    path = os.path.abspath(os.path.expanduser(str(path)))  # A resume or `milepost eval` may start in another folder.
    values = merge(values, {"dataloader_train": {"path": path}})
    net = group_at(values, "model", "net")
    if request.stored is not None or {"img_resolution", "img_channels", "num_classes"} <= net.keys():
        return values
    dataset = load_dataset(path)
    channels, side, _ = dataset.image_shape
    found = {"img_resolution": side, "img_channels": channels, "num_classes": dataset.num_classes}
    return merge({"model": {"net": found}}, values)


def with_fitting_side(
    values: dict[str, Any], given: Mapping[str, Any], method: type[GenerativeMethod]
) -> dict[str, Any]:
    """Round the images' side down to one that the built-in network takes, unless it was `given` or none is used."""
    net = group_at(values, "model", "net")
    side = net.get("img_resolution")
    unit = _side_unit(net)
    if not isinstance(side, int) or side % unit == 0:
        return values
    without_network = merge(values, {"model": {"net": {"type": "method"}}})
    if "type" not in net and _builds_its_own_net(method, without_network["model"]):
        return without_network
    if "img_resolution" in group_at(given, "model", "net"):
        return values  # To be refused, with the reason.
    return merge(values, {"model": {"net": {"img_resolution": max(side - side % unit, unit)}}})


def _side_unit(net: Mapping[str, Any]) -> int:
    """What the side must be a multiple of. A value that makes no sense is refused later."""
    if net.get(TARGET) is not None or net.get("type") == "method":
        return 1
    if net.get("type") == "dit":
        patch = group_at(net, "dit").get("patch_size", DiTConfig().patch_size)
        return patch if isinstance(patch, int) and patch > 0 else 1
    levels = net.get("channel_mult")
    if not isinstance(levels, list | tuple):
        levels = NetConfig().channel_mult
    return int(2 ** max(len(levels) - 1, 0))


def _builds_its_own_net(method: type[GenerativeMethod], model: Mapping[str, Any]) -> bool:
    """Only building it can tell, since a method may assign `net` in its constructor."""
    try:
        with private_rng():
            return not method(validated(method.Config, model))._lacks_net()
    except Exception:  # It needs the built-in network, or has a fault that the launch will meet again.
        return False


def fitted_dataset(config: Config, trained_on: str | None = None) -> Digits | Images:
    """The config's data set, as its network takes it."""
    net = config.model_dump()["model"]["net"]
    path = config.dataloader_train.path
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
    if path is None:
        return None
    return getattr(load_dataset(path, trained_on=trained_on), "fingerprint", None)


def has_moved(plan: Plan) -> bool:
    """Whether the run's data is now under another path, and is the same."""
    stored = plan.request.stored
    folder = plan.request.source
    path = plan.config.dataloader_train.path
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
