"""FastGen's Checkpointer interface, for saving and loading without a run."""

import operator
import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from milepost.core.checkpoint.decode import StoredState
from milepost.core.checkpoint.encode import KeyPath, check_storable
from milepost.core.checkpoint.export import GROUPS, write_pth
from milepost.core.checkpoint.placement import Placement
from milepost.core.checkpoint.snapshot import Snapshotter
from milepost.core.checkpoint.state import capture, restore
from milepost.core.checkpoint.weights import TORCH_SUFFIXES, read_pth
from milepost.core.checkpoint.wrappers import without_wrapper_names
from milepost.core.checkpoint.write import write_checkpoint
from milepost.core.errors import StateError, UsageError, listed
from milepost.core.notices import logger
from milepost.core.store.checkpoints.checkpoint_file import read_meta
from milepost.core.store.files import StrPath, local_path

_NUMBERED = re.compile(r"([0-9]+)\.(h5|pth|pt)", re.IGNORECASE)
_AUTORESUME = "latest_ar.pth"  # What FastGen saves when it is preempted, between two numbered files.

Named = Mapping[str, Any] | nn.ModuleDict


class Checkpointer:
    """Saves and loads checkpoints without a run, as FastGen's class of this name does.

    Args:
        config: Any object with a `save_dir`, the folder for the checkpoints.
    """

    def __init__(self, config: Any) -> None:
        self.config = config
        if isinstance(config, Mapping):
            save_dir = config.get("save_dir")
        else:
            save_dir = getattr(config, "save_dir", None)
        if not save_dir:
            raise UsageError("a Checkpointer's config needs save_dir, the folder for its checkpoints")
        self._save_dir = local_path(save_dir, "save_dir")

    def save(
        self,
        model_dict: Named,
        optimizer_dict: Mapping[str, Any] | None = None,
        scheduler_dict: Mapping[str, Any] | None = None,
        grad_scaler: Any = None,
        callbacks: Any = None,
        path: StrPath | None = None,
        iteration: int = 0,
    ) -> str:
        """Write a checkpoint durably, and return its path.

        Args:
            model_dict: The modules, by name.
            optimizer_dict: The optimizers, by name.
            scheduler_dict: The schedulers, by name.
            grad_scaler: The loss scaler.
            callbacks: The callbacks, as one object with a `state_dict`.
            path: The file to write. The default is `<save_dir>/<iteration>.h5`.
            iteration: The number that `load` returns.
        """
        iteration = operator.index(iteration)
        if iteration < 0:
            raise UsageError(f"iteration must be 0 or more, not {iteration}")
        if path is None:
            target = self._save_dir / f"{iteration:07d}.h5"
        else:
            target = local_path(path, "path")
        state = capture(_groups(model_dict, optimizer_dict, scheduler_dict, grad_scaler, callbacks))
        if target.suffix.lower() in TORCH_SUFFIXES:
            check_storable(state)
            write_pth(target, state, iteration)
        else:
            snapshot = Snapshotter().take(state)
            target.parent.mkdir(parents=True, exist_ok=True)
            write_checkpoint(target, snapshot, {"step": iteration})
        return str(target)

    def load(
        self,
        model_dict: Named,
        optimizer_dict: Mapping[str, Any] | None = None,
        scheduler_dict: Mapping[str, Any] | None = None,
        grad_scaler: Any = None,
        callbacks: Any = None,
        path: StrPath | None = None,
        device: torch.device | str | int | None = None,
        strict: bool = True,
    ) -> int:
        """Load the groups that are given, and return the checkpoint's iteration.

        `model_dict`, `optimizer_dict`, `scheduler_dict`, `grad_scaler` and `callbacks` are as in `save`.

        Args:
            path: The checkpoint. The default is the newest in `save_dir`. If there is none, it loads nothing and
                returns 0.
            device: Where FastGen holds the file while it loads. Here that is always the host, and every object stays on
                its own device.
            strict: With False, it loads the modules and weights that both sides have.
        """
        objects = _groups(model_dict, optimizer_dict, scheduler_dict, grad_scaler, callbacks)
        source = self._newest() if path is None else local_path(path, "path")
        if source is None:
            return 0
        devices: dict[KeyPath, str] = {}
        saved: dict[str, Any]
        if source.suffix.lower() in TORCH_SUFFIXES:
            content = read_pth(source)
            saved = {name: content[name] for name in objects if name in content}
            for name, group in saved.items():
                if group is None:  # FastGen stores None for a group that it was not given.
                    saved[name] = {}
            if isinstance(saved.get("model"), dict):
                saved["model"] = {name: _plain_weights(one) for name, one in saved["model"].items()}
            iteration = content.get("iteration", 0)
        else:
            with ExitStack() as closing:
                stored = StoredState(source, closing)
                saved = {name: stored.load((name,)) for name in stored.keys() if name in objects}  # noqa: SIM118
                devices = stored.devices()
            iteration = read_meta(source).get("step", 0)
        for group, named in zip(GROUPS, (model_dict, optimizer_dict, scheduler_dict), strict=False):
            if isinstance(named, Mapping | nn.ModuleDict) and isinstance(saved.get(group), Mapping):
                unheld = [name for name, one in named.items() if one is None]
                saved[group] = {name: one for name, one in saved[group].items() if name not in unheld}
        if not strict:
            _narrow_to_shared(objects, saved, source)
        Placement(objects, capture(objects)).place(saved, devices, None)
        restore(objects, saved, f"checkpoint {source}")
        return int(iteration)

    def _newest(self) -> Path | None:
        if not self._save_dir.exists():
            return None
        numbered = []
        for path in self._save_dir.iterdir():
            match = _NUMBERED.fullmatch(path.name)
            if match:
                numbered.append((int(match[1]), path.stat().st_mtime_ns, path))
        interrupted = self._save_dir / _AUTORESUME
        if numbered and interrupted.is_file():
            iteration = read_pth(interrupted, mapped=True).get("iteration", 0)
            numbered.append((iteration, interrupted.stat().st_mtime_ns, interrupted))
        if numbered:
            return max(numbered)[-1]
        # Checkpoints saved under names of the user's own must not look like a fresh start.
        suffixes = (".h5", *TORCH_SUFFIXES)
        named = [path for path in self._save_dir.iterdir() if path.suffix.lower() in suffixes and path.name[0] != "."]
        return max(named, key=lambda path: path.stat().st_mtime_ns, default=None)


def _groups(model_dict: Named, *others: Any) -> dict[str, Any]:
    if not isinstance(model_dict, Mapping | nn.ModuleDict):
        raise UsageError(
            f"model_dict must map names to modules, as in {{'net': net}}, not be a {type(model_dict).__name__}"
        )
    given = zip(GROUPS, (dict(model_dict.items()), *others), strict=True)
    groups = {name: group for name, group in given if group is not None}
    for name in GROUPS[:3]:  # FastGen names what it does not hold, such as a missing discriminator, with None.
        if isinstance(groups.get(name), dict):
            groups[name] = {key: one for key, one in groups[name].items() if one is not None}
    if model_dict and not groups["model"]:
        raise UsageError("every module in model_dict is None")
    return groups


def _plain_weights(weights: Any) -> Any:
    if isinstance(weights, Mapping):
        return without_wrapper_names(weights)
    return weights


def _narrow_to_shared(objects: dict[str, Any], saved: dict[str, Any], source: Path) -> None:
    """Drop from both sides what the other lacks, and say so. A module's other weights keep their values."""
    left_out = []
    for group in GROUPS[:3]:
        if isinstance(objects.get(group), dict):
            ours = objects[group]
            theirs = saved.get(group, {})
            left_out += [f"{group}.{name}" for name in ours if name not in theirs]
            objects[group] = {name: one for name, one in ours.items() if name in theirs}
            saved[group] = {name: theirs[name] for name in objects[group]}
    if not objects["model"] and left_out:
        raise StateError(f"{source} has none of the modules, so nothing was loaded: {listed(left_out)}")
    for name, own in capture(objects["model"]).items():
        weights = saved["model"][name]
        if own and not own.keys() & weights.keys():
            raise StateError(f"{source} has none of the weights of {name!r}, so nothing was loaded")
        left_out += [f"model.{name}.{key}" for key in own if key not in weights]
        own.update({key: value for key, value in weights.items() if key in own})
        saved["model"][name] = own
    if left_out:
        logger.warning(f"{source} has nothing for {listed(left_out)}, so that was left as it is")
