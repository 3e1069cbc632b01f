"""The trainer on real gloo ranks."""

import json
import signal

import numpy as np
import pytest
import torch

import milepost
from tests.support.compare import assert_same_run

SCRIPT = "tests/support/ranked_training.py"


def words(name, kind=None, **options):
    return (
        SCRIPT,
        name,
        *(f"{key}={json.dumps(value)}" for key, value in {**options, **({kind: True} if kind else {})}.items()),
    )


def assert_close_run(run, other):
    for name in (
        "loss/total_loss",
        "grad_norm/net",
        "x_sum_step",
        "x_sum_epoch",
        "x_max",
        "val/total_loss",
        "val/count",
    ):
        assert run.curve(name).steps.tolist() == other.curve(name).steps.tolist()
        np.testing.assert_allclose(run.curve(name).values, other.curve(name).values, rtol=1e-4, err_msg=name)
    ours, theirs = (milepost.load_checkpoint(one.checkpoints[-1].path) for one in (run, other))
    torch.testing.assert_close(ours["model"], theirs["model"])
    torch.testing.assert_close(ours["optimizer"]["net"]["state"], theirs["optimizer"]["net"]["state"])


@pytest.mark.parametrize(("kind", "optimizer"), [("ddp", "sgd"), ("fsdp", "sgd"), ("fsdp", "lars")])
def test_three_ranks_train_as_one_process_does(launch, launch_ranks, tmp_path, kind, optimizer):
    launch(*words("one", optimizer=optimizer, skipping=True)).expect()
    launch_ranks(3, *words("three", kind, optimizer=optimizer, skipping=True)).expect()
    runs = milepost.open(tmp_path / "runs")
    run = runs["three"]
    assert sorted(runs) == ["one", "three"]
    assert run.curve("grad_norm/net").values.max() > 0.005, "nothing was clipped"
    assert_close_run(run, runs["one"])
    for name in ("layer_grad/net/0.0", "layer_update/net/0.0"):
        np.testing.assert_allclose(run.curve(name).values, runs["one"].curve(name).values, rtol=1e-2)
    assert run.curve("val/count").values.tolist() == [7, 7]
    assert run.curve("only_2").values.tolist() == [2] * 8
    assert run.curve("ema/ema_beta").values.tolist() == [0.5] * 8
    low, mean, high = (run.curve(f"system/process_memory_gib{end}").values for end in ("_min", "", "_max"))
    assert (low <= mean).all() and (mean <= high).all() and (low < high).any()
    assert run.attempts[-1].strategies[-1] == kind


AMP = {"optimizer": "lamb", "precision": "amp_fp16", "recompute": True, "poison": 2}
PURE = {"optimizer": "adamw", "precision": "pure_fp16", "poison": 2}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        pytest.param("ddp", {"optimizer": "adam"}, id="ddp-fp32", marks=pytest.mark.soak),
        pytest.param("ddp", AMP, id="ddp-amp"),
        pytest.param("ddp", PURE, id="ddp-pure", marks=pytest.mark.soak),
        pytest.param("fsdp", {"optimizer": "adam"}, id="fsdp-fp32", marks=pytest.mark.soak),
        pytest.param("fsdp", AMP, id="fsdp-amp", marks=pytest.mark.soak),
        pytest.param("fsdp", PURE, id="fsdp-pure"),
    ],
)
def test_a_killed_rank_leaves_no_trace(launch_ranks, tmp_path, kind, options):
    launch_ranks(3, *words("whole", kind, noisy=True, **options)).expect()
    line = words("a", kind, noisy=True, kill=[5], **options)
    launch_ranks(3, *line).expect(1, -signal.SIGKILL, 1)
    launch_ranks(3, *line).expect()
    runs = milepost.open(tmp_path / "runs")
    assert [(one.base and one.base.step, one.inexact) for one in runs["a"].attempts] == [(None, []), (3, [])]
    assert_same_run(runs["a"], runs["whole"])
    if "poison" in options:  # One rank's overflow skips the update on all.
        assert runs["a"].curve("amp/skipped").values.tolist() == [0, 1, 0, 0, 0, 0, 0, 0]
        assert runs["a"].curve("amp/loss_scale").values[-1] == 32768


def test_state_and_data_order_carry_over_between_world_sizes_and_kinds(launch, launch_ranks, tmp_path):
    launch(*words("whole", validation_iter=8)).expect()
    launch_ranks(3, *words("a", "fsdp", max_iter=1, validation_iter=None)).expect()
    launch_ranks(2, *words("a", "fsdp", max_iter=2, validation_iter=None)).expect()
    launch_ranks(3, *words("a", "ddp", max_iter=3, validation_iter=None)).expect()
    launch(*words("a", max_iter=5, validation_iter=None)).expect()
    launch_ranks(2, *words("a", "fsdp", validation_iter=8)).expect()
    runs = milepost.open(tmp_path / "runs")
    assert [bool(one.inexact) for one in runs["a"].attempts] == [False, True, True, True, True]
    assert "the world size was 3 and is now 2" in runs["a"].attempts[1].inexact
    assert_close_run(runs["a"], runs["whole"])


def test_a_signal_to_one_rank_stops_all_at_one_step(launch_ranks, tmp_path):
    launch_ranks(2, *words("a", "fsdp", kill=[5], signal="SIGTERM")).expect(128 + signal.SIGTERM)
    run = milepost.open(tmp_path / "runs")["a"]
    assert (run.status, [one.step for one in run.checkpoints]) == ("INTERRUPTED", [0, 3, 5])
    assert run.curve("loss/total_loss").steps.tolist() == [1, 2, 3, 4, 5]


def test_ranks_without_a_kind_of_parallelism_are_refused(launch_ranks, tmp_path):
    assert "trainer.ddp=True" in launch_ranks(2, "experiments/edm.py", "with", "tiny").expect(2).output
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("kind", ["ddp", pytest.param("fsdp", marks=pytest.mark.soak)])
def test_all_ranks_go_back_for_a_fault_on_one(launch_ranks, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("BAD_STEPS", "5")
    options = {"noisy": True, "optimizer": "adam", "guard": {"metric": "loss/total_loss", "on_nan": "skip"}}
    launch_ranks(2, *words("calm", kind, **options)).expect()
    monkeypatch.setenv("GLITCHES", "2 8")
    launch_ranks(2, *words("struck", kind, **options)).expect()
    runs = milepost.open(tmp_path / "runs")
    struck = runs["struck"]
    assert_same_run(struck, runs["calm"])
    found = [(one.step, one.kind, one.rank) for one in struck.incidents]
    assert found == [(2, "transient", 1), (5, "reproducible", 1), (8, "transient", 1)]
    assert np.isfinite(struck.curve("val/total_loss").values).all()
    assert [one.inexact for one in struck.attempts if one.inexact] == []
