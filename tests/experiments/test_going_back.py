import shutil
import signal

import numpy as np
import pytest

import milepost
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import JournalId
from milepost.core.store.references import find_checkpoint
from tests.support.compare import assert_same_run, curves, final_state, leaves
from tests.support.meddlers import Gambler, Pause, Signal, Vandal, WatchingWeightSum, WeightSum, callback

DMD2, CT = "experiments/dmd2.py", "experiments/consistency.py"
KILLED = -signal.SIGKILL
QUICK = ("trainer.validation_iter=None", "trainer.callbacks.sample_quality=None")


def state_at(run, step):
    return milepost.load_checkpoint(next(one.path for one in run.checkpoints if one.step == step))


def losses(run):
    return run.curve("loss/total_loss").values.tolist()


def weight_sum(run, step):
    return pytest.approx(sum(float(one.double().sum()) for one in state_at(run, step)["model"]["net"].values()))


@pytest.mark.parametrize("where", ["dmd2@10", "dmd2@13", "consistency@0", "path"])
def test_an_unchanged_fork_equals_its_parent(launch, runs, where):
    parent = runs["consistency" if "consistency" in where else "dmd2"]
    before = [one.path for one in parent.checkpoints]
    reference = parent.checkpoints[1].path if where == "path" else where
    launch(f"experiments/{parent.name}.py", "with", f"fork={reference}", "name=b").expect()
    assert_same_run(runs["b"], parent)
    assert [one.path for one in runs[parent.name].checkpoints] == before


def test_a_fork_applies_its_learning_rate_to_the_parents_moments(launch, runs):
    for name, lr in (("same", 5e-4), ("double", 1e-3)):
        words = (f"name={name}", f"model.net_optimizer.lr={lr}", "trainer.max_iter=11", *QUICK)
        launch(CT, "with", "fork=consistency@10", *words).expect()
    assert runs["double"].curve("lr/net").values.tolist() == [5e-4] * 10 + [1e-3]
    start, same, double = state_at(runs["consistency"], 10), state_at(runs["same"], 11), state_at(runs["double"], 11)
    moments = double["optimizer"]["net"]["state"]
    assert leaves(moments) == leaves(same["optimizer"]["net"]["state"]) and moments[0]["step"] == 11
    for key, weight in start["model"]["net"].items():
        moved = [(state["model"]["net"][key] - weight).numpy() for state in (same, double)]
        np.testing.assert_allclose(moved[1], 2 * moved[0], atol=1e-6)
    assert leaves(same["model"]["net"]) != leaves(start["model"]["net"])


def test_a_fork_of_the_best_checkpoint_may_run_longer(launch, runs):
    score = runs["dmd2"].curve("eval/fd")
    launch(DMD2, "with", "fork=dmd2@best", "name=b", "trainer.max_iter=22", *QUICK).expect()
    assert [runs["b"].checkpoints[end].step for end in (0, -1)] == [score.steps[score.values.argmin()], 22]
    assert losses(runs["b"])[:20] == losses(runs["dmd2"])


def test_a_fork_that_never_validates_does_not_report_its_parents_score(launch, runs):
    launch(DMD2, "with", "fork=dmd2@20", "name=b", "trainer.max_iter=21", "trainer.validation_iter=None").expect()
    assert runs["dmd2"].result is not None and runs["b"].result is None


def test_an_ema_that_a_fork_adds_starts_from_the_net(launch, runs):
    ema = "trainer.callbacks.slow={'_target_': 'milepost.EMACallback', 'ema_name': 'slow', 'beta': 1.0}"
    launch(CT, "with", "fork=consistency@10", "name=b", ema, *QUICK).expect()
    assert leaves(state_at(runs["b"], 20)["model"]["slow"]) == leaves(state_at(runs["b"], 10)["model"]["net"])
    assert losses(runs["b"]) == losses(runs["consistency"])


@pytest.mark.parametrize(
    "change",
    ["seed=1", pytest.param("model.net_optimizer.type=sgd", marks=pytest.mark.soak), "model.net_optimizer.lr=1e-5"],
)
def test_a_changed_fork_survives_kills_and_its_parent(launch, runs, change):
    line = (CT, "with", "fork=consistency@10", change, "trainer.save_ckpt_iter=3", *QUICK)
    launch(*line, "name=whole").expect()
    parent = losses(runs["consistency"])
    for code in (KILLED, KILLED, 0):  # The first kill comes before the fork has a checkpoint of its own.
        launch(*line, "name=b", *callback("kill", Signal, steps=[12, 17])).expect(code)
        shutil.rmtree(runs.path / "consistency", ignore_errors=True)
    assert [attempt.base.step for attempt in runs["b"].attempts[-3:]] == [10, 10, 15]
    assert_same_run(runs["b"], runs["whole"])
    assert losses(runs["b"])[:10] == parent[:10] and losses(runs["b"])[11] != parent[11]


def test_a_fork_of_a_fork_re_executes_with_the_first_forks_changes(launch, runs):
    changes = ("model.net_optimizer.lr=1e-5", "seed=2", *callback("flaky", Gambler, fail_at=12), *QUICK)
    launch(CT, "with", "fork=consistency@10", "name=b", *changes).expect()
    launch(CT, "with", "fork=b@14", "name=c").expect()
    assert_same_run(runs["c"], runs["b"])
    assert "belong to its parent, 'consistency'" in launch(CT, "with", "fork=b@5", "name=d").expect(2).output
    assert "needs another name" in launch(CT, "with", "fork=consistency@0", "name=b").expect(2).output
    assert "d" not in runs


@pytest.mark.parametrize("step", [pytest.param(10, marks=pytest.mark.soak), 7])
def test_a_rewind_keeps_the_tail_and_everything_follows_the_new_branch(launch, runs, unbroken, step):
    tail = runs["dmd2"].checkpoints[-1].path
    line = (DMD2, "with", f"resume=dmd2@{step}", "trainer.max_iter=14", "trainer.save_ckpt_iter=4")
    outputs = [launch(*line, *callback("kill", Signal, steps=[14])).expect(code).output for code in (KILLED, 0, 0)]
    assert ["is not rewound again" in output for output in outputs] == [False, True, True]
    run = runs["dmd2"]
    assert [attempt.base.step for attempt in run.attempts[1:]] == [step, 12]
    assert losses(run) == losses(unbroken["dmd2"])[:14]
    assert RunFolder(runs.path / "dmd2").points_in(JournalId(1), "loss/total_loss").steps[-1] == 20
    assert find_checkpoint(runs.path, "dmd2") == run.checkpoints[-1].path and run.checkpoints[-1].step == 14
    assert find_checkpoint(runs.path, "dmd2@best") in [one.path for one in run.checkpoints]

    launch(DMD2, "with", "resume=dmd2", "trainer.max_iter=20").expect()
    assert runs["dmd2"].attempts[-1].base.step == 14
    assert final_state(runs["dmd2"]) == final_state(unbroken["dmd2"])
    assert tail.exists() and runs["dmd2"].checkpoints[-1].path != tail
    assert "abandoned tail" in launch(DMD2, "with", f"resume={tail}").expect(2).output


def test_a_replay_attaches_only_new_metrics_from_the_first_step_to_the_last(launch, runs, unbroken):
    output = launch(DMD2, "with", "replay=dmd2@10..20", *callback("probe", WeightSum)).expect().output
    run = runs["dmd2"]
    probe = run.curve("probe/sum")
    assert "attached 1 metrics: probe/sum" in output
    assert probe.steps.tolist() == list(range(10, 21))
    assert probe.values[[0, -1]].tolist() == [weight_sum(run, 10), weight_sum(run, 20)]
    assert curves(run, but=["probe/"]) == curves(unbroken["dmd2"])
    assert (len(run.attempts), run.config) == (1, unbroken["dmd2"].config)


def test_a_replay_crosses_attempts_while_the_run_is_live(launch, runs, tmp_path):
    stop = callback("stop", Signal, steps=[10], name="SIGTERM", validating=True)
    launch(DMD2, "with", "tiny", "name=a", *stop).expect(143)
    live = launch(DMD2, "with", "resume=a", *callback("pause", Pause, step=16), *callback("probe", WatchingWeightSum))
    live.wait_for("paused")
    assert "attached 1 metrics: probe/sum" in launch(DMD2, "with", "replay=a@8..15").expect().output
    assert runs["a"].status == "RUNNING"
    (tmp_path / "go").touch()
    live.expect()
    assert runs["a"].curve("probe/sum").steps.tolist() == list(range(8, 21))
    assert curves(runs["a"], but=["probe/"]) == curves(runs["dmd2"])


def test_a_replay_that_diverges_names_the_step_and_metric_and_attaches_nothing(launch, runs, unbroken):
    output = launch(CT, "with", "replay=consistency@11..18", *callback("probe", Vandal, step=13)).expect(1).output
    assert "at step 14: loss/" in output and "Traceback" not in output
    assert curves(runs["consistency"]) == curves(unbroken["consistency"])


@pytest.mark.parametrize("words", ["replay=dmd2@15..21", "replay=dmd2@9..3", "fork=dmd2@21", "resume=dmd2@21"])
def test_a_step_that_the_run_never_took_is_refused(launch, runs, words):
    assert " 20" in launch(DMD2, "with", words).expect(2).output
    assert len(runs) == 3 and len(runs["dmd2"].attempts) == 1


def test_the_line_that_began_a_run_does_not_cancel_its_extension(launch, runs):
    stop = callback("stop", Signal, steps=[22], name="SIGTERM")
    launch(CT, "with", "resume=consistency", "trainer.max_iter=24", *stop).expect(143)
    assert "resume=consistency" in launch(CT, "with", "tiny", "name=consistency").expect().output
    run = runs["consistency"]
    assert (run.status, run.config["trainer"]["max_iter"], len(run.attempts)) == ("INTERRUPTED", 24, 2)
