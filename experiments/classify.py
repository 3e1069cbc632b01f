"""A classifier that reads each digit row by row. Copy this file to train a model of your own."""

from typing import Any

import torch
from pydantic import Field
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import milepost

CLASSES = 10
COLUMNS = 8
TRAINING_DIGITS = 1280
VALIDATION_DIGITS = 217
TEST_DIGITS = 300
EPOCH = TRAINING_DIGITS // 64  # In steps, at the default batch size.
MONITOR = "val/total_loss/dataloader_idx_1"  # The loss on the noisy validation digits.

# What the net has read so far: the LSTM's state, and its output after each row.
Memory = tuple[tuple[Tensor, Tensor] | None, list[Tensor]]


class Attention(nn.Module):
    """A weighted mean over a sequence, with weights that depend on its contents."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.score = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1, bias=False))

    def forward(self, sequence: Tensor) -> Tensor:
        return (self.score(sequence).softmax(dim=1) * sequence).sum(dim=1)


class RowReader(nn.Module):
    """An encoder for each row, an LSTM down the rows, and attention over the LSTM's outputs."""

    recompute_blocks = ("encoder", "attention")  # What `strategy.recompute=True` means for this net.

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(COLUMNS, width), nn.GELU(), nn.Dropout(dropout), nn.Linear(width, width), nn.LayerNorm(width)
        )
        self.lstm = nn.LSTMCell(width, width)  # nn.LSTM's CPU kernel has half precision only on some processors.
        self.attention = Attention(width)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, rows: Tensor, memory: Memory | None = None) -> tuple[Tensor, Memory]:
        """The logits after reading `rows` (batch × row × column), and a detached memory to read on from."""
        state, outputs = memory or (None, [])
        for row in self.encoder(rows).unbind(dim=1):
            state = self.lstm(row, state)
            outputs = [*outputs, state[0]]
        logits = self.head(self.attention(torch.stack(outputs, dim=1)))
        return logits, (state and (state[0].detach(), state[1].detach()), [one.detach() for one in outputs])


class ClassifierConfig(milepost.MethodConfig):
    """The keys under `model.`, besides `net_optimizer`."""

    width: int = Field(64, gt=0)
    dropout: float = Field(0.1, ge=0, lt=1)
    input_noise: float = Field(0.3, ge=0)  # Added to the training digits.
    truncated_bptt_steps: int | None = Field(None, gt=0)  # The rows per backward pass. None: all of them.


class Classifier(milepost.Method):
    Config = ClassifierConfig

    def __init__(self, config: Any = None) -> None:
        super().__init__(config)
        with milepost.sharded_init():  # On several ranks, none then builds the whole net.
            self.net = RowReader(self.config.width, self.config.dropout)

    def split_batch(self, data_batch: list[Tensor]) -> list[dict[str, Any]]:
        images, labels = data_batch
        parts = images.split(self.config.truncated_bptt_steps or images.shape[1], dim=1)
        carried: dict[str, Memory] = {}  # The splits share it. It ends with the batch, so no checkpoint needs it.
        return [{"rows": rows, "labels": labels, "carried": carried, "last": rows is parts[-1]} for rows in parts]

    def training_step(self, data_batch: dict[str, Any], iteration: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
        rows = data_batch["rows"]
        labels = data_batch["labels"]
        carried = data_batch["carried"]
        noisy = rows + self.config.input_noise * torch.randn_like(rows)
        logits, carried["memory"] = self.net(noisy, carried.get("memory"))
        if data_batch["last"]:
            self.log("train/accuracy", accuracy(logits, labels), on_step=True, on_epoch=True)
        return {"total_loss": nn.functional.cross_entropy(logits.float(), labels)}, {"logits": logits}

    def validation_step(self, data_batch: list[Tensor], iteration: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The test pass uses this too. Each entry is averaged over the loader, as `val/<key>` or `test/<key>`."""
        images, labels = data_batch
        logits, _ = self.net(images)
        loss = nn.functional.cross_entropy(logits.float(), labels)
        return {"total_loss": loss, "accuracy": accuracy(logits, labels)}, {"logits": logits}


def accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(dim=1) == labels).float().mean()


def digit_sets() -> tuple[TensorDataset, list[TensorDataset], TensorDataset]:
    """The training set, the validation sets (clean and noisy) and the test set. They do not depend on `seed`."""
    pixels, targets = load_digits(return_X_y=True)
    images = torch.tensor(pixels).float().view(-1, 8, COLUMNS) / 8 - 1
    labels = torch.tensor(targets)
    generator = torch.Generator().manual_seed(0)
    parts = torch.randperm(len(labels), generator=generator).split([TRAINING_DIGITS, VALIDATION_DIGITS, TEST_DIGITS])
    training, clean, test = (TensorDataset(images[part], labels[part]) for part in parts)
    noise = 0.4 * torch.randn(clean.tensors[0].shape, generator=generator)
    return training, [clean, TensorDataset(clean.tensors[0] + noise, clean.tensors[1])], test


ex = milepost.Experiment(
    "classify",
    Classifier,
    callbacks={"ema": None, "early_stopping": {"_target_": "milepost.EarlyStopping", "monitor": MONITOR}},
)
ex.add_config(trainer={"best_metric": MONITOR, "validation_iter": EPOCH, "save_ckpt_iter": EPOCH})


@ex.named_config
def cfg() -> None:
    """Up to 30 epochs."""
    trainer = {"max_iter": 30 * EPOCH, "keep_last": 2, "callbacks": {"early_stopping": {"patience": 6}}}
    model = {"net_optimizer": {"type": "adamw", "lr": 5e-3, "weight_decay": 0.05, "warmup_iter": 20, "decay": "cosine"}}


@ex.named_config
def tiny() -> None:
    """A check that takes seconds: two epochs of a small net."""
    trainer = {"max_iter": 2 * EPOCH, "validation_iter": 10, "save_ckpt_iter": 10}
    model = {"width": 16, "net_optimizer": {"lr": 1e-2}}


@ex.automain
def main(dataloader_train: dict[str, Any]) -> float:
    if dataloader_train["path"] is not None:
        raise milepost.UsageError("this script reads no dataloader_train.path. Load your data in its digit_sets().")
    training, validation, test = digit_sets()
    trainer = ex.train(training, validation)
    has_best = trainer.config.trainer.best_metric in trainer.callback_metrics
    checkpoint = "best" if has_best else None
    [metrics] = trainer.test(trainer.model, test, checkpoint=checkpoint)
    return metrics["test/accuracy"]
