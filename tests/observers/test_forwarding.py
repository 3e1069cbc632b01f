import json

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import milepost
from tests.support.compare import curves
from tests.support.toys import train


class Picture(milepost.Callback):
    steers = False

    def on_training_step_end(self, model, data_batch, output_batch, loss_dict, iteration=0):
        from milepost.observers.samples import grid_png

        if iteration % 3 == 0:
            png = grid_png(torch.full((1, 1, 4, 4), iteration / 10), torch.zeros(1))
            self.trainer.add_artifact(f"samples_{iteration:08d}.png", png)


class Crash(milepost.Callback):
    def __init__(self, at):
        self.at = at

    def on_training_step_begin(self, model, iteration=0):
        if iteration == self.at:
            raise RuntimeError("crash")


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))


def wandb_history(folder):
    """The rows of an offline run, read with W&B's own message types from its log of 32 KiB blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, position, message, rows = path.read_bytes(), 7, b"", []
    while position + 7 <= len(data):
        if (left := 32768 - position % 32768) < 7:
            position += left
            continue
        size, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        message, position = message + data[position + 7 : position + 7 + size], position + 7 + size
        if kind in (1, 4):  # A whole message, or its last part.
            items, message = Record.FromString(message).history.item, b""
            rows.append({item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items})
    return [row for row in rows if row]


def test_tensorboard_shows_one_curve_after_a_resume_and_the_images(tmp_path):
    with pytest.raises(RuntimeError, match="crash"):
        train(tmp_path, callbacks=[Crash(6), Picture(), milepost.TensorBoardCallback()], save_ckpt_iter=3)
    run = train(tmp_path, callbacks=[Crash(None), Picture(), milepost.TensorBoardCallback()])

    events = EventAccumulator(str(tmp_path / "a/tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss/total_loss")] == [1, 2, 3, 4, 5, 6]
    assert [event.value for event in events.Scalars("loss/total_loss")] == run.curve("loss/total_loss").values.astype(
        np.float32
    ).tolist()
    assert [(event.step, event.encoded_image_string) for event in events.Images("samples")] == [
        (step, run.artifacts[f"samples_{step:08d}.png"]) for step in (3, 6)
    ]


def test_wandb_gets_every_point_and_the_images_offline(tmp_path):
    run = train(tmp_path, callbacks=[Picture(), milepost.WandbCallback(project="test")])

    rows = wandb_history(tmp_path / "a")
    curve = run.curve("loss/total_loss")
    sent = [(row["iteration"], row["loss/total_loss"]) for row in rows if "loss/total_loss" in row]
    assert sent == list(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))
    assert [row["iteration"] for row in rows if "samples/path" in row] == [3, 6]
    assert len(list((tmp_path / "a").glob("wandb/offline-run-*/files/media/images/samples_*.png"))) == 2


def test_disabled_wandb_writes_nothing(tmp_path, capsys):
    train(tmp_path, callbacks=[milepost.WandbCallback(mode="disabled")])
    assert not list(tmp_path.rglob("*.wandb")) and "failed" not in capsys.readouterr().err


def test_an_outlet_that_fails_changes_nothing(tmp_path, capsys):
    (tmp_path / "file").touch()
    run = train(tmp_path, callbacks=[milepost.TensorBoardCallback(str(tmp_path / "file"))])
    assert "forwarding to tensorboard failed" in capsys.readouterr().err
    assert run.status == "COMPLETED" and curves(run) == curves(train(tmp_path, "b"))


def test_called_by_hand_it_forwards_the_losses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    callback = milepost.TensorBoardCallback()
    callback.on_train_begin(None)
    callback.on_training_step_end(None, None, None, {"total_loss": torch.tensor(0.25)}, iteration=7)
    callback.on_app_end(None)
    (event,) = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss/total_loss")
    assert (event.step, event.value) == (7, 0.25)
