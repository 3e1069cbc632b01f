"""Laying named configs, files and command-line values over each other, and checking the result."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import create_model

from milepost.core.errors import UsageError, suggest
from milepost.core.networks.config import ImageConfig
from milepost.core.notices import logger
from milepost.core.store.plain_data.plain import flatten
from milepost.core.training.config import LABEL_KEYS, Config, MethodConfig, OptimizerConfig
from milepost.core.training.config_checks import validated
from milepost.core.training.hooks.callback_specs import parse_spec
from milepost.core.training.optimization.optimizers import parse_optimizer
from milepost.core.training.targets import TARGET, class_name, spelling
from milepost.experiments.launch.config_files import REQUESTS, is_config_file, nested, parse_value


class Layer(NamedTuple):
    source: str
    values: dict[str, Any]
    is_preset: bool = False  # A named config, as opposed to what the user wrote.


def parse_arguments(words: Iterable[str]) -> tuple[dict[str, Any], list[str]]:
    """The assignments among the words after `with`, and the rest. Of two assignments to a key, the later counts."""
    values: dict[str, Any] = {}
    names = []
    for word in filter(None, words):
        key, equals, text = (part.strip() for part in word.partition("="))
        if not equals or (is_config_file(word) and os.path.isfile(word)):  # Sweeps write files such as lr=0.1.yaml.
            names.append(word)
            continue
        if not key:
            raise UsageError("an = has no key before it. Write KEY=VALUE without spaces.")
        values = merge(values, nested({key: parse_value(text, key)}, "the command line"))
    return values, names


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = copy.deepcopy(dict(base))
    for key, value in over.items():
        old = merged.get(key)
        if isinstance(old, dict) and isinstance(value, dict):
            merged[key] = merge(_still_meant(key, old, value), value)
        else:
            merged[key] = copy.deepcopy(value)
    return merged


def _still_meant(key: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> Mapping[str, Any]:
    """What stays of a group under a later layer. The arguments of one class mean nothing to another."""
    if old.get(TARGET) is None or TARGET not in new or spelling(old[TARGET]) == spelling(new[TARGET]):
        return old
    if key != "net":
        return {}
    if class_name(old[TARGET]) == class_name(new[TARGET]):  # The network has moved to another file.
        return old
    return {name: value for name, value in old.items() if name in ImageConfig.model_fields}


def stack(layers: Sequence[Layer]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for layer in layers:
        values = merge(values, layer.values)
    return values


def user_values(layers: Sequence[Layer]) -> dict[str, Any]:
    """What the user wrote in files and on the command line, without the named configs."""
    return stack([layer for layer in layers if not layer.is_preset])


def group_at(values: Any, *path: str) -> dict[str, Any]:
    """The group under these keys in values that are not checked yet. It is empty if there is none."""
    for key in path:
        if not isinstance(values, Mapping):
            return {}
        values = values.get(key)
    return values if isinstance(values, dict) else {}


def check_removals(layers: Sequence[Layer], defaults: Mapping[str, Any], stored: Mapping[str, Any] | None) -> None:
    """A misspelt name in `trainer.callbacks.NAME=None` would leave the callback in place."""
    known = {*_callbacks(defaults), *_callbacks(stored or {})}
    for layer in layers:
        for name, entry in _callbacks(layer.values).items():
            if entry is None and name not in known and not layer.is_preset:
                problem = (
                    f"trainer.callbacks.{name} (in {layer.source}) is no callback to remove.{suggest(name, known)}"
                )
                if stored is None:
                    raise UsageError(problem)
                logger.warning(problem)  # The same line may have removed it in an earlier attempt.
        known.update(_callbacks(layer.values))


def is_own_key(key: str, declared: Mapping[str, Any]) -> bool:
    """Whether a top-level key is one that the script adds."""
    return key in declared and (key not in Config.model_fields or key in LABEL_KEYS)


def check_own_groups(given: Mapping[str, Any], declared: Mapping[str, Any], source: str, prefix: str = "") -> None:
    """A group that a script declares with keys takes no others. One that it leaves empty takes any."""
    for key, value in given.items():
        if not prefix and not is_own_key(key, declared):
            continue  # The schema speaks for these.
        if key not in declared:
            raise UsageError(f"unknown key {prefix + key!r:.200} (in {source}).{suggest(key, declared)}")
        if isinstance(value, dict) and isinstance(declared[key], dict) and declared[key]:
            check_own_groups(value, declared[key], source, f"{prefix}{key}.")


def _callbacks(values: Mapping[str, Any]) -> Mapping[str, Any]:
    return group_at(values, "trainer", "callbacks")


def config_class(model: type[MethodConfig], defaults: Mapping[str, Any]) -> type[Config]:
    """`Config` with a method's `model` group, and the top-level keys that a script declares itself."""
    fields: dict[str, Any] = {key: (Any, value) for key, value in defaults.items() if is_own_key(key, defaults)}
    return create_model("Config", __base__=Config, model=(model, ...), **fields)


def _needs_end(config: Config, optimizer: OptimizerConfig, stored: Mapping[str, Any] | None) -> bool:
    """Only the trainer can tell where `max_epochs` end. A decay that began so has its end in the checkpoints."""
    if optimizer.decay == "constant" or optimizer.decay_iter is not None or config.trainer.max_epochs is not None:
        return False
    return stored is None or stored.get("decay", "constant") == "constant" or stored.get("decay_iter") is not None


def typed_config(
    schema: type[Config], values: Mapping[str, Any], layers: Sequence[Layer], stored: Mapping[str, Any] | None = None
) -> Config:
    """The checked config, with everything that it leaves open filled in. `layers` are what the user gave."""

    def origin(key: str) -> str:
        for layer in reversed(layers):
            if any(f"{leaf}.".startswith(f"{key}.") or key.startswith(f"{leaf}.") for leaf in flatten(layer.values)):
                return f" (in {layer.source})"
        return ""

    config = validated(schema, {"model": {}, **values}, origin=origin, other_keys=REQUESTS)
    rounds = flatten(stack(layers)).get("trainer.grad_accum_rounds")
    if rounds is not None and float(rounds) != config.trainer.grad_accum_rounds:
        raise UsageError(
            f"trainer.grad_accum_rounds={rounds}{origin('trainer.grad_accum_rounds')} contradicts "
            f"trainer.batch_size_global={config.trainer.batch_size_global}, from which it follows"
        )
    complete = [name for name, entry in config.trainer.callbacks.items() if TARGET in entry]
    callbacks = {}
    for name, entry in config.trainer.callbacks.items():
        if TARGET not in entry:
            key = f"trainer.callbacks.{name}"
            misspelt = [inner for inner in entry if "target" in inner.lower()]
            if misspelt:
                raise UsageError(f"unknown key '{key}.{misspelt[0]}'{origin(key)}. Did you mean {TARGET!r}?")
            raise UsageError(f"{key}{origin(key)} is no callback yet, and has no {TARGET}.{suggest(name, complete)}")
        callbacks[name] = {TARGET: entry[TARGET], **parse_spec(name, entry, origin).arguments}
    for name, value in config.model:
        if isinstance(value, OptimizerConfig) and value.target is not None:
            parse_optimizer(value, f"model.{name}", origin)
    schedules = {
        name: value.model_copy(update={"decay_iter": max(config.trainer.last_step, 1)})
        for name, value in config.model
        if isinstance(value, OptimizerConfig) and _needs_end(config, value, (stored or {}).get("model", {}).get(name))
    }
    trainer = config.trainer.model_copy(update={"callbacks": callbacks})
    model = config.model.model_copy(update=schedules)
    return config.model_copy(update={"trainer": trainer, "model": model})
