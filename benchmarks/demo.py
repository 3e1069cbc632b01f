"""The DMD2 demo as its script runs it, without validation, beside the same maths in a bare loop."""

import copy
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

import milepost
from benchmarks.measure import Row, listed
from benchmarks.turns import Turns
from milepost.core.rng import derive_seed
from milepost.core.run.checking.checker import Verifier

TURN = 5


class BareLoop:
    """Trains a copy of the method as the demo does. It logs, checks and saves nothing."""

    def __init__(self, model: Any, data: Any, config: Any) -> None:
        self.model = type(model)(model.config)
        gammas = {one["ema_name"]: one["gamma"] for one in config.trainer.callbacks.values() if "gamma" in one}
        for name in gammas:
            setattr(self.model, name, copy.deepcopy(self.model.net).requires_grad_(False))
        self.model.load_state_dict(model.state_dict())
        self._weights = list(self.model.net.parameters())
        self._averages = [(list(getattr(self.model, name).parameters()), gamma) for name, gamma in gammas.items()]
        self._optimizers = {
            name: torch.optim.Adam(getattr(self.model, name).parameters(), one.lr, one.betas, fused=True)
            for name, one in model.optimizer_configs().items()
        }
        self._limit = config.trainer.callbacks["grad_clip"]["grad_norm"]
        self._batches = _batches(data, config.dataloader_train.batch_size, config.seed)

    def step(self, step: int) -> None:
        names = self.model.updated_modules(step)
        for name in names:
            for parameter in self._optimizers[name].param_groups[0]["params"]:
                parameter.grad = None
        self.model.training_step(next(self._batches), step)[0]["total_loss"].backward()
        if "net" in names:
            torch.nn.utils.clip_grad_norm_(self._weights, self._limit)
        for name in names:
            self._optimizers[name].step()
        with torch.no_grad():
            for average, gamma in self._averages:
                torch._foreach_lerp_(average, self._weights, 1 - (1 - 1 / step) ** (gamma + 1))


def _batches(data: Any, size: int, seed: int) -> Iterator[dict[str, Tensor]]:
    order = torch.empty(0, dtype=torch.long)
    for epoch in count():
        shuffled = np.random.RandomState(derive_seed(seed, epoch)).permutation(len(data))
        order = torch.cat([order, torch.from_numpy(shuffled)])
        while len(order) >= size:
            indices, order = order[:size], order[size:]
            yield {"real": data.images[indices], "condition": data.labels[indices]}


class Race(milepost.Callback):
    """Lets the bare loop catch up every few steps, with random numbers of its own."""

    finished: ClassVar[list[Turns]] = []
    trainer: Any

    def on_dataloader_init_end(
        self, model: Any, dataloader_train: Any, dataloader_val: Any, iteration: int = 0
    ) -> None:
        self._rng = torch.get_rng_state()
        with torch.random.fork_rng():
            self._bare = BareLoop(model, dataloader_train.dataset, self.config)
        self._turns = Turns(self._bare.step)
        self._turns.start()

    def on_training_step_begin(self, model: Any, iteration: int = 0) -> None:
        # Saves come after the first step of a turn, so that they are written in the trainer's own time.
        if iteration % TURN == 0:
            self._switch(iteration - 1)

    def on_train_end(self, model: Any, iteration: int = 0) -> None:
        self._switch(iteration)
        torch.testing.assert_close(self._bare.model.state_dict(), model.state_dict(), rtol=0, atol=0)
        self.finished.append(self._turns)

    def _switch(self, steps_done: int) -> None:
        self.trainer.attempt.view.flush()
        with torch.random.fork_rng():
            torch.set_rng_state(self._rng)
            self._turns.switch(steps_done)
            self._rng = torch.get_rng_state()


def _timed(method: Callable[..., Any], spent: list[float]) -> Callable[..., Any]:
    """The CPU time of its own thread, since a part of the work is done in the background."""

    def timed(*arguments: Any, **keywords: Any) -> Any:
        began = time.thread_time()
        result = method(*arguments, **keywords)
        spent.append(time.thread_time() - began)
        return result

    return timed


def rows() -> Iterator[Row]:
    from milepost.experiments.dmd2 import ex

    trainer = {"validation_iter": None, "device": "cpu", "callbacks": {"race": {"_target_": f"{__name__}.Race"}}}
    fingerprints: list[float] = []
    for name in ("after_save", "after_step", "_store"):
        setattr(Verifier, name, _timed(getattr(Verifier, name), fingerprints))
    with tempfile.TemporaryDirectory() as root:
        os.environ["MILEPOST_ROOT"] = root
        for outlet in ("MILEPOST_MONGO_URL", "MILEPOST_BUCKET_URL"):
            os.environ.pop(outlet, None)
        ex.run(named_configs=["cfg"], config_updates={"teacher_config": "tiny", "trainer": trainer})
    turns = Race.finished.pop()
    cost = turns.trainer / turns.bare - 1
    yield Row(
        "the DMD2 demo with all tracking on, evaluation aside",
        f"{cost:+.1%} over a bare loop, with the same weights",
        "within 3%",
        cost <= 0.03,
        listed({"Milepost": turns.trainer, "bare loop": turns.bare}, "ms a step", 1e3 / turns.steps),
    )
    share = sum(fingerprints) / turns.trainer
    yield Row(
        "of that, the fingerprints for verdicts",
        f"{share:.2%} of the demo's time",
        "under 1%",
        share < 0.01,
        listed({"fingerprints, on both threads": sum(fingerprints), "the demo": turns.trainer}, "s", 1),
    )
