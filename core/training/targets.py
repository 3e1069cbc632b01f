"""Classes that a config or a command names: their names, their import, and the arguments of their constructors.

A class is named `module.Class`, `module:Class` or `path/to/file.py:Class`. The launched script goes by the name under
which another process would import it, since `__main__` means another file there.
"""

import importlib
import importlib.util
import inspect
import os
import sys
import sysconfig
import traceback
import typing
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, NamedTuple

import xxhash
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model

from milepost.core.errors import UsageError, suggest
from milepost.core.store.callback_names import migrate_names, stored_name
from milepost.core.training.config import checked_number
from milepost.core.training.config_checks import Origins, validated

TARGET = "_target_"

_importing: ContextVar[str | None] = ContextVar("importing", default=None)


class _Parts(NamedTuple):
    place: str  # The module or the file.
    name: str
    is_file: bool


def _split(target: str) -> _Parts:
    file, _, name = target.rpartition(":")
    if file.endswith(".py"):
        return _Parts(file, name, True)
    module, _, name = target.replace(":", ".").rpartition(".")
    return _Parts(module, name, False)


def class_name(target: Any) -> str:
    """The name without the module, which stays the same when a class is moved."""
    if isinstance(target, type):
        return target.__name__
    return _split(str(target)).name


def spelling(target: Any) -> str:
    """One text for the ways of naming a class. Nothing is imported."""
    if isinstance(target, type):
        target = f"{target.__module__}.{target.__qualname__}"
    place, name, is_file = _split(str(target))
    if is_file:
        return f"{os.path.abspath(os.path.expanduser(place))}:{name}"
    if place == "__main__":
        place = _script_module()
    if place:
        name = f"{place}.{name}"
    return stored_name(name)


def _script_module() -> str:
    main = sys.modules.get("__main__")
    spec = getattr(main, "__spec__", None)
    if spec is not None:  # As under `python -m`.
        return str(spec.name)
    stem = Path(getattr(main, "__file__", None) or "__main__").stem
    return "__main__" if "." in stem else stem


def resolve_class(target: Any, key: str) -> Any:
    """A config in Python may give the class itself, in place of its name."""
    if isinstance(target, str):
        return import_class(target, key)
    return target


def import_class(target: str, key: str) -> Any:
    """What `target` names. `key` is the config key or the option that gave it."""
    place, name, is_file = _split(target)
    if not place or (not is_file and (place.startswith(".") or "/" in place)):
        raise UsageError(
            f"{key}={target!r} must name a module and a class, as in my_module:MyClass or path/to/file.py:MyClass",
            keys=[key],
        )
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # A script has only its own folder there, and a probe often lies elsewhere.
    outer = _importing.set(place)
    try:
        if is_file:
            module = _import_file(Path(place).expanduser().resolve())
        else:
            module = _import_module(place)
    except ImportError as error:
        moved = migrate_names(target)
        if moved != target:
            raise UsageError(f"{key}={target!r} names a module that has moved. Write {moved}", keys=[key]) from None
        raise UsageError(f"{key}={target!r} cannot be imported: {error}", keys=[key]) from error
    finally:
        _importing.reset(outer)
    if not hasattr(module, name):
        problem = f"{key}: {place} has no {name!r}.{suggest(name, dir(module))}"
        if not is_file and getattr(module, "__file__", None):
            problem += f" That module is {module.__file__}"  # Another of that name may come first on the path.
        raise UsageError(problem, keys=[key])
    return getattr(module, name)


def _import_module(name: str) -> ModuleType:
    if name == _script_module():
        return sys.modules["__main__"]  # Importing it would run it again.
    importlib.invalidate_caches()  # The file may be newer than Python's listing of its folder.
    return importlib.import_module(name)


def _import_file(file: Path) -> ModuleType:
    """As a member of its package, if it lies in one. The files beside it can be imported, as a script's can."""
    if not file.is_file():
        raise ImportError(f"there is no file {file}")
    if file == _file_of(sys.modules.get("__main__")):
        return sys.modules["__main__"]
    folder = file.parent
    while (folder / "__init__.py").exists() and folder != folder.parent:
        folder = folder.parent
    for place in (str(folder), str(file.parent)):
        if place not in sys.path:
            sys.path.append(place)
    name = ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
    found = None
    with suppress(ModuleNotFoundError, ValueError):
        importlib.invalidate_caches()
        found = importlib.util.find_spec(name)
    if found is not None and found.origin is not None and Path(found.origin).resolve() == file:
        return importlib.import_module(name)
    name = f"file_{xxhash.xxh3_64_hexdigest(os.fsencode(file))}"  # Another module has its name, as with `code.py`.
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _file_of(module: ModuleType | None) -> Path | None:
    file = getattr(module, "__file__", None)
    if file and os.path.isfile(file):
        return Path(file).resolve()
    return None


def own_file(item: Any) -> Path | None:
    """The file that defines a class, a function or a module, unless it is Milepost's or an installed library's."""
    name = item.__name__ if inspect.ismodule(item) else item.__module__
    file = _file_of(sys.modules.get(name))
    if file is None or name.partition(".")[0] == "milepost" or _is_installed(file):
        return None
    return file


def leads_to(target: str, cls: type) -> bool:
    """Whether `target` names `cls`, or did before its file was moved to another folder. Nothing is imported."""
    place, name, is_file = _split(target)
    if not is_file:
        return spelling(target) == spelling(cls)
    file = own_file(cls)
    if file is None or name != cls.__name__:
        return False
    if os.path.exists(place):
        return file.samefile(place)
    return file.name == os.path.basename(place)


def class_record(cls: type) -> dict[str, Any]:
    """What a checkpoint says of a class, so that a command can tell the user how to name it."""
    record: dict[str, Any] = {"name": spelling(cls), "file": None}
    file = own_file(cls)
    if file is not None:
        record["file"] = str(file)
    return record


def _is_installed(file: Path) -> bool:
    return "-packages" in str(file) or file.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())


def refuse_training_on_import() -> None:
    """`milepost sample --method train.py:Mine` must not start the training that the script was written for."""
    place = _importing.get()
    if place is not None:
        raise UsageError(
            f"{place} starts to train when it is imported for a class. "
            'Put that part of it under `if __name__ == "__main__":`'
        )


def failure(error: Exception) -> str:
    """An exception from a user's code in one line, with the last of their lines that it came through."""
    text = f"{type(error).__name__}: {error!s:.500}"
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = sys.modules.get(frame.f_globals.get("__name__", ""))
        file = None if module is None else own_file(module)
        if file is not None:
            return f"{text} ({file}, line {line})"
    return text


def checked_arguments(
    cls: type, given: Mapping[str, Any], prefix: str, origin: Origins = lambda key: "", supplied: int = 0
) -> dict[str, Any]:
    """Check and convert the arguments by the constructor's signature. Defaults that are plain values are filled in.

    The first so many arguments are `supplied` by the caller, and are no keys.
    """
    model = _signature_model(cls, supplied)
    checked = validated(model, given, prefix, origin)
    values = {str(field.alias): getattr(checked, name) for name, field in model.model_fields.items()}
    plain = {name: value for name, value in values.items() if name in given or is_plain(value)}
    return {**plain, **(checked.model_extra or {})}


@cache
def _signature_model(cls: type, supplied: int) -> type[BaseModel]:
    parameters = inspect.signature(cls).parameters.values()
    hints: dict[str, Any] = {}
    with suppress(NameError, TypeError):
        hints = typing.get_type_hints(cls.__init__, include_extras=True)  # type: ignore[misc]
    named = [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)][supplied:]
    fields: dict[str, Any] = {}
    for index, one in enumerate(named):
        spelled = BeforeValidator(partial(checked_number, annotation=hints.get(one.name)))
        default = ... if one.default is one.empty else one.default
        # An alias, because an argument may be called anything that pydantic reserves.
        fields[f"argument_{index}"] = (Annotated[hints.get(one.name, Any), spelled], Field(default, alias=one.name))
    settings = ConfigDict(extra="forbid", arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    if any(one.kind == one.VAR_KEYWORD for one in parameters):
        settings["extra"] = "allow"
    return create_model(cls.__name__, __config__=settings, **fields)


def is_plain(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)
