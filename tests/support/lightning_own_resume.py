"""Measures the table of docs/how-to/lightning.md, and prints its rows.

Each training has 3 epochs of 8 batches. It is cut short in step 15, and resumed by Lightning or by Milepost.
"""

from contextlib import suppress

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import milepost

X = torch.linspace(-1, 1, 128).reshape(32, 4)
MID_EPOCH = {"every_n_train_steps": 12}
EPOCH_END = {"every_n_epochs": 1}
# When Lightning saves, what the script has, and what is compared with an unbroken run.
ROWS = {
    "weights, saved at an epoch's end, with nothing random": (EPOCH_END, "", "weights"),
    "weights, saved at an epoch's end, with shuffling": (EPOCH_END, "shuffle", "weights"),
    "weights, saved at an epoch's end, with dropout": (EPOCH_END, "dropout", "weights"),
    "weights, saved in mid-epoch, with nothing random": (MID_EPOCH, "", "weights"),
    "the same with a `StatefulDataLoader`": (MID_EPOCH, "stateful", "weights"),
    "with that loader, the mean of `self.log(on_epoch=True)`": (MID_EPOCH, "stateful", "mean"),
    "with that loader, a list of outputs for `on_train_epoch_end`": (MID_EPOCH, "stateful", "outputs"),
    "the count in a callback without `state_dict`": (EPOCH_END, "", "count"),
}


class Net(pl.LightningModule):
    def __init__(self, feature, cut):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(0.5 * (feature == "dropout")), torch.nn.Linear(4, 1))
        self.cut = cut
        self.outputs = []

    def training_step(self, batch):
        if self.cut() and self.global_step == 14:
            raise ZeroDivisionError
        loss = (self.net(batch) - batch.sum(1, keepdim=True).sin()).square().mean()
        self.log("mean", loss, on_step=False, on_epoch=True)
        self.outputs.append(loss.item())
        return loss

    def on_train_epoch_end(self):
        if self.current_epoch == 1:
            seen.update(mean=self.trainer.callback_metrics["mean"].item(), outputs=list(self.outputs))
        self.outputs.clear()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


class Counting(pl.Callback):
    count = 0

    def on_train_batch_end(self, *unused):
        self.count += 1


def train(feature, *, cut=False, name=None, saving=None, ckpt_path=None):
    seen.clear()
    pl.seed_everything(0)
    net = Net(feature, lambda: cut)
    counting = Counting()
    callbacks = [counting] if saving is None else [counting, saving]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(
        max_epochs=3, accelerator="cpu", callbacks=callbacks, enable_checkpointing=bool(saving), **quiet
    )
    if name is not None:
        milepost.attach(trainer, name[0], save_every=name[1])
    kind = StatefulDataLoader if feature == "stateful" else DataLoader
    with suppress(ZeroDivisionError):
        trainer.fit(net, kind(X, 4, shuffle=feature == "shuffle"), ckpt_path=ckpt_path)
    return {**seen, "weights": [one.tolist() for one in net.parameters()], "count": counting.count}


seen = {}
for number, (label, (when, feature, compared)) in enumerate(ROWS.items()):
    unbroken = train(feature)[compared]
    saving = pl.callbacks.ModelCheckpoint(str(number), **when)
    train(feature, cut=True, saving=saving)
    theirs = train(feature, saving=pl.callbacks.ModelCheckpoint(str(number), **when), ckpt_path=saving.best_model_path)
    name = f"row-{number}", 12 if when is MID_EPOCH else 8
    train(feature, cut=True, name=name)
    ours = train(feature, name=name)
    assert milepost.open()[name[0]].attempts[-1].base.step == name[1]
    cells = ["equal" if one[compared] == unbroken else "differs" for one in (theirs, ours)]
    print(f"| {label} | {' | '.join(cells)} |")
