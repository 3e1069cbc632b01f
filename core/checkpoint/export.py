"""Converts a checkpoint into the files that other tools read."""

import tempfile
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import safetensors.torch
import torch

from milepost.core.checkpoint.decode import load_checkpoint
from milepost.core.checkpoint.snapshot import Copy, Snapshotter
from milepost.core.checkpoint.state import RESERVED
from milepost.core.checkpoint.weights import TORCH_SUFFIXES, module_paths, read_weights
from milepost.core.checkpoint.write import write_checkpoint
from milepost.core.errors import NotFoundError, StateError, UsageError, suggest
from milepost.core.notices import logger
from milepost.core.store.checkpoints.checkpoint_file import read_meta
from milepost.core.store.files import StrPath, replacing, writing
from milepost.core.store.history.packing import PackedArray, pack_branch
from milepost.core.store.plain_data.redaction import redact_data
from milepost.core.store.references import history_of

GROUPS = ("model", "optimizer", "scheduler", "grad_scaler", "callbacks")


def export_checkpoint(src: StrPath, out: StrPath, module: str | None = None) -> None:
    """Write `src` to `out` atomically, in the format that the suffix names. `module` keeps that module only."""
    out = Path(out)
    suffix = out.suffix.lower()
    if suffix not in (*TORCH_SUFFIXES, ".safetensors", ".h5"):
        raise UsageError(f"cannot export to {out}: the name must end in .pth, .safetensors or .h5. A folder needs --as")
    if suffix == ".h5" and module is not None:
        raise UsageError("an .h5 export holds the whole state; export one module to .safetensors or .pth")
    if suffix == ".safetensors":
        _write_safetensors(out, read_weights(src, module))
    elif suffix == ".h5":
        _write_packed(Path(src), out)
    else:
        write_pth(out, _fastgen_groups(src, module), read_meta(src).get("step", 0))


def _write_packed(src: Path, out: Path) -> None:
    """A checkpoint that also carries the branch that led to it (docs/reference/formats.md)."""
    # It is one file, so its readers must not look for other ranks'.
    meta = {key: value for key, value in read_meta(src).items() if key not in ("rank", "world_size")}
    if "config" in meta:
        meta["config"] = redact_data(meta["config"])  # Format 1 let more secrets through.
    if out.exists() and out.samefile(src):
        raise UsageError(f"cannot export {src} onto itself: choose another name")
    snapshot = Snapshotter().take(load_checkpoint(src))
    history = history_of(src)
    out.parent.mkdir(parents=True, exist_ok=True)
    if history is None:
        logger.warning(f"{src} lies in no run folder, so the export has its state but no curves, and cannot be forked")
        return write_checkpoint(out, snapshot, meta)
    with writing(out), tempfile.TemporaryFile(dir=out.parent) as spool:  # The system's folder may be in memory.
        arrays = pack_branch(*history, first=len(snapshot.copies), spool=spool)
        write_checkpoint(out, replace(snapshot, copies=[*snapshot.copies, *map(_beside_state, arrays)]), meta)


def _beside_state(array: PackedArray) -> Copy:
    value, places = array
    record = {"name": "/".join(("", *places[0])), "dtype": value.dtype.str, "shape": value.shape, "strides": None}
    return Copy(np.ravel(value).view(np.uint8), value.dtype, record, [*places], in_state=False)


def write_pth(path: Path, groups: Mapping[str, Any], iteration: int) -> None:
    """Write FastGen's layout atomically, in types that `weights_only=True` loads."""
    content = _portable({**{name: groups.get(name, {}) for name in GROUPS}, "iteration": iteration})
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary, open(temporary, "xb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch hides a failed write behind its own failure to finish the archive.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def _fastgen_groups(src: StrPath, module: str | None) -> dict[str, Any]:
    places = module_paths(src)
    if module is not None:
        if module not in places:
            raise NotFoundError(f"{src} has no module {module!r}.{suggest(module, map(str, places))}")
        return {"model": {module: load_checkpoint(src, only=places[module])}}
    state = load_checkpoint(src)
    state.pop(RESERVED, None)
    groups: dict[str, Any] = {name: {} for name in GROUPS}
    if any(len(place) == 2 for place in places.values()):  # Already grouped, as the trainer's state is.
        groups.update({name: state[name] for name in GROUPS if name in state})
        if _group_of(groups["optimizer"]) == "optimizer":
            groups["optimizer"] = {"optimizer": groups["optimizer"]}
        return groups
    for name, value in state.items():
        group = "model" if name in places else _group_of(value)
        if group != "grad_scaler":
            groups[group][name] = value
        elif not groups[group]:
            groups[group] = value
        else:  # The layout has a place for only one scaler.
            groups["callbacks"][name] = value
    return groups


def _group_of(value: Any) -> str:
    """Where FastGen's layout keeps a state dict of an own loop, judging by its keys."""
    marks = {"param_groups": "optimizer", "last_epoch": "scheduler", "_growth_tracker": "grad_scaler"}
    return next((group for key, group in marks.items() if isinstance(value, Mapping) and key in value), "callbacks")


def _portable(value: Any) -> Any:
    """`value` in the few types that torch's restricted unpickler accepts."""
    if isinstance(value, np.ndarray):
        try:
            return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
        except TypeError:
            if value.ndim == 0:
                return _portable(value[()])
            return _portable(list(value))
    if isinstance(value, np.generic):
        if isinstance(value, np.datetime64 | np.timedelta64):
            return str(value)
        if isinstance(value, np.void) and value.dtype.names:
            return tuple(_portable(value[name]) for name in value.dtype.names)
        if isinstance(value, np.complexfloating):  # item() leaves a long double as it is, here and below.
            return complex(value)
        if isinstance(value, np.inexact):
            return float(value)
        return _portable(value.item())
    if isinstance(value, dict):
        mapping: Any = {_portable(key): _portable(item) for key, item in value.items()}
        if type(value) in (OrderedDict, Counter):
            mapping = type(value)(mapping)
        if isinstance(mapping, OrderedDict) and hasattr(value, "_metadata"):
            vars(mapping)["_metadata"] = _portable(value._metadata)
        return mapping
    if type(value) in (list, deque):
        return [_portable(item) for item in value]
    if type(value) in (tuple, frozenset):  # A frozenset may be a key, so it has to stay hashable.
        return tuple(_portable(item) for item in value)
    if type(value) is set:
        return {_portable(item) for item in value}
    if type(value) is bytes and not value:  # Pickled as a call of `bytes`, which is not allowed.
        return ""
    if type(value) is int and value.bit_length() >= 2040:  # Pickled with an opcode that is not allowed.
        return hex(value)
    if isinstance(value, PurePath):
        return str(value)
    return value


def _write_safetensors(path: Path, weights: Mapping[str, Any]) -> None:
    tensors = {}
    seen = set()
    for key, value in weights.items():
        if not isinstance(value, torch.Tensor) or value.is_quantized:
            raise StateError(f"safetensors holds only ordinary tensors, and {key!r} is not one. Export to .pth.")
        tensor = value.detach().to_dense().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        if storage in seen:  # safetensors refuses shared memory.
            tensor = tensor.clone()
        tensors[key] = tensor
        seen.add(storage)
    try:
        data = safetensors.torch.save(tensors, metadata={"format": "pt"})
    except (KeyError, ValueError, safetensors.SafetensorError) as error:
        raise StateError(f"safetensors cannot hold these weights ({error}). Export to .pth.") from error
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary:
        temporary.write_bytes(data)
