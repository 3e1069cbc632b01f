"""A Lightning script: `python lightning_training.py NAME WORD… KEY=VALUE…`. The name `plain` leaves Milepost out.

Each word turns on a feature below, and each pair is an argument of the trainer, or else one of `OWN`.
`AT="5 SIGKILL"` has a signal come in that batch of the whole training, counted from 1. `RANK_AT` says on which rank,
and `HOOK` that it comes in the `validation` or at the `end` that follows.
With `on_nan` it has a guard, and `tests.support.faults` says which batches have a NaN.
It prints a summary: a hash of the weights, and of all that another logger was given.
"""

import ast
import collections
import dataclasses
import hashlib
import importlib
import json
import os
import pickle
import random
import signal
import sys
from unittest import mock

import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset

import milepost
from tests.support.faults import strikes

NAME = sys.argv[1]
WORDS = {word for word in sys.argv[2:] if "=" not in word}
PAIRS = {key: ast.literal_eval(text) for key, _, text in (word.partition("=") for word in sys.argv[2:]) if text}
OWN = {"lr": 0.02, "fork": None, "rewind": None, "ckpt_path": None, "batch_size": 4, "mode": "max_size_cycle"}
OWN["save_every"] = 2
OWN["on_nan"] = None
OWN |= {key: PAIRS.pop(key) for key in OWN.keys() & PAIRS.keys()}
pl = importlib.import_module("pytorch_lightning" if "old_name" in WORDS else "lightning.pytorch")
Pair = collections.namedtuple("Pair", ["x", "y"])
Y = torch.tensor([0, 1, 0, 1])
run = None


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    y: torch.Tensor


class Noisy(Dataset):
    def __init__(self, size):
        self.x = torch.linspace(-1, 1, size * 4).reshape(4, size).T
        self.own = np.random.default_rng(size)
        self.noise = 0.1
        self.shift = 0.0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(4) + np.random.randn() + random.random() + self.own.random()
        return Pair(self.x[index] + self.noise * noise + self.shift, index % 2)


class Stream(IterableDataset):
    def __init__(self, size):
        self.samples = Noisy(size)

    def __iter__(self):
        return (self.samples[int(index)] for index in torch.randperm(len(self.samples)))


class StatefulStream(Stream):
    position = 0

    def __iter__(self):
        while self.position < len(self.samples):
            self.position += 1
            yield self.samples[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position, "own": self.samples.own.bit_generator.state}

    def load_state_dict(self, state):
        self.position = state["position"]
        self.samples.own.bit_generator.state = state["own"]


def loader(data, **options):
    if WORDS & {"workers", "persistent"}:
        options |= {"num_workers": 2, "persistent_workers": "persistent" in WORDS}
    if "torchdata" in WORDS:
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(data, OWN["batch_size"], **options)
    return DataLoader(data, OWN["batch_size"], **options)


class Data(pl.LightningDataModule):
    """Seven batches in an epoch."""

    def __init__(self, size=28, data_dir="here"):
        super().__init__()
        self.save_hyperparameters()
        self.loads = 0
        self.stream = StatefulStream(size)
        self.loader = None
        if "hugging_face" in WORDS:
            import datasets

            self.table = datasets.Dataset.from_dict({"x": Noisy(size).x.tolist()}).to_iterable_dataset(2)

    def train_dataloader(self):
        if "steady" in WORDS:  # It gives the same loader whenever it is called.
            self.loader = self.loader or loader(Noisy(28), shuffle=True, generator=torch.Generator().manual_seed(1))
            return self.loader
        self.loads += 1
        size = self.hparams.size + 4 * (self.loads % 2 == 0)
        if "iterator" in WORDS:
            first = (torch.utils.data.default_collate([Noisy(size)[n], Noisy(size)[n + 1]]) for n in range(21))
        elif "hugging_face" in WORDS:
            first = loader(self.table, collate_fn=lambda rows: Batch(torch.tensor([row["x"] for row in rows]), Y))
        elif "stateful" in WORDS:
            first = loader(self.stream)
        elif "stream" in WORDS:
            first = loader(Stream(size))
        else:
            generator = torch.Generator().manual_seed(1) if "generator" in WORDS else None
            data = Noisy(size)
            data.x = data.x + 0.01 * torch.randn(()) * (1 + self.trainer.current_epoch)
            first = loader(data, shuffle=True, generator=generator)
        if "spawned" in WORDS:
            options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"}
            first = loader(first.dataset, collate_fn=self.collate, **options)
        self.loader = first
        if "several" in WORDS:
            return pl.utilities.CombinedLoader([first, loader(Noisy(16), shuffle=True)], OWN["mode"])
        return first

    def collate(self, rows):
        assert self.trainer.max_epochs > 0
        return torch.utils.data.default_collate(rows)

    def val_dataloader(self):
        loaders = [loader(Noisy(8 if "steady" in WORDS else 8 + int(torch.randint(4, ())))), loader(Noisy(4))]
        return loaders if "two_val" in WORDS else loaders[0]

    def test_dataloader(self):
        return DataLoader(Noisy(8), 4)

    def state_dict(self):
        if "saves_loader" in WORDS:
            return {"loader": self.loader.state_dict()}
        return {"stream": self.stream.state_dict()}

    def load_state_dict(self, state):
        if "saves_loader" in WORDS:
            self.loader.load_state_dict(state["loader"])
        else:
            self.stream.load_state_dict(state["stream"])


class Tally:
    """Only `on_save_checkpoint` knows how to save it."""

    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


class Net(pl.LightningModule):
    def __init__(self, lr, activation):
        super().__init__()
        self.save_hyperparameters(ignore=["activation"] if WORDS & {"tuned", "saving"} else [])  # They unpickle it.
        norm = nn.LayerNorm if "layer_norm" in WORDS else nn.BatchNorm1d
        self.backbone = nn.Sequential(nn.Linear(4, 8), norm(8), activation, nn.Dropout(0.2))
        self.head = nn.Linear(8, 2)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.scores = torchmetrics.MetricCollection(
            [torchmetrics.Precision("binary"), torchmetrics.Recall("binary")], prefix="train/"
        )
        self.training_step_outputs = []
        self.tally = Tally()
        self.automatic_optimization = "manual" not in WORDS

    def loss(self, batch):
        logits = self.head(self.backbone(batch.x + self.offset))
        return nn.functional.cross_entropy(logits, batch.y), logits.argmax(1)

    def setup(self, stage):
        self.offset = 0.0

    def on_train_start(self):
        if not WORDS & {"steady", "iterator"}:
            self.offset = 0.1 * torch.randn(4)

    def on_train_epoch_start(self):
        self.log("lucky", torch.rand(()))
        if self.current_epoch == 1:
            self.backbone[3].p = 0.1
        if "curriculum" in WORDS:
            data = self.trainer.train_dataloader.dataset
            data.shift = 0.5 + self.global_step / 100
            if self.current_epoch == 1:
                data.noise = 0.3

    def on_train_batch_start(self, batch, index):
        if "pickled" in WORDS and index == 2:  # A resume from step 2 or 16 has not logged anything yet.
            copy = pickle.loads(pickle.dumps(self.trainer.datamodule)).trainer
            assert copy.fit.__self__ is copy and copy.global_step == self.global_step
        return -1 if "skipping" in WORDS and index == 5 else None

    def on_validation_batch_end(self, *unused, **others):
        meddle(self.trainer, "validation")

    def on_train_end(self):
        meddle(self.trainer, "end")

    def training_step(self, batch, index):
        meddle(self.trainer)
        batches = [one for one in batch if one is not None] if "several" in WORDS else [batch]
        losses, guesses = zip(*map(self.loss, batches), strict=True)
        self.tally.count += 1
        loss = sum(losses) * (1 + index / 10 + self.tally.count / 100)
        if strikes(self.trainer.fit_loop.total_batch_idx + 1):
            loss = loss * float("nan")
        self.training_step_outputs.append(loss)
        self.accuracy(guesses[0], batches[0].y)
        self.scores.update(guesses[0], batches[0].y)
        self.log("loss", loss, on_epoch=True, prog_bar=True, sync_dist=True, batch_size=4)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx=max, sync_dist=True, batch_size=4)
        self.log("accuracy", self.accuracy, on_epoch=True, batch_size=4)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        first, second = self.optimizers()
        for optimizer in [first, second] if index % 2 else [first]:  # The second accumulates over two batches.
            optimizer.step()
            optimizer.zero_grad()
        self.lr_schedulers().step()
        return None

    def on_train_epoch_end(self):
        self.log("median", torch.stack(self.training_step_outputs).median(), sync_dist=True)
        self.training_step_outputs.clear()
        self.log_dict(self.scores.compute())
        self.scores.reset()
        if self.logger is not None:
            self.logger.log_metrics({"direct": self.tally.count}, step=self.global_step)

    def validation_step(self, batch, index, dataloader_idx=0):
        name = f"val_loss{dataloader_idx or ''}"
        self.log(name, self.loss(batch)[0], add_dataloader_idx=False, sync_dist=True, batch_size=len(batch.x))

    def test_step(self, batch, index):
        self.log("test_size", self.head.weight.norm(), batch_size=4)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["tens"] = self.tally.count // 10
        checkpoint["loops"]["ones"] = self.tally.count % 10

    def on_load_checkpoint(self, checkpoint):
        self.tally.count = 10 * checkpoint["tens"] + checkpoint["loops"].pop("ones")

    def configure_optimizers(self):
        lr = self.hparams.lr
        if "manual" in WORDS:
            first = torch.optim.Adam(self.backbone.parameters(), lr)
            return [first, torch.optim.SGD(self.head.parameters(), lr, 0.9)], [lr_scheduler.ExponentialLR(first, 0.9)]
        optimizer = torch.optim.Adam([one for one in self.parameters() if one.requires_grad], lr)
        if "one_cycle" in WORDS:
            scheduler = lr_scheduler.OneCycleLR(optimizer, lr, self.trainer.estimated_stepping_batches)
            torch.rand(())  # Lightning has begun the first epoch's pass by now.
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
        if "finetuning" in WORDS:
            return optimizer
        schedulers = [{"scheduler": lr_scheduler.StepLR(optimizer, 1, 0.8)}]
        if "plateau" in WORDS:
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.7, patience=0)
            schedulers.append({"scheduler": plateau, "monitor": "val_loss", "interval": "step", "strict": False})
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.9, patience=0)
            schedulers.append({"scheduler": plateau, "monitor": "loss_epoch"})
        return [optimizer], schedulers


class Counting(pl.Callback):
    """It has no `state_dict`."""

    def __init__(self):
        self.batches = 0
        self.mean = torchmetrics.MeanMetric()

    def on_train_batch_end(self, trainer, module, *unused):
        self.batches += 1
        self.mean.update(self.batches)
        module.log("counted", self.mean.compute(), batch_size=4)


class LateAverage(pl.Callback):
    """It makes its average in the first batch that it sees, from a loaded state if it has one."""

    average = None
    loaded = None

    def on_train_batch_end(self, trainer, module, *unused):
        if self.average is None:
            self.average = nn.utils.skip_init(nn.Linear, 8, 2)
            self.average.load_state_dict(self.loaded or module.head.state_dict())
        self.average.weight.data.lerp_(module.head.weight.data, 0.1)
        module.log("average", self.average.weight.norm(), batch_size=4)

    def state_dict(self):
        return {} if self.average is None else self.average.state_dict()

    def load_state_dict(self, state):
        self.loaded = state


class Listing(pl.loggers.Logger):
    name = "listing"
    version = 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))

    def log_hyperparams(self, params):
        pass


def meddle(trainer, hook="step"):
    at, _, event = os.environ.get("AT", "0").partition(" ")
    is_here = trainer.fit_loop.total_batch_idx + 1 == int(at) > 0 and os.environ.get("HOOK", "step") == hook
    if is_here and run is not None:
        run.wait()  # So that a test knows what is on disk.
    if not is_here or os.environ.get("RANK_AT", str(trainer.global_rank)) != str(trainer.global_rank):
        return
    del os.environ["AT"]
    if event == "fail":
        raise ZeroDivisionError
    if event == "group":
        os.killpg(0, signal.SIGTERM)
    else:
        signal.raise_signal(signal.Signals[event])


def callbacks():
    of = pl.callbacks
    makers = {
        "rates": of.LearningRateMonitor,
        "stopping": lambda: of.EarlyStopping("val_loss", patience=2, min_delta=10),
        "saving": lambda: of.ModelCheckpoint(monitor="val_loss", mode="max", save_last=True),
        "saving_steps": lambda: of.ModelCheckpoint("own", every_n_train_steps=3, save_top_k=-1),
        "saving_last": lambda: of.ModelCheckpoint("own", "model", save_last=True),
        "saving_epochs": lambda: of.ModelCheckpoint("own", save_top_k=-1),
        "swa": lambda: of.StochasticWeightAveraging(0.01, 2, annealing_epochs=2),
        "ema": lambda: of.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.9)),
        "throughput": lambda: of.ThroughputMonitor(lambda batch: len(batch.x)),
        "finetuning": lambda: of.BackboneFinetuning(1, train_bn=False),
        "accumulating": lambda: of.GradientAccumulationScheduler({0: 1, 1: 3, 2: 2}),
    }
    if not hasattr(of, "WeightAveraging"):  # It came with Lightning 2.6.
        del makers["ema"]
    return [Counting(), LateAverage(), *(make() for word, make in makers.items() if word in WORDS)]


def make_trainer(listing):
    options = {
        "max_epochs": 3,
        "accelerator": "cpu",
        "log_every_n_steps": 1,
        "enable_progress_bar": "bar" in WORDS,
        "enable_model_summary": False,
        "enable_checkpointing": any(word.startswith("saving") for word in WORDS),
        "logger": [pl.loggers.CSVLogger("."), listing] if "csv" in WORDS else listing,
        "callbacks": callbacks(),
    }
    if "scaler" in WORDS:  # It starts too high, so the first updates are skipped.
        scaler = torch.amp.GradScaler("cpu", 2.0**18, growth_interval=3)
        options["plugins"] = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    return pl.Trainer(**options | PAIRS)


def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


if __name__ == "__main__":
    pl.seed_everything(0, workers=True)
    net = Net(OWN["lr"], nn.Tanh())
    if "arguments" in WORDS:
        net.hparams.update(PAIRS)
    data = Data()
    listing = Listing()
    trainer = make_trainer(listing)
    if NAME != "plain":
        options = {key: OWN[key] for key in ("save_every", "fork", "rewind")}
        options["guard"] = OWN["on_nan"] and milepost.Guard("loss", OWN["on_nan"])
        run = milepost.attach(trainer, NAME, keep_every=2, **options)
    if "tuned" in WORDS:
        with mock.patch.dict(os.environ, AT="0", GLITCHES=""):
            pl.tuner.Tuner(trainer).lr_find(net, datamodule=data, max_lr=0.1, num_training=25)
    if "scored" in WORDS:
        trainer.validate(net, data, verbose=False)
    try:
        trainer.fit(net, data, ckpt_path=OWN["ckpt_path"])
    except ZeroDivisionError:
        trainer.fit(net, data)
    summary = {"weights": digest([one.tolist() for one in net.state_dict().values()]), "step": trainer.global_step}
    summary["momentum"] = getattr(net.backbone[1], "momentum", None)
    if "scored" in WORDS:
        [summary["test"]] = trainer.test(net, data, ckpt_path="best" if "saving" in WORDS else None, verbose=False)
    if trainer.is_global_zero:
        print("summary", json.dumps(summary))
        print("rows", json.dumps(listing.rows))
