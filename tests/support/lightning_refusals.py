"""Attaches to trainers that cannot be made exact and prints the refusals. Then attaches to one trainer thrice."""

from unittest import mock

import lightning.pytorch as pl
import torch

import milepost


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        self.log("loss", loss := self.layer(batch).sum())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class ReadingNet(Net):
    def training_step(self, dataloader_iter):
        return self.layer(next(dataloader_iter)[0]).sum()


def make_trainer(**options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return pl.Trainer(accelerator="cpu", max_epochs=1, log_every_n_steps=1, **quiet, **options)


def try_out(label, net, data=None, **options):
    trainer = make_trainer(**options)
    try:
        milepost.attach(trainer, label)
        trainer.fit(net, data or DATA)
    except milepost.UsageError as error:
        print(f"{label}: {error}")


DATA = torch.utils.data.DataLoader(torch.ones(2, 1))
try_out("spawn", Net(), strategy="ddp_spawn", devices=2)
built = make_trainer()
with mock.patch.object(pl.Trainer, "strategy", pl.strategies.FSDPStrategy()):  # Lightning asks for GPUs to build one.
    try:
        milepost.attach(built, "parallel")
    except milepost.UsageError as error:
        print(f"parallel: {error}")
try_out("finder", Net(), callbacks=[pl.callbacks.LearningRateFinder()])
try_out("iterator", ReadingNet())
with mock.patch.object(pl, "__version__", "2.1.4"):
    try_out("old", Net())
try_out("batch", Net(), (object() for _ in range(3)))
try_out("trial", Net(), fast_dev_run=True)

net = Net()
trainer = make_trainer()
milepost.attach(trainer, "first")
milepost.attach(trainer, "second")
trainer.fit(net, DATA)
trainer.fit_loop.max_epochs = 2
milepost.attach(trainer, "third")
trainer.fit(net, DATA)
print("runs", {name: run.curve("loss").steps.tolist() for name, run in sorted(milepost.open().items()) if run.step})
