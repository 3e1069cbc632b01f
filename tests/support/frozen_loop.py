"""A trained head on a frozen base, saved with `store_once`. As a script it takes the arguments of `train` as JSON."""

import itertools
import json
import os
import random
import sys

import numpy as np
import torch
from torch import nn

import milepost
from tests.support.own_loop import die

SCRIPT = "tests/support/frozen_loop.py"
WIDTH = 128
LAYER_BYTES = 4 * WIDTH * WIDTH


def build():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3)))
    model[:2].requires_grad_(False)
    return model


def train(name="a", last=6, edit_at=(), during=None, model=None, **options):
    """The second frozen layer is edited in the steps `edit_at`. `during(run, step, model)` is called in each."""
    model = model or build()
    optimizer = torch.optim.SGD(model[2].parameters(), lr=0.1, momentum=0.9)
    options = {"save_every": 1, "store_once": True, **options}
    with milepost.start(name, state={"model": model, "optimizer": optimizer}, **options) as run:
        for step in run.steps(last):
            loss = model(torch.randn(2, WIDTH)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step in edit_at:
                model[1].weight.data[0, 0] += 1
            run.log({"loss": loss})
            if during:
                during(run, step, model)
    return milepost.open(run.path.parent)[name]


def die_at_change(count):
    """Before the `count`th time that anything among the checkpoints gets a name or loses it."""
    changes = itertools.count(1)

    def fatal(real):
        def wrapped(path, *arguments, **keywords):
            if "checkpoints" in str(path) and os.path.exists(path) and next(changes) == count:
                die()
            return real(path, *arguments, **keywords)

        return wrapped

    os.replace = fatal(os.replace)
    os.unlink = fatal(os.unlink)


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    die_at_change(given.pop("die_at", 0))
    train(**given)
