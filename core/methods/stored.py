"""From what a checkpoint says of its method to that method, without importing anything that only the checkpoint names.

A built-in method is found by comparing names. The user names any other, and any network of their own, once more.
"""

import importlib
import inspect
import os
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from milepost.core.errors import StateError, UnnamedClassError, UsageError
from milepost.core.methods.edm import EDM
from milepost.core.methods.generative import GenerativeMethod
from milepost.core.methods.student import StudentMethod
from milepost.core.networks.own import network_class
from milepost.core.rng import private_rng
from milepost.core.training.config_checks import validated
from milepost.core.training.method import Method
from milepost.core.training.targets import TARGET, class_name, failure, import_class, spelling

DIFFUSION_MODULES = ("teacher", "fake_score")
_HEUN_STEPS = 18


@dataclass(frozen=True)
class OwnClasses:
    """What the user has given as `--method` and `--net`."""

    method: str | None = None
    net: str | None = None


NONE_NAMED = OwnClasses()


@cache
def built_in_methods() -> tuple[type[GenerativeMethod], ...]:
    """The methods in this folder that can be trained."""
    found = []
    for entry in pkgutil.iter_modules([os.path.dirname(__file__)]):
        module = importlib.import_module(f"{__package__}.{entry.name}")
        for _, cls in inspect.getmembers(module, inspect.isclass):
            if cls.__module__ != module.__name__:
                continue
            if issubclass(cls, GenerativeMethod) and cls.training_step is not Method.training_step:
                found.append(cls)
    return tuple(found)


def built_in_method(meta: Mapping[str, Any]) -> type[GenerativeMethod] | None:
    """The method that wrote a checkpoint, if it is one of ours."""
    stored = meta.get("classes", {}).get("method")
    for cls in built_in_methods():
        if stored is not None:
            if stored["name"] == spelling(cls):
                return cls
        # Milepost 0.1.0 stored only the experiment's name, which is that of the module, or else the class's.
        elif meta.get("method") in (cls.__module__.rpartition(".")[2], cls.__name__):
            return cls
    return None


def is_generative(meta: Mapping[str, Any]) -> bool:
    """Whether a checkpoint says so, which one of Milepost 0.1.0 does not."""
    return bool(meta.get("classes", {}).get("method", {}).get("generative"))


def typed_name(stored: Mapping[str, Any]) -> str:
    """How to name a stored class from the current folder. `stored` is an entry of a checkpoint's `classes`."""
    name = class_name(stored["name"])
    module = stored["name"].removesuffix(name)[:-1]
    file = stored.get("file")
    if "<locals>" in module or (module == "__main__" and file is None):
        return f"FILE.py:{name}"  # It has to be moved to the top level of one.
    if file is None or not os.path.isfile(file):
        return f"{module}:{name}"
    path = Path(file)
    if path.is_relative_to(Path.cwd().resolve()):
        path = path.relative_to(Path.cwd().resolve())
    if "." in module and path.with_suffix("").parts == tuple(module.split(".")):
        return f"{module}:{name}"  # A folder without an __init__.py is a package only when it is imported as one.
    return f"{path}:{name}"


def missing_options(meta: Mapping[str, Any], own: OwnClasses) -> list[str]:
    """The words that a command needs besides `own`, to sample from a checkpoint with this meta."""
    classes = meta.get("classes", {})
    words = []
    if own.method is None and built_in_method(meta) is None:
        name = typed_name(classes["method"]) if "method" in classes else "MODULE:CLASS"
        words += ["--method", name]
    target = _net_group(meta).get(TARGET)
    if own.net is None and target is not None:
        words += ["--net", typed_name(classes.get("net", {"name": str(target)}))]
    return words


def require_named(meta: Mapping[str, Any], own: OwnClasses, source: object) -> None:
    """Refuse a checkpoint that has no sampler, or whose classes the user has not named."""
    stored = meta.get("classes", {}).get("method")
    if meta.get("method") is None or not _may_draw(meta):
        origin = "in a loop of your own"
        if meta.get("method") is not None:
            origin = f"by the method {meta['method']!r:.200}"
        raise UsageError(
            f"cannot sample from {source}: it was trained {origin}, which is no milepost.GenerativeMethod. "
            "Read its weights with milepost.load_checkpoint, or export them"
        )
    words = missing_options(meta, own)
    if not words:
        return
    parts = []
    if "--method" in words:
        method = class_name(stored["name"]) if stored else meta["method"]
        parts.append(f"by the method {method!r:.200}")
    if "--net" in words:
        parts.append(f"with the network {class_name(_net_group(meta)[TARGET])!r:.200}")
    raise UnnamedClassError(
        f"{source} was trained {' '.join(parts)}, and a command imports no code that only a stored file names",
        options=words,
    )


def stored_method(meta: Mapping[str, Any], own: OwnClasses, module: str = "net") -> GenerativeMethod:
    """The checkpoint's method in eval mode, with new weights. The global generators are left as they were.

    `module` is to be sampled from. A student's teacher and fake score are diffusion models, and get EDM.
    """
    require_named(meta, own, "this checkpoint")
    with private_rng():
        cls = _method_class(meta, own)
        config = dict(meta["config"].get("model", {}))
        if own.net is not None:
            config["net"] = {**_net_group(meta), TARGET: _net_class(meta, own.net)}
        if module in DIFFUSION_MODULES and issubclass(cls, StudentMethod):
            shared = ("net", "guidance_scale") if module == "teacher" else ("net",)
            config = {**{key: config[key] for key in shared if key in config}, "sample_steps": _HEUN_STEPS}
            cls = EDM
        try:
            method = cls(validated(cls.Config, config, prefix="model."))  # As a launch gives it, not as a dict.
        except UsageError as error:
            raise StateError(f"the stored config does not fit {cls.__name__}: {error}") from error
        except TypeError as error:
            raise UsageError(f"{cls.__name__} cannot be built from its config alone: {failure(error)}") from error
    return method.eval()


def _may_draw(meta: Mapping[str, Any]) -> bool:
    """Of a checkpoint of Milepost 0.1.0, only the config tells whether its method might."""
    if "method" in meta.get("classes", {}):
        return is_generative(meta)
    return built_in_method(meta) is not None or "sigma_data" in _net_group(meta)


def _net_group(meta: Mapping[str, Any]) -> Mapping[str, Any]:
    group = meta["config"].get("model", {}).get("net")
    return group if isinstance(group, Mapping) else {}


def _method_class(meta: Mapping[str, Any], own: OwnClasses) -> type[GenerativeMethod]:
    if own.method is None:
        cls = built_in_method(meta)
        assert cls is not None
        return cls
    named = import_class(own.method, "--method")
    if not (isinstance(named, type) and issubclass(named, GenerativeMethod)):
        raise UsageError(f"--method {own.method} is not a subclass of milepost.GenerativeMethod")
    _require_stored(named, meta, "method")
    return named


def _net_class(meta: Mapping[str, Any], name: str) -> type:
    if _net_group(meta).get(TARGET) is None:
        raise UsageError(f"this checkpoint has no model.net.{TARGET}, so leave out --net")
    cls = network_class(name, "--net")
    _require_stored(cls, meta, "net")
    return cls


def _require_stored(cls: type, meta: Mapping[str, Any], role: str) -> None:
    """Another class might take the same weights, and its scores would pass for the run's. The module may differ."""
    stored = meta.get("classes", {}).get(role)
    if stored is not None and class_name(stored["name"]) != cls.__name__:
        raise UsageError(
            f"--{role} names {cls.__name__}, but this checkpoint was trained with {class_name(stored['name'])!r:.200}"
        )
