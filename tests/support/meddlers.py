"""Callbacks that do to a run what tests need done at an exact step."""

import os
import random
import signal
from pathlib import Path

import numpy as np
import torch

import milepost
from milepost.core.checkpoint.shards import local
from tests.support.processes import wait_until


def callback(name, cls, /, **arguments):
    """The words after `with` that add one of these classes."""
    entries = {"_target_": f"{__name__}.{cls.__name__}", **arguments}
    return [f"trainer.callbacks.{name}.{key}={value}" for key, value in entries.items()]


def _first_time(what):
    marker = Path(f"done-{what}")
    if marker.exists():
        return False
    marker.touch()
    return True


class Signal(milepost.Callback):
    """Sends its own process a signal in each of these steps, or in their validation, once per working folder."""

    steers = False

    def __init__(self, steps, name="SIGKILL", validating=False, rank=0):
        self.steps, self.name, self.validating, self.rank = steps, name, validating, rank

    def on_optimizer_step_begin(self, model, iteration=0):
        if not self.validating:
            self._send(iteration)

    def on_validation_step_end(self, model, data_batch, output_batch, loss_dict, step=0, iteration=0, idx=0):
        if self.validating:
            self._send(iteration)

    def _send(self, iteration):
        if (
            iteration in self.steps
            and int(os.environ.get("RANK", 0)) == self.rank
            and _first_time(f"signal-{iteration}")
        ):
            # So that the test knows which checkpoint the next attempt finds. `wait` would need every rank.
            self.trainer.attempt.loop.wait_alone()
            if self.trainer.attempt.view is not None:
                self.trainer.attempt.view.flush()
            os.kill(os.getpid(), signal.Signals[self.name])


class KillInTest(milepost.Callback):
    """Kills its own process in the test pass, once per working folder."""

    steers = False

    def on_test_end(self, model, iteration=0, idx=0):
        if _first_time("kill-in-test"):
            os.kill(os.getpid(), signal.SIGKILL)


class Pause(milepost.Callback):
    """Holds the run in a step until the file `go` exists."""

    steers = False

    def __init__(self, step):
        self.step = step

    def on_training_step_begin(self, model, iteration=0):
        if iteration == self.step:
            self.trainer.attempt.wait()
            print("paused")
            wait_until(Path("go").exists)


class Gambler(milepost.Callback):
    """Draws from every global generator, and fails in one step."""

    steers = False

    def __init__(self, fail_at=None):
        self.fail_at = fail_at

    def _draw(self, *arguments, iteration=0, **keywords):
        random.random(), np.random.rand(), torch.rand(1)
        if iteration == self.fail_at:
            raise RuntimeError("out of luck")

    on_model_init_start = on_train_begin = on_backward_begin = on_validation_end = on_save_checkpoint_end = _draw


class WeightSum(milepost.Callback):
    """Logs the sum of the net's weights. Like many a quick probe, it does not say that it only watches."""

    def on_training_step_end(self, model, data_batch, output_batch, loss_dict, iteration=0):
        self.log("probe/sum", sum(local(one).detach().double().sum() for one in model.net.parameters()))


class WatchingWeightSum(WeightSum):
    steers = False


class Vandal(WeightSum):
    """Moves the weights after a step."""

    def __init__(self, step):
        self.step = step

    def on_training_step_end(self, model, data_batch, output_batch, loss_dict, iteration=0):
        super().on_training_step_end(model, data_batch, output_batch, loss_dict, iteration)
        if iteration == self.step:
            for parameter in model.net.parameters():
                parameter.data.add_(0.01)


class Collectives(milepost.Callback):
    """Counts what torch's profiler sees of a step: collectives that carry gradients, and gathers in its update."""

    steers = False

    def on_training_step_begin(self, model, iteration=0):
        self._restart()

    def on_optimizer_step_begin(self, model, iteration=0):
        self.log("gradient_collectives", self._restart("reduce"))

    def on_training_step_end(self, model, data_batch, output_batch, loss_dict, iteration=0):
        self.log("update_gathers", self._restart("gather"))

    def on_app_end(self, model, iteration=0):
        self._profile.stop()

    def _restart(self, word=""):
        names = []
        if hasattr(self, "_profile"):
            self._profile.stop()
            names = [event.name() for event in self._profile.profiler.kineto_results.events()]
        self._profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
        self._profile.start()
        return sum(name.startswith("c10d::") and word in name for name in names)


class RatioMeans(milepost.Callback):
    """The least and the greatest, over the ranks, of the sum of f-distill's bin means."""

    def on_training_step_end(self, model, data_batch=None, output_batch=None, loss_dict=None, iteration=0):
        for end in ("min", "max"):
            self.log(f"ratio_means/{end}", model.ratio_means.double().sum(), reduce_fx=end)
