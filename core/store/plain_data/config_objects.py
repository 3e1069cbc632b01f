"""The settings that an object holds, for the kinds of object that people use as configs or put into them.

Libraries are recognised by the names of their classes, so that none of them has to be installed.
"""

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

UNSET = "???"  # OmegaConf's spelling.
CLASS_KEY = "_class_"

# What has one of these is at work rather than a setting: a network, an optimizer, a client, a file or a stream.
_SIGNS_OF_WORK = ("state_dict", "close", "__enter__", "__next__", "__array__")


def comes_from(item: Any, package: str) -> bool:
    """Whether the item's class, or one that it derives from, belongs to the package."""
    return any(kind.__module__.partition(".")[0] == package for kind in type(item).__mro__)


def dotted_name(item: Any) -> str:
    """The name of a class or a function."""
    return f"{item.__module__}.{item.__qualname__}"


def library_settings(item: Any) -> Any:
    """The dict, list or value that a library's config stands for, or else `item` itself."""
    kind = type(item)
    if comes_from(item, "omegaconf") and hasattr(kind, "__getitem__"):
        return _resolved(item)
    if comes_from(item, "ml_collections"):
        if hasattr(kind, "keys"):
            return {key: _or_unset(item.__getitem__, key) for key in item}
        return _or_unset(item.get)  # A FieldReference.
    if comes_from(item, "transformers") and hasattr(kind, "to_diff_dict"):
        # Its fields leave out what a model's config.json adds, and an upgrade of the library changes no setting.
        return {key: value for key, value in item.to_dict().items() if key != "transformers_version"}
    if hasattr(kind, "model_dump") and comes_from(item, "pydantic"):
        return item.model_dump(serialize_as_any=True)  # Else a subclass loses the fields that its base lacks.
    if isinstance(item, tuple) and hasattr(kind, "_fields"):
        return dict(zip(kind._fields, item, strict=True))
    if isinstance(item, functools.partial):
        return {"function": item.func, "args": item.args, "keywords": item.keywords}
    if comes_from(item, "optparse") and kind.__name__ == "Values":
        return vars(item)
    return item


def _resolved(config: Any) -> Any:
    """One level of an OmegaConf container. A value that is unset or cannot be resolved stays as it was written."""
    omegaconf = sys.modules["omegaconf"]
    written = omegaconf.OmegaConf.to_container(config, resolve=False)
    if not isinstance(written, dict | list):
        return written
    keys = list(written) if isinstance(written, dict) else range(len(written))
    for key in keys:
        try:
            written[key] = config[key]
        except omegaconf.errors.OmegaConfBaseException:
            continue
    return written


def _or_unset(read: Any, *arguments: Any) -> Any:
    try:
        return read(*arguments)
    except Exception:  # A required placeholder, or the user's own computation on one that has no value yet.
        return UNSET


def class_settings(kind: type) -> dict[str, Any]:
    """The attributes of a class that is used as a config. Empty if it has a constructor of its own."""
    if kind.__init__ is not object.__init__ and not dataclasses.is_dataclass(kind):  # type: ignore[misc]
        return {}
    return _class_attributes(kind)


def module_settings(module: ModuleType) -> dict[str, Any]:
    """The values of a `config.py`, without what it imports to compute them."""
    public = {name: value for name, value in vars(module).items() if _is_public(name)}
    return {
        name: value
        for name, value in public.items()
        if not inspect.ismodule(value) and not inspect.isroutine(value) and value is not os.environ
    }


def object_settings(item: Any) -> dict[str, Any]:
    """The public attributes of a plain object. Empty for one that its text describes better."""
    kind = type(item)
    if not _holds_settings(item):
        return {}
    own = dict(getattr(item, "__dict__", {}))
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if inspect.ismemberdescriptor(member) and hasattr(item, name):  # One of its `__slots__`.
                own[name] = getattr(item, name)
    settings = _class_attributes(kind)
    for name, value in own.items():
        if isinstance(getattr(kind, name, None), functools.cached_property):
            continue  # It is there or not, depending on what ran before.
        if _is_public(name):
            settings[name] = value
        elif isinstance(getattr(kind, name[1:], None), property):
            settings[name[1:]] = value
    if not settings:  # A wrapper keeps everything in private, as in `self._values`.
        settings = {name: value for name, value in own.items() if not name.startswith("__")}
    return settings


def class_entry(item: Any) -> Mapping[str, str]:
    """The class of an object that does something: `RandomCrop(32)` and `CenterCrop(32)` have the same attributes."""
    if has_methods(type(item)):
        return {CLASS_KEY: type(item).__qualname__}
    return {}


def _holds_settings(item: Any) -> bool:
    kind = type(item)
    package = kind.__module__.partition(".")[0]
    if package in sys.stdlib_module_names or package == "milepost" or comes_from(item, "logging"):
        return False
    if not hasattr(item, "__dict__") and not hasattr(kind, "__slots__"):
        return False  # Written in C, as a dtype or a device is.
    if any(hasattr(kind, sign) for sign in _SIGNS_OF_WORK):
        return False
    is_data_set = hasattr(kind, "__len__") and not hasattr(kind, "keys")
    data = sys.modules.get("torch.utils.data")  # Whoever has such an object has imported it, and the store must not.
    feeds_data = data is not None and isinstance(item, data.Dataset | data.DataLoader | data.Sampler)
    return not is_data_set and not feeds_data


def _is_public(name: str) -> bool:
    return not name.startswith("_") or name == "_target_"


def _members(kind: type) -> dict[str, Any]:
    return {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}


def _is_method(name: str, member: Any) -> bool:
    if inspect.isfunction(member):
        return member.__qualname__.endswith(f".{name}")  # `activation = F.relu` is a setting.
    return callable(member) and hasattr(type(member), "__get__") and not isinstance(member, staticmethod)


def has_methods(kind: type) -> bool:
    members = _members(kind).items()
    return any(_is_method(name, member) for name, member in members if _is_public(name) or name == "__call__")


def _class_attributes(kind: type) -> dict[str, Any]:
    attributes = {}
    for name, member in _members(kind).items():
        is_descriptor = hasattr(type(member), "__get__") and not inspect.isfunction(member)
        if _is_public(name) and not is_descriptor and not _is_method(name, member):
            attributes[name] = member
    return attributes
