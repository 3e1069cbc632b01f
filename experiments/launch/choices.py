"""Keys that stand in for each other, so that a later layer which sets one takes back the other."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

from milepost.core.store.plain_data.plain import to_plain
from milepost.core.training.config import OPTIMIZER_SETTINGS, MethodConfig, OptimizerConfig
from milepost.core.training.targets import TARGET, spelling
from milepost.experiments.launch.config_layers import Layer, group_at, merge, stack

_LENGTHS = ("max_iter", "max_epochs")


def with_choices(
    values: dict[str, Any],
    model: type[MethodConfig],
    base: Mapping[str, Any],
    layers: Sequence[Layer],
    *,
    is_stored: bool,
) -> dict[str, Any]:
    """`values` are the `layers` merged over `base`, which is a stored config or else the script's defaults."""
    values = _with_length(values, layers)
    for name, field in model.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        kind = next((one for one in kinds if isinstance(one, type) and issubclass(one, OptimizerConfig)), None)
        if kind is None or not group_at(values, "model", name):
            continue
        given: dict[str, Any] = {}
        for layer in layers:
            given = _optimizer(kind, given, group_at(layer.values, "model", name), is_stored=False)
        group = _optimizer(kind, group_at(base, "model", name), given, is_stored=is_stored)
        values = {**values, "model": {**values["model"], name: group}}
    return values


def _with_length(values: dict[str, Any], layers: Sequence[Layer]) -> dict[str, Any]:
    """Setting `max_iter` or `max_epochs` clears the other one, if a named config, the script or a stored run set it."""
    for is_preset in (False, True):
        given = group_at(stack([layer for layer in layers if layer.is_preset == is_preset]), "trainer")
        if isinstance(values.get("trainer"), dict) and any(given.get(key) is not None for key in _LENGTHS):
            return merge(values, {"trainer": {key: None for key in _LENGTHS if key not in given}})
    return values


def _optimizer(
    kind: type[OptimizerConfig], old: dict[str, Any], new: dict[str, Any], *, is_stored: bool
) -> dict[str, Any]:
    """Another optimizer keeps the schedule and those of our settings that were set, but no other class's arguments."""
    was = old.get(TARGET)
    if TARGET in new or "type" in new:
        target = new.get(TARGET)
    else:
        target = was
    if spelling(target) == spelling(was):
        return merge(old, new)
    kept = {key: value for key, value in old.items() if key in kind.model_fields and key != "type"}
    if is_stored and was is None:  # A built-in type is stored with all its defaults, which nobody has set.
        defaults = to_plain(OptimizerConfig(), "the config")
        unset = [key for key in OPTIMIZER_SETTINGS if key != "lr" and kept.get(key) == defaults[key]]
        kept = {key: value for key, value in kept.items() if key not in unset}
    return merge(kept, new)
