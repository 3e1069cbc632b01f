"""Which code an attempt records, and which differences between two records count as a change."""

import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import milepost
from milepost.core.store.code import provenance
from milepost.core.store.code.provenance import changed_sources, gather_code

PROJECT = {"train.py": "t", "model.py": "m", "lib/__init__.py": "", "lib/data.py": "d", "milepost/core/rng.py": "r"}


def code(sources):
    """The first file is the script, and each file's text stands in for its digest."""
    return {"mainfile": next(iter(sources)), "sources": [list(item) for item in sources.items()]}


def moved(name, new_name, text=None):
    return {new_name if one == name else one: (one == name and text) or old for one, old in PROJECT.items()}


@pytest.mark.parametrize(
    ("now", "changed"),
    [
        (PROJECT, []),
        (PROJECT | {"model.py": "edited"}, ["model.py"]),
        (PROJECT | {"model.py": "d", "lib/data.py": "m"}, ["model.py", "lib/data.py"]),
        (moved("model.py", "nets/model.py"), []),
        (moved("model.py", "nets/unet.py"), []),
        (moved("model.py", "nets/model.py", "edited"), ["nets/model.py"]),
        (moved("model.py", "model/__init__.py", "edited"), ["model/__init__.py"]),
        (moved("train.py", "main.py"), []),
        (moved("train.py", "main.py", "edited"), ["main.py"]),
        (moved("milepost/core/rng.py", "milepost/core/run/rng.py"), []),
        (moved("milepost/core/rng.py", "milepost/core/run/rng.py", "edited"), ["milepost/core/run/rng.py"]),
        (moved("model.py", "nets/model.py") | {"probes/model.py": "p"}, []),
    ],
)
def test_a_file_is_a_change_if_it_was_edited_wherever_it_lies_now(now, changed):
    assert changed_sources(code(PROJECT), code(now)) == changed


def test_watching_callbacks_may_bring_take_and_exchange_files():
    one = code(PROJECT | {"norms/__init__.py": "n", "norms/model.py": "nm"})
    another = code(PROJECT | {"speeds/__init__.py": "s", "probe.py": "p"})
    for before, now in [(code(PROJECT), one), (one, code(PROJECT)), (one, another), ({}, one)]:
        assert changed_sources(before, now) == []


def test_an_upgrade_is_one_entry_that_hides_none_of_the_users_files():
    before, now = ({"train.py": text} | {f"milepost/{n}.py": f"{text}{n}" for n in range(9)} for text in "ab")
    assert changed_sources(code(before), code(now)) == ["Milepost itself", "train.py"]


@pytest.mark.parametrize("linked", [False, True], ids=["installed", "linked"])
def test_all_of_milepost_is_recorded_but_for_what_only_reads_runs(tmp_path, monkeypatch, linked):
    package = tmp_path / "milepost"
    ran = ["_start.py", "core/deep/rng.py", "adapters/lightning.py", "observers/cli/analysis.py"]
    for name in [*ran, "analysis/plots.py", "cli/app.py", "__main__.py", "py.typed"]:
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_text(f"# {name}")
    if linked:
        (package / "core").symlink_to(shutil.move(package / "core", tmp_path))
    monkeypatch.setattr(provenance, "_PACKAGE", package)
    monkeypatch.setattr(provenance, "sys", SimpleNamespace(modules={}))  # Or the real package would pass for a user's.

    before, contents = gather_code()
    assert contents == {f"milepost/{name}": f"# {name}".encode() for name in ran}
    for name in ("analysis/plots.py", "cli/app.py", "adapters/lightning.py"):
        (package / name).write_text("# edited")
    assert changed_sources(before, gather_code()[0]) == ["milepost/adapters/lightning.py"]

    # A relaunch skips the search for secrets only in what the run holds already.
    (package / "_start.py").write_text('password = "hunter2hunter2"')
    edited, contents = gather_code(dict(before["sources"]))
    assert contents["milepost/_start.py"] == b'password = "***"'
    assert gather_code(dict(edited["sources"])) == (edited, contents)


def test_code_that_only_reads_is_left_out_even_when_it_has_been_imported():
    assert Path(milepost.open.__code__.co_filename).match("analysis/*/*.py")
    names = gather_code()[1].keys()
    assert {"milepost/_start.py", "milepost/core/store/code/provenance.py"} <= names
    assert not [name for name in names if name.startswith(("milepost/analysis/", "milepost/cli/"))]


SCRIPT = """
import sys, milepost
sys.path.insert(0, sys.argv[1])
import rates
with milepost.start("a", state={}) as run:
    for step in run.steps(int(sys.argv[2])):
        run.log({"rate": rates.RATE})
"""


def test_a_resume_stays_exact_when_a_file_moves_but_not_when_it_is_edited_on_the_way(launch, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    for last, (folder, rate) in enumerate([("first", 1), ("second", 1), ("third", 2)], 1):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "rates.py").write_text(f"RATE = {rate}")
        launch(tmp_path / "train.py", folder, last).expect()
    attempts = milepost.open(tmp_path / "runs")["a"].attempts
    assert [attempt.inexact for attempt in attempts] == [[], [], ["the code changed in third/rates.py"]]

    (tmp_path / "train.py").write_text(SCRIPT.replace('"a",', '"b", fork="a@3",'))
    output = launch(tmp_path / "train.py", "third", 4).expect().output
    assert "since its parent, the code changed in train.py" in output and "not exact" not in output


def test_a_resume_mends_a_spoilt_archive_and_keeps_one_that_is_only_packed_differently(tmp_path):
    def train(last):
        with milepost.start("a", root=tmp_path, state={"kept": milepost.Values(n=0)}) as run:
            for _ in run.steps(last):
                pass

    train(1)
    [path] = tmp_path.glob("a/sources/*.zip")
    whole = path.read_bytes()
    path.write_bytes(whole[:100] + bytes(50) + whole[150:])
    train(2)
    assert path.read_bytes() == whole
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = b"packed elsewhere"
    train(3)
    assert path.read_bytes().endswith(b"packed elsewhere")
