import re

import pytest

from tests.release.surface import LISTED, has_member, manual_code, surface
from tests.support.api_reference import entries

# What the manual's examples call an object, and the titles of the classes that it may be of.
VARIABLES = {
    "run": ("<ActiveRun>", "<Run>"),
    "runs": ("<Runs>",),
    "curve": ("<Curve>",),
    "attempt": ("<Attempt>",),
    "checkpoint": ("<Checkpoint>",),
    "trainer": ("milepost.Trainer",),
    "ex": ("milepost.Experiment",),
}


def test_the_public_surface_is_the_listed_one():
    listed = set(LISTED.read_text().splitlines())
    found = set(surface())
    assert sorted(listed - found) == [], "programs written against a release rely on these: keep them, and their docs"
    assert sorted(found - listed) == [], "the manual now shows these. To keep them: python -m tests.release.surface"


def test_each_member_in_the_reference_exists():
    named = [(entry, name) for entry in entries().values() for name in entry.members]
    assert named and [f"{entry.title}.{name}" for entry, name in named if not has_member(entry.value, name)] == []


@pytest.mark.parametrize("variable", VARIABLES)
def test_each_member_that_an_example_uses_is_in_the_reference(variable):
    classes = [entries()[title] for title in VARIABLES[variable]]
    named = {name for entry in classes for name in entry.members}
    used = set(re.findall(rf"\b{variable}\.(\w+)", manual_code()))  # Also config keys and files, such as run.json.
    members = {name for name in used if any(has_member(entry.value, name) for entry in classes)}
    assert members and members - named == set()
