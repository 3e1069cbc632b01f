import json
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest

import milepost
from milepost.core.checkpoint import export
from milepost.core.errors import DamageError, DamageWarning, NewerFormatError, NotFoundError, UsageError
from milepost.core.store.history import packing
from milepost.core.store.records import Position
from milepost.core.store.side_journals import attach_new
from tests.support.compare import assert_same_run, curves, leaves
from tests.support.own_loop import train


def annotate(run, step, state):
    run._attempt.log_at("drawn/elsewhere", step / 3, 100 - step)
    run.add_artifact(f"../note {step}.txt", f"step {step}".encode())
    run.log({"text": milepost.Text(f"text {step}")})


@pytest.fixture
def original(cli):
    """A run of two attempts with an abandoned tail and a score attached later, exported at step 8 of 12."""
    train(last=7, during=annotate)
    run = train(rewind=4, during=annotate)
    attach_new(run._source, Position(1, 4), {"eval/score": 0.5})
    assert cli("export", "a@8", "x.h5").code == 0
    return run


def test_the_file_alone_gives_the_curves_up_to_its_step(original):
    whole = {name: original._source.curve(name) for name in original.metrics if name != "final"}
    state = leaves(milepost.load_checkpoint(original.checkpoints[2].path))
    shutil.rmtree("runs")
    for run in (milepost.open("x.h5"), milepost.open("x.h5")["a"]):
        assert run.metrics == sorted(whole) and run.curve("loss").steps.tolist() == [*range(1, 9)]
        for name, points in whole.items():
            curve, kept = run.curve(name), points.take(points.steps <= 8)
            np.testing.assert_array_equal([curve.steps, curve.values, curve.times], [kept.drawn_at, *kept[1:3]])
        assert (run.config, run.step, run.status, len(run.attempts)) == ({"lr": 0.01}, 8, "INTERRUPTED", 2)
        assert dict(run.artifacts) == {f"../note {step}.txt": f"step {step}".encode() for step in range(1, 9)}
    assert leaves(milepost.load_checkpoint("x.h5")) == state
    with pytest.raises(NotFoundError, match="'a'"):
        milepost.open("x.h5")["x"]


def test_plain_h5py_browses_curves_and_records(original):
    with h5py.File("x.h5") as file:
        np.testing.assert_array_equal(file["curves/loss/values"], original.curve("loss").values[:8])
        assert file["curves/eval/score/steps"][()].tolist() == [4]
        assert json.loads(file["run/record"][()])["attempts"][-1]["config"] == {"lr": 0.01}
        assert file["state/model/0.weight"].shape == (8, 4)


def test_reading_commands_take_the_file_without_torch(original, cli):
    script = (
        "import sys, milepost\nfrom milepost.cli import main\nmilepost.open('x.h5').curve('loss')\n"
        "for line in ('ls x.h5', 'show x.h5', 'verify x.h5', 'diff x.h5 a'):\n"
        "    try: main(line.split())\n    except SystemExit as stop: assert stop.code == 0, line\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "INTERRUPTED" in done.stdout and "x.h5: intact" in done.stdout and "Curves: the same" in done.stdout


def test_a_fork_of_the_file_equals_a_fork_of_the_run_and_continues_without_it(original, cli, tmp_path):
    expected = train("b", last=14, lr=0.02, fork="a@8")
    train("b", last=10, lr=0.02, fork="x.h5", root="elsewhere")
    (tmp_path / "x.h5").unlink()
    fork = train("b", last=14, lr=0.02, fork="x.h5", root="elsewhere")
    assert curves(fork, but=["final"]) == curves(expected, but=["final"])
    assert leaves(milepost.load_checkpoint(fork.checkpoints[-1].path)) == leaves(
        milepost.load_checkpoint(expected.checkpoints[-1].path)
    )
    assert (fork.parent.uid, fork.parent.step) == (expected.parent.uid, 8)
    assert dict(fork.artifacts) == dict(expected.artifacts)
    assert cli("verify", "b", "--root", "elsewhere").code == 0
    with pytest.raises(NotFoundError, match=r"no file x\.h5"):
        train("c", fork="x.h5")


def test_an_export_of_an_export_or_of_its_fork_loses_nothing(original, cli):
    assert cli("export", "x.h5", "y.h5").code == 0
    assert_same_run(milepost.open("y.h5"), milepost.open("x.h5"))
    fork = train("b", fork="y.h5")
    assert cli("export", "b", "z.h5").code == 0
    assert_same_run(milepost.open("z.h5"), fork)
    assert milepost.open("z.h5").status == "COMPLETED"
    assert cli("export", "x.h5", "x.h5").code == 2


def test_a_long_journal_survives_the_file_and_a_fork(cli):
    with milepost.start("a") as run:
        for step in run.steps(20_000):
            run.log({"loss": 1 / step, "loss/steps": -step} if step % 7 else {"rare": step})
    assert cli("export", "a", "x.h5").code == 0
    with milepost.start("b", fork="x.h5"):
        pass
    assert curves(milepost.open()["b"]) == curves(milepost.open()["a"])


def test_a_checkpoint_outside_any_run_is_exported_without_curves(original, cli):
    shutil.copy(original.checkpoints[-1].path, "lone.h5")
    code, _, err = cli("export", "lone.h5", "y.h5")
    assert code == 0 and "no curves" in err
    assert leaves(milepost.load_checkpoint("y.h5")) == leaves(milepost.load_checkpoint("lone.h5"))
    with pytest.raises(UsageError, match="without curves"):
        milepost.open("y.h5")


def test_a_damaged_curve_is_named(original, cli):
    with h5py.File("x.h5") as file:
        offset = file["curves/late/values"].id.get_offset()
    with open("x.h5", "r+b") as file:
        file.seek(offset)
        file.write(b"\1")
    code, out, _ = cli("verify", "x.h5")
    assert code == 1 and "/curves/late/values" in out


def test_points_lost_before_the_export_are_still_reported(original, cli):
    (original._source.attempt_path(1) / "journal.sealed").write_bytes(b"")
    assert cli("export", "a@8", "x.h5").code == 0
    with pytest.warns(DamageWarning, match="packed from a damaged run"):
        milepost.open("x.h5")


def test_artifacts_beyond_the_limit_are_named_and_left_out_but_no_medium_is(original, cli, monkeypatch, tmp_path):
    monkeypatch.setattr(packing, "MAX_ARTIFACT_BYTES", 45)
    assert "note 8.txt" in cli("export", "a@8", "x.h5").err
    assert len(milepost.open("x.h5").artifacts) == 7
    file = tmp_path / "x.h5"
    file.write_bytes(file.read_bytes().replace(b"text 8", b"next 8"))
    *whole, spoilt = milepost.open("x.h5").media("text")
    assert [item.load() for item in whole] == [f"text {step}" for step in range(1, 8)]
    with pytest.raises(DamageError, match="checksum"):
        spoilt.load()


@pytest.mark.parametrize(
    ("edit", "error"),
    [
        (lambda record: record["journals"][-1].update(side="../../../../out"), DamageError),
        (lambda record: record["artifacts"][0].update(kind="../../../out"), DamageError),
        (lambda record: record["attempts"][0]["code"].update(digest="../../out"), DamageError),
        (lambda record: record["journals"][0].update(attempt="../../out"), DamageError),
        (lambda record: record.update(format=3), NewerFormatError),
    ],
)
def test_records_that_cannot_be_trusted_are_refused(original, cli, monkeypatch, tmp_path, edit, error):
    def edited(*arguments, **named):
        *arrays, last = packing.pack_branch(*arguments, **named)
        edit(record := json.loads(last.value.tobytes()))
        return [*arrays, last._replace(value=np.array(json.dumps(record).encode()))]

    monkeypatch.setattr(export, "pack_branch", edited)
    assert cli("export", "a@8", "x.h5").code == 0
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(error):
        train("b", fork="x.h5")
    assert sorted(tmp_path.rglob("*")) == before
