"""A small Transformer on bytes, with accumulation and a prefetched batch. The lines marked `# +` adopt Milepost."""

import argparse
import inspect
import math
import time

import torch
import torch.nn.functional as F
from torch import nn

import milepost  # +

CONTEXT = 16
WIDTH = 32
ACCUMULATION = 3
BATCHES = 450


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.places = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, dropout=0.1, batch_first=True, norm_first=True)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        return self.head(self.block(self.tokens(x) + self.places, mask, is_causal=True))


def get_batch():
    starts = torch.randint(len(text) - CONTEXT, (16, 1))
    return text[starts + torch.arange(CONTEXT + 1)]


def rate(step):
    return 0.01 * min(step / 30, 1) * (1 + math.cos(math.pi * step / BATCHES)) / 2


torch.manual_seed(0)
text = torch.tensor(list(inspect.getsource(argparse).encode()))  # Some text that every Python has.
model = Transformer()
optimizer = torch.optim.AdamW(model.parameters())

ahead = milepost.Values(batch=get_batch())  # +
state = {"model": model, "optimizer": optimizer, "ahead": ahead}  # +
with milepost.start("language_model", state=state, save_every=20) as run:  # +
    for step in run.steps(BATCHES):  # +
        began = time.perf_counter()
        batch = ahead.batch
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        ahead.batch = get_batch()  # On a GPU, this would overlap with the forward pass.
        (loss / ACCUMULATION).backward()
        if step % ACCUMULATION == 0:  # A save that is due waits for this update.
            optimizer.param_groups[0]["lr"] = rate(step)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        seconds = time.perf_counter() - began
        run.log({"loss": loss, "dt": seconds, "tok/s": batch.numel() / seconds})  # +
        if step % 90 == 0:
            print(f"step {step}: loss {loss:.3f}")
