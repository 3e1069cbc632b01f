"""Which stored records are taken, and what is said of those that are not."""

import json
import math

import pytest

from milepost.core.errors import DamageError, NewerFormatError
from milepost.core.store.record_files import decode_record, encode_record
from milepost.core.store.records import Artifact, AttemptRecord, Manifest, Parent, Position

PARENT = {"name": "a", "uid": "u", "step": 2, "request": "a@2"}
GOOD = {
    AttemptRecord: {"number": 2, "started": 1.5, "base": [1, 4], "config": {}},
    Manifest: {"uid": "v", "name": "b", "created": 1.5, "experiment": "e", "parent": PARENT},
    Artifact: {"name": "n", "attempt": 1, "step": 0, "file": "f", "digest": "d"},
}


def nested(depth):
    return json.loads("[" * depth + "0" + "]" * depth)


def through_text(kind, record):
    return kind.from_record(decode_record(encode_record(record), "x.json"), "x.json")


def test_a_record_comes_back_as_it_was_written_with_all_that_python_calls_json():
    odd = {"nan": math.nan, "inf": -math.inf, "huge": 10**400, "\ud800": "\udfff", "deep": nested(60)}
    code = {"sources": [["\udc80.py", "d"]], "of_a_later_version": 1}
    attempt = AttemptRecord(2, 1.5, Position(1, 2**63 - 1), odd, ["\udc80"], code=code, result=math.nan)
    read = through_text(AttemptRecord, attempt.to_record())
    assert repr(read) == repr(attempt)
    assert encode_record(read.to_record()) == encode_record(attempt.to_record())  # Or a mirror would send it again.
    assert through_text(Manifest, GOOD[Manifest]).parent == Parent("a", "u", 2, "a@2")


@pytest.mark.parametrize(
    ("kind", "edit", "naming"),
    [
        *((AttemptRecord, {"step": value}, "step") for value in (True, -1, 2**63, 1.0, "1")),
        *((AttemptRecord, {"started": value}, "started") for value in (math.nan, math.inf, 10**400, 1e12, None)),
        *((AttemptRecord, {"base": value}, "base") for value in ([1], [1, 2, 3], [1, -2], {"attempt": 1, "step": 1})),
        (AttemptRecord, {"base": [2, 0]}, "cannot build on attempt 2"),
        (AttemptRecord, {"saved": 1}, "saved"),
        (AttemptRecord, {"command": "python"}, "command"),
        (AttemptRecord, {"extra": 1}, "extra"),
        (AttemptRecord, {"\ud800": 1}, r"\\ud800"),
        (AttemptRecord, {"step": "\ud800"}, r"\\ud800"),
        (AttemptRecord, {"result": nested(70)}, "result"),
        (AttemptRecord, {"code": {"repositories": [{"url": nested(70)}]}}, "code"),
        (AttemptRecord, {"code": {"sources": [["a.py"]]}}, "sources"),
        (AttemptRecord, {"code": {"digest": "../d"}}, r"\.\./d"),
        (AttemptRecord, {"retention": {"keep_last": "2"}}, "keep_last"),
        (AttemptRecord, {"retention": {"keep_all": True}}, "keep_all"),
        (Manifest, {"parent": {**PARENT, "step": None}}, r"parent\.step"),
        (Manifest, {"parent": {**PARENT, "extra": 1}}, "extra"),
        (Manifest, {"inputs": {"teacher": {"digest": 1}}}, "inputs"),
        (Artifact, {"metadata": []}, "metadata"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_malformed_record_is_damage_that_names_the_file_and_the_field(kind, edit, naming):
    through_text(kind, GOOD[kind])
    with pytest.raises(DamageError, match=rf"x\.json is damaged: .*{naming}"):
        through_text(kind, GOOD[kind] | edit)


def test_a_missing_field_is_named():
    with pytest.raises(DamageError, match=r"x\.json is damaged: .*missing.*base"):
        through_text(AttemptRecord, {"number": 1, "started": 1.5, "config": {}})


def test_a_newer_record_is_not_damage_whatever_its_fields():
    with pytest.raises(NewerFormatError, match=r"x\.json has format 99"):
        through_text(AttemptRecord, {"format": 99, "number": "one"})
