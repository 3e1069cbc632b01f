"""What the manual shows of the product, one line each. `python -m tests.release.surface` rewrites surface.txt."""

import ast
import functools
import importlib
import inspect
import json
import re
import typing
from contextlib import suppress
from pathlib import Path

import pydantic
import typer.main

from milepost.cli import app
from milepost.core.training.config import Config
from milepost.experiments.launch.config_files import REQUESTS
from tests.support.api_reference import entries
from tests.support.manual import PAGES
from tests.support.processes import PROJECT

LISTED = Path(__file__).with_name("surface.txt")
SCRIPTS = ("edm", "dmd2", "fdistill", "consistency", "classify")

# Users import these by their paths. Every other module may move.
MODULES = (
    "milepost.core.data.sources",
    "milepost.core.methods.consistency",
    "milepost.core.methods.dmd2",
    "milepost.core.methods.edm",
    "milepost.experiments.generative",
    *(f"milepost.experiments.{script}" for script in SCRIPTS),
    "milepost.observers.quality",
)


@functools.cache
def manual_code():
    """All that the written pages for users set as code, and the code of the notebooks that they link to."""
    pieces = []
    for page in PAGES:
        if page.name != "architecture.md":  # It is for those who change Milepost, and names what is private.
            pieces += re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.DOTALL)
    for notebook in sorted((PROJECT / "analysis/notebooks").glob("*.ipynb")):
        cells = json.loads(notebook.read_text())["cells"]
        pieces += ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    return "\n".join(pieces)


def is_shown(word):
    """Whether the manual has this name or flag as code."""
    return re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", manual_code()) is not None


def signature(function):
    plain = inspect.signature(function)
    parameters = [one.replace(annotation=one.empty) for one in plain.parameters.values() if one.name != "self"]
    return str(plain.replace(parameters=parameters, return_annotation=plain.empty))


def has_member(cls, name):
    """Also if only its instances have it."""
    return hasattr(cls, name) or any(name in instance_attributes(base) for base in cls.__mro__)


@functools.cache
def instance_attributes(cls):
    """What the class annotates, and what its methods assign to `self`."""
    names = set(inspect.get_annotations(cls))
    with suppress(OSError, TypeError):  # A class that is built in has no source.
        for node in ast.walk(ast.parse(inspect.getsource(cls))):
            if (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) == "self"
            ):
                names.add(node.attr)
    return names


def described(title, value):
    """The title, with the arguments if `value` is called with arguments that we chose."""
    if inspect.isclass(value):
        takes_arguments = inspect.isfunction(value.__init__) and not issubclass(value, Exception | pydantic.BaseModel)
    else:
        takes_arguments = inspect.isfunction(value)
    if takes_arguments:
        return title + signature(value)
    return title


def names_and_members():
    for title, entry in entries().items():
        if not title.startswith("<"):
            yield described(title, entry.value)
        for name in sorted(entry.members):
            if not has_member(entry.value, name):
                continue
            member = inspect.getattr_static(entry.value, name, None)
            if inspect.isfunction(member):
                yield f"{title}.{name}{signature(member)}"
            else:
                yield f"{title}.{name}"


def modules():
    for module in sorted(MODULES):
        importlib.import_module(module)
        yield f"import {module}"
    imports = re.findall(r"^from (milepost\.[\w.]+) import (.+)$", manual_code(), re.MULTILINE)
    for module, names in sorted(set(imports)):
        for name in names.split(", "):
            value = getattr(importlib.import_module(module), name)
            yield described(f"{module}.{name}", value)
            if inspect.isclass(value) and "__call__" in vars(value):
                yield described(f"{module}.{name}.__call__", value.__call__)


def commands():
    """The reference of commands is made from all that `--help` shows."""
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        arguments = [one.name.upper() for one in command.params if one.param_type_name == "argument"]
        yield " ".join(["$ milepost", name, *arguments])
        for option in command.params:
            if option.param_type_name == "option" and not option.hidden:
                for flag in (*option.opts, *option.secondary_opts):
                    yield f"$ milepost {name} {flag}"


def keys(schema, prefix):
    for key, field in schema.model_fields.items():
        name = field.alias or key
        if not is_shown(name):
            continue
        kinds = (field.annotation, *typing.get_args(field.annotation))
        groups = [one for one in kinds if inspect.isclass(one) and issubclass(one, pydantic.BaseModel)]
        if groups:
            yield from keys(groups[0], f"{prefix}{name}.")
        elif field.is_required():
            yield f"{prefix}{name}"
        else:
            yield f"{prefix}{name} = {field.get_default(call_default_factory=True)!r}"


def experiments():
    for key in (*filter(is_shown, REQUESTS), *keys(Config, "")):
        if not key.startswith("model."):  # Each script has its own.
            yield f"with {key}"
    for script in SCRIPTS:
        experiment = importlib.import_module(f"milepost.experiments.{script}").ex
        own_keys = {key for scope in experiment.configurations for key in scope()} - set(Config.model_fields)
        for word in filter(is_shown, (*sorted(experiment.named_configs), *sorted(own_keys))):
            yield f"{script} with {word}"
        for key in keys(experiment._method.Config, "model."):
            yield f"{script} with {key}"
        for option in experiment.additional_cli_options:
            for flag in filter(is_shown, option.get_flags()):
                yield f"{script} {flag}"


def variables():
    names = set()
    for folder in ("core", "observers", "analysis", "experiments", "src"):
        for path in (PROJECT / folder).rglob("*.py"):
            names.update(re.findall(r"\bMILEPOST_[A-Z_]+", path.read_text()))
    return [f"${name}" for name in sorted(names) if is_shown(name)]


def surface():
    lines = [*names_and_members(), *modules(), *commands(), *experiments(), *variables()]
    return list(dict.fromkeys(lines))


if __name__ == "__main__":
    LISTED.write_text("\n".join(surface()) + "\n")
