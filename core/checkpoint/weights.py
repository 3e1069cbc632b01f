"""Reads one module's weights from our checkpoints, FastGen's, bare state dicts and safetensors files."""

import glob
import hashlib
import pickle
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import xxhash

from milepost.core.checkpoint.decode import StoredState, checkpoint_keys, load_checkpoint
from milepost.core.checkpoint.deferred import Deferred
from milepost.core.checkpoint.stand_ins import load_as_data
from milepost.core.checkpoint.state import RESERVED
from milepost.core.checkpoint.wrappers import without_wrapper_names
from milepost.core.errors import DamageError, NotFoundError, StateError, UsageError, suggest
from milepost.core.store.checkpoints.checkpoint_file import is_checkpoint_path, open_checkpoint
from milepost.core.store.files import StrPath

TORCH_SUFFIXES = (".pth", ".pt")
# Where a checkpoint of Lightning's has the model's weights as a callback has averaged them. Otherwise it is empty.
WITH_AVERAGE = "with_average"

# From a tensor's name and values to the part of it that this rank holds on to.
Keep = Callable[[str, torch.Tensor], torch.Tensor]


def is_ours(path: Path) -> bool:
    return path.suffix.lower() in (".h5", ".hdf5")


def read_weights(path: StrPath, module: str | None = "net", keep: Keep | None = None) -> dict[str, torch.Tensor]:
    """A module's state dict. "net" also finds a file's only module; None takes "ema", else "net", else the only one.

    With `keep`, the tensors are read one at a time, and the result has what it makes of each.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        _require(path)
        try:
            return kept(safetensors.torch.load_file(path), keep)  # It maps the file.
        except safetensors.SafetensorError as error:
            raise DamageError(f"{path} is damaged or is not a safetensors file: {error}") from error
    if suffix in TORCH_SUFFIXES:
        content = read_pth(path, mapped=keep is not None)
        if not _is_weights(content):
            holder: Mapping[Any, Any] = content
            nested = content.get("model")
            if isinstance(nested, Mapping) and not _is_weights(nested):  # FastGen's layout.
                holder = nested
            modules = {name: value for name, value in holder.items() if _is_weights(value)}
            content = modules[_choose(list(modules), module, path)]
        return kept(without_wrapper_names(content), keep)
    if not is_ours(path):
        _require(path)
        raise UsageError(f"cannot read weights from {path}: the name must end in .h5, .pth, .pt or .safetensors")
    places = module_paths(path)
    place = places[_choose(list(places), module, path)]
    if keep is None:
        return load_checkpoint(path, only=place)

    def read_and_keep(key: str, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, Deferred):
            tensor = tensor.clone()
        return keep(key, tensor)

    with ExitStack() as closing:
        stored = StoredState(path, closing)
        unread = stored.load(place, deferred={(*place, key) for key in stored.keys(place)})
        return kept(unread, read_and_keep)


def kept(weights: dict[str, Any], keep: Keep | None) -> dict[str, Any]:
    """Replace each tensor by what `keep` makes of it."""
    if keep is not None:
        for key, value in weights.items():
            if isinstance(value, torch.Tensor):
                weights[key] = keep(key, value)
    return weights


def read_pth(path: Path, *, mapped: bool = False) -> dict[Any, Any]:
    """A torch.save file's dict, on the CPU, without running anything that it names.

    If `mapped`, its tensors stay in the file, unless that is in the format from before torch 1.6.
    """
    _require(path)
    with open(path, "rb") as file:
        mapped = mapped and zipfile.is_zipfile(path)
        try:
            source = path if mapped else file
            content = load_as_data(source, mapped=mapped)
        except pickle.UnpicklingError as error:
            raise DamageError(
                f"{path} is damaged, or holds objects that only unrestricted unpickling could load"
            ) from error
        except Exception as error:  # torch.load fails on foreign bytes in many ways.
            raise DamageError(f"{path} is damaged or is not a PyTorch file: {error!r:.200}") from error
    if not isinstance(content, dict):
        raise StateError(f"{path} holds a {type(content).__name__}, not a dict")
    if "model" not in content and {"scheduler", "iteration"} <= content.keys() and _has_shards(path, content):
        raise UsageError(
            f"{path} only marks a sharded checkpoint of FastGen's, whose folders take unrestricted unpickling. "
            "If you trust it, make a file of one module's weights: python -m torch.distributed.checkpoint.format_utils "
            f"dcp_to_torch {path.with_suffix('.net_model')} net.pth"
        )
    return content


def _has_shards(path: Path, content: Mapping[Any, Any]) -> bool:
    return "dcp_manifest" in content or any(path.parent.glob(f"{glob.escape(path.stem)}.*_model"))


def file_digest(path: Path) -> str:
    """It reads the file in pieces."""
    hasher: Any = xxhash.xxh3_128
    with open(path, "rb") as file:
        return hashlib.file_digest(file, hasher).hexdigest()


def module_paths(path: StrPath) -> dict[Any, tuple[Any, ...]]:
    """The name and key path of each module in one of our checkpoints, found without reading an array."""
    names = checkpoint_keys(path)
    with open_checkpoint(path) as file:
        modules = dict(zip(names, (_is_module_node(item) for _, _, item in file.trees["state"][1]), strict=True))
    places = {}
    for name, is_module in modules.items():
        if is_module and name != RESERVED:
            places[name] = (name,)
        elif name == "model":
            inner = checkpoint_keys(path, (name,))
            if inner:
                return {key: (name, key) for key in inner}
    return places


def _is_module_node(node: Any) -> bool:
    if not isinstance(node, list) or node[0] not in ("dict", "OrderedDict"):
        return False
    has_module_metadata = len(node) > 2
    tensors = [isinstance(item, list) and item[0] in ("Tensor", "Parameter") for _, _, item in node[1]]
    return has_module_metadata or (bool(tensors) and all(tensors))


def _is_weights(value: Any) -> bool:
    if not isinstance(value, Mapping) or not value:
        return False
    return hasattr(value, "_metadata") or all(isinstance(item, torch.Tensor) for item in value.values())


def _choose(names: Sequence[Any], module: str | None, path: Path) -> Any:
    wanted = ("ema", "net") if module is None else (module,)
    for name in wanted:
        if name in names:
            return name
    if WITH_AVERAGE in names and module in (None, "net"):
        return WITH_AVERAGE
    if len(names) == 1 and module in (None, "net"):
        return names[0]
    if not names:
        raise NotFoundError(f"{path} holds no module's weights")
    if module is None:
        raise UsageError(f"{path} holds several modules; name one of {', '.join(map(repr, names))}")
    raise NotFoundError(f"{path} has no module {module!r}.{suggest(module, map(str, names))}")


def _require(path: Path) -> None:
    if not is_checkpoint_path(path):
        raise NotFoundError(f"there is no checkpoint file at {path}")
