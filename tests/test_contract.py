"""What holds through every way in. A new way joins by an entry in `WAYS`, and gets every test here."""

import re
import shlex
import shutil
import signal
from functools import cache

import numpy as np
import pytest

import milepost
from tests.observers.conftest import quick_s3_clients, seaweed, url  # noqa: F401
from tests.support.compare import assert_same_run, curves, final_state
from tests.support.processes import Process
from tests.support.ways_in import LOSS, SAVE_EVERY, STEPS, WAYS

SCRIPT = "tests/support/ways_in.py"
NO_EVENT = "0"
WITHOUT_STATE = {"track", "wandb"}  # They have no checkpoints, so nothing to save or resume.
FORK_ADVICE = {
    "start": r"milepost\.start\(NEW_NAME, fork='(a@\d+)'",
    "Trainer": r"milepost\.Trainer\(.*NEW_NAME.*, fork='(a@\d+)'",
    "Experiment": r"ways_in\.py with fork=(a@\d+) name=NEW_NAME seed=1",
    "transformers": r"milepost\.attach\(trainer, NEW_NAME, fork='(a@\d+)'",
    "lightning": r"milepost\.attach\(trainer, NEW_NAME, fork='(a@\d+)'",
}

every_way = pytest.mark.parametrize("way", WAYS, scope="module")
ways_with_state = pytest.mark.parametrize("way", [way for way in WAYS if way not in WITHOUT_STATE], scope="module")


@pytest.fixture
def train(launch, way):
    return lambda *words, **env: launch(SCRIPT, *(["with", *words] if words else []), env={"WAY": way, **env})


@pytest.fixture
def runs(tmp_path):
    return lambda: milepost.open(tmp_path / "runs")


@pytest.fixture(scope="module")
def first_launch(tmp_path_factory):
    """The ended process and the root of run `a`. Many tests begin with the same launch, which is made only once."""

    @cache
    def launch_once(way, event):
        folder = tmp_path_factory.mktemp("first")
        process = Process(SCRIPT, "with", "name=a", cwd=folder, env={"WAY": way, "AT": event})
        return process.wait(), folder / "runs"

    return launch_once


@pytest.fixture
def begin(first_launch, way, tmp_path):
    """As `train("name=a", AT=event).wait()`, but the test's root gets a copy of that launch's run."""

    def copy_run(event=NO_EVENT, way=way):
        process, root = first_launch(way, event)
        shutil.copytree(root, tmp_path / "runs")
        return process

    return copy_run


@pytest.fixture
def unbroken(first_launch, way):
    process, root = first_launch(way, NO_EVENT)
    process.expect()
    return milepost.open(root)["a"]


def saved(run):
    return [checkpoint.step for checkpoint in run.checkpoints]


def refusal(process):
    assert process.wait().code in (1, 2), process.output  # A script that catches nothing ends with Python's 1.
    return process.output


@every_way
def test_a_run_completes_with_every_point(way, unbroken):
    assert (unbroken.status, unbroken.step, len(unbroken.attempts)) == ("COMPLETED", STEPS, 1)
    assert unbroken.curve(LOSS).steps.tolist() == list(range(1, STEPS + 1))
    assert saved(unbroken) == ([] if way in WITHOUT_STATE else [0, SAVE_EVERY, STEPS])


@every_way
def test_a_run_without_a_name_gets_a_new_one_unless_the_environment_names_it(train, runs):
    for process in (train(), train(), train(MILEPOST_RUN="named")):
        process.expect()
    assert len(runs()) == 3 and "named" in runs()


@every_way
def test_a_name_that_leaves_the_root_is_refused(train, tmp_path):
    assert "'../a'" in refusal(train(MILEPOST_RUN="../a"))
    assert not [path for path in tmp_path.iterdir() if path.is_dir() and any(path.iterdir())]


@every_way
def test_the_environments_mirrors_get_the_run(way, train, runs, mongo_url, url, tmp_path, monkeypatch):  # noqa: F811
    train("name=a", MILEPOST_MONGO_URL=mongo_url, MILEPOST_BUCKET_URL=url).expect()
    mirrored = milepost.open(mongo_url)["a"]
    assert (mirrored.status, curves(mirrored)) == ("COMPLETED", curves(runs()["a"]))

    # On another machine, which has only the bucket.
    elsewhere = {"MILEPOST_ROOT": tmp_path / "elsewhere", "MILEPOST_BUCKET_URL": url}
    if way in WITHOUT_STATE:
        Process("src/milepost/__main__.py", "sync", url, "--fetch", "a", cwd=tmp_path, env=elsewhere).expect()
    else:
        train("name=a", **elsewhere).expect()
    fetched = milepost.open(tmp_path / "elsewhere")["a"]
    assert [one.started for one in fetched.attempts] == [one.started for one in mirrored.attempts]
    assert curves(fetched) == curves(mirrored)


@every_way
def test_a_live_run_has_one_writer(way, train, runs, unbroken, tmp_path):
    first = train("name=a", AT="5 pause").wait_for("paused")
    assert runs()["a"].status == "RUNNING"
    if way in WITHOUT_STATE:  # It never continues a run, so it takes another name.
        train("name=a").expect()
        assert len(runs()) == 2
    else:
        assert f"run 'a' is live (process {first.pid} on" in refusal(train("name=a"))
    (tmp_path / "go").touch()
    first.expect()
    assert (len(runs()["a"].attempts), curves(runs()["a"])) == (1, curves(unbroken))


@every_way
@pytest.mark.parametrize(
    ("event", "status"), [("fail", "FAILED"), ("interrupt", "INTERRUPTED"), ("SIGKILL", "DEAD")], ids=str
)
def test_a_step_that_is_cut_short_gives_its_status_and_no_checkpoint(way, begin, train, runs, unbroken, event, status):
    assert begin(f"6 {event}").code != 0
    run = runs()["a"]
    assert run.status == status
    assert ("ZeroDivisionError" in "".join(run.attempts[-1].fail_trace)) == (status == "FAILED")
    assert [alert.kind for alert in run.alerts] == ["failure"] * (status == "FAILED")
    if way not in WITHOUT_STATE:
        assert saved(run) == [0, SAVE_EVERY]
        train("name=a").expect()
        assert_same_run(runs()["a"], unbroken)
        assert [one.verdict for one in runs()["a"].attempts] == ["unchecked", "verified"]


@ways_with_state
@pytest.mark.parametrize(("event", "step"), [("6 SIGKILL", SAVE_EVERY + 1), ("6 SIGTERM", 7)])
def test_a_resume_that_trains_otherwise_has_diverged(begin, train, runs, event, step):
    begin(event)
    output = train("name=a", TAMPER=1).expect().output
    assert len(re.findall(rf"has diverged.* step {step} differs in state\['model'\]", output)) == 1
    assert (runs()["a"].status, runs()["a"].attempts[-1].verdict) == ("COMPLETED", "diverged")


@every_way
@pytest.mark.parametrize(
    "name",
    ["SIGTERM", "SIGINT", "SIGUSR1", *(pytest.param(one, marks=pytest.mark.soak) for one in ("SIGHUP", "SIGUSR2"))],
)
def test_a_stop_signal_saves_its_step(way, begin, runs, name):
    code = begin(f"6 {name}").code
    assert runs()["a"].status == "INTERRUPTED"
    if way not in WITHOUT_STATE:
        assert saved(runs()["a"]) == [0, SAVE_EVERY, 6]
    if way not in WITHOUT_STATE or name != "SIGINT":  # Such a script keeps its KeyboardInterrupt.
        assert code == 128 + signal.Signals[name]


@every_way
def test_a_run_under_nohup_outlives_its_terminal(train, runs):
    train("name=a", AT="6 SIGHUP", NOHUP=1).expect()
    assert runs()["a"].step == STEPS


@every_way
def test_an_earlier_handler_is_called_once_after_the_save(way, train):
    output = train("name=a", AT="6 SIGUSR2", HANDLES="SIGUSR2").wait().output
    found = "RUNNING with []" if way in WITHOUT_STATE else f"INTERRUPTED with [0, {SAVE_EVERY}, 6]"
    assert re.findall("the handler finds the run (.*)", output) == [found]


@every_way
@pytest.mark.parametrize("is_named", [False, True], ids=["unnamed", "named"])
def test_the_printed_command_resumes_the_run(way, begin, train, launch, runs, unbroken, is_named):
    first = begin("6 SIGTERM") if is_named else train(AT="6 SIGTERM")
    output = first.expect(143).output
    commands = re.findall(r"To resume it:\n  (.*)", output)
    if way in WITHOUT_STATE:
        assert commands == []
        return
    (typed,) = map(shlex.split, commands)
    variables = dict([typed.pop(0).split("=")] if "=" in typed[0] else [])
    assert "continues from step 6" in launch(*typed[1:], env={"WAY": way, **variables}).expect().output
    (run,) = runs().values()
    assert_same_run(run, unbroken)
    assert run.attempts[-1].verdict == "verified"


@ways_with_state
def test_relaunching_a_finished_run_changes_no_file(begin, train, tmp_path):
    def files():
        return {path: path.read_bytes() for path in (tmp_path / "runs").rglob("*") if path.is_file()}

    begin().expect()
    before = files()
    assert f"is complete at step {STEPS}" in train("name=a").expect().output
    assert files() == before


@ways_with_state
def test_a_changed_config_is_refused_with_advice_that_works(way, begin, train, runs):
    begin("6 SIGTERM").expect(143)
    output = refusal(train("name=a", "seed=1"))
    assert "run 'a' was started with seed=0, not 1" in output
    assert (runs()["a"].status, len(runs()["a"].attempts)) == ("INTERRUPTED", 1)
    assert re.search(FORK_ADVICE[way], output)[1] == "a@6"


@ways_with_state
def test_a_fork_continues_its_parent_under_another_name(begin, train, runs, unbroken):
    begin("6 SIGTERM").expect(143)
    train("name=b", "fork=a@6").expect()
    assert (runs()["b"].parent.name, runs()["b"].parent.step) == ("a", 6)
    assert_same_run(runs()["b"], unbroken)


@ways_with_state
def test_a_run_of_another_experiment_is_refused(begin, train, runs):
    begin(way="track").expect()
    assert "run 'a' belongs to the experiment 'toy'" in refusal(train("name=a"))
    assert len(runs()["a"].attempts) == 1


@ways_with_state
def test_a_guard_undoes_a_glitch_and_repeats_a_skip(train, runs, unbroken):
    train("name=a", ON_NAN="stop", GLITCHES="4").expect()
    assert [(one.step, one.kind) for one in runs()["a"].incidents] == [(5, "transient")]  # Its loss shows it.
    assert curves(runs()["a"]) == curves(unbroken)
    assert final_state(runs()["a"], "model", "optimizer") == final_state(unbroken, "model", "optimizer")

    assert "milepost replay b@6..6 -- " in train("name=b", ON_NAN="stop", BAD_STEPS="6").expect(1).output
    assert (runs()["b"].status, saved(runs()["b"])[-1]) == ("FAILED", 5)
    train("name=b", ON_NAN="skip", BAD_STEPS="6", AT="8 SIGKILL").expect(-9)
    train("name=b", BAD_STEPS="6").expect()  # It has no guard, and executes step 6 again.
    run = runs()["b"]
    assert [(one.step, one.kind, one.decision) for one in run.incidents] == [(6, "reproducible", "skip")]
    assert (run.attempts[-1].base.step, run.attempts[-1].inexact, run.step) == (5, [], STEPS)
    assert np.isfinite(run.curve(LOSS).values).all()
