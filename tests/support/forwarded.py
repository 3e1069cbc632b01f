"""An experiment that is forwarded to both outlets, and suffers what a cluster does to every process of a job."""

import os
import signal
import time
from pathlib import Path

import psutil
import torch

import milepost
from milepost.observers.samples import grid_png
from tests.support.processes import wait_until
from tests.support.toys import Regression, regression_data


class Pictures(milepost.Callback):
    steers = False

    def on_training_step_end(self, model, data_batch, output_batch, loss_dict, iteration=0):
        self.log("attempt", self.trainer.attempt.view.number)
        if iteration in (3, 6, 9):
            png = grid_png(torch.full((1, 1, 4, 4), iteration / 10), torch.zeros(1))
            self.trainer.add_artifact(f"samples_{iteration:08d}.png", png)


class Last(milepost.Callback):
    """Logs at the last step, after its checkpoint. If it `lingers`, a forwarder has time to read that step first."""

    steers = False

    def __init__(self, lingers=False):
        self.lingers = lingers

    def on_train_end(self, model, iteration=0):
        if self.lingers:
            wait_until(lambda: list(self.trainer.attempt.view.folder.path.glob(".tensorboard-*.lock")))
            time.sleep(1.5)
        self.trainer.attempt.log({"last": self.trainer.attempt.view.number})


class Blow(milepost.Callback):
    """In step `at` its children get the signal `theirs`, and it gets `own`. It may first wait for so many W&B logs."""

    steers = False

    def __init__(self, at, own, theirs, logs):
        self.at, self.own, self.theirs, self.logs = at, own, theirs, logs

    def on_training_step_begin(self, model, iteration=0):
        if iteration != self.at:
            return
        self.trainer.attempt.wait()
        wait_until(lambda: len(list(Path().glob("runs/a/wandb/offline-*/files/requirements.txt"))) >= self.logs)
        if self.theirs:
            for child in psutil.Process().children(recursive=True):
                child.send_signal(signal.Signals[self.theirs])
        os.kill(os.getpid(), signal.Signals[self.own])


if __name__ == "__main__":
    callbacks = {"pictures": Pictures, "last": Last, "blow": Blow, "board": milepost.TensorBoardCallback}
    ex = milepost.Experiment(
        "forwarded", Regression, callbacks={"ema": None, **{name: {"_target_": one} for name, one in callbacks.items()}}
    )
    ex.add_config(trainer={"max_iter": 10, "save_ckpt_iter": 3}, dataloader_train={"batch_size": 8})

    @ex.automain
    def main():
        ex.train(regression_data())
