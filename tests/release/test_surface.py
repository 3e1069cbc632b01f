import re

import pytest

from tests.release.surface import LISTED, MEMBERS, has_member, is_shown, manual_code, surface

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


@pytest.mark.parametrize("title", MEMBERS)
def test_each_named_member_exists_and_is_in_the_manual(title):
    cls, words = MEMBERS[title]
    assert [name for name in words.split() if not (has_member(cls, name) and is_shown(name))] == []


@pytest.mark.parametrize("variable", VARIABLES)
def test_each_member_that_an_example_uses_is_named(variable):
    classes = [MEMBERS[title][0] for title in VARIABLES[variable]]
    named = {name for title in VARIABLES[variable] for name in MEMBERS[title][1].split()}
    used = set(re.findall(rf"\b{variable}\.(\w+)", manual_code()))  # Also config keys and files, such as run.json.
    members = {name for name in used if any(has_member(cls, name) for cls in classes)}
    assert members and members - named == set()
