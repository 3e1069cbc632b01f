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

import milepost
from milepost.analysis.reading.bands import Band
from milepost.analysis.reading.media import MediaItem
from milepost.analysis.reading.run import Curve, Run
from milepost.analysis.reading.runs import Runs
from milepost.cli import app
from milepost.core.run.active_run import ActiveRun
from milepost.core.store.records import AttemptRecord, Checkpoint
from milepost.core.training.config import Config
from milepost.experiments.launch.config_files import REQUESTS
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

# The members that the manual shows, besides the hooks. They are named here because a word such as `path` in the manual
# does not say whose member it is. A title in <> is of a class that users get, but never name or construct.
MEMBERS = {
    "milepost.Batches": (milepost.Batches, "state_dict load_state_dict"),
    "milepost.Values": (milepost.Values, "state_dict load_state_dict"),
    "milepost.Callback": (milepost.Callback, "config trainer steers log log_dict state_dict load_state_dict"),
    "milepost.Checkpointer": (milepost.Checkpointer, "save load"),
    "milepost.Experiment": (milepost.Experiment, "add_config automain main observers run train"),
    "milepost.Method": (
        milepost.Method,
        "Config config net log log_dict training_step validation_step test_step optimizer_configs updated_modules "
        "split_batch optimizer_dict master_weights casts_inputs unsharded",
    ),
    "milepost.MethodConfig": (milepost.MethodConfig, "net_optimizer"),
    "milepost.Trainer": (
        milepost.Trainer,
        "run validate test step epoch model config device callbacks should_stop add_artifact alert "
        "updated_modules grad_norms skip_update callback_metrics sanity_checking",
    ),
    "<ActiveRun>": (
        ActiveRun,
        "steps epochs batches batch log save wait close add_artifact alert name path step resumed replaying result",
    ),
    "<Runs>": (Runs, "select table frame band items"),
    "<Run>": (
        Run,
        "curve tails to_x metrics frame status config tags step result name experiment parent inputs attempts "
        "checkpoints artifacts alerts incidents notes group project media media_names",
    ),
    "<MediaItem>": (MediaItem, "step time caption kind load read digest"),
    "<Curve>": (Curve, "steps values times x attempt smooth thin"),
    "<Band>": (Band, "x mean std low high count"),
    "<Attempt>": (AttemptRecord, "number status base config strategies verdict evidence inexact meta"),
    "<Checkpoint>": (Checkpoint, "step path"),
}


@functools.cache
def manual_code():
    """All that the pages for users set as code, and the code of the notebooks that they link to."""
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


def top_level_names():
    for name in filter(is_shown, milepost.__all__):
        yield described(f"milepost.{name}", getattr(milepost, name))


def members():
    hooks = [name for name in vars(milepost.Callback) if name.startswith("on_")]
    for title, (cls, words) in MEMBERS.items():
        names = words.split()
        if cls is milepost.Callback:
            names += hooks
        for name in sorted(names):
            if not is_shown(name) or not has_member(cls, name):
                continue
            member = inspect.getattr_static(cls, name, None)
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
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        if not is_shown(name):
            continue
        arguments = [one.name.upper() for one in command.params if one.param_type_name == "argument"]
        yield " ".join(["$ milepost", name, *arguments])
        for option in command.params:
            if option.param_type_name == "option":
                for flag in filter(is_shown, (*option.opts, *option.secondary_opts)):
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
    return [*top_level_names(), *members(), *modules(), *commands(), *experiments(), *variables()]


if __name__ == "__main__":
    LISTED.write_text("\n".join(surface()) + "\n")
