"""Killed and relaunched, a run on the device ends as an unbroken one, and its verdict says so."""

import signal
from itertools import product

import pytest
import torch

import milepost
from tests.support.compare import assert_same_run, curves
from tests.support.on_device import STEPS, WAYS, Training

SCRIPT = "tests/support/on_device.py"
KILLED = -signal.SIGKILL


def quick_ones(cases, *quick):
    """The rest run under `make soak` and `make gpu-check`."""
    return [pytest.param(*case, marks=() if case in quick else pytest.mark.soak) for case in cases]


def assert_exact(root):
    runs = milepost.open(root)
    assert_same_run(runs["a"], runs["unbroken"])
    _, resumed = runs["a"].attempts
    assert (resumed.verdict, list(resumed.inexact)) == ("verified", [])
    return runs["a"]


@pytest.mark.parametrize(
    ("form", "way", "precision"),
    quick_ones(
        product(("compiled", "plain"), WAYS, ("fp32", "bf16", "fp16")),
        ("plain", "dmd2", "bf16"),
        ("plain", "own_loop", "fp16"),
    ),
)
def test_a_resume_is_exact_and_verified(launch, tmp_path, form, way, precision):
    launch(SCRIPT, way, precision, form, "unbroken", "a:7").wait(420).expect(KILLED)
    launch(SCRIPT, way, precision, form, "a").expect()
    run = assert_exact(tmp_path / "runs")
    if precision == "fp16" and way != "own_loop":  # Or there would be no update to get right.
        assert not run.curve("amp/skipped").values[-2:].all()


def test_a_step_that_is_captured_as_a_graph_resumes_exactly(launch, tmp_path):
    launch(SCRIPT, "own_loop", "fp32", "captured", "unbroken", "a:7").expect(KILLED)
    launch(SCRIPT, "own_loop", "fp32", "captured", "a").expect()
    assert "during the capture" not in assert_exact(tmp_path / "runs").metrics


@pytest.mark.soak
def test_a_resume_that_goes_another_way_has_diverged(launch, tmp_path):
    launch(SCRIPT, "own_loop", "fp32", "plain", "a:7").expect(KILLED)
    launch(SCRIPT, "own_loop", "fp32", "plain", "a:tampered").expect()
    assert milepost.open(tmp_path / "runs")["a"].attempts[-1].verdict == "diverged"


@pytest.mark.parametrize(
    ("way", "form"),
    quick_ones(
        [("own_loop", "ddp"), ("dmd2", "ddp"), ("consistency", "fsdp"), ("consistency", "on_host")], ("own_loop", "ddp")
    ),
)
def test_ranks_resume_exactly(launch_ranks, tmp_path, way, form):
    """Over NCCL, which wants a GPU for each rank. The script's own group has no other backend."""
    size = 1 if torch.cuda.device_count() == 1 and form != "on_host" else 2
    if size == 1 and way != "own_loop":
        pytest.skip("the trainer spreads nothing over one rank, and there is one GPU")
    launch_ranks(size, SCRIPT, way, "fp32", form, "unbroken", "a:7").expect(KILLED)
    launch_ranks(size, SCRIPT, way, "fp32", form, "a").expect()
    assert_exact(tmp_path / "runs")


class PreemptedError(Exception):
    pass


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
@pytest.mark.parametrize("way", ["own_loop", "consistency"])
def test_a_resume_on_another_gpu_keeps_its_noise_and_takes_its_state_along(tmp_path, way, torch_settings):
    class Preempted(Training):
        def meddle(self, step, wait):
            if step == 7:
                raise PreemptedError

    WAYS[way](Training(name="unbroken", root=tmp_path, gpu=0))
    with pytest.raises(PreemptedError):
        WAYS[way](Preempted(root=tmp_path, gpu=0))
    WAYS[way](Training(root=tmp_path, gpu=1))
    runs = milepost.open(tmp_path)
    assert curves(runs["a"]) == curves(runs["unbroken"])
    assert runs["a"].attempts[-1].verdict == "verified"


@pytest.mark.parametrize(
    ("way", "precision"), quick_ones(product(WAYS, ("fp32", "bf16", "fp16")), ("consistency", "fp16"))
)
def test_no_step_waits_for_the_device(tmp_path, capsys, caplog, way, precision, torch_settings):
    """torch raises at whatever would wait, on any thread. Points and progress come all the same."""
    WAYS[way](Training(precision, root=tmp_path, forbids_waiting=True))
    curve = milepost.open(tmp_path)["a"].curve("loss" if way == "own_loop" else "loss/total_loss")
    assert curve.steps.tolist() == list(range(1, STEPS + 1))
    assert "has failed" not in caplog.text  # As a fingerprint would that waits.
    if way != "own_loop":
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("step ")]
        assert [line.split()[1] for line in lines] == [f"{step}/{STEPS}" for step in curve.steps]
        for name in ("vsd_loss", "fake_score_loss") if way == "dmd2" else ("total_loss",):
            shown = milepost.open(tmp_path)["a"].curve(f"loss/{name}")
            points = zip(shown.steps, shown.values, strict=True)
            assert all(f"{name}={loss:.4g}" in lines[step - 1] for step, loss in points)


@pytest.mark.soak
@pytest.mark.parametrize("script", ["dmd2", "consistency"])
def test_an_experiment_runs_from_its_command_line(launch, tmp_path, device, script):
    launch(f"experiments/{script}.py", "with", "tiny", "name=a").expect()
    run = milepost.open(tmp_path / "runs")["a"]
    assert run.attempts[0].host["arithmetic"]["device"] == device.type
    assert len(run.curve("eval/fd").values) == 2
