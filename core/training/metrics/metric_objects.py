"""torchmetrics objects as logged values. torchmetrics is never imported here: whoever has such an object has it."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from operator import methodcaller
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from milepost.core.errors import UsageError


def _is_a(value: Any, class_name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("torchmetrics"), class_name, ()))


def is_metric_object(value: Any) -> bool:
    return _is_a(value, "Metric")


def named_values(values: Any) -> Iterable[tuple[str, Any]]:
    """The entries of a mapping, or the members of a `MetricCollection` without a copy of their state."""
    if _is_a(values, "MetricCollection"):
        return values.items(copy_state=False)
    if not hasattr(values, "items"):
        raise UsageError(f"log_dict takes a dict of names and values, not a {type(values).__name__}")
    return values.items()


def batch_value(name: str, metric: Any) -> Any:
    """What the object returned when it was last called."""
    if metric._forward_cache is None:
        raise UsageError(f"cannot log {name!r} on_step: call the metric on the batch first; `update` gives no value")
    return metric._forward_cache


def with_parts(metrics: Iterable[Any]) -> list[Any]:
    """The objects and those that they wrap or are composed of, each once."""
    return list({id(part): part for one in metrics for part in one.modules() if is_metric_object(part)}.values())


def find_metric_objects(model: nn.Module, callbacks: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the method or a callback holds, by their path."""

    def candidates() -> Iterator[tuple[str, Any]]:
        yield from model.named_modules(prefix="model")
        for name, callback in callbacks.items():
            for attribute, value in vars(callback).items():
                if isinstance(value, nn.Module) and value is not model:
                    yield from value.named_modules(prefix=f"callbacks.{name}.{attribute}")

    return {path: one for path, one in candidates() if is_metric_object(one)} if "torchmetrics" in sys.modules else {}


def accumulated(metric: Any) -> dict[str, Any]:
    """A copy of what the object has seen, which its own `state_dict` leaves out."""
    state = tree_map_only(Tensor, lambda one: one.detach().clone(), metric.metric_state)
    return {"updates": metric.update_count, "state": state}


def restore_accumulated(metric: Any, saved: Mapping[str, Any]) -> None:
    # Not through `reset`, with which a wrapper would also empty the objects inside it.
    metric._update_count, metric._computed, metric._forward_cache = saved["updates"], None, None
    for key, value in saved["state"].items():
        device = "cpu" if metric.compute_on_cpu and isinstance(value, list) else metric.device
        setattr(metric, key, tree_map_only(Tensor, methodcaller("to", device, copy=True), value))
