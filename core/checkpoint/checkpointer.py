"""FastGen's Checkpointer interface, for saving and loading without a run."""

import operator
import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn

from milepost.core.checkpoint.decode import StoredState
from milepost.core.checkpoint.encode import KeyPath, check_storable
from milepost.core.checkpoint.export import GROUPS, write_pth
from milepost.core.checkpoint.placement import Placement
from milepost.core.checkpoint.snapshot import Snapshotter
from milepost.core.checkpoint.state import capture, restore
from milepost.core.checkpoint.weights import TORCH_SUFFIXES, read_pth
from milepost.core.checkpoint.write import write_checkpoint
from milepost.core.errors import UsageError
from milepost.core.store.checkpoints.checkpoint_file import read_meta
from milepost.core.store.files import StrPath, local_path

_NUMBERED = re.compile(r"([0-9]+)\.(h5|pth|pt)", re.IGNORECASE)

Named = Mapping[str, Any] | nn.ModuleDict


class Checkpointer:
    """Saves and loads modules, optimizers, schedulers, a loss scaler and callbacks under `config.save_dir`."""

    def __init__(self, config: Any) -> None:
        self.config = config
        save_dir = config.get("save_dir") if isinstance(config, Mapping) else getattr(config, "save_dir", None)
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
        """Write a checkpoint durably and return its path: `path`, or `<save_dir>/<iteration>.h5`."""
        iteration = operator.index(iteration)
        if iteration < 0:
            raise UsageError(f"iteration must be 0 or more, not {iteration}")
        target = local_path(path, "path") if path is not None else self._save_dir / f"{iteration:07d}.h5"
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
    ) -> int:
        """Strictly load the groups given, from `path` or the newest checkpoint, and return its iteration.

        Returns 0 without loading only when there is no `path` and `save_dir` holds no checkpoint.
        """
        objects = _groups(model_dict, optimizer_dict, scheduler_dict, grad_scaler, callbacks)
        source = local_path(path, "path") if path is not None else self._newest()
        if source is None:
            return 0
        devices: dict[KeyPath, str] = {}
        if source.suffix.lower() in TORCH_SUFFIXES:
            content = read_pth(source)
            saved = {name: content[name] for name in objects if name in content}
            iteration = content.get("iteration", 0)
        else:
            with ExitStack() as closing:
                stored = StoredState(source, closing)
                saved = {name: stored.load((name,)) for name in stored.keys() if name in objects}  # noqa: SIM118
                devices = stored.devices()
            iteration = read_meta(source).get("step", 0)
        Placement(objects, capture(objects)).place(saved, devices, None)
        restore(objects, saved, f"checkpoint {source}")
        return int(iteration)

    def _newest(self) -> Path | None:
        if not self._save_dir.exists():
            return None
        numbered = [
            (int(match[1]), path.stat().st_mtime_ns, path)
            for path in self._save_dir.iterdir()
            if (match := _NUMBERED.fullmatch(path.name))
        ]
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
    return {name: group for name, group in given if group is not None}
