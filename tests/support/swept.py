"""A toy training to sweep, through any way in: `python swept.py WAY lr=0.1 steps=32`.

Each step adds a line to the file `work`. The rates 666, 777 and 888 fail, give NaN, and log no score.
`KILL="s-1 9"` has that trial kill itself in that step, once.
"""

import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

import milepost
from tests.support.toys import Regression, regression_data

EVERY = 2  # Steps between two validations.


def note_work(name, step, *, is_ahead=False):
    if os.environ.get("RANK", "0") == "0":
        with open("work", "a") as file:
            file.write(f"{name} {step}{' ahead' if is_ahead else ''}\n")
    is_last_rank = int(os.environ.get("RANK", 0)) + 1 == int(os.environ.get("WORLD_SIZE", 1))
    if os.environ.get("KILL") == f"{name} {step}" and is_last_rank and not Path("killed").exists():
        Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def plain_state(lr, steps):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.5)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


def plain_step(model, optimizer, schedule):
    loss = (model(torch.randn(8, 4)) - 1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    return loss.item()


def plain_score(model):
    return (model(torch.eye(4)) - 1).square().mean().item()


def own(lr, steps, teacher=False, stop=0, **others):
    if teacher:
        state = plain_state(0.5, 3)
        with milepost.start("teacher", state=state) as run:
            for step in run.steps(3):
                note_work(run.name, step)
                run.log({"val/loss": plain_step(**state)})
    print("given", sys.argv)
    state = plain_state(lr, steps)
    with milepost.start("a", {"lr": lr, **others}, state, save_every=4, keep_last=2, keep_first=False) as run:
        for step in run.steps(steps):
            note_work(run.name, step, is_ahead=run.replaying)
            if lr == 666:
                raise ZeroDivisionError("a bad rate")
            run.log({"loss": plain_step(**state)})
            if step % EVERY == 0 and lr != 888:
                run.log({"val/loss": float("nan") if lr == 777 else plain_score(state["model"])})
            if step == int(stop):
                break


def epochs(lr, steps):
    """It validates between two epochs. Under torchrun, only the first rank does."""
    state = plain_state(lr, steps)
    loader = DataLoader(range(4), shuffle=True)
    with milepost.start("a", {"lr": lr}, state, save_every=4) as run:
        for _ in run.epochs(steps // len(loader)):
            for _ in run.batches(loader):
                note_work(run.name, run.step, is_ahead=run.replaying)
                run.log({"loss": plain_step(**state)})
            if os.environ.get("RANK", "0") == "0":
                run.log({"val/loss": plain_score(state["model"])})


class Validated(Regression):
    def validation_step(self, data_batch, iteration):
        self.log("val/loss", self.training_step(data_batch, iteration)[0]["total_loss"])


class Worker(milepost.Callback):
    def on_optimizer_step_begin(self, model, iteration=0):
        attempt = self.trainer.attempt
        note_work(attempt.name, iteration, is_ahead=attempt.loop.stopped_at is not None)


def trainer(lr, steps):
    settings = {"max_iter": steps, "save_ckpt_iter": 4, "validation_iter": EVERY, "ddp": "RANK" in os.environ}
    config = {"name": "a", "trainer": settings, "dataloader_train": {"batch_size": 4}}
    method = Validated(Validated.Config(net_optimizer={"lr": lr, "decay": "cosine", "decay_iter": 32}))
    milepost.Trainer(config, callbacks=[Worker()]).run(method, regression_data(), regression_data(8))


def transformers(lr, steps):
    import transformers

    class Toy(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **unused):
            if model.training:
                note_work(run.name, run.step, is_ahead=run.replaying)
            loss = torch.nn.functional.mse_loss(model(inputs["x"]), inputs["y"])
            return (loss, {}) if return_outputs else loss

    settings = {"max_steps": steps, "learning_rate": lr, "eval_strategy": "steps", "eval_steps": EVERY}
    quiet = {"save_steps": 4, "save_total_limit": 1, "remove_unused_columns": False, "disable_tqdm": True}
    toy = Toy(
        Regression().net,
        transformers.TrainingArguments("out", use_cpu=True, label_names=["y"], **settings, **quiet),
        lambda rows: dict(zip("xy", torch.utils.data.default_collate(rows), strict=True)),
        regression_data(),
        regression_data(8),
    )
    run = milepost.attach(toy, "a", save_every=4)
    toy.train()


def lightning(lr, steps):
    import lightning

    class Toy(lightning.LightningModule):
        def __init__(self, lr):
            super().__init__()
            self.save_hyperparameters()
            self.net = Regression().net

        def training_step(self, batch):
            note_work(run.name, run.step, is_ahead=run.replaying)
            return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("val/loss", torch.nn.functional.mse_loss(self.net(batch[0]), batch[1]))

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=self.hparams.lr)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    lightning.seed_everything(0)
    quiet = {
        "logger": False,
        "callbacks": lightning.pytorch.callbacks.ModelCheckpoint("out"),
        "enable_progress_bar": False,
    }
    devices = int(os.environ.get("WORLD_SIZE", 1))
    toy = lightning.Trainer(accelerator="cpu", devices=devices, max_epochs=steps // 4, **quiet)
    run = milepost.attach(toy, "a", save_every=4)
    toy.fit(Toy(lr), DataLoader(regression_data(), 10 // devices, shuffle=True), DataLoader(regression_data(8), 8))


if __name__ == "__main__":
    random.seed(0)
    np.random.seed(0)
    given = dict(word.split("=", 1) for word in sys.argv[2:])
    globals()[sys.argv[1]](lr=float(given.pop("lr", 0.001)), steps=int(given.pop("steps", 20)), **given)
