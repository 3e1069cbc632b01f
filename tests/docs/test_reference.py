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
from tests.support.api_reference import descriptions, entries
from tests.support.manual import PAGES, commands

COMMANDS = typer.main.get_command(app).commands
LINES = [words for page in PAGES for words in commands(page)]


def unmentioned(names):
    """The names that are not set as code in any of the pages."""
    text = "\n".join(page.read_text() for page in PAGES)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    assert names
    return sorted(set(names) - set(re.findall(r"\w+", code)))


def keys(group):
    for name, field in group.model_fields.items():
        yield field.alias or name
        if isinstance(field.default, BaseModel):
            yield from keys(type(field.default))


def test_every_config_key_is_described():
    groups = [Config, ClassifierConfig, *(method.Config for method in built_in_methods())]
    assert unmentioned({key for group in groups for key in keys(group)}) == []


def test_every_public_name_and_hook_is_in_the_reference():
    assert {f"milepost.{name}" for name in milepost.__all__} - set(entries()) == set()
    hooks = {name for name in dir(milepost.Callback) if name.startswith("on_")}
    assert hooks and hooks - set(entries()["milepost.Callback"].members) == set()


def undescribed_arguments(function, *docstrings):
    """An argument is described under `Args`, or else named as code in a sentence."""
    described = {"self", "cls"}
    for docstring in docstrings:
        described |= {name for name, text in descriptions(docstring, "parameters").items() if text}
        described |= set(re.findall(r"`(\w+)", docstring or ""))
    return [name for name in inspect.signature(function).parameters if name not in described]


def lacking(entry):
    """What `help` does not say about an entry of the reference."""
    value = entry.value
    if not value.__doc__:
        yield entry.title
    if inspect.isfunction(value):
        yield from (f"{entry.title}({name})" for name in undescribed_arguments(value, value.__doc__))
        return
    is_constructed = not entry.title.startswith("<") and not issubclass(value, Exception | BaseModel)
    if is_constructed and inspect.isfunction(value.__init__):
        docstrings = [value.__doc__]
        if issubclass(value, milepost.Method):  # Each takes its config as its base does.
            docstrings.append(milepost.Method.__doc__)
        yield from (f"{entry.title}({name})" for name in undescribed_arguments(value, *docstrings))
    for name in entry.listed:
        member = getattr(value, name)
        docstrings = [member.__doc__]
        if not member.__doc__:
            yield f"{entry.title}.{name}"
        if value in (milepost.Callback, milepost.Method):  # Their hooks share arguments, which the class describes.
            docstrings.append(value.__doc__)
        if callable(member):
            yield from (f"{entry.title}.{name}({one})" for one in undescribed_arguments(member, *docstrings))


def test_everything_in_the_reference_is_described_with_its_arguments():
    assert [one for entry in entries().values() for one in lacking(entry)] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_describes_itself_and_its_arguments(name):
    command = COMMANDS[name]
    assert command.help
    assert [one.name for one in command.params if not one.hidden and not one.help] == []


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
