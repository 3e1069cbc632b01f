"""The real experiments on several ranks."""

import os
import signal

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

import milepost
from milepost.cli import main
from tests.support.compare import assert_same_run, curves
from tests.support.meddlers import Collectives, RatioMeans, Signal, WatchingWeightSum, callback
from tests.support.mongod import free_port
from tests.support.processes import PROJECT
from tests.support.ranks import LOOPBACK

DMD2 = "experiments/dmd2.py"
FDISTILL = "experiments/fdistill.py"
SHORT = ("with", "tiny", "trainer.max_iter=7", "trainer.save_ckpt_iter=3", "model.student_update_freq=2")
ACCUMULATED = ("dataloader_train.batch_size=4", "trainer.batch_size_global=16")
# Half the blocks, for FSDP and the profiler cost by the tensor. A teacher of that shape needs no more than a step.
ONE_LEVEL = ("model.net.channel_mult=[1]", "teacher_config=tiny trainer.max_iter=1 trainer.validation_iter=None")


def command(*words):
    with pytest.raises(SystemExit) as stop:
        main([str(word) for word in words])
    return stop.value.code


@pytest.mark.parametrize(
    ("kind", "precision"),
    [("fsdp", "amp_fp16"), *(pytest.param(kind, "pure_bf16", marks=pytest.mark.soak) for kind in ("ddp", "fsdp"))],
)
def test_dmd2_resumes_exactly_with_accumulation_and_strategies(launch_ranks, runs, kind, precision):
    line = (DMD2, *SHORT, *ACCUMULATED, f"trainer.{kind}=True", f"strategy.precision={precision}")
    line += ("strategy.recompute=True", "model.net.dropout=0.1")
    launch_ranks(2, *line, "name=whole").expect()
    line += ("name=a", *callback("kill", Signal, steps=[5], rank=1))
    launch_ranks(2, *line).expect(1, -signal.SIGKILL)
    launch_ranks(2, *line).expect()
    assert runs["a"].attempts[-1].base.step == 3
    assert runs["a"].curve("grad_norm/net").steps.tolist() == [2, 4, 6]
    assert_same_run(runs["a"], runs["whole"])
    assert "Result" not in launch_ranks(2, *line).expect().ranks[1].output
    assert len(runs["a"].attempts) == 2


@pytest.mark.parametrize("kind", ["ddp", pytest.param("fsdp", marks=pytest.mark.soak)])
def test_gradients_cross_once_a_step_and_the_average_needs_no_collective(launch_ranks, tmp_path, kind):
    line = (DMD2, *SHORT, f"trainer.{kind}=True", "dataloader_train.batch_size=4", "trainer.validation_iter=None")
    line += ONE_LEVEL
    for rounds in (1, 3):
        words = (f"name={rounds}x", f"trainer.grad_accum_rounds={rounds}", *callback("count", Collectives))
        launch_ranks(2, *line, *words).expect()
    runs = milepost.open(tmp_path / "runs")
    once, thrice = (runs[name].curve("gradient_collectives").values for name in ("1x", "3x"))
    assert once.min() > 0
    assert thrice.tolist() == once.tolist()
    assert runs["3x"].curve("update_gathers").values.tolist() == [0] * 7


@pytest.mark.parametrize("kind", ["ddp", pytest.param("fsdp", marks=pytest.mark.soak)])
def test_fdistill_on_a_dit_shares_its_bin_means_and_forks_exactly(launch_ranks, tmp_path, kind):
    line = (
        FDISTILL,
        *SHORT,
        f"trainer.{kind}=True",
        "model.ratio_ema_rate=0.5",
        "strategy.recompute=True",
        ONE_LEVEL[1],
    )
    line += ("model.net.type=dit", "model.net.dit.width=8", "model.net.dit.depth=2", "trainer.validation_iter=4")
    launch_ranks(2, *line, "name=a", *callback("means", RatioMeans)).expect()
    launch_ranks(2, FDISTILL, "with", "fork=a@3", "name=b", *callback("means", RatioMeans)).expect()
    runs = milepost.open(tmp_path / "runs")
    assert_same_run(runs["b"], runs["a"])
    least, most = (runs["a"].curve(f"ratio_means/{end}").values for end in ("min", "max"))
    assert least.tolist() == most.tolist()
    assert (np.diff(least) != 0).tolist() == [
        True,
        False,
    ] * 3  # At the student's steps, and not by step 4's validation.


@pytest.mark.parametrize(
    ("script", "kind", "precision"),
    [
        ("scm", "fsdp", "fp32"),
        pytest.param("scm", "ddp", "amp_bf16", marks=pytest.mark.soak),
        pytest.param("meanflow", "fsdp", "pure_bf16", marks=pytest.mark.soak),
        pytest.param("meanflow", "ddp", "fp32", marks=pytest.mark.soak),
        pytest.param("flow", "ddp", "fp32", marks=pytest.mark.soak),
    ],
)
def test_flows_and_continuous_students_fork_exactly_on_two_ranks(launch_ranks, tmp_path, script, kind, precision):
    line = (f"experiments/{script}.py", "with", "tiny", "trainer.max_iter=4", "trainer.save_ckpt_iter=2", *ONE_LEVEL)
    if script == "flow":
        line = tuple(word for word in line if not word.startswith("teacher_config"))
    settings = (f"trainer.{kind}=True", f"strategy.precision={precision}", "strategy.recompute=True")
    launch_ranks(2, *line, *settings, "model.net.dropout=0.1", "name=a").expect()
    launch_ranks(2, line[0], "with", "fork=a@2", "name=b").expect()
    runs = milepost.open(tmp_path / "runs")
    assert_same_run(runs["b"], runs["a"])
    assert np.isfinite(runs["a"].curve("grad_norm/net").values).all()


def test_a_sharded_run_is_forked_replayed_and_read_by_one_process(launch_ranks, runs, tmp_path, capsys):
    launch_ranks(2, DMD2, *SHORT, "trainer.fsdp=True", "trainer.ema_snapshot_iter=2", "name=a").expect()
    launch_ranks(2, DMD2, "with", "fork=a@4", "name=b").expect()
    assert_same_run(runs["b"], runs["a"])
    launch_ranks(2, DMD2, "with", "replay=a@2..5", *callback("probe", WatchingWeightSum)).expect()
    assert runs["a"].curve("probe/sum").steps.tolist() == [2, 3, 4, 5]

    root, last = ("--root", runs.path), runs["a"].checkpoints[-1].path
    assert command("verify", "a", last, *root) == 0
    assert command("sample", last, "--n", 4, "--out", tmp_path / "x.npz", *root) == 0
    assert np.isfinite(np.load(tmp_path / "x.npz")["images"]).all()
    for name in ("x.pth", "x.h5"):
        assert command("export", "a", tmp_path / name, *root) == 0
    weights = milepost.load_checkpoint(last)["model"]
    torch.testing.assert_close(torch.load(tmp_path / "x.pth")["model"], weights, rtol=0, atol=0)
    torch.testing.assert_close(milepost.load_checkpoint(tmp_path / "x.h5")["model"], weights, rtol=0, atol=0)
    assert command("ema", "b", "--sigma-rel", 0.08, "--out", tmp_path / "ema.h5", *root) == 0
    assert command("eval", "a@3", *root) == 0
    assert runs["a"].curve("eval/fd").steps.tolist() == [3, 7]
    capsys.readouterr()
    assert command("diff", "a@3", "a@6", "--json", *root) == 0
    assert "fake_score" in capsys.readouterr().out


@pytest.mark.soak  # The ranks' own tests have two agents that restart a loop.
@pytest.mark.usefixtures("quick_interpreters")
def test_torchrun_restarts_a_killed_rank_into_the_same_unnamed_run(launch, launch_ranks, tmp_path, mongo_url):
    # So few that torchrun's ranks, which are new interpreters, validate on the same ones as those of `launch_ranks`.
    digits = load_digits()
    np.savez(tmp_path / "few.npz", images=(digits.images[:48] * 15).astype(np.uint8), labels=digits.target[:48])
    words = (*SHORT, "dataloader_train.path=few.npz", "trainer.ddp=True", *callback("kill", Signal, steps=[5], rank=1))
    torchrun = ("tests/support/torchrun.py", "--nproc_per_node=2", "--max-restarts=1")
    address = ("--master-addr=127.0.0.1", f"--master-port={free_port()}")
    paths = os.pathsep.join([str(PROJECT / "src"), str(PROJECT), os.environ["PYTHONPATH"]])
    line = (*torchrun, *address, PROJECT / DMD2, *words, "-m", mongo_url)
    launch(*line, env={**LOOPBACK, "PYTHONPATH": paths}).expect()
    runs = milepost.open(tmp_path / "runs")
    run, teacher = runs.values()
    assert (len(teacher.attempts), [one.base and one.base.step for one in run.attempts]) == (1, [None, 3])
    launch_ranks(2, DMD2, *words, "name=whole").expect()
    assert_same_run(run, runs["whole"])
    mirrored = milepost.open(mongo_url)
    assert sorted(mirrored) == [run.name, teacher.name]
    assert curves(mirrored[run.name]) == curves(run)
