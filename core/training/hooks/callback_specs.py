"""A callback's entry in the config: the class that it names, and its checked arguments."""

import importlib
import inspect
import os
import sys
import typing
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model

from milepost.core.errors import UsageError, suggest
from milepost.core.store.callback_names import migrate_names
from milepost.core.training.config import checked_number
from milepost.core.training.config_checks import Origins, validated
from milepost.core.training.hooks.callback import HOOK_LEVELS, Callback

TARGET = "_target_"


class CallbackSpec(NamedTuple):
    cls: type[Callback]
    arguments: dict[str, Any]  # Defaults included, where they are plain values.


def parse_spec(name: str, entry: Any, origin: Origins = lambda key: "") -> CallbackSpec:
    key = f"trainer.callbacks.{name}"
    if not isinstance(entry, Mapping) and not hasattr(entry, TARGET):
        raise UsageError(f"{key}{origin(key)} must be a group with {TARGET} and the arguments, not {entry!r}")
    given = dict(entry if isinstance(entry, Mapping) else vars(entry))
    target = given.pop(TARGET, None)
    if target is None:
        raise UsageError(f"{key}{origin(key)} has no {TARGET}, the dotted name of its class")
    cls = _import(target, f"{key}.{TARGET}") if isinstance(target, str) else target
    if not (isinstance(cls, type) and issubclass(cls, Callback)):
        raise UsageError(f"{key}.{TARGET}={target!r} is not a subclass of milepost.Callback", keys=[f"{key}.{TARGET}"])
    check_hooks(cls)
    return CallbackSpec(cls, _arguments(cls, given, f"{key}.", origin))


def arguments_at_default(name: str, entry: Mapping[str, Any]) -> list[str]:
    """The arguments of a checked entry that say what the class would take anyway."""
    target = entry[TARGET]
    cls = _import(target, f"trainer.callbacks.{name}.{TARGET}") if isinstance(target, str) else target
    defaults = {key: one.default for key, one in inspect.signature(cls).parameters.items() if _is_plain(one.default)}
    return [key for key, value in entry.items() if key in defaults and _is_plain(value) and value == defaults[key]]


def check_hooks(cls: type[Callback]) -> None:
    for name in dir(cls):
        if name.startswith("on_") and name not in HOOK_LEVELS and callable(getattr(cls, name)):
            raise UsageError(
                f"{cls.__name__}.{name} matches no hook, so it would never run.{suggest(name, HOOK_LEVELS)}"
            )


def _import(target: str, key: str) -> Any:
    module_name, _, attribute = target.replace(":", ".").rpartition(".")
    if not module_name or module_name.startswith("."):
        raise UsageError(f"{key}={target!r} must name a module and a class, as in milepost.EMACallback", keys=[key])
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # A script has only its own folder there, and a probe often lies elsewhere.
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        name = migrate_names(target)
        if name != target:
            raise UsageError(f"{key}={target!r} names a module that has moved. Write {name}", keys=[key]) from None
        raise UsageError(f"{key}={target!r} cannot be imported: {error}", keys=[key]) from error
    if not hasattr(module, attribute):
        raise UsageError(f"{key}: {module_name} has no {attribute!r}.{suggest(attribute, dir(module))}", keys=[key])
    return getattr(module, attribute)


def _arguments(cls: type, given: dict[str, Any], prefix: str, origin: Origins) -> dict[str, Any]:
    """Check and convert the arguments by the constructor's signature."""
    model = _signature_model(cls)
    checked = validated(model, given, prefix, origin)
    values = {str(field.alias): getattr(checked, name) for name, field in model.model_fields.items()}
    plain = {name: value for name, value in values.items() if name in given or _is_plain(value)}
    return {**plain, **(checked.model_extra or {})}


@cache
def _signature_model(cls: type[Callback]) -> type[BaseModel]:
    parameters = inspect.signature(cls).parameters.values()
    hints: dict[str, Any] = {}
    with suppress(NameError, TypeError):
        hints = typing.get_type_hints(cls.__init__, include_extras=True)
    named = [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    # Aliases, because an argument may be called anything that pydantic reserves.
    fields: dict[str, Any] = {
        f"argument_{index}": (
            Annotated[
                hints.get(one.name, Any), BeforeValidator(partial(checked_number, annotation=hints.get(one.name)))
            ],
            Field(... if one.default is one.empty else one.default, alias=one.name),
        )
        for index, one in enumerate(named)
    }
    open_ended = any(one.kind == one.VAR_KEYWORD for one in parameters)
    settings = ConfigDict(
        extra="allow" if open_ended else "forbid", arbitrary_types_allowed=True, coerce_numbers_to_str=True
    )
    return create_model(cls.__name__, __config__=settings, **fields)


def _is_plain(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)
