import re
from contextlib import suppress
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from milepost.core.errors import UsageError
from milepost.core.store.names import artifact_file_name, check_run_name
from milepost.core.store.references import parse_reference
from tests.support.mangling import seeded

PIECES = ["..", ".", "/", "\\", "@", "\0", "\n", "\x1b", "\ud800", " ", "-", "a", "é", "best", "1", "e99", "9" * 400]
texts = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)


@seeded(100)
@given(texts)
def test_a_run_name_is_refused_or_is_one_visible_folder_that_references_find(name):
    with suppress(UsageError):
        check_run_name(name)
        assert Path("root", name).parts == ("root", name) and name[0] != "." and len(name.encode()) < 255
        assert parse_reference(f"{name}@1.5e3") == (name, "1500")


@seeded(100)
@given(texts, texts)
def test_artifacts_get_plain_file_names_that_differ_as_their_names_do(one, other):
    assert re.fullmatch(r"[\w-][\w.-]{0,150}", artifact_file_name(one), re.ASCII)
    assert (artifact_file_name(one) == artifact_file_name(other)) == (one == other)


@seeded(100)
@given(texts, texts)
def test_any_reference_is_understood_or_refused(run, selector):
    with suppress(UsageError):
        reference = parse_reference(text := f"{run}@{selector}")
        assert text.startswith(reference.run) and re.fullmatch("latest|best|[0-9]+", reference.selector)
