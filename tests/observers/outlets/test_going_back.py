"""The outlets keep running while the guard begins a new attempt."""

import json
import math
import time
from contextlib import suppress

import pytest
import torch

import milepost
from milepost.core.errors import NotFoundError
from milepost.observers.outlets.bucket.client import Bucket
from milepost.observers.outlets.bucket.upload import RunUpload
from tests.observers.outlets.test_forwarding import (  # noqa: F401
    as_float32,
    forwarders,
    in_wandb,
    loader,
    offline,
    points,
    wandb_records,
)
from tests.support.incidents import SPIKE, with_incidents
from tests.support.processes import wait_until

EXPERIMENT = """
import time
import milepost
from tests.support.toys import Regression, regression_data

spikes = {17: 1e6}


class Glitching(Regression):
    def training_step(self, data_batch, iteration):
        losses, outputs = super().training_step(data_batch, iteration)
        if iteration in spikes:
            time.sleep(0.5)  # Sacred's observers are told of the steps so far.
        return {"total_loss": losses["total_loss"] * spikes.pop(iteration, 1)}, outputs


ex = milepost.Experiment("mine", Glitching, {"board": {"_target_": milepost.TensorBoardCallback}})
ex.add_config(trainer={"max_iter": 30, "save_ckpt_iter": 10}, dataloader_train={"batch_size": 8})


@ex.automain
def main():
    ex.train(regression_data())
"""


def in_tensorboard(folder, name):
    """From all files, one after another."""
    with suppress(KeyError, OSError):
        if (folder / "tensorboard").exists():
            return [(one.step, one.tensor_proto.float_val[0]) for one in loader(folder).Reload().Tensors(name)]
    return []


def test_each_follows_the_new_attempt_while_it_trains_and_ends_with_the_one_curve(tmp_path, mongo_url, db, url):
    folder = tmp_path / "runs/a"

    def mirrored(place):
        with suppress(NotFoundError):
            run = milepost.open(place)["a"]
            return run.status, len(run.attempts)

    def let_them_see(run, loss):
        """The spike, before the guard has acted on it; and the second attempt, before it has ended."""
        if loss == SPIKE or run.step == 41:
            run.wait()
            wait_until(lambda: [step for step, _ in in_tensorboard(folder, "loss")] == list(range(1, run.step + 1)))
            wait_until(lambda: list(folder.glob("wandb/offline-*/files/requirements.txt")))
            for place in (mongo_url, url):
                wait_until(lambda: mirrored(place) == ("RUNNING", 1 if loss == SPIKE else 2))  # noqa: B023

    run = with_incidents(folder.parent, after=let_them_see, mongo=mongo_url, bucket=url, tensorboard=True, wandb=True)
    true = [(step, 1 + 1 / step) for step in range(1, 61)]
    assert points(run, "loss") == true and [one.kind for one in run.incidents] == ["transient"]
    for copy in (milepost.open(place)["a"] for place in (mongo_url, url)):
        assert (copy.status, points(copy, "loss"), copy.incidents) == ("COMPLETED", true, run.incidents)

    document = db.runs.find_one()
    (incident,) = document["info"]["incidents"]
    assert (document["status"], document["milepost"]["incidents"], incident["device"]) == ("COMPLETED", 1, "cpu")
    assert [one["went_back"] for one in document["milepost"]["attempts"]] == [True, False]
    assert db.metrics.find_one({"name": "loss"})["values"] == [value for _, value in true]
    assert db["omniboard.custom.columns"].find_one({"name": "incidents"})["config_path"] == "milepost.incidents"

    assert in_tensorboard(folder, "loss") == as_float32(run)["loss"]
    assert in_wandb(folder, "loss") == true
    (log,) = folder.glob("wandb/offline-run-*/*.wandb")
    assert [one.exit.exit_code for one in wandb_records(log) if one.HasField("exit")] == [0]


@pytest.mark.soak
def test_a_run_that_the_guard_stops_has_failed_everywhere(tmp_path, mongo_url, url):
    folder = tmp_path / "runs/a"
    run = with_incidents(folder.parent, nan_at=45, mongo=mongo_url, bucket=url, tensorboard=True, wandb=True)
    assert [one.kind for one in run.incidents] == ["transient", "reproducible"]
    for copy in (milepost.open(place)["a"] for place in (mongo_url, url)):
        assert (copy.status, copy.incidents, copy.checkpoints[-1].step) == ("FAILED", run.incidents, 44)
    for shown in (in_tensorboard(folder, "loss"), in_wandb(folder, "loss")):
        assert [step for step, _ in shown] == list(range(1, 46)) and shown[27][1] < 2
    (log,) = folder.glob("wandb/offline-run-*/*.wandb")
    assert [one.exit.exit_code for one in wandb_records(log) if one.HasField("exit")] == [1]


@pytest.mark.parametrize("beat", [0.1, pytest.param(100, marks=pytest.mark.soak)])
def test_a_trainers_callback_and_sacreds_observers_get_the_one_curve(launch, tmp_path, beat):
    (tmp_path / "script.py").write_text(EXPERIMENT)
    name = "loss/total_loss"
    words = "with", "name=a", f"trainer.guard.metric={name}", "-F", "files", f"--beat-interval={beat}"
    launch(tmp_path / "script.py", *words).expect()
    run = milepost.open(tmp_path / "runs")["a"]
    assert [(one.step, one.kind) for one in run.incidents] == [(17, "transient")] and not forwarders(
        tmp_path / "runs/a"
    )
    told = json.loads((tmp_path / "files/1/metrics.json").read_text())[name]
    told = list(zip(told["steps"], told["values"], strict=True))
    # They cannot forget the spike, if a heartbeat came just then.
    assert [point for point in told if point[1] < 100] == points(run, name)
    assert in_tensorboard(tmp_path / "runs/a", name) == as_float32(run)[name]


@pytest.mark.soak
def test_many_incidents_in_quick_succession_leave_the_one_curve_everywhere(tmp_path, mongo_url, url, capfd):
    folder = tmp_path / "runs/a"
    glitches = dict.fromkeys([31, 40, 41, 77, 100, 139, 170, 199], math.nan)
    outlets = {"mongo": mongo_url, "bucket": url, "tensorboard": True, "wandb": True}
    guard = milepost.Guard("loss", on_spike="skip")
    model = torch.nn.Linear(1, 1)
    with milepost.start("a", root=folder.parent, state={"model": model}, save_every=10, guard=guard, **outlets) as run:
        for step in run.steps(200):
            loss = SPIKE if step == 120 else glitches.pop(step, 1 + 1 / step)
            run.log({"loss": loss, "said": milepost.Text(str(step))} if step % 25 == 0 else {"loss": loss})
            time.sleep(0.08)
    run = milepost.open(folder.parent)["a"]
    assert len(run.incidents) == 9 and "the mirror" not in capfd.readouterr().err
    for copy in (milepost.open(place)["a"] for place in (mongo_url, url)):
        assert (copy.status, points(copy, "loss"), copy.incidents) == ("COMPLETED", points(run, "loss"), run.incidents)
        assert [one.step for one in copy.media("said")] == list(range(25, 201, 25))
    assert in_tensorboard(folder, "loss") == as_float32(run)["loss"]
    assert in_wandb(folder, "loss") == points(run, "loss")
    assert [step for step, _ in in_wandb(folder, "said/path")] == list(range(25, 201, 25))


def test_a_bucket_gets_back_the_checkpoint_that_the_guard_has_gone_back_to(tmp_path, url):
    upload = RunUpload(tmp_path / "runs/a", Bucket(url))
    held = []

    def mirror(run, loss):
        if run.step == 20 or loss == SPIKE:
            run.wait()
            for _ in ("to send", "to pass over what it has pruned"):
                upload.update()
            copy = milepost.open(url)["a"]
            held.append((len(copy.attempts), [one.step for one in copy.checkpoints]))

    with_incidents(tmp_path / "runs", after=mirror, save_every=9, keep_last=1, keep_first=False)
    assert held == [(1, [18]), (1, [27]), (2, [18])]
