"""Moves state between live objects and nested dicts."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from milepost.core.checkpoint.deferred import copied_keys
from milepost.core.checkpoint.encode import KeyPath, describe
from milepost.core.checkpoint.fit import key_misfits, misfits
from milepost.core.checkpoint.generators import generator_state, is_generator, set_generator_state
from milepost.core.checkpoint.optimizers import loading_faithfully
from milepost.core.checkpoint.shards import is_sharded
from milepost.core.checkpoint.wrappers import load_plain_state, plain_key, plain_state
from milepost.core.errors import MilepostError, StateError
from milepost.core.rng import private_rng

RESERVED = "_milepost"
_MAX_LISTED = 30


def capture(objects: Mapping[Any, Any]) -> dict[Any, Any]:
    """The state of a (nested) mapping of objects, under the same names. Its tensors are the live ones."""
    return _capture(objects, ())


def restore(objects: Mapping[Any, Any], saved: Mapping[Any, Any], source: str) -> None:
    """Load what `capture` gave. If anything visibly does not fit, one StateError lists it all and nothing changes."""
    targets = list(_objects(objects, ()))
    if RESERVED not in objects:
        saved = {name: value for name, value in saved.items() if name != RESERVED}
    problems = list(_problems(objects, saved, ()))
    if problems:
        lines = [f"{source} does not fit, so nothing was loaded:", *problems[:_MAX_LISTED]]
        if len(problems) > _MAX_LISTED:
            lines.append(f"and {len(problems) - _MAX_LISTED} more")
        raise StateError("\n  ".join(lines))
    for path, target in targets:
        try:
            load_object(target, reduce(getitem, path, saved))
        except MilepostError:
            raise
        except Exception as error:
            raise StateError(f"{describe(path)} refused its state from {source}: {error!r}") from error


def capture_object(target: Any) -> Any:
    if isinstance(target, nn.Module):
        return plain_state(target)
    if is_generator(target):
        return generator_state(target)
    if is_torchdata_loader(target) and target._iterator is None:
        return {}  # Asking would begin its epoch, and draw that epoch's seeds before their time.
    return target.state_dict()


def load_object(target: Any, saved: Any) -> None:
    if isinstance(target, nn.Module):
        load_plain_state(target, saved)
    elif is_generator(target):
        set_generator_state(target, saved)
    else:
        with loading_faithfully(target):
            target.load_state_dict(saved)
        if is_torchdata_loader(target) and saved:
            with private_rng():  # It loads when it makes its iterator, which draws a seed that the run never drew.
                target.state_dict()


def is_torchdata_loader(target: Any) -> bool:
    return isinstance(target, DataLoader) and "next_iter_state" in vars(target)


def objects_in(objects: Mapping[Any, Any]) -> Iterator[tuple[KeyPath, Any]]:
    """Each object of a (nested) mapping, with its path."""
    return _objects(objects, ())


def parameter_paths(objects: Mapping[Any, Any]) -> list[KeyPath]:
    """Where the modules' floating parameters are in what `capture` gives."""
    paths = []
    for path, target in _objects(objects, ()):
        if isinstance(target, nn.Module):
            named = target.named_parameters(remove_duplicate=False)
            floating = {plain_key(target, key) for key, p in named if p.is_floating_point() or p.is_complex()}
            paths += [
                (*path, key) for key, value in plain_state(target).items() if key in floating and value is not None
            ]
    return paths


def frozen_paths(objects: Mapping[Any, Any]) -> set[KeyPath]:
    """Where the modules' parameters that take no gradient would be in what `capture` gives."""
    paths = set()
    for path, target in _objects(objects, ()):
        if isinstance(target, nn.Module):
            paths |= {(*path, plain_key(target, key)) for key, p in target.named_parameters() if not p.requires_grad}
    return paths


def sharded_places(objects: Mapping[Any, Any]) -> dict[KeyPath, torch.Tensor]:
    """The DTensors in what `capture` gives, and each sharded parameter at the place of its optimizer's state."""
    places: dict[KeyPath, torch.Tensor] = {}
    if "torch.distributed.tensor" not in sys.modules:
        return places
    for path, target in _objects(objects, ()):
        if isinstance(target, torch.optim.Optimizer):  # It has no state before its first step.
            tensors = [tensor for group in target.param_groups for tensor in group["params"]]
            places.update({(*path, "state", index): one for index, one in enumerate(tensors) if is_sharded(one)})
        else:
            places.update(_sharded_in(_capture(target, path), path))
    return places


def copied_paths(objects: Mapping[Any, Any]) -> set[KeyPath]:
    """Where `restore` only copies from the saved tensors, so that they need not be in memory."""
    paths: set[KeyPath] = set()
    for path, target in _objects(objects, ()):
        if isinstance(target, nn.Module):
            paths.update((*path, plain_key(target, key)) for key in copied_keys(target))
        elif getattr(type(target), "_only_copies_state", False):
            paths.update((*path, key) for key in target.state_dict())
    return paths


def entries_of(container: Any) -> Iterable[tuple[Any, Any]]:
    """The items of a mapping with their keys, or those of a sequence with their positions."""
    if isinstance(container, Mapping):
        return container.items()
    return enumerate(container)


def _sharded_in(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, torch.Tensor]]:
    if is_sharded(value):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in entries_of(value):
            yield from _sharded_in(item, (*path, key))


def _is_group(target: Any, path: KeyPath) -> bool:
    """True for a mapping of further objects, False for an object with state."""
    if is_generator(target):
        return False
    if all(callable(getattr(target, method, None)) for method in ("state_dict", "load_state_dict")):
        return False
    if isinstance(target, Mapping):
        return True
    raise StateError(
        f"{describe(path)} is a {type(target).__name__}, which cannot be restored in place. "
        "Pass an object with state_dict() and load_state_dict(), or a generator; or keep it in a milepost.Values."
    )


def _objects(target: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if _is_group(target, path):
        for name, item in target.items():
            yield from _objects(item, (*path, name))
    else:
        yield path, target


def _capture(target: Any, path: KeyPath) -> Any:
    if _is_group(target, path):
        return {name: _capture(item, (*path, name)) for name, item in target.items()}
    return capture_object(target)


def _problems(target: Any, saved: Any, path: KeyPath) -> Iterator[str]:
    if not _is_group(target, path):
        yield from (f"{describe(path)}: {problem}" for problem in misfits(target, saved))
    elif not isinstance(saved, Mapping):
        yield f"{describe(path)}: the checkpoint has a {type(saved).__name__} here, not a mapping"
    else:
        yield from (f"{describe(path)}: {problem}" for problem in key_misfits(target, saved))
        for name, item in target.items():
            if name in saved:
                yield from _problems(item, saved[name], (*path, name))
