"""A callback's entry in the config: the class that it names, and its checked arguments."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from milepost.core.errors import UsageError, suggest
from milepost.core.training.config_checks import Origins
from milepost.core.training.hooks.callback import HOOK_LEVELS, Callback
from milepost.core.training.targets import TARGET, checked_arguments, is_plain, resolve_class

_LIGHTNINGS_NAMES = ("on_after_backward", "on_before_zero_grad", "on_exception")


class CallbackSpec(NamedTuple):
    cls: type[Callback]
    arguments: dict[str, Any]  # Defaults included, where they are plain values.


def parse_spec(name: str, entry: Any, origin: Origins = lambda key: "") -> CallbackSpec:
    key = f"trainer.callbacks.{name}"
    if not isinstance(entry, Mapping) and not hasattr(entry, TARGET):
        raise UsageError(f"{key}{origin(key)} must be a group with {TARGET} and the arguments, not {entry!r}")
    if not isinstance(entry, Mapping):
        entry = vars(entry)
    given = dict(entry)
    target = given.pop(TARGET, None)
    if target is None:
        raise UsageError(f"{key}{origin(key)} has no {TARGET}, the dotted name of its class")
    cls = resolve_class(target, f"{key}.{TARGET}")
    if not (isinstance(cls, type) and issubclass(cls, Callback)):
        raise UsageError(f"{key}.{TARGET}={target!r} is not a subclass of milepost.Callback", keys=[f"{key}.{TARGET}"])
    check_hooks(cls)
    return CallbackSpec(cls, checked_arguments(cls, given, f"{key}.", origin))


def arguments_at_default(name: str, entry: Mapping[str, Any]) -> list[str]:
    """The arguments of a checked entry that say what the class would take anyway."""
    cls = resolve_class(entry[TARGET], f"trainer.callbacks.{name}.{TARGET}")
    defaults = {key: one.default for key, one in inspect.signature(cls).parameters.items() if is_plain(one.default)}
    return [key for key, value in entry.items() if key in defaults and is_plain(value) and value == defaults[key]]


def check_hooks(cls: type[Callback]) -> None:
    for name in dir(cls):
        if name.startswith("on_") and name not in HOOK_LEVELS and callable(getattr(cls, name)):
            raise UsageError(
                f"{cls.__name__}.{name} matches no hook, so it would never run.{suggest(name, HOOK_LEVELS)}"
            )
    for name in _LIGHTNINGS_NAMES:
        _check_arguments(cls, name)


def _check_arguments(cls: type[Callback], hook: str) -> None:
    """A hook with Lightning's arguments would fail only when it is called, which may be as the run is lost."""
    method = inspect.getattr_static(cls, hook)
    if not inspect.isfunction(method) or method is getattr(Callback, hook):
        return
    ours = inspect.signature(getattr(Callback, hook)).parameters.values()
    positional = [one.name for one in ours if one.default is one.empty]
    keywords = {one.name: one.default for one in ours if one.default is not one.empty}
    try:
        inspect.signature(method, follow_wrapped=False).bind(*positional, **keywords)
    except TypeError:
        wanted = ", ".join([*positional, *(f"{name}={default}" for name, default in keywords.items())])
        raise UsageError(f"{cls.__name__}.{hook} must take the arguments ({wanted})") from None
