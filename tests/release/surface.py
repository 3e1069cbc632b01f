"""Everything that a release offers, one line each. `python -m tests.release.surface` rewrites surface.txt."""

import importlib
import inspect
import re
import typing
from pathlib import Path

import pydantic
import typer.main

import milepost
from milepost.analysis.reading.bands import Band
from milepost.analysis.reading.run import Curve, Run
from milepost.analysis.reading.runs import Runs
from milepost.cli import app
from milepost.core.run.active_run import ActiveRun
from milepost.core.store.records import AttemptRecord, Checkpoint, Parent, Position
from milepost.core.training.config import Config
from milepost.experiments.launch.config_layers import REQUESTS
from tests.support.processes import PROJECT

LISTED = Path(__file__).with_name("surface.txt")
RETURNED = (
    ActiveRun,
    Runs,
    Run,
    Curve,
    Band,
    AttemptRecord,
    Checkpoint,
    Parent,
    Position,
)  # Never constructed by users.
SCRIPTS = ("edm", "dmd2", "consistency", "classify")
STORAGE = ("to_record", "from_record")
PYDANTIC = ("model_config", "model_fields", "model_computed_fields")  # Some versions put theirs on each subclass.


def signature(function):
    plain = inspect.signature(function)
    parameters = [one.replace(annotation=one.empty) for one in plain.parameters.values() if one.name != "self"]
    return str(plain.replace(parameters=parameters, return_annotation=plain.empty))


def members(title, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("milepost")]
    if cls is not milepost.Callback and issubclass(cls, milepost.Callback):
        inherited = set(dir(milepost.Callback))
    else:
        inherited = set()
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    names |= {
        name for base in ours for name in re.findall(r"self\.(\w+)(?=(?::.*)? = |, self.* = )", inspect.getsource(base))
    }
    for name in sorted(names - inherited - {*STORAGE, *PYDANTIC}):
        if not name.startswith("_"):
            member = inspect.getattr_static(cls, name, None)
            yield f"{title}.{name}{signature(member) if inspect.isfunction(member) else ''}"


def python_names():
    for name in milepost.__all__:
        value = getattr(milepost, name)
        has_arguments = inspect.isfunction(value) or inspect.isfunction(value.__init__)
        yield f"milepost.{name}{signature(value) if has_arguments and name != 'MethodConfig' else ''}"
        if inspect.isclass(value):
            yield from members(f"milepost.{name}", value)
    for cls in RETURNED:
        yield from members(f"<{cls.__name__}>", cls)


def commands():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        arguments = [one.name.upper() for one in command.params if one.param_type_name == "argument"]
        yield " ".join(["$ milepost", name, *arguments])
        for option in command.params:
            if option.param_type_name == "option":
                yield from (f"$ milepost {name} {flag}" for flag in (*option.opts, *option.secondary_opts))


def keys(schema, prefix):
    for name, field in schema.model_fields.items():
        kinds = (field.annotation, *typing.get_args(field.annotation))
        group = next((one for one in kinds if inspect.isclass(one) and issubclass(one, pydantic.BaseModel)), None)
        if group is not None:
            yield from keys(group, f"{prefix}{name}.")
        else:
            default = "" if field.is_required() else f" = {field.get_default(call_default_factory=True)!r}"
            yield f"{prefix}{name}{default}"


def experiments():
    yield from (f"with {key}" for key in (*REQUESTS, *keys(Config, "")) if not key.startswith("model."))
    for script in SCRIPTS:
        experiment = importlib.import_module(f"milepost.experiments.{script}").ex
        yield from (f"{script} with {name}" for name in sorted(experiment.named_configs))
        own = {key for scope in experiment.configurations for key in scope()} - set(Config.model_fields)
        yield from (f"{script} with {key}" for key in (*sorted(own), *keys(experiment._method.Config, "model.")))
        yield from (f"{script} {flag}" for option in experiment.additional_cli_options for flag in option.get_flags())


def variables():
    sources = [
        path for layer in ("core", "observers", "analysis", "experiments") for path in (PROJECT / layer).rglob("*.py")
    ]
    texts = [path.read_text() for path in (*sources, PROJECT / "src/milepost/_start.py")]
    return sorted({f"${name}" for text in texts for name in re.findall(r"\bMILEPOST_[A-Z_]+", text)})


def surface():
    return [*python_names(), *commands(), *experiments(), *variables()]


if __name__ == "__main__":
    LISTED.write_text("\n".join(surface()) + "\n")
