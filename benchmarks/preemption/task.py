"""What all three scripts train, and their command line: `FOLDER SAVE_EVERY WEIGHTS_FILE SIZE`."""

import argparse
import inspect
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.preemption.sizes import SIZES

WIDTH, BATCH_SIZE, BATCHES = SIZES[sys.argv[4]]
EPOCHS = 4
CONTEXT = 32
LAYERS = 4


class Transformer(nn.Module):
    """Given a batch of bytes, it returns what a step logs."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.places = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.1, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(layer, LAYERS, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, batch: Tensor) -> dict[str, Tensor]:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        logits = self.head(self.blocks(self.tokens(batch[:, :-1]) + self.places, mask, is_causal=True))
        targets = batch[:, 1:]
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        accuracy = (logits.argmax(-1) == targets).float().mean()
        return {"loss": loss, "perplexity": loss.detach().exp(), "accuracy": accuracy}


def arguments() -> tuple[Path, int, Path]:
    folder, save_every, weights = sys.argv[1:4]
    return Path(folder), int(save_every), Path(weights)


def build() -> tuple[Transformer, DataLoader]:
    torch.manual_seed(0)
    text = torch.tensor(list(inspect.getsource(argparse).encode()))  # Some text that every Python has.
    samples = text.unfold(0, CONTEXT + 1, CONTEXT)[: BATCHES * BATCH_SIZE]
    return Transformer(), DataLoader(list(samples), BATCH_SIZE, shuffle=True)


def optimize(model: nn.Module) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * BATCHES)


def announce(step: int) -> None:
    """The step's update is done, and it has yet to be logged and saved."""
    print(f"step {step}", flush=True)
