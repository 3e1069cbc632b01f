import shutil
import signal

import pytest

import milepost
from tests.support.compare import assert_same_run

SCRIPT = "tests/support/ranked_loop.py"
EPOCHS = "tests/support/ranked_epochs.py"
SAVES = "tests/support/ranked_saves.py"


@pytest.mark.parametrize("kind", [pytest.param("ddp", marks=pytest.mark.soak), "fsdp"])
def test_a_loop_with_torchs_own_wrappers_resumes_exactly(launch_ranks, tmp_path, kind):
    launch_ranks(2, SCRIPT, "whole", kind).expect()
    launch_ranks(2, SCRIPT, "a", kind, 5).expect(1, -signal.SIGKILL)
    launch_ranks(2, SCRIPT, "a", kind).expect()
    runs = milepost.open(tmp_path / "runs")
    assert (runs["a"].attempts[-1].base.step, runs["a"].attempts[-1].verdict) == (4, "verified")
    assert_same_run(runs["a"], runs["whole"])
    assert runs["a"].curve("rank").values.tolist() == [0.5] * 8
    assert runs["a"].curve("odd").values.tolist() == [1, 3, 5, 7]
    assert [one.step for one in runs["a"].checkpoints] == [0, 6, 8]
    assert [runs[f"a-{rank}"].curve("rank").values.tolist() for rank in (0, 1)] == [[0], [1]]


def test_epochs_on_two_ranks_get_one_verdict_for_all(launch_ranks, tmp_path):
    launch_ranks(2, EPOCHS, "whole").expect()
    launch_ranks(2, EPOCHS, "a", "stop=7").expect(143)
    assert launch_ranks(2, EPOCHS, "a", "stop=13").expect(143).output.count("is verified") == 1
    shutil.copytree(tmp_path / "runs/a", tmp_path / "runs/b")
    launch_ranks(2, EPOCHS, "a").expect()
    output = launch_ranks(2, EPOCHS, "b", "slip=15").expect().output
    runs = milepost.open(tmp_path / "runs")
    assert_same_run(runs["a"], runs["whole"])
    assert [(one.base.step, one.verdict) for one in runs["a"].attempts[1:]] == [(8, "verified"), (14, "verified")]
    assert output.count("has diverged, and training goes on: step 15 differs in state['seen'] (samples)") == 1


def test_a_point_logged_after_its_steps_checkpoint_outlives_a_kill_in_the_next_step(launch_ranks, tmp_path):
    launch_ranks(2, SAVES, "late").expect(-signal.SIGKILL)
    launch_ranks(2, SAVES, "late").expect()
    assert milepost.open(tmp_path / "runs")["a"].curve("late").steps.tolist() == [1, 2, 3]


def test_wait_makes_the_ranks_points_durable(launch_ranks, tmp_path):
    launch_ranks(2, SAVES, "waited").expect(-signal.SIGKILL)
    assert milepost.open(tmp_path / "runs")["a"].curve("waited").steps.tolist() == [3]


def test_a_kill_while_a_step_is_saved_again_keeps_its_first_checkpoint(launch_ranks, tmp_path):
    launch_ranks(2, SAVES, "again").expect(-signal.SIGKILL, 1)
    launch_ranks(2, SAVES, "late").expect()
    assert milepost.open(tmp_path / "runs")["a"].attempts[-1].base.step == 2
    assert len(list((tmp_path / "runs/a/checkpoints").iterdir())) == 1


def test_ranks_that_save_or_leave_apart_do_not_hang_and_keep_their_points(launch_ranks, tmp_path):
    output = launch_ranks(2, "tests/support/ranked_apart.py").expect().output
    runs = milepost.open(tmp_path / "runs")
    assert [one.step for one in runs["saves"].checkpoints] == [0, 1, 2, 4]
    assert runs["saves"].curve("x").values.tolist() == [1.5, 2.5, 3.5, 4.5]
    assert (runs["breaks"].status, len(runs["breaks"].checkpoints)) == ("FAILED", 1)
    assert runs["exits"].curve("final").values.tolist() == [0.5]
    assert runs["fails"].curve("x").values.tolist() == [1.0, 1.5]
    assert runs["fails-alone"].metrics == []
    assert output.count("are lost") == output.count("the points from step 1 on are lost") == 1


@pytest.mark.parametrize("fate", ["SIGSTOP", pytest.param("SIGKILL", marks=pytest.mark.soak)])
def test_ranks_wait_for_a_slow_first_rank_whatever_the_timeout_but_not_for_a_dead_one(launch_ranks, fate):
    other = launch_ranks(2, "tests/support/ranked_waiting.py", fate).ranks[1].expect(1)
    assert "all was sent" in other.output
    assert ("rank 0 has given no sign of life" in other.output) == (fate == "SIGSTOP")


def test_all_ranks_go_back_into_an_earlier_epoch_and_pass_over_a_batch(launch_ranks, tmp_path, monkeypatch):
    launch_ranks(2, EPOCHS, "calm", "guard").expect()
    monkeypatch.setenv("GLITCHES", "6")
    launch_ranks(2, EPOCHS, "struck", "guard", "stop=9").expect(143)
    monkeypatch.setenv("GLITCHES", "15")
    launch_ranks(2, EPOCHS, "struck", "guard").expect()
    runs = milepost.open(tmp_path / "runs")
    assert_same_run(runs["struck"], runs["calm"])
    assert runs["calm"].step == 15 and [one.decision for one in runs["calm"].incidents] == ["other data"] * 3
    assert [(one.step, one.rank) for one in runs["struck"].incidents if one.kind == "transient"] == [(6, 1), (15, 1)]
