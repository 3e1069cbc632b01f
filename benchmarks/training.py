"""What the trainer adds to a step of a tiny model that logs 20 values, beside Lightning."""

import copy
import csv
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import milepost
from benchmarks.measure import Row, listed, rounded, side_by_side
from benchmarks.turns import Turns

NAMES = [f"metric_{index}" for index in range(20)]
BATCH, LR = 8, 1e-3
OUR_TURN, OUR_STEPS = 500, 10_000
THEIR_TURN, THEIR_STEPS = 100, 400
ROUNDS = 5


class Task:
    """A linear regression, with a twin that a bare loop trains in turns with the trainer."""

    def __init__(self, turn: int, tensors: bool) -> None:
        torch.manual_seed(0)
        self.data = TensorDataset(torch.randn(8192, 8), torch.randn(8192, 1))
        self.values: dict[str, Any] = {
            name: one if tensors else one.item() for name, one in zip(NAMES, torch.rand(len(NAMES)), strict=True)
        }
        self.net = nn.Linear(8, 1)
        self.turn, self.turns = turn, Turns(self._bare_step)
        self._twin, self._batches = copy.deepcopy(self.net), self.batches()
        self._optimizer, self._parameters = sgd(self._twin), list(self._twin.parameters())
        self.turns.start()

    def batches(self) -> milepost.Batches:
        return milepost.Batches(self.data, BATCH)

    def switch(self, steps_done: int) -> None:
        self.turns.switch(steps_done)
        if not torch.equal(self.net.weight, self._twin.weight):
            raise AssertionError("the trainer and the bare loop have different weights")
        if steps_done == self.turn:
            self.turns.start()  # The first turn warms up.

    def _bare_step(self, step: int) -> None:
        for parameter in self._parameters:  # Cheaper than `zero_grad`.
            parameter.grad = None
        loss_of(self._twin, next(self._batches)).backward()
        self._optimizer.step()


def sgd(net: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(net.parameters(), lr=LR, momentum=0.0)


def loss_of(net: nn.Module, batch: list[Tensor]) -> Any:
    return F.mse_loss(net(batch[0]), batch[1])


class Ours(milepost.Method):
    def __init__(self, task: Task, trainer: milepost.Trainer) -> None:
        super().__init__({"net_optimizer": {"type": "sgd", "lr": LR, "momentum": 0.0}})
        self.net, self.task, self.trainer = task.net, task, trainer

    def training_step(self, data_batch: Any, iteration: int) -> Any:
        task = self.task
        if (iteration - 1) % task.turn == 0:
            # Or the journal's thread would do some of our work in the bare loop's time.
            self.trainer.attempt.view.flush()
            task.switch(iteration - 1)
        for name, value in task.values.items():
            self.log(name, value)
        return loss_of(self.net, data_batch)


class Theirs(lightning.LightningModule):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.net, self.task = task.net, task

    def training_step(self, batch: Any, index: int) -> Any:
        task = self.task
        if index % task.turn == 0:
            task.switch(index)
        for name, value in task.values.items():
            self.log(name, value)
        return loss_of(self.net, batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return sgd(self.net)


def ours(folder: Path, tensors: bool) -> Turns:
    task, steps = Task(OUR_TURN, tensors), OUR_STEPS + 1
    settings = {"max_iter": steps, "save_ckpt_iter": None, "validation_iter": None, "device": "cpu"}
    trainer = milepost.Trainer(
        {"name": "a", "trainer": settings, "dataloader_train": {"batch_size": BATCH}}, root=folder
    )
    trainer.run(Ours(task, trainer), task.batches())
    run = milepost.open(folder)["a"]
    if any(run.curve(name).values.tolist() != [float(value)] * steps for name, value in task.values.items()):
        raise AssertionError("Milepost did not store every point")
    return task.turns


def theirs(folder: Path, tensors: bool) -> Turns:
    task, steps, logger = Task(THEIR_TURN, tensors), THEIR_STEPS + 1, CSVLogger(folder)
    lightning.Trainer(
        accelerator="cpu",
        max_steps=steps,
        logger=logger,
        log_every_n_steps=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Theirs(task), task.batches())
    with open(Path(logger.log_dir) / "metrics.csv", newline="") as file:
        if sum(all(row[name] for name in NAMES) for row in csv.DictReader(file)) != steps:
            raise AssertionError("Lightning did not store every point")
    return task.turns


def _overhead(train: Callable[[Path, bool], Turns], tensors: bool, bare_steps: list[float]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        turns = train(Path(folder), tensors)
    bare_steps.append(turns.bare / turns.steps)
    return turns.overhead


def rows() -> Iterator[Row]:
    torch.set_num_threads(1)
    trainers = {"Milepost": ours, "Lightning": theirs}
    for kind, tensors in (("floats", False), ("tensors", True)):
        bare_steps: list[float] = []
        contenders = {name: partial(_overhead, train, tensors, bare_steps) for name, train in trainers.items()}
        overheads = side_by_side(contenders, ROUNDS)
        ratio = overheads["Lightning"] / overheads["Milepost"]
        yield Row(
            f"trainer overhead a step with 20 `self.log` calls of {kind}, tiny model",
            f"{rounded(ratio)}× less than Lightning",
            "100× less",
            ratio >= 100,
            listed(overheads, f"µs over a bare step of {rounded(1e6 * statistics.median(bare_steps))}", 1e6),
        )
