"""The entries of the generated API reference, which says what is public."""

import functools
import inspect
import re
from dataclasses import dataclass
from importlib import import_module

import griffe
import yaml

from tests.support.processes import PROJECT

API_PAGE = PROJECT / "docs/reference/api.md"


@dataclass(frozen=True)
class Entry:
    path: str
    title: str  # In <> for a class that users get, but never name or construct.
    value: object
    listed: tuple[str, ...]  # The members that have a docstring of their own.

    @property
    def members(self):
        # A subclass's entry leaves the attributes of its base to the base's entry.
        return (*self.listed, *descriptions(self.value.__doc__, "attributes"))


def descriptions(docstring, section):
    """The text of each name in a docstring's "parameters" or "attributes"."""
    parsed = griffe.Docstring(inspect.cleandoc(docstring or "")).parse("google", warnings=False)
    return {item.name.lstrip("*"): item.description for one in parsed if one.kind == section for item in one.value}


@functools.cache
def entries():
    found = {}
    for path, settings in re.findall(r"^::: (\S+)\n((?:    .*\n)*)", API_PAGE.read_text(), re.MULTILINE):
        options = yaml.safe_load(settings)["options"] if settings else {}
        module, _, name = path.rpartition(".")
        title = f"<{options['heading']}>" if "heading" in options else path
        found[title] = Entry(path, title, getattr(import_module(module), name), tuple(options.get("members", ())))
    return found
