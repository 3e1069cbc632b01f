"""`milepost replay` on real scripts. Each launch is a new interpreter, so most are left to the soak."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

import milepost
from milepost.analysis.driving.stretches import even_cuts
from milepost.analysis.pages.advice import replay_advice
from milepost.core.store.additions import AdditionWriter, NewRow, attach_additions
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import Position
from milepost.core.store.side_journals import attach_new
from tests.observers.conftest import quick_s3_clients, seaweed, url  # noqa: F401
from tests.support.compare import curves
from tests.support.processes import PROJECT, wait_until
from tests.support.ways_in import LOSS

pytestmark = pytest.mark.usefixtures("quick_interpreters")
SCRIPT = str(PROJECT / "tests/support/hindsight.py")
NEW = ["grad", "by_sample", "val_norm"]


@pytest.fixture(autouse=True)
def _project_on_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PROJECT), prepend=os.pathsep)


@pytest.fixture
def train(launch, tmp_path):
    def run(*words, code=0, **env):
        launch(SCRIPT, *words, env=env).expect(code)
        (tmp_path / "after the loop").unlink()

    return run


@pytest.fixture
def replay(tmp_path):
    def run(steps, *words, jobs=1, code=0, command=(sys.executable, SCRIPT)):
        line = [sys.executable, "-m", "milepost", "replay", steps, f"--jobs={jobs}", "--", *command, *words]
        done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=False, timeout=400)
        assert done.returncode == code, done.stdout + done.stderr
        assert not (tmp_path / "after the loop").exists()
        return done.stdout + done.stderr

    return run


@pytest.fixture
def read(tmp_path):
    return lambda name: milepost.open(tmp_path / "runs")[name]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def points(run, name, first=0, last=1000):
    scale = 8 if name == "by_sample" else 1
    curve = run.curve(name)
    pairs = zip(curve.steps.tolist(), curve.values.tolist(), strict=True)
    return [(step, repr(value)) for step, value in pairs if first * scale <= step <= last * scale]


def histograms(run, first=0, last=1000):
    return [(one.step, one.read()) for one in run.media("weights") if first <= one.step <= last]


def assert_has_foresight(run, foresight, first, last):
    for name in NEW:
        assert points(run, name) == points(foresight, name, first, last) != []
    assert histograms(run) == histograms(foresight, first, last) != []


def test_stretches_side_by_side_add_curves_and_media_to_a_live_run(launch, train, replay, read, tmp_path, cli):
    train("foresight", "probe", "note")
    live = launch(SCRIPT, "a", "pause", "note")
    wait_until((tmp_path / "paused").exists)
    said = replay("a@7..15", "a", "probe", "note", "replaying", jobs=2)  # From mid-epoch to an epoch's end.
    assert "verified steps 5 to 8" in said and "verified steps 9 to 15" in said
    assert read("a").status == "RUNNING"
    (tmp_path / "go").touch()
    live.expect()
    assert_has_foresight(read("a"), read("foresight"), 7, 15)
    assert [one.step for one in read("a").media("note")] == list(range(1, 21))
    assert curves(read("a"), but=NEW) == curves(read("foresight"), but=NEW)
    assert len(read("a").attempts) == 1 and cli("verify", "a").code == 0


def test_a_new_line_that_draws_is_found_at_the_next_point_and_nothing_is_attached(train, replay, tmp_path):
    train("a", "sparse")
    before = files(tmp_path / "runs")
    said = replay("a@6..9", "a", "sparse", "probe", "draw", code=1)
    assert "at step 10: val was" in said and "draws random numbers" in said and "Traceback" not in said
    assert files(tmp_path / "runs") == before


@pytest.mark.soak
def test_the_advised_command_replays_the_step_in_which_an_unnamed_run_failed(train, read, tmp_path):
    train("foresight", "nan", "probe", code=1)
    train("", "nan", code=1)
    [name] = set(milepost.open(tmp_path / "runs")) - {"foresight"}
    command = replay_advice(read(name), 13).command
    path = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(f"{command} probe", shell=True, env={**os.environ, "PATH": path}, capture_output=True)
    assert b"Step 13 has raised AssertionError, as it did in the run" in done.stdout, done.stderr
    assert points(read(name), "grad") == points(read("foresight"), "grad", 13, 13) == [(13, "nan")]
    assert read(name).status == "FAILED" and len(milepost.open(tmp_path / "runs")) == 2


def test_what_cannot_be_replayed_is_refused_with_its_cause(cli):
    for name, fork in (("a", None), ("b", "a@8")):
        with milepost.start(name, state={"values": milepost.Values(n=0)}, save_every=8, fork=fork) as run:
            for step in run.steps(20):
                run.log({"loss": step})
    for steps, command, code, words in [
        ("a@5..21", "true", 2, "not a range within steps 1 to 20"),
        ("a@9..3", "true", 2, "not a range"),
        ("c@1..2", "true", 2, "there is no run 'c'"),
        ("b@5..12", "true", 2, "Steps up to 8 belong to its parent, 'a'"),
        ("a", "no-such-program", 2, "cannot run"),
        ("a", "true", 1, "without opening run 'a'"),
        ("a@3", "false", 1, "failed with exit code 1"),
    ]:
        outcome = cli("replay", steps, "--", command)
        assert outcome.code == code and words in outcome.err, outcome


def test_a_replay_corrects_an_earlier_one_and_leaves_the_scores_of_an_evaluation(tmp_path, caplog):
    with milepost.start("a", state={"values": milepost.Values(n=0)}, root=tmp_path) as run:
        for step in run.steps(2):
            run.log({"loss": step})
    folder = RunFolder(run.path)
    attach_new(folder, Position(1, 2), {"score": 0.5})
    for value in (1.0, 2.0):
        additions = AdditionWriter(tmp_path / "new")
        for step in (1, 2):
            additions.add(NewRow(step, step, {"score": value}))
        additions.close()
        attach_additions(folder, Position(1, 2), [tmp_path / "new"])
        assert folder.curve("score").values.tolist() == [value, 0.5]
    assert "keeps its scores in score" in caplog.text and caplog.text.count("this replaces") == 1


def test_jobs_get_parts_of_about_one_length():
    assert even_cuts(0, 100, range(10, 100, 10), 1) == []
    assert even_cuts(0, 120, range(10, 120, 10), 3) == [40, 80]
    assert even_cuts(0, 100, [1, 2, 3], 3) == [2, 3]
    assert even_cuts(0, 100, [10, 20], 8) == [10, 20]


@pytest.mark.soak
@pytest.mark.parametrize("loop", ["epochs", "plain"])
def test_overlapping_replays_complete_each_other_and_a_repeat_changes_nothing(train, replay, read, tmp_path, loop):
    train("foresight", loop, "probe")
    train("a", loop)
    replay("a@3..10", "a", loop, "probe")
    assert_has_foresight(read("a"), read("foresight"), 3, 10)
    replay("a", "another name", loop, "probe", jobs=3)
    # The last validation of plain loops is the code after the loop.
    assert points(read("a"), "val_norm") == points(read("foresight"), "val_norm", 1, 20 if loop == "epochs" else 19)
    assert points(read("a"), "by_sample") == points(read("foresight"), "by_sample")
    assert histograms(read("a")) == histograms(read("foresight"))
    before = files(tmp_path / "runs")
    assert "nothing to attach" in replay("a@2..", "a", loop, "probe")
    assert files(tmp_path / "runs") == before


@pytest.mark.soak
def test_a_curve_that_was_logged_now_and_then_is_filled_in(train, replay, read):
    train("foresight")
    train("a", "sparse")
    replay("a@..11", "a")
    assert points(read("a"), "loss") == points(read("foresight"), "loss", 1, 11) + points(
        read("foresight"), "loss", 14, 14
    )


@pytest.mark.soak
@pytest.mark.parametrize(
    ("steps", "word", "words"),
    [
        ("a@7..15", "short", "ended before step 11"),
        ("a@14..15", "short", "ended before step 13"),
        ("a@6..8", "renamed", "nothing vouches for steps 6 to 8"),
        ("a@9..15", "nan", "at step 13: loss was"),
    ],
)
def test_a_replay_that_proves_nothing_attaches_nothing(train, replay, tmp_path, steps, word, words):
    train("a")
    before = files(tmp_path / "runs")
    assert words in replay(steps, "a", "probe", word, code=1)
    assert files(tmp_path / "runs") == before


@pytest.mark.soak
@pytest.mark.parametrize("loop", ["epochs", "plain", "once"])
def test_a_mistake_in_a_new_line_reaches_no_finally_block_around_the_loop(train, replay, loop):
    train("a", loop)
    said = replay("a", "a", loop, "typo", code=1)
    assert "failed at step 7 with AttributeError" in said and "model.wieght" in said


@pytest.mark.soak
def test_the_first_command_of_a_run_that_was_extended_stops_at_its_last_loop(train, replay):
    train("a", "plain", "short")
    train("a", "plain")
    assert "verified steps 6 to 10" in replay("a@6..10", "a", "plain", "short")
    assert "ended before step 11" in replay("a", "a", "plain", "short", code=1)


@pytest.mark.soak
def test_a_fork_in_a_scripts_second_stage_is_replayed_and_the_first_is_not_trained_again(train, replay, read):
    train("a", "stages")
    train("foresight", "stages", "fork", "probe")
    train("b", "stages", "fork")
    replay("b", "", "stages", "fork", "probe")
    assert_has_foresight(read("b"), read("foresight"), 9, 20)
    assert len(read("first").attempts) == 1 and "grad" not in read("a").metrics


@pytest.mark.soak
def test_two_ranks_under_torchrun_are_replayed_side_by_side(launch_ranks, replay, read, tmp_path):
    launch_ranks(2, SCRIPT, "foresight", "probe").expect()
    launch_ranks(2, SCRIPT, "a").expect()
    (tmp_path / "after the loop").unlink()
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=3", SCRIPT)
    assert "at step 10: loss was" in replay("a@7..15", "a", "probe", "draw", command=torchrun, code=1)
    assert "Traceback" not in replay("a@7..15", "a", "probe", command=torchrun, jobs=2)
    assert_has_foresight(read("a"), read("foresight"), 7, 15)


@pytest.mark.soak
def test_a_killed_replay_leaves_no_process_and_no_trace(train, replay, read, tmp_path, monkeypatch):
    train("foresight", "probe")
    train("a")
    before = files(tmp_path / "runs")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    line = [sys.executable, "-m", "milepost", "replay", "a", "--", sys.executable, SCRIPT, "a", "probe", "pause"]
    with subprocess.Popen(line, cwd=tmp_path) as driver:
        wait_until((tmp_path / "paused").exists)
        started = psutil.Process(driver.pid).children(recursive=True)
        driver.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in started), 20)
    assert files(tmp_path / "runs") == before
    [left] = tmp_path.glob("milepost-*")
    os.utime(left, (0, 0))
    replay("a", "a", "probe")
    assert not list(tmp_path.glob("milepost-*"))
    assert_has_foresight(read("a"), read("foresight"), 1, 20)


@pytest.mark.soak
def test_only_the_checkpoint_that_is_needed_comes_from_the_bucket(train, replay, read, tmp_path, url, monkeypatch):  # noqa: F811
    train("foresight", "probe")
    train("a", MILEPOST_BUCKET_URL=url)
    shutil.rmtree(tmp_path / "runs/a")
    monkeypatch.setenv("MILEPOST_BUCKET_URL", url)
    said = replay("a@7..15", "a", "probe")
    assert said.count("fetched the checkpoint") == 1 and "checkpoint of step 4 " in said
    assert read("a").checkpoints == []
    assert_has_foresight(milepost.open(url)["a"], read("foresight"), 7, 15)
    assert len(milepost.open(url)["a"].checkpoints) == 6
    train("a")
    assert len(read("a").attempts) == 1 and read("a").checkpoints[-1].step == 20


@pytest.mark.soak
@pytest.mark.parametrize("way", ["start", "Trainer", "Experiment", "transformers", "lightning"])
def test_every_way_in_is_replayed(launch, replay, read, monkeypatch, way):
    script = str(PROJECT / "tests/support/ways_in.py")
    monkeypatch.setenv("WAY", way)
    launch(script, "with", "name=unbroken").expect()
    launch(script, "with", "name=foresight", env={"PROBE": 1}).expect()
    launch(script, "with", "name=a", env={"AT": "5 SIGTERM"}).expect(143)
    launch(script, "with", "name=a").expect()
    monkeypatch.setenv("PROBE", "1")
    monkeypatch.setenv("TAMPER", "1")
    assert f"at step 2: {LOSS} was" in replay("a@2..8", "with", "name=a", command=(sys.executable, script), code=1)
    monkeypatch.delenv("TAMPER")
    replay("a@2..8", "with", "name=a", command=(sys.executable, script), jobs=2)
    assert points(read("a"), "probe") == points(read("foresight"), "probe", 2, 8) != []
    assert (read("a").status, len(read("a").attempts)) == ("COMPLETED", 2)
