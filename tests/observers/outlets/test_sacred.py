import collections
import json
import os
import signal
import textwrap

import numpy as np
import pandas as pd
import pytest
import sacred
from sacred.observers import FileStorageObserver

import milepost

OURS = """
import os, signal
import milepost
from tests.support.toys import Regression, regression_data


class Noting(milepost.Callback):
    def on_training_step_end(self, model, data_batch, output_batch, loss_dict, iteration=0):
        ex.log_scalar("counted", iteration * 10)
        ex.log_scalar("by_samples", iteration, step=iteration * 64)
        ex.info.setdefault("first_step", iteration)
        if iteration == 2:
            self.trainer.add_artifact("ours.txt", b"from the trainer")
            self.log("val/answer", milepost.Text("yes"))
        if str(iteration) == os.environ.get("FAIL_AT"):
            raise RuntimeError("crash")
        if str(iteration) == os.environ.get("STOP_AT"):
            os.kill(os.getpid(), signal.SIGTERM)


ex = milepost.Experiment("mine", Regression, {"noting": {"_target_": Noting}})


@ex.config
def defaults():
    size = 40
    twice = 2 * size
    api_key = None
    trainer = {"max_iter": 6, "save_ckpt_iter": 2}


@ex.automain
def main(_run, size, twice, api_key):
    with _run.open_resource(__file__) as file:
        assert "Noting" in file.read()
    print("key is real:", api_key == "hunter" + "2")
    ex.train(regression_data(size))
    with open("note.txt", "w") as file:
        file.write("hello")
    _run.add_artifact("note.txt", name="notes/final.txt", metadata={"kind": "note"})
    return twice
"""

STOCK = """
import os
import milepost
import sacred

ex = sacred.Experiment("stock", save_git_info=False)
milepost.track(ex)
ex.add_config(points=5, signal=0, fail=False)


@ex.automain
def main(_run, points, signal, fail):
    print("hello from", _run._id)
    for step in range(points):
        _run.log_scalar("loss", step / 2)
        _run.log_scalar("backwards", step, points - step)
    _run.info["answer"] = 42
    _run.add_artifact(__file__, name="script.py")
    if signal:
        os.kill(os.getpid(), signal)
    assert not fail, "as asked"
    return 0.5
"""


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "script.py").write_text(textwrap.dedent(text))
        return tmp_path / "script.py"

    return write


def read(path):
    return json.loads(path.read_text())


def test_log_scalar_info_and_files_survive_a_crash_and_a_resume(launch, script, tmp_path):
    launch(script(OURS), "with", "name=a", "size=24", env={"FAIL_AT": 5}).expect(1)
    launch(script(OURS), "with", "name=a", "-c", "second try").expect()

    run = milepost.open(tmp_path / "runs")["a"]
    assert (run.result, run.attempts[-1].info, run.attempts[-1].meta["comment"]) == (
        48,
        {"first_step": 1},
        "second try",
    )
    assert run.curve("counted").steps.tolist() == [0, 1, 2, 3, 4, 5]
    assert run.curve("counted").values.tolist() == [10, 20, 30, 40, 50, 60]
    assert run.curve("by_samples").steps.tolist() == [64, 128, 192, 256, 320, 384]
    assert dict(run.artifacts) == {"ours.txt": b"from the trainer", "notes/final.txt": b"hello"}
    assert [one.name for one in run._source.artifacts() if one.kind == "resource"] == [str(tmp_path / "script.py")]


def test_other_observers_get_everything_but_the_secrets(launch, script, tmp_path):
    path = script(OURS.replace('name="notes/final.txt"', 'name="final.txt"'))
    assert "key is real: True" in launch(path, "with", "name=a", "api_key=hunter2", "-F", "files").expect().output

    run, files = milepost.open(tmp_path / "runs")["a"], tmp_path / "files/1"
    metrics, record = read(files / "metrics.json"), read(files / "run.json")
    assert metrics["loss/total_loss"]["values"] == run.curve("loss/total_loss").values.tolist()
    assert metrics["counted"]["steps"] == [0, 1, 2, 3, 4, 5]
    assert (record["status"], record["result"], sorted(record["artifacts"])) == (
        "COMPLETED",
        80,
        ["final.txt", "ours.txt", "val_answer_00000002.txt"],
    )
    assert len(record["resources"]) == 1 and read(files / "info.json") == {"first_step": 1}
    assert "step 6/6" in (files / "cout.txt").read_text()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_other_observers_see_a_stop_signal_as_an_interruption(launch, script, tmp_path):
    launch(script(OURS), "with", "name=a", "-F", "files", env={"STOP_AT": 3}).expect(128 + signal.SIGTERM)
    assert read(tmp_path / "files/1/run.json")["status"] == "INTERRUPTED"


def test_one_line_gives_a_stock_experiment_the_journal_and_the_mirror(launch, script, tmp_path, mongo_url):
    points = 400_000  # More than fit into stock Sacred's document.
    output = launch(script(STOCK), "with", f"points={points}", "-m", mongo_url).expect().output
    if "milepost sync" in output:  # The mirror's wait at exit is bounded, and this machine may be busy.
        from milepost.cli import main

        with pytest.raises(SystemExit, match="0"):
            main(["sync", mongo_url, "--root", os.fspath(tmp_path / "runs")])

    for (run,) in (milepost.open(place).values() for place in (tmp_path / "runs", mongo_url)):
        assert (run.status, run.result, run.step, run.checkpoints) == ("COMPLETED", 0.5, points, [])
        assert (run.config["points"], run.attempts[-1].info, list(run.artifacts)) == (
            points,
            {"answer": 42},
            ["script.py"],
        )
        assert run.curve("loss").values.tolist() == [step / 2 for step in range(points)]
        assert run.curve("backwards").values.tolist() == list(range(points))[::-1]
        assert f"hello from {run.name}" in output


@pytest.mark.parametrize(("word", "code", "status"), [("fail=True", 1, "FAILED"), ("signal=15", 143, "INTERRUPTED")])
def test_a_stock_experiment_that_ends_badly_says_so_and_keeps_its_points(launch, script, tmp_path, word, code, status):
    launch(script(STOCK), "with", word).expect(code)
    (run,) = milepost.open(tmp_path / "runs").values()
    assert (run.status, len(run.curve("loss"))) == (status, 5)


def test_tables_in_info_keep_their_numbers_and_what_is_too_large_costs_nothing_else(tmp_path, capsys):
    ex = sacred.Experiment("stock", interactive=True, save_git_info=False)
    milepost.track(ex, root=tmp_path)
    huge = "x" * 5_000_000

    @ex.main
    def main(_run):
        _run.info.update(huge=huge, scores={"table": pd.DataFrame({"fd": np.arange(100) / 7})})
        _run.log_scalar("loss", 1, np.float32(2))
        return huge

    assert ex.run().result is huge
    (run,) = milepost.open(tmp_path).values()
    assert (run.status, run.result, run.curve("loss").steps.tolist()) == ("COMPLETED", None, [2])
    assert run.attempts[-1].info == {"scores": {"table": {"fd": {str(row): row / 7 for row in range(100)}}}}
    assert capsys.readouterr().err.count("so it is not stored") == 2


class Unreadable(collections.UserDict):
    def __iter__(self):
        raise OSError("its file is closed")


def tracked(tmp_path, main, **config):
    """The finished Sacred run, and ours."""
    ex = sacred.Experiment("stock", interactive=True, save_git_info=False)
    ex.observers.append(FileStorageObserver(tmp_path / "files", copy_sources=False))
    milepost.track(ex, root=tmp_path / "runs")
    ex.add_config({"lr": 1, **config})
    ex.main(main)
    done = ex.run()
    (run,) = milepost.open(tmp_path / "runs").values()
    assert (done.status, run.status) == ("COMPLETED", "COMPLETED")
    return done, run


def test_no_point_fails_a_tracked_script_and_what_is_left_out_is_named_once(tmp_path, capsys):
    values = ["text", None, 1, [1, 2], {"a": 1}, 10**400, 2]

    def main(_run):
        assert isinstance(_run.observers[0], FileStorageObserver)
        for value in values:
            _run.log_scalar("values", value)
            _run.log_scalar("two\nlines", 1)
        for step in (-3, 0.75, 2.25, "end", 10**30, float("nan")):
            _run.log_scalar("steps", 1, step)
        _run.log_scalar(7, 1)

    done, run = tracked(tmp_path, main)
    done.log_scalar("late", 1)
    assert {name: run.curve(name).steps.tolist() for name in run.metrics} == {
        "values": [2, 6],
        "steps": [-3, 1, 2, 3, 4, 5],
        "7": [0],
    }
    assert read(tmp_path / "files/1/metrics.json")["values"]["values"] == values
    warnings = [line for line in capsys.readouterr().err.splitlines() if line.startswith("milepost: warning")]
    names = ("'values'", r"'two\nlines'", "'steps'", "'late'")
    assert [sum(name in line for line in warnings) for name in names] == [1, 1, 2, 1]


def test_an_entry_or_a_file_that_cannot_be_stored_costs_no_other(tmp_path, capsys):
    def main(_run):
        _run.info.update(odd=Unreadable(), first="x" * 3_000_000, second="x" * 2_000_000, fine=1)
        _run.add_artifact(tmp_path / "missing")
        _run.add_artifact(__file__, 3, metadata=[1], content_type=4)
        _run.add_artifact(__file__, "fine", metadata={"odd": Unreadable(), "fine": 1})
        return [Unreadable()]

    _, run = tracked(tmp_path, main, huge="x" * 5_000_000)
    assert (sorted(run.config), list(run.attempts[0].info)) == (["lr", "seed"], ["second", "fine"])
    assert [(one.name, one.metadata) for one in run._source.artifacts()] == [("3", {}), ("fine", {"fine": 1})]
    output = capsys.readouterr().err
    assert all(name in output for name in ("config['huge']", "info['odd']", "info['first']", "'missing'", "the result"))


def test_a_tracked_script_keeps_its_keyboard_interrupt_and_its_handlers(tmp_path):
    def main():
        signal.raise_signal(signal.SIGUSR1)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    received = []
    handlers = {signal.SIGUSR1: lambda *unused: received.append(1), signal.SIGINT: signal.default_int_handler}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        tracked(tmp_path, main)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    assert received == [1]


def test_a_slip_in_a_tracked_scripts_options_has_no_traceback(tmp_path, capsys):
    ex = sacred.Experiment("stock", interactive=True, save_git_info=False)
    milepost.track(ex, root=tmp_path)
    ex.main(lambda: None)
    with pytest.raises(SystemExit):
        ex.run_commandline(["script", "-l", "bogus"])
    output = capsys.readouterr().err
    assert "--loglevel takes" in output and "Traceback" not in output


def test_a_stock_experiments_unobserved_commands_record_nothing(launch, script, tmp_path):
    assert "points = 5" in launch(script(STOCK), "print_config").expect().output
    launch(script(STOCK), "-u").expect()
    assert not (tmp_path / "runs").exists()


def test_under_torchrun_each_rank_of_a_stock_script_is_a_run_of_its_own(launch_ranks, script, tmp_path):
    launch_ranks(2, script(STOCK)).expect()
    runs = list(milepost.open(tmp_path / "runs").values())
    assert [(run.status, run.curve("loss").values.tolist()) for run in runs] == [("COMPLETED", [0, 0.5, 1, 1.5, 2])] * 2
