"""One toy training, through the way in that `WAY` names: `python ways_in.py with name=a seed=1`.

`AT="5 SIGTERM"` has something happen in that step: a signal, `fail`, `interrupt` or `pause`.
`ON_NAN=skip` adds a guard, and `tests.support.faults` says which steps have gradients of NaN.
`TAMPER=1` turns a gradient round. `PROBE=1` logs one more curve.
`HANDLES=SIGTERM` installs a handler first, as a launcher would. It prints what the run folder holds when it is called.
"""

import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import sacred
import torch

import milepost
from tests.support.faults import strikes
from tests.support.processes import wait_until
from tests.support.toys import Regression, regression_data

STEPS = 8
SAVE_EVERY = 4
LOSS = "loss/total_loss"
TRAINER = {"max_iter": STEPS, "save_ckpt_iter": SAVE_EVERY, "validation_iter": None}


def guard(metric=LOSS):
    return milepost.Guard(metric, os.environ["ON_NAN"]) if "ON_NAN" in os.environ else None


def meddle(step, wait, model, log):
    if "PROBE" in os.environ:
        log({"probe": next(model.parameters()).grad.norm()})
    if "TAMPER" in os.environ:
        next(model.parameters()).grad.neg_()
    if strikes(step):
        next(model.parameters()).grad.fill_(float("nan"))
    at, _, event = os.environ.get("AT", "0").partition(" ")
    if step != int(at):
        return
    wait()  # So that a test knows what is on disk.
    if event == "fail":
        raise ZeroDivisionError
    if event == "interrupt":
        raise KeyboardInterrupt
    if event == "pause":
        print("paused")
        wait_until(Path("go").exists)
    else:
        signal.raise_signal(signal.Signals[event])


class Meddler(milepost.Callback):
    def on_optimizer_step_begin(self, model, iteration=0):
        meddle(iteration, self.trainer.attempt.wait, model, self.log_dict)


def toy_loop(steps, model, optimizer, batches, log, wait, log_more=None):
    for step in steps:
        loss = model.training_step(next(batches), step)[0]["total_loss"]
        optimizer.zero_grad()
        loss.backward()
        meddle(step, wait, model, log_more)
        optimizer.step()
        log(step, loss.item())


def toy_state(seed):
    random.seed(0)
    np.random.seed(0)
    model = Regression()
    batches = milepost.Batches(regression_data(), 8, seed=seed)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "batches": batches}


def through_start(name=None, seed=0, fork=None):
    state = toy_state(int(seed))
    with milepost.start(name, {"seed": int(seed)}, state, save_every=SAVE_EVERY, fork=fork, guard=guard()) as run:
        toy_loop(
            run.steps(STEPS), **state, log=lambda step, loss: run.log({LOSS: loss}), wait=run.wait, log_more=run.log
        )


def through_trainer(name=None, seed=0, **options):
    config = {
        "name": name,
        "seed": int(seed),
        "trainer": {**TRAINER, "guard": guard()},
        "dataloader_train": {"batch_size": 8},
    }
    milepost.Trainer(config, callbacks=[Meddler()], **options).run(Regression(), regression_data())


def through_experiment(**unused):
    ex = milepost.Experiment("toy", Regression, callbacks={"meddler": {"_target_": Meddler}})
    ex.add_config(trainer=TRAINER, dataloader_train={"batch_size": 8})
    if "ON_NAN" in os.environ:
        sys.argv += [f"trainer.guard.metric={LOSS}", f"trainer.guard.on_nan={os.environ['ON_NAN']}"]
    ex.main(lambda: ex.train(regression_data()) and None)
    ex.run_commandline()


def through_transformers(name=None, seed=0, fork=None):
    import transformers

    class Toy(transformers.Trainer):
        def compute_loss(self, model, inputs, **unused):
            loss = torch.nn.functional.mse_loss(model(inputs["x"]), inputs["y"])
            run.log({LOSS: loss})
            return loss

    class Meddling(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *unused, model, **others):
            meddle(run.step, run.wait, model, run.log)

    settings = {"max_steps": STEPS, "seed": int(seed), "save_strategy": "no", "remove_unused_columns": False}
    trainer = Toy(
        Regression().net,
        transformers.TrainingArguments(".", use_cpu=True, disable_tqdm=True, **settings),
        lambda rows: dict(zip("xy", torch.utils.data.default_collate(rows), strict=True)),
        regression_data(),
        callbacks=[Meddling()],
    )
    run = milepost.attach(trainer, name, save_every=SAVE_EVERY, fork=fork, guard=guard("loss"))
    trainer.train()


def through_lightning(name=None, seed=0, fork=None):
    import lightning

    class Toy(lightning.LightningModule):
        def __init__(self, seed):
            super().__init__()
            self.save_hyperparameters()
            self.net = Regression().net

        def training_step(self, batch):
            loss = torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])
            self.log(LOSS, loss)
            return loss

        def on_before_optimizer_step(self, optimizer):
            meddle(run.step, run.wait, self, run.log)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    lightning.seed_everything(int(seed))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=STEPS, log_every_n_steps=1, **quiet)
    run = milepost.attach(trainer, name, save_every=SAVE_EVERY, fork=fork, guard=guard())
    trainer.fit(Toy(int(seed)), torch.utils.data.DataLoader(regression_data(), 8, shuffle=True))


def through_track(name=None, seed=0):
    if name is not None:
        os.environ["MILEPOST_RUN"] = name  # It has no argument for a name.
    ex = sacred.Experiment("toy", save_git_info=False)
    milepost.track(ex)

    @ex.main
    def main(_run):
        steps = range(1, STEPS + 1)
        toy_loop(steps, **toy_state(0), log=lambda step, loss: _run.log_scalar(LOSS, loss, step), wait=lambda: None)

    ex.run()


def through_wandb(name=None, seed=0):
    import milepost.wandb as wandb

    def log(step, loss):
        wandb.log({LOSS: loss}, step=step)

    wandb.init(name=name, config={"seed": int(seed)})  # It is left to finish with its process.
    toy_loop(range(1, STEPS + 1), **toy_state(0), log=log, wait=lambda: None)


def report(number, frame):
    (run,) = milepost.open().values()
    print(f"the handler finds the run {run.status} with {[one.step for one in run.checkpoints]}")


WAYS = {
    "start": through_start,
    "Trainer": through_trainer,
    "Experiment": through_experiment,
    "track": through_track,
    "wandb": through_wandb,
    "transformers": through_transformers,
    "lightning": through_lightning,
}

if __name__ == "__main__":
    signal.signal(signal.SIGHUP, signal.SIG_IGN if "NOHUP" in os.environ else signal.SIG_DFL)
    if "HANDLES" in os.environ:
        signal.signal(signal.Signals[os.environ["HANDLES"]], report)
    WAYS[os.environ["WAY"]](**dict(word.split("=") for word in sys.argv[1:] if "=" in word))
