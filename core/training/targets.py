"""A group of the config that names a class in `_target_`: importing the class, and checking its arguments.

Only a launch may import one. A stored config can be a stranger's, so validating a config never does.
"""

import importlib
import inspect
import os
import sys
import typing
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model

from milepost.core.errors import UsageError, suggest
from milepost.core.store.callback_names import migrate_names
from milepost.core.training.config import checked_number
from milepost.core.training.config_checks import Origins, validated


def import_target(target: Any, key: str, example: str) -> Any:
    """What a dotted name stands for. A class stands for itself."""
    if not isinstance(target, str):
        return target
    module_name, _, attribute = target.replace(":", ".").rpartition(".")
    if not module_name or module_name.startswith("."):
        raise UsageError(f"{key}={target!r} must name a module and a class, as in {example}", keys=[key])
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


def checked_arguments(
    cls: type, given: Mapping[str, Any], prefix: str, origin: Origins, supplied: int = 0
) -> dict[str, Any]:
    """Check and convert them by the constructor's signature, whose first so many arguments are `supplied` by us.

    Defaults are included, where they are plain values.
    """
    model = _signature_model(cls, supplied)
    checked = validated(model, given, prefix, origin)
    values = {str(field.alias): getattr(checked, name) for name, field in model.model_fields.items()}
    plain = {name: value for name, value in values.items() if name in given or is_plain(value)}
    return {**plain, **(checked.model_extra or {})}


@cache
def _signature_model(cls: type[Any], supplied: int) -> type[BaseModel]:
    parameters = inspect.signature(cls).parameters.values()
    hints: dict[str, Any] = {}
    with suppress(NameError, TypeError):
        hints = typing.get_type_hints(cls.__init__, include_extras=True)
    named = [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)][supplied:]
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


def is_plain(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)
