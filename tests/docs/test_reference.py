"""The manual names all that the product has, and its command lines fit the product."""

import inspect
import re
from importlib import import_module

import pytest
import typer
from pydantic import BaseModel

import milepost
from milepost.cli import app
from milepost.core.methods.stored import built_in_methods
from milepost.core.training.config import Config
from milepost.experiments.classify import ClassifierConfig
from tests.support.manual import PAGES, commands
from tests.support.processes import PROJECT

COMMANDS = typer.main.get_command(app).commands
LINES = [words for page in PAGES for words in commands(page)]


def unmentioned(names, *pages):
    """The names that are not set as code in any of the pages."""
    text = "\n".join((PROJECT / page).read_text() for page in pages or PAGES)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    assert names
    return sorted(set(names) - set(re.findall(r"--[\w-]+|\w+", code)))


def keys(group):
    for name, field in group.model_fields.items():
        yield field.alias or name
        if isinstance(field.default, BaseModel):
            yield from keys(type(field.default))


def test_every_config_key_is_described():
    groups = [Config, ClassifierConfig, *(method.Config for method in built_in_methods())]
    assert (
        unmentioned(
            {key for group in groups for key in keys(group)},
            "docs/how-to/experiments/running.md",
            "docs/how-to/experiments/strategies.md",
        )
        == []
    )


def test_every_public_name_is_mentioned():
    assert unmentioned(milepost.__all__) == []


def test_every_argument_of_the_own_loop_is_described():
    arguments = [*inspect.signature(milepost.start).parameters, *inspect.signature(milepost.Batches).parameters]
    assert unmentioned(arguments, "docs/how-to/own-loop.md") == []


def test_every_hook_and_every_argument_of_a_built_in_callback_is_described():
    public = [getattr(milepost, name) for name in milepost.__all__]
    callbacks = [one for one in public if isinstance(one, type) and issubclass(one, milepost.Callback)]
    arguments = [name for callback in callbacks for name in inspect.signature(callback).parameters]
    hooks = [name for name in dir(milepost.Callback) if name.startswith("on_")]
    assert unmentioned([*hooks, *arguments], "docs/how-to/experiments/callbacks.md") == []


def test_every_command_and_flag_is_mentioned():
    options = [option.opts + option.secondary_opts for command in COMMANDS.values() for option in command.params]
    flags = [[name for name in names if name.startswith("--")] for names in options]
    assert unmentioned(list(COMMANDS), "docs/how-to/analysis.md") == []
    assert [names for names in flags if names and len(unmentioned(names)) == len(names)] == []


@pytest.mark.parametrize("words", LINES, ids=" ".join)
def test_a_documented_line_fits_its_command(words):
    """Also those that are too slow to run, or that need a server."""
    program, name, *arguments = words
    if program == "milepost":
        assert COMMANDS[name].make_context(name, arguments).args == []
        return
    experiment = import_module(f"milepost.{name.removesuffix('.py').replace('/', '.')}").ex
    after_with = " ".join(arguments).partition("with ")[2].partition(" -")[0].split()
    assert {word for word in after_with if word.isalnum()} <= set(experiment.named_configs)
