"""Stored weights in a live model: as its warm start, or for as long as an evaluation takes."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from milepost.core.checkpoint.decode import checkpoint_keys, load_checkpoint, load_share
from milepost.core.checkpoint.scattered import Scattered, scatter
from milepost.core.checkpoint.shards import is_sharded, spread_like
from milepost.core.checkpoint.state import capture, restore, sharded_places
from milepost.core.checkpoint.weights import is_ours, read_weights
from milepost.core.checkpoint.wrappers import plain_state
from milepost.core.errors import UsageError
from milepost.core.notices import logger
from milepost.core.run.attempt import Attempt
from milepost.core.store.files import StrPath
from milepost.core.store.folder import RunFolder
from milepost.core.store.references import BEST, find_checkpoint, select_checkpoint
from milepost.core.training.method import Method
from milepost.core.training.state import MethodState


def warm_start(model: Method, root: Path, reference: str) -> None:
    path = find_checkpoint(root, reference)
    restore({"net": model.net}, {"net": model._fitted_to_net(_weights_for(model.net, path))}, str(path))


def _weights_for(net: nn.Module, path: Path) -> dict[str, Tensor]:
    """Where a rank has only a share of the net, it keeps only that share of the file."""
    own = plain_state(net)
    if not any(is_sharded(one) or isinstance(one, Scattered) for one in own.values()):
        return read_weights(path)

    def share(key: str, tensor: Tensor) -> Tensor:
        like: Any = own.get(key)
        if is_sharded(like) and like.shape == tensor.shape:
            return spread_like(like, tensor)
        if isinstance(like, Scattered):
            return scatter(tensor, like.memory.ranks)
        return tensor

    return read_weights(path, keep=share)


@contextmanager
def weights_kept(model: Method) -> Iterator[None]:
    """Afterwards the tensors that the model had have their values again, whatever it has gained."""
    tensors = {key: one for key, one in model.state_dict().items() if isinstance(one, Tensor)}
    before = {key: one.clone() for key, one in tensors.items() if not nn.parameter.is_lazy(one)}
    yield
    for key, one in model.state_dict().items():
        if key in before:
            one.copy_(before[key])


@contextmanager
def weights_from(path: Path | None, model: Method) -> Iterator[None]:
    """Load the whole model from a trainer's checkpoint, or its net from any other file. Afterwards it is as it was."""
    if path is None:
        yield
        return
    objects: dict[str, Any]
    if is_ours(path) and path.exists() and {"model", "method"} <= set(checkpoint_keys(path)):
        # The model may have gained modules without state, such as metric objects, and may lack the run's EMAs.
        modules = {name: module for name, module in model.model_dict.items() if module.state_dict()}
        places = sharded_places({"model": modules})
        names = [name for name in checkpoint_keys(path, ("model",)) if name in modules]
        weights = {name: load_share(path, places, only=("model", name)) for name in names}
        objects = {"model": modules, "method": MethodState(model)}
        saved = {"model": weights, "method": load_checkpoint(path, only=("method",))}
    else:
        objects = {"net": model.net}
        saved = {"net": _weights_for(model.net, path)}
    before = copy.deepcopy(capture(objects))
    try:
        restore(objects, saved, str(path))
        yield
    finally:
        restore(objects, before, "the model's own state")


def find_weights(reference: StrPath | None, root: Path, name: str | None, attempt: Attempt | None) -> Path | None:
    """The checkpoint that `validate` or `test` was given. "best" is that of the trainer's own run."""
    if reference is None:
        return None
    if reference != BEST:
        return find_checkpoint(root, os.fspath(reference))
    if attempt is not None and attempt.view is not None:
        return select_checkpoint(RunFolder(attempt.view.folder.path), BEST).path
    if attempt is not None and attempt.loop.step:
        logger.info("this run records nothing, so it has no best checkpoint; the last weights are used")
        return None
    if name is None:
        raise UsageError('checkpoint="best" needs a run: train first, or write "RUN@best"')
    return find_checkpoint(root, f"{name}@{BEST}")
