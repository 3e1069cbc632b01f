"""What makes lists and reports of many runs quick must not change what they say."""

import json
import math
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import milepost
from milepost.analysis.pages import census
from milepost.analysis.reading.runs import run_in
from milepost.analysis.reading.summary import FIELDS, summarize
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal.journal_reader import OPEN_NAME, glance_at_last_step
from milepost.core.store.record_files import read_record, write_record
from milepost.core.store.records import CLOSE, DIVERGED, FAILED, RUNNING, Position
from milepost.core.store.skimming import skim

RELEASED = Path(__file__).parents[1] / "release/format-1/runs"


def told(path):
    summary = summarize(path.name, run_in(path))
    return {name: summary.field_value(name) for name in FIELDS} | {"leaves": summary.leaves}


def train(name, last, config=None, **options):
    with milepost.start(name, config, root="runs", save_every=2, **options) as run:
        for step in run.steps(last):
            run.log({"loss": 1 / step})
            run.log({"other": step, "third": 0})
    return RunFolder(run.path)


def test_a_skimmed_run_is_told_as_one_that_is_read_in_full(cli):
    config = {"opt": {"lr": 0.1}, "group": "from the config", "tags": ["x"], "text": 'é\n "code": "started"'}
    train("resumed", 2, config, notes="Two\nlines")
    train("resumed", 4, config)
    train("fork", 6, config, fork="resumed@2", project="p")
    killed = train("killed", 3)
    killed.write_attempt(replace(killed.attempts()[0], status=RUNNING, step=None))
    shutil.copytree(RELEASED, "runs", dirs_exist_ok=True)
    paths = sorted(Path("runs").iterdir())
    assert {path.name for path in paths if skim(RunFolder(path))} >= {"resumed", "fork", "a", "b"}
    quick = [told(path) for path in paths]

    for path in [*Path("runs").glob("*/*.json"), *Path("runs").glob("*/attempts/*/attempt.json")]:
        path.write_text(json.dumps(json.loads(path.read_text())))
    assert not any(skim(RunFolder(path)) for path in paths)
    assert quick == [told(path) for path in paths]
    assert [one["error"] for one in quick] == [None] * len(paths)

    train("endless", 1, {"clip": math.inf})
    assert told(Path("runs/endless"))["leaves"] == {"clip": math.inf}
    released = max(Path("runs/a").glob("attempts/*/attempt.json"))
    released.write_text(json.dumps(json.loads(released.read_text()) | {"config": {"clip": math.inf}}, indent=1))
    shutil.copy(RELEASED / "a/run.json", "runs/a")
    assert told(Path("runs/a"))["leaves"] == {"clip": math.inf}


def test_a_changed_byte_anywhere_in_the_newest_record_makes_a_run_unreadable(cli):
    folder = train("a", 1, {"lr": 0.1})
    # The checksum is of the values, and a time with another seventeenth digit may be the same number.
    folder.write_attempt(replace(folder.attempts()[0], started=1.5, stopped=2.5))
    path = folder.record_path(1)
    good = path.read_bytes()
    for place in [*range(0, 2000, 37), *range(2000, len(good), 997), *range(len(good) - 5, len(good))]:
        path.write_bytes(good[:place] + bytes([good[place] ^ 1]) + good[place + 1 :])
        assert summarize("a", run_in(folder.path)).status == "UNREADABLE", place


def test_the_two_ends_of_a_long_open_journal_tell_its_last_step(cli):
    with milepost.start("a", root="runs") as run:
        for step in run.steps(400):
            run.log({f"metric/{number}": step for number in range(12)})
            if step > 200:  # Its layout is declared in the middle of the file.
                run.log({"late": step})
            if step % 8 == 0:
                run.wait()
                path = RunFolder(run.path).attempt_path(1)
                assert glance_at_last_step(path) == step
        assert (path / OPEN_NAME).stat().st_size > 40_000


def test_an_older_record_that_is_cut_short_vouches_for_nothing(cli):
    folder = train("a", 1)
    first = folder.attempts()[0]
    for number in (2, 3):
        folder.attempt_path(number).mkdir()
        folder.write_attempt(replace(first, number=number, base=Position(number - 1, 1), verdict="verified"))
    assert told(folder.path)["verdict"] == "verified"
    os.truncate(folder.record_path(2), 2000)
    assert told(folder.path)["verdict"] == "unchecked"


@pytest.fixture
def twelve(cli):
    """`r0` is the oldest."""
    original = train("original", 2)
    for number in range(12):
        path = shutil.copytree(original.path, Path(f"runs/r{number}"))
        write_record(path / "run.json", read_record(path / "run.json") | {"uid": str(number), "created": 1 + number})
    shutil.rmtree(original.path)


def test_a_report_of_many_runs_looks_into_the_newest_and_the_troubled_and_names_all(cli, twelve, monkeypatch):
    monkeypatch.setattr(census, "MAX_REVIEWED", 6)
    for name in ("r1", "r2", "r3"):
        folder = RunFolder(Path("runs", name))
        folder.write_attempt(replace(folder.attempts()[0], status=FAILED))
    for name, verdict in (("r0", DIVERGED), ("r4", CLOSE)):
        folder = RunFolder(Path("runs", name))
        folder.attempt_path(2).mkdir()
        folder.write_attempt(replace(folder.attempts()[0], number=2, base=Position(1, 2), verdict=verdict))
    Path("runs/r5/run.json").write_text("{")

    outcome = cli("report")
    assert "It looks into 6 of 12 runs" in outcome.out
    assert "cannot read run 'r5'" in outcome.err
    detailed, others = Path("report.html").read_text().split('<section id="others">')
    assert "This report looks into 6 of these runs" in detailed
    assert "The records of 3 of them show trouble too" in detailed
    assert {number for number in range(12) if f"</i>r{number}<" in detailed} == {11, 10, 9, 5, 0, 3}
    assert {number for number in range(12) if f"<td>r{number}<" in others} == {1, 2, 4, 6, 7, 8}

    assert cli("report", "--where", "status=failed").out == "Wrote report.html, with 3 findings\n"


def test_rm_lists_the_root_no_more_often_for_many_runs_than_for_one(cli, twelve, monkeypatch):
    listed = []
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path=".": listed.append(path) or scandir(path))

    def listings(*names):
        listed.clear()
        assert cli("rm", "--yes", *(f"runs/{name}" for name in names)).code == 0
        return sum(not isinstance(path, int) and Path(path).name == "runs" for path in listed)

    assert listings("r0") == listings(*(f"r{number}" for number in range(1, 12)))
    assert not os.listdir("runs")
