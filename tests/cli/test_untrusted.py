"""Every command, given runs and files that someone else made or that something else spoilt."""

import io
import json
import shutil
import sys
import warnings
from contextlib import suppress
from dataclasses import replace

import h5py
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from typer.main import get_command

import milepost
from milepost.analysis.reading.lookup import run_named
from milepost.analysis.reading.summary import describe
from milepost.cli import app, main
from milepost.core.checkpoint.snapshot import Snapshotter
from milepost.core.checkpoint.write import write_checkpoint
from milepost.core.errors import MilepostError
from milepost.core.methods.edm import EDM
from milepost.core.store.checkpoints.checkpoint_file import read_meta
from milepost.core.store.folder import RunFolder
from milepost.core.store.record_files import decode_record, encode_record, read_record, write_record
from milepost.core.store.side_journals import attach_new
from tests.support.denoisers import SMALL_NET, small_method
from tests.support.mangling import checkpoint_parts, mangled_json, seal_checkpoint, seeded
from tests.support.toys import train

RECORDS = ["run.json", "attempts/0001/attempt.json", "attempts/0002/attempt.json", "attempts/0001/artifacts.jsonl"]
ESCAPE = "\x1b]0;title\x07\x1b[2J"


def loop(name, root, steps, **options):
    state = {"model": torch.nn.Linear(1, 1)}
    with milepost.start(name, root=root, config={"lr": 1}, state=state, best_metric="loss", **options) as run:
        for step in run.steps(steps):
            run.log({"loss": 1 / step})
            if step == 1:
                run.add_artifact("note.txt", b"note")


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    """`a` is a resumed fork of `b`, and x.h5 its export."""
    folder = tmp_path_factory.mktemp("pristine")
    loop("b", folder / "runs", 2)
    loop("a", folder / "runs", 4, fork="b@2")
    for record in folder.glob("runs/*/attempts/*/attempt.json"):
        fields = read_record(record)
        del fields["code"]["sources"][2:], fields["code"]["dependencies"][2:]
        write_record(record, fields)
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(folder / "runs/a"), str(folder / "x.h5")])
    return folder


@pytest.fixture
def copy(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path, dirs_exist_ok=True)


def refused(cli, *words):
    """Whether the command failed. `cli` lets a traceback through, which fails the test."""
    code, out, err = cli(*words)
    assert code in (0, 1, 2) and "\x1b" not in out + err and len(err) < 2000
    assert not code or "milepost: error: " in err or "DAMAGED" in out
    return bool(code)


@seeded(8)
@given(st.data(), st.sampled_from(RECORDS))
def test_a_senseless_record_breaks_no_command_and_hides_no_other_run(cli, pristine, copy, data, name):
    path, good = copy / "runs/a" / name, (pristine / "runs/a" / name).read_text()
    path.write_text(encode_record(mangled_json(data, decode_record(good, name))) + "\n")
    try:
        for words in ("show a", "curves a --x time --tails", "diff a b", "pin a@best", "gc --keep-last 1"):
            refused(cli, *words.split())
        assert {row["name"]: row["status"] for row in json.loads(cli("ls", "--json").out)}["b"] == "COMPLETED"
        assert "b: intact" in cli("verify").out and not refused(cli, "show", "b")
    finally:
        path.write_text(good)


@seeded(8)
@given(st.data())
def test_a_senseless_record_in_an_export_breaks_no_command(cli, pristine, copy, data):
    manifest, arrays = checkpoint_parts(pristine / "x.h5")
    arrays[-1] = json.dumps(mangled_json(data, json.loads(arrays[-1]))).encode()
    seal_checkpoint(copy / "x.h5", manifest, arrays)
    for words in ("ls x.h5", "show x.h5", "curves x.h5 --x time", "diff x.h5 b"):
        refused(cli, *words.split())


def read_whole(run):
    """What the commands read of a run, without the cost of a command line."""
    json.dumps(describe(run))
    return [run.curve(name, "time") for name in run.metrics], dict(run.artifacts)


@seeded(60)
@given(st.data(), st.sampled_from([*RECORDS, "x.h5"]))
def test_senseless_records_are_read_or_refused_with_our_own_error(pristine, copy, data, name):
    if packed := name == "x.h5":
        manifest, arrays = checkpoint_parts(pristine / name)
        arrays[-1] = json.dumps(mangled_json(data, json.loads(arrays[-1]))).encode()
        seal_checkpoint(copy / name, manifest, arrays)
    else:
        for one in RECORDS:
            good = read_record(pristine / "runs/a" / one)
            (copy / "runs/a" / one).write_text(encode_record(mangled_json(data, good) if one == name else good) + "\n")
    with warnings.catch_warnings(action="ignore"), suppress(MilepostError, FileNotFoundError, IsADirectoryError):
        read_whole(run_named(copy / "runs", str(copy / name) if packed else "a"))


@pytest.mark.parametrize("edit", [{"kind": "../../../../out"}, {"file": "../../x.h5"}, {"file": "/a\0"}])
def test_a_fork_follows_no_record_out_of_a_folder(cli, copy, edit, capsys):
    path = copy / "runs/a/attempts/0001/artifacts.jsonl"
    path.write_text(encode_record(read_record(path) | edit) + "\n")
    loop("c", copy / "runs", 5, fork="a@4")
    assert "is damaged" in capsys.readouterr().err and "is damaged" in cli("export", "a", "y.h5").err
    assert list(milepost.open()["c"].artifacts) == list(milepost.open("y.h5").artifacts) == []
    assert sorted(one.name for one in copy.iterdir()) == ["runs", "x.h5", "y.h5"]


@pytest.mark.parametrize("name", [*RECORDS, "attempts/0002/journal.open"])
def test_a_huge_file_or_a_folder_in_place_of_a_record_hides_no_other_run(cli, copy, name):
    with open(path := copy / "runs/a" / name, "wb") as file:
        file.truncate(2**32)
    for _ in range(2 if name != "run.json" else 1):
        assert "a: DAMAGED" in (out := cli("verify").out) and "b: intact" in out
        assert not refused(cli, "ls") and not refused(cli, "show", "b")
        if path.is_file():
            path.unlink()
            path.mkdir()


def plain_hdf5():
    with h5py.File(content := io.BytesIO(), "w") as file:
        file["x"] = [1]
    return content.getvalue()


@pytest.mark.parametrize("kind", ["empty", "hdf5", "cut", "folder"])
def test_every_command_refuses_a_foreign_checkpoint_by_name(cli, copy, kind):
    whole = (copy / "x.h5").read_bytes()
    if kind == "folder":
        (copy / "odd.h5").mkdir()
    content = {"empty": b"", "hdf5": plain_hdf5()}.get(kind, whole[: len(whole) // 2])
    (copy / ("odd.h5/rank-00000.h5" if kind == "folder" else "odd.h5")).write_bytes(content)
    commands = ["show", "curves", "plot", "report", "verify", "sample", "eval", "pin", "gc", "diff x.h5"]
    for words in [*(f"{one} odd.h5" for one in commands), "export odd.h5 y.pth", "ema odd.h5 --sigma-rel 0.1"]:
        code, out, err = cli(*words.split())
        assert code in (1, 2) and "odd.h5" in out + err, words


@pytest.fixture
def diffusion(copy):
    """Turns run `a` into one of EDM, with an EMA snapshot. Gives the path of that."""

    def make(config):
        folder, net = RunFolder(copy / "runs/a"), small_method(EDM).net
        last, config = folder.checkpoints()[-1], {"model": {"net": SMALL_NET, "sample_steps": 2}, **config}
        meta = read_meta(last.path) | {"method": "edm", "config": config}
        meta |= {"averages": {"ema": {"gamma": 5.0, "n": 4}}, "parameters": [key for key, _ in net.named_parameters()]}
        folder.ema_snapshots_path.mkdir()
        for path in (last.path, snapshot := folder.ema_snapshot_path(last.position)):
            write_checkpoint(path, Snapshotter().take({"model": {"ema": net.state_dict()}}), meta)
        attach_new(folder, last.position, {"ema/ema_beta": 0.75**6})
        folder.write_attempt(replace(folder.attempts()[-1], config=config))
        return snapshot

    return make


def test_a_senseless_ema_snapshot_or_checkpoint_meta_breaks_no_command(cli, diffusion):
    manifest, arrays = checkpoint_parts(path := diffusion({"trainer": {"callbacks": {}}, "strategy": {"qat": False}}))
    commands = [["ema", "a", "--sigma-rel", 0.1], ["sample", path, "-n", 1], ["verify", "a"], ["diff", path, "b"]]
    assert not any(refused(cli, *words) for words in commands)

    @seeded(8)
    @given(st.data())
    def check(data):
        seal_checkpoint(path, {**manifest, "meta": mangled_json(data, manifest["meta"])}, arrays)
        for words in commands:
            refused(cli, *words)

    check()


def test_no_command_imports_what_a_config_names(cli, copy, diffusion, monkeypatch, mongo_url):
    (copy / "named_by_config.py").write_text("import milepost\nclass Callback(milepost.Callback): ...\n")
    monkeypatch.syspath_prepend(copy)
    callbacks = {"own": {"_target_": "named_by_config.Callback"}}
    model = {"net": SMALL_NET, "sample_steps": 2, "net_optimizer": {"_target_": "named_by_config.Adam"}}
    diffusion({"trainer": {"callbacks": callbacks}, "model": model})
    commands = [
        *("ls", "show a", "curves a", "plot a -m loss", "report a -m loss", "diff a b", "diff a@4 b@2", "verify"),
        *("export a y.h5", "show y.h5", "export a y.pth", "sample a -n 1", "eval a -n 12", "ema a --sigma-rel 0.1"),
        *("pin a", "gc --apply", f"sync {mongo_url}", f"show a --root {mongo_url}"),
        *("tag a x", "note a x", "mv a c", "rm c --yes"),
    ]
    for words in commands:
        assert not refused(cli, *words.split()) and "named_by_config" not in sys.modules, words
    # `board` only syncs, and starts two programs of fixed names. `check` reads no stored run.
    # Nor does `import`, and `view` shows the parts of `report`. `replay` runs only the command that it is given.
    # `sweep` launches only a command that it is given.
    others = {"board", "check", "import", "replay", "sweep", "view"}
    assert {words.split()[0] for words in commands} | others == set(get_command(app).commands)

    monkeypatch.setitem(sys.modules, "named_by_config", None)  # So that it is forgotten afterwards.
    del sys.modules["named_by_config"]
    train("trained", callbacks=callbacks)
    assert "named_by_config" in sys.modules


def test_hostile_names_stay_text_and_stay_in_their_folder(cli, tmp_path, mongo_url):
    name, metrics = "[red]=$x$<b>", ["../../out", "$where", "a.b", "[blink]$\\frac$", "=1+1", "\u202etxt"]
    artifacts = ["../../../../../out", str(tmp_path / "out"), ESCAPE, "$set", "a\0b", "\ud800", "", "x" * 999]
    with milepost.start(name, config={ESCAPE: ESCAPE, "$set": {"a.b": 1}, "tags": [ESCAPE]}) as run:
        for _ in run.steps(2):
            run.log(dict.fromkeys(metrics, 1))
        for artifact in artifacts:
            run.add_artifact(artifact, b"content")
        with pytest.raises(MilepostError, match="printable"):
            run.log({ESCAPE: 1})
    assert not refused(cli, "sync", mongo_url)
    for root in ("runs", mongo_url):
        found = milepost.open(root)[name]
        assert found.metrics == sorted(metrics) and dict(found.artifacts) == dict.fromkeys(artifacts, b"content")
        for words in (["ls"], ["show", name], ["curves", name]):
            assert not refused(cli, *words, "--root", root) and name in (out := cli(*words, "--root", root).out)
            assert all(line.isprintable() for line in out.split("\n"))
    assert [one.name for one in tmp_path.iterdir()] == ["runs"] and not list(tmp_path.rglob("out"))
    assert not refused(cli, "plot", name, "-m", "[[]blink*", "-o", "x.svg")
    assert "<b>" not in (tmp_path / "x.svg").read_text()
