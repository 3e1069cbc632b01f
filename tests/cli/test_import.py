"""`milepost import`, on logs that torch's own writer has made."""

import errno
import io
import itertools
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
import torch
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

import milepost
from milepost.analysis.importing import run_writing


@pytest.fixture
def writer(cli, monkeypatch):
    """Its clock takes a second for each event, so that the order of events is never in doubt."""
    clock = itertools.count(1_700_000_000)
    fake = SimpleNamespace(time=lambda: float(next(clock)))
    monkeypatch.setattr("torch.utils.tensorboard.writer.time", fake)
    monkeypatch.setattr("tensorboard.summary.writer.event_file_writer.time", fake)
    return lambda folder="logs", **options: SummaryWriter(folder, **options)


@pytest.fixture
def imported(cli):
    def call(folder="logs"):
        outcome = cli("import", folder, "--name", "old")
        assert outcome.code == 0, outcome.err
        assert cli("verify", "old").code == 0
        return milepost.open("runs")["old"]

    return call


def points(curve):
    return list(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))


def of_launch(launch, steps):
    return [(step, launch) for step in steps]


def train(writer, launch, first, last, folder="logs", **options):
    """With tags on three scales of steps."""
    with writer(folder, **options) as one:
        one.add_text("notes", f"launch {launch}", 0)
        for step in range(first, last + 1):
            one.add_scalar("loss", launch, step)
            if step % 2 == 0:
                one.add_scalar("by_tokens", launch, step * 1000 + launch)
            if step % 5 == 0:
                one.add_scalar("by_epoch", launch, step // 5)
                one.add_text("sample", str(launch), step)


def test_every_kind_of_value_comes_along(writer, imported, cli):
    picture = torch.arange(36, dtype=torch.uint8).view(3, 3, 4)
    jpeg = io.BytesIO()
    PIL.Image.new("RGB", (2, 1)).save(jpeg, "JPEG")
    with writer() as one:
        one.add_scalar("old style", 0.5, 1, walltime=1234.5)
        one.add_scalar("new\nstyle", 0.1, -2, new_style=True, double_precision=True)
        one.add_scalar("old style", float("nan"), 2)
        one.add_image("picture", picture, 3)
        photo = Summary.Value(tag="photo", image=Summary.Image(encoded_image_string=jpeg.getvalue()))
        one.file_writer.add_summary(Summary(value=[photo]), 3)
        one.add_histogram("weights", np.array([0.0, 0.25, 1.0]), 4, bins=2)
        one.add_text("answer", "<b>é</b> https://me:pw@host", 5)
        one.add_pr_curve("precision", torch.ones(2), torch.ones(2), 1)
        one.add_hparams(
            {"lr": 0.1, "layers": 2, "net": "a", "bias": True, "api_key": "sk-0123456789abcdef"}, {"best": 3}
        )
    outcome = cli("import", "logs", "--name", "old")
    assert "pr_curves (1)" in outcome.err
    run = imported()
    assert run.config == {"lr": 0.1, "layers": 2, "net": "a", "bias": True, "api_key": "***"}
    assert run.metrics == ["best", "new\\nstyle", "old style"]
    assert points(run.curve("new\\nstyle")) == [(-2, 0.1)]
    assert (run.curve("old style").times[0], str(run.curve("old style").values[1])) == (1234.5, "nan")
    assert np.array_equal(run.media("picture")[0].load(), picture.permute(1, 2, 0))
    assert run.media("photo")[0].load().format == "PNG"
    [weights], [answer] = run.media("weights"), run.media("answer")
    assert (weights.step, weights.load().counts.tolist(), weights.load().edges.tolist()) == (4, [2, 1], [0, 0.5, 1])
    assert (answer.step, answer.load()) == (5, "<b>é</b> https://***@host")
    assert "histogram" in cli("show", "old").out
    assert "COMPLETED" in cli("ls").out
    with pytest.raises(milepost.UsageError, match="another name"):
        milepost.start("old", config=run.config)


@pytest.mark.parametrize("purges", [False, True])
def test_restarts_become_attempts_on_every_scale_of_steps(writer, imported, cli, purges, monkeypatch):
    monkeypatch.setattr(run_writing, "_BLOCK_POINTS", 7)
    for launch, first, last in ((1, 1, 27), (2, 21, 30), (3, 11, 33), (4, 21, 26)):
        train(writer, launch, first, last, purge_step=first if purges else None)
    run = imported()
    kept = of_launch(1, range(1, 11)) + of_launch(3, range(11, 21)) + of_launch(4, range(21, 27))
    assert points(run.curve("loss")) == kept
    assert points(run.curve("by_tokens")) == [(step * 1000 + n, n) for step, n in kept if step % 2 == 0]
    assert points(run.curve("by_epoch")) == [(step // 5, n) for step, n in kept if step % 5 == 0]
    assert [(one.step, int(one.load())) for one in run.media("sample")] == [one for one in kept if one[0] % 5 == 0]
    assert [one.load() for one in run.media("notes")] == ["launch 4"]
    tails = [of_launch(1, range(11, 28)), of_launch(2, range(21, 31)), of_launch(3, range(21, 34))]
    assert [points(tail) for tail in run.tails("loss")] == tails
    assert sum(map(len, run.tails("by_epoch"))) == 3 + 2 + 2
    assert [(one.base, one.step) for one in run.attempts] == [(None, 27), ((1, 10), 30), ((1, 10), 33), ((3, 20), 26)]
    assert (np.diff(run.curve("loss", x="time").x) > 0).all()


def test_a_step_that_goes_back_within_a_file_is_a_restart_only_if_it_was_there_before(writer, imported):
    with writer() as one:
        for launch, steps in ((1, [1, 2, 4, 3, 5, 6]), (2, [5, 6, 7])):
            for step in steps:
                one.add_scalar("lr", launch, step - (step == 1))
                one.add_scalar("loss", launch, step)
                one.add_scalar("no steps", 1)
        one.add_scalar("loss", 2, 8)
    run = imported()
    assert points(run.curve("loss")) == of_launch(1, range(1, 5)) + of_launch(2, range(5, 9))
    assert points(run.curve("lr"))[1:] == points(run.curve("loss"))[1:-1]
    assert len(run.curve("no steps")) == 9


def test_writers_beside_each_other_and_evaluations_afterwards_lose_nothing(writer, imported):
    with writer() as first, writer() as second, writer(purge_step=0) as evaluation:
        for step in range(1, 7):
            for number, one in enumerate((first, second)):
                one.add_scalar("loss", number, step)
                one.add_scalar("epoch", step // 3, step)
            if step > 4:
                evaluation.add_scalar("score", 1, step - 3)
    with writer() as late:
        late.add_scalar("score", 1, 1)
        late.add_scalar("score", 2, 2)
        late.add_scalar("epoch", 0, 0)
    run = imported()
    assert points(run.curve("loss")) == [(step, number) for step in range(1, 7) for number in (0, 1)]
    assert points(run.curve("score")) == [(1, 1), (2, 2), (3, 1)]
    assert [points(tail) for tail in run.tails("score")] == [[(2, 1)]]


def test_a_tree_has_runs_and_the_parts_of_runs(writer, cli):
    train(writer, 1, 1, 2, "logs/lightning_logs/version_0")
    with writer("logs/lightning_logs/version_1"):
        pass
    for split in ("train", "validation"):
        with writer(f"logs/keras@home/{split}") as one:
            one.add_scalar("epoch_loss", len(split), 0)
    for launch, steps in ((1, range(1, 7)), (2, range(3, 5))):
        with writer("logs/lines") as one:
            for step in steps:
                one.add_scalars("all/loss", {"a": launch, "b": launch}, step)
    with writer("logs/sweep") as one:
        for rate in (1, 2):
            one.add_hparams({"rate": rate}, {"score": rate}, run_name=f"try{rate}")
    assert cli("import", "logs").code == 0
    runs = milepost.open("runs")
    assert {name: runs[name].metrics for name in runs} == {
        "logs-keras_home": ["train/epoch_loss", "validation/epoch_loss"],
        "logs-lightning_logs-version_0": ["by_tokens", "loss"],
        "logs-lines": ["all/loss/a", "all/loss/b"],
        "logs-sweep-try1": ["score"],
        "logs-sweep-try2": ["score"],
    }
    assert (runs["logs-sweep-try2"].config, runs["logs-sweep-try2"].group) == ({"rate": 2}, "logs")
    assert points(runs["logs-lines"].curve("all/loss/b")) == [(1, 1), (2, 1), (3, 2), (4, 2)]
    assert len(runs["logs-lines"].attempts) == 2


def test_damage_costs_only_what_it_hit_and_is_named(writer, cli, tmp_path):
    with writer() as one:
        for step in range(5):
            one.add_scalar("loss", step, step)
    [file] = (tmp_path / "logs").iterdir()
    file.write_bytes(file.read_bytes().replace(b"loss", b"boss", 1)[:-3])
    (tmp_path / "logs/events.out.tfevents.0").write_bytes(b"no event file at all")
    (tmp_path / "logs/events.out.tfevents.1").touch()
    outcome = cli("import", "logs")
    assert outcome.code == 0
    assert all(words in outcome.err for words in ("1 of its events", "is cut short", "its last 20 of 20 bytes"))
    assert milepost.open("runs")["logs"].curve("loss").steps.tolist() == [1, 2, 3]


def test_a_full_disk_fails_the_import_and_costs_no_medium(writer, cli, monkeypatch):
    class Full(io.BytesIO):
        def write(self, content):
            raise OSError(errno.ENOSPC, "No space left on device")

    train(writer, 1, 1, 5)
    monkeypatch.setattr("tempfile.TemporaryFile", lambda dir: Full())
    assert "No space left" in cli("import", "logs").err
    assert list(milepost.open("runs")) == []


def test_it_can_be_repeated_and_replaces_nothing(writer, cli, root, tmp_path, monkeypatch):
    train(writer, 1, 1, 2, "runs/logs")  # Where torch puts them by default.
    assert cli("import", "runs/logs").out.startswith("logs-imported: 3 points and 1 media")
    assert "imported already" in cli("import", "runs/logs").out
    train(writer, 2, 3, 4, "runs/logs")
    (tmp_path / "empty").mkdir()
    for arguments, words in (
        (["runs/logs"], "has changed since"),
        (["runs/logs", "--name", "a", "--root", root], "exists already"),
        (["runs/logs", "--name", "logs"], "exists already"),
        (["runs/logs", "--name", "../x"], "cannot name a run"),
        (["empty"], "no TensorBoard log"),
        (["nowhere"], "no folder"),
    ):
        outcome = cli("import", *arguments)
        assert (outcome.code, words in outcome.err) == (2, True), outcome.err
    assert milepost.open("runs")["logs-imported"].step == 2
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == ["logs", "logs-imported"]
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "pip install tensorboard" in cli("import", "runs/logs").err


def test_a_killed_import_leaves_no_run_and_needs_no_torch(writer, imported, tmp_path):
    train(writer, 1, 1, 5)
    script = """
import os, sys
from milepost.cli import main
os.rename = lambda *paths: os._exit(9 + ("torch" in sys.modules))
main(["import", "logs", "--name", "old"])
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert list(milepost.open("runs")) == []
    assert len(imported().curve("loss")) == 5
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["old"]


def test_the_database_of_the_environment_gets_the_run(writer, imported, mongo_url, monkeypatch):
    train(writer, 1, 1, 7)
    train(writer, 2, 4, 10)
    monkeypatch.setenv("MILEPOST_MONGO_URL", mongo_url)
    expected = points(imported().curve("by_tokens"))
    shutil.rmtree("runs")
    run = milepost.open(mongo_url)["old"]
    assert points(run.curve("by_tokens")) == expected
    assert [(one.step, one.load()) for one in run.media("sample")] == [(5, "2"), (10, "2")]
