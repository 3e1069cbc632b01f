"""`milepost sweep` on real scripts. Most trials are forked from the tests' server; tests/soak has the slow ways."""

import json
import math
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import milepost
from milepost.analysis.pages.advice import resume_advice
from milepost.analysis.sweeping import pools
from milepost.core.store.sweeps import SweepFolder
from tests.support import swept
from tests.support.sweeping import SCRIPT, ForkingPool, assert_same_trial, standings, trial_with, work

GOAL = ("--minimize", "val/loss")


@pytest.fixture
def sweep(cli, monkeypatch):
    monkeypatch.setattr(pools, "LocalPool", ForkingPool)

    def call(*words, script=("own", "lr={lr}"), code=0):
        done = cli("sweep", *words, "--", sys.executable, SCRIPT, *script)
        assert done.code == code, done.out + done.err
        return done

    return call


def plain_curve(lr, first, steps):
    """The losses of a plain PyTorch loop whose rate becomes `lr` after the step `first`."""
    state = swept.plain_state(0.001, steps)
    losses = [swept.plain_step(**state) for _ in range(first)]
    state["schedule"].base_lrs = [lr]
    state["optimizer"].param_groups[0]["lr"] = lr * (1 - first / steps)
    return losses + [swept.plain_step(**state) for _ in range(steps - first)]


@pytest.mark.early
def test_halving_trains_each_step_once_and_a_paused_trial_goes_on_as_if_it_never_had(sweep, cli, launch, monkeypatch):
    launch(SCRIPT, "own").expect()
    words = ("s", "--from", "a@16", "--set", "lr=0.002,0.1,0.01,777", "--halving", *GOAL, "--jobs", "2")
    script = ("own", "lr={lr}", "steps=20")
    monkeypatch.setenv("KILL", "s-1 20")
    done = sweep(*words, script=script)
    assert [(one[0]["lr"], *one[1:3]) for one in standings()] == [
        ("0.1", "completed", 20),
        ("0.01", "paused", 18),
        ("0.002", "paused", 18),
        ("777", "paused", 18),
    ]
    assert done.out.splitlines()[1].split()[:2] == ["s-1", "0.1"]
    assert [step for step, count in work().items() if count > 1] == [("s-1", 19), ("s-1", 20)]  # It was killed there.
    assert cli("gc", "a", "--apply").code == 0 and milepost.open()["a"]._source.pinned()

    before = work()
    assert sweep(*words, script=script).out == done.out == cli("sweep", "s").out
    assert work() == before

    advised = resume_advice(milepost.open()["s-2"]).command.partition("milepost ")[2]
    assert cli(*shlex.split(advised)).code == 0
    for lr in ("0.1", "0.01"):
        trial = trial_with(lr=lr)
        assert trial.curve("loss").values.tolist() == pytest.approx(plain_curve(float(lr), 16, 20), rel=1e-6)
        assert (trial.group, trial.parent.name, trial.attempts[-1].verdict) == ("s", "a", "verified")

    printed = shlex.split(done.out.splitlines()[-1])
    mistaken = cli(*printed[printed.index("sweep") : -1], "lr=0.5")  # The run refuses another config.
    assert mistaken.code == 1 and "The best is s-1" in mistaken.out and "The best is s-1" in cli("sweep", "s").out
    assert cli(*printed[printed.index("sweep") : -1], "steps=24").code == 0
    assert (trial_with(lr="0.1").step, milepost.open()["a"].step) == (24, 20)


def test_bad_trials_do_not_end_a_sweep_and_more_values_extend_it(sweep, cli):
    done = sweep("s", "--set", "lr=666,777,888,0.01", "--maximize", "val/loss", "--jobs", "2")
    assert "s-0: ZeroDivisionError: a bad rate" in done.out and "s-2: it has not logged 'val/loss'" in done.out
    before = work()
    described = json.loads(sweep("s", "--set", "lr=0.1,666,0.01", "--maximize", "val/loss", "--json").out)
    assert {name for name, _ in work() - before} == {"s-4"}
    assert [one["name"] for one in described["trials"]] == ["s-3", "s-4", "s-0", "s-1", "s-2"]
    assert described["best"] == "s-3" and described["trials"][3]["score"]["value"] == "NaN"
    assert trial_with(lr="0.1").curve("loss").values.tolist() == plain_curve(0.1, 0, 20)

    before = work()
    assert "The best is s-4" in sweep("s", "--set", "lr=666,0.1", *GOAL, "--retry").out
    assert work() - before == {("s-0", 1): 1}
    assert "was started with the command" in sweep("s", "--set", "lr=1", *GOAL, script=["{lr}"], code=2).err
    refusal = sweep("s", "--from", "s-3", "--set", "lr=1", *GOAL, code=2).err
    assert "start fresh" in refusal
    milepost.start("s-baseline").close()
    assert cli(*shlex.split(refusal.split("`")[1])[1:], "--yes").code == 0
    assert list(milepost.open()) == ["s-baseline"]


def test_values_arrive_as_typed_and_secrets_are_nowhere(cli, monkeypatch, quick_interpreters):
    monkeypatch.setenv("PYTHONPATH", str(SCRIPT.parents[2]), prepend=":")
    text = """a "b" 'c' {lr} $(touch x); * \\"""
    secret = "Zq81Lm0xTt73Kd"
    script = [sys.executable, SCRIPT, "own", "lr=666", "text={text}", "out=o/{trial}", f"password={secret}"]
    done = cli("sweep", "s", "--set", f"text={text}", *GOAL, "--root", "else where", "--", *script)
    assert done.code == 1 and "no trial has a finite 'val/loss'" in done.err
    assert milepost.open("else where")["s-0"].config == {"lr": 666, "text": text, "out": "o/s-0", "password": "***"}
    assert "password=***" in done.err and secret not in done.out + done.err
    assert not [path for path in Path().rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]
    assert sorted(path.name for path in Path().iterdir()) == ["else where", "work"]
    refused = cli("sweep", "s", "--continue", "s-0", "--root", "else where", "--", *script[:-1], "password=***")
    assert refused.code == 2 and "Put it back" in refused.err


def test_a_run_that_the_script_opens_first_stays_itself(sweep, cli, launch):
    script = ("own", "lr={lr}", "teacher=1")
    assert "with --run" in sweep("s", "--set", "lr=0.1", *GOAL, script=script, code=2).err
    shutil.rmtree("runs/s-0")
    Path("work").unlink()
    sweep("s", "--set", "lr=0.1,0.2", *GOAL, "--run", "a", "--jobs", "2", script=script)
    Path("runs/s-0").rename("runs/base")
    sweep("t", "--from", "base@16", "--set", "lr=0.3", *GOAL, script=script)
    steps = {name: run.step for name, run in milepost.open().items()}
    assert steps == {"teacher": 3, "base": 20, "s-1": 20, "t-0": 20} and set(work().values()) == {1}


def test_a_setting_without_effect_is_named_and_a_break_is_no_pause(sweep):
    done = sweep("s", "--set", "x=1,2", *GOAL, "--halving", script=("own", "x={x}", "stop=10"))
    assert "Every trial with another x has the very same score" in done.out
    assert [one[1:3] for one in standings()] == [("completed", 10)] * 2


@pytest.mark.soak
@pytest.mark.parametrize("way", ["wandb", "track"])
def test_a_script_without_a_state_is_swept_and_begins_again_after_a_kill(cli, monkeypatch, way):
    monkeypatch.setattr(pools, "LocalPool", ForkingPool)
    monkeypatch.setenv("WAY", way)
    monkeypatch.setenv("AT", "5 SIGTERM")
    words = ["sweep", "s", "--set", "seed=1", "--minimize", "loss/total_loss", "--", sys.executable]
    words += [SCRIPT.with_name("ways_in.py"), "seed={seed}"]
    assert "s-0 is stopped" in cli(*words).err and len(milepost.open()["s-0"].attempts) == 3
    monkeypatch.delenv("AT")
    assert cli(*words).code == 0
    [(name, run)] = milepost.open().items()
    curve = run.curve("loss/total_loss")
    assert (name, curve.steps.tolist(), standings()[0][3].value) == ("s-0", [*range(1, 9)], curve.values[-1])


@pytest.mark.soak
def test_a_range_is_searched_and_halved(sweep):
    sweep("s", "--set", "lr=1e-3..1e-1:log", "--trials", "2", "--halving", *GOAL, "--jobs", "2")
    best, other = standings()
    assert (best[1:3], other[1:3]) == (("completed", 20), ("paused", 10))
    assert 0.1 >= float(best[0]["lr"]) > float(other[0]["lr"]) >= 0.001


@pytest.mark.parametrize(
    "way", ["trainer", *(pytest.param(way, marks=pytest.mark.soak) for way in ("epochs", "transformers", "lightning"))]
)
def test_every_way_in_forks_with_its_own_rate_and_pauses_without_a_trace(sweep, launch, way):
    launch(SCRIPT, way).expect()
    script = (way, "lr={lr}")
    words = (
        "--from",
        "a@4",
        "--set",
        "lr=0.003,0.03",
        "--minimize",
        "eval_loss" if way == "transformers" else "val/loss",
    )
    sweep("s", *words, "--halving", "--jobs", "2", script=script)
    best, other = standings()
    assert (best[:3], other[1:3]) == (({"lr": "0.03"}, "completed", 20), ("paused", 12))
    sweep("whole", *words[:3], "lr=0.03", *words[4:], script=script)
    assert_same_trial(trial_with(lr="0.03"), milepost.open()["whole-0"])
    if way in ("transformers", "lightning"):  # Their own checkpoints are apart too.
        assert all(len(list(Path("out", name).iterdir())) == 1 for name in ("s-0", "s-1", "whole-0"))
    assert set(work().values()) == {1} and not math.isclose(best[3].value, other[3].value)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("s --set lr=1,2 --minimize x -- true", "has no {lr}"),
        ("s --set lr=1,2 --minimize x -- true {lr} {rl}", "has {rl}, which no --set names"),
        ("s --set lr=1,2 -- true {lr}", "--minimize METRIC or --maximize"),
        ("s --set lr=1,2 --minimize x", "needs settings and a command"),
        ("s --set lr --minimize x -- true {lr}", "--set takes KEY="),
        ("s --set lr=1, --minimize x -- true {lr}", "is empty"),
        ("s --set lr=1,1 --minimize x -- true {lr}", "a value twice"),
        ("s --set lr=1..2 --minimize x -- true {lr}", "--trials N"),
        ("s --set lr=2..1 --trials 2 --minimize x -- true {lr}", "from a lower number"),
        ("s --set lr=0..1:log --trials 2 --minimize x -- true {lr}", "above 0"),
        ("s --set lr=1..2:lin --trials 2 --minimize x -- true {lr}", "is no range"),
        ("s --set lr=1..2 --trials 1001 --minimize x -- true {lr}", "at most 1,000"),
        ("s --set k=hunter2x,b --minimize x -- true --password {k}", "looks like a secret"),
        ("s --set lr=1 --from b@3 --minimize x -- true {lr}", "The nearest: 0, 2, 4"),
        ("s --set lr=1 --from c --minimize x -- true {lr}", "there is no run 'c'"),
        ("s --set lr=1 --sbatch gpus=1 --minimize x -- true {lr}", "jobs of --slurm"),
        ("s --set lr=1 --minimize x -- no-such-program {lr}", "no such program"),
        ("../s --set lr=1 --minimize x -- true {lr}", "cannot name a run"),
        ("taken --set lr=1 --minimize x -- true {lr}", "there is a run 'taken-0' already"),
        ("held --set lr=1 --minimize x -- true {lr}", "is being driven by another command"),
        ("s --continue s-0 -- true", "there is no sweep 's'"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(cli, root, line, words):
    (root / "a").rename(root / "taken-0")
    lock = SweepFolder(root, "held").lock
    assert lock.acquire()
    done = cli("--root", root, "sweep", *line.split())
    lock.release()
    assert (done.code, words in done.err, "hunter2x" in done.err) == (2, True, False), done
    assert sorted(milepost.open(root)) == ["b", "taken-0"]


def test_a_range_without_optuna_says_what_to_install(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    done = cli("sweep", "s", "--set", "lr=1..9", "--trials", "2", *GOAL, "--", "true", "{lr}")
    assert done.code == 2 and "`sweep` extra" in done.err


def test_a_command_without_a_run_fails_and_a_newer_record_is_refused(cli):
    done = cli("sweep", "s", "--set", "lr=1", *GOAL, "--", "true", "{lr}")
    assert done.code == 1 and "without opening a run" in done.out
    path = SweepFolder(Path("runs"), "s").record_path
    path.write_text(path.read_text().replace('"format": 2', '"format": 99'))
    assert "Upgrade Milepost" in cli("sweep", "s").err
