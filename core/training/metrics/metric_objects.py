"""torchmetrics objects as logged values. torchmetrics is never imported here: whoever has such an object has it."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from milepost.core.checkpoint.extras import is_torchmetrics
from milepost.core.errors import UsageError
from milepost.core.run.recording.nesting import flat_metrics


def named_values(values: Any) -> Iterable[tuple[str, Any]]:
    """The entries of nested mappings, or the members of a `MetricCollection` without a copy of their state."""
    if is_torchmetrics(values, "MetricCollection"):
        return values.items(copy_state=False)
    if not hasattr(values, "items"):
        raise UsageError(f"log_dict takes a dict of names and values, not a {type(values).__name__}")
    return flat_metrics(values).items()


def batch_value(name: str, metric: Any) -> Any:
    """What the object returned when it was last called."""
    if metric._forward_cache is None:
        raise UsageError(f"cannot log {name!r} on_step: call the metric on the batch first; `update` gives no value")
    return metric._forward_cache


def with_parts(metrics: Iterable[Any]) -> list[Any]:
    """The objects and those that they wrap or are composed of, each once."""
    return list({id(part): part for one in metrics for part in one.modules() if is_torchmetrics(part)}.values())


def find_metric_objects(model: nn.Module, callbacks: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the method or a callback holds, by their path."""
    if "torchmetrics" not in sys.modules:
        return {}

    def candidates() -> Iterator[tuple[str, Any]]:
        yield from model.named_modules(prefix="model")
        for name, callback in callbacks.items():
            for attribute, value in vars(callback).items():
                if isinstance(value, nn.Module) and value is not model:
                    yield from value.named_modules(prefix=f"callbacks.{name}.{attribute}")

    return {path: one for path, one in candidates() if is_torchmetrics(one)}
