"""Passes before training that leave no trace in the model, such as the one that makes its lazy layers."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from milepost.core.checkpoint.extras import accumulated, restore_accumulated
from milepost.core.errors import UsageError, listed
from milepost.core.rng import derive_seed, private_rng
from milepost.core.training.devices import to_device
from milepost.core.training.method import Method
from milepost.core.training.metrics.metric_objects import find_metric_objects

_LAZY_STREAM = 4


class _AllAreMade(BaseException):
    """Leaves the pass, since the less of a step is run, the less it can change."""


def lazy_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Those that have yet to make a tensor, by name."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if any(map(is_lazy, chain(layer.parameters(recurse=False), layer.buffers(recurse=False))))
    }


def make_lazy_layers(model: nn.Module, forward: Callable[[], object]) -> None:
    """Run `forward` up to the last lazy layer, so that optimizers, EMAs, ranks and checkpoints find them whole."""
    with ExitStack() as stack:
        keep_buffers = stack.enter_context(traceless(model, {}))

        def after_making(layer: nn.Module, inputs: Any) -> None:
            keep_buffers(layer)
            if not lazy_layers(model):
                raise _AllAreMade

        for layer in lazy_layers(model).values():
            stack.enter_context(layer.register_forward_pre_hook(after_making))  # It follows the layer's own hook.
        # The step may need what set-up has yet to add, such as an EMA. A fault of its own comes again in step 1.
        with suppress(_AllAreMade, Exception):
            forward()


def make_lazy_layers_of_method(model: Method, step: Callable[[Any], object], batch: Any, seed: int) -> None:
    log = model._metric_log
    model._metric_log = None
    try:
        with private_rng(derive_seed(seed, 0, _LAZY_STREAM)):
            make_lazy_layers(model, lambda: step(to_device(batch, model.device)))
    finally:
        model._metric_log = log


def require_made(model: Method, averages: Collection[str], needed_by: str) -> None:
    """The `averages` are left out, since they are made as copies of the net."""
    names = [name for name in lazy_layers(model) if name.partition(".")[0] not in averages]
    if names:
        raise UsageError(
            f"the lazy layers {listed(names, 4)} are not reached by a first step, and {needed_by} needs their "
            "shapes at set-up. Call them once in the method's __init__"
        )


@contextmanager
def traceless(model: nn.Module, callbacks: Mapping[str, Any]) -> Iterator[Callable[[nn.Module], None]]:
    """Afterwards the buffers and all metric objects are as before. Yields what keeps a layer's new buffers too."""
    kept: dict[tuple[nn.Module, str], tuple[Tensor | None, Tensor | None]] = {}

    def keep_buffers(layer: nn.Module) -> None:
        for name, buffer in layer._buffers.items():
            if (layer, name) in kept:
                continue
            if buffer is None:
                kept[layer, name] = (None, None)
            elif not is_lazy(buffer):
                kept[layer, name] = (buffer, buffer.detach().clone())

    for layer in model.modules():
        keep_buffers(layer)
    metrics = [(metric, accumulated(metric)) for metric in find_metric_objects(model, callbacks).values()]
    try:
        yield keep_buffers
    finally:
        for metric, saved in metrics:
            restore_accumulated(metric, saved)
        for (layer, name), (buffer, values) in kept.items():
            layer._buffers[name] = buffer
            if buffer is None or values is None:
                continue
            if buffer.shape != values.shape:  # A quantiser resizes its ranges at their first use.
                buffer.data = values
            elif buffer.layout is torch.strided and not torch.equal(buffer, values):  # A constant may be read-only.
                buffer.data.copy_(values)
