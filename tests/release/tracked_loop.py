"""A script that stores something of every kind that format 2 added: `tracked_loop.py LAST_STEP RATE [killed|more]`."""

import os
import signal
import sys

import torch

import milepost
from tests.release.record import leave_out_this_machine

KILLED_AT = 170


def train(last, rate, words=()):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 512).requires_grad_(False), torch.nn.Linear(512, 1))
    model[0].weight.data.fill_(1e-3), model[0].bias.data.zero_()  # Just large enough for `store_once`.
    model[1].weight.data.zero_(), model[1].bias.data.zero_()
    optimizer = torch.optim.SGD(model[1].parameters(), lr=rate)
    loader = torch.utils.data.DataLoader(torch.rand(160, 2), 2, shuffle=True)
    seen = milepost.Values(samples=0)
    glitches = [25] if "glitch" in words else []
    with milepost.start(
        "tracked",
        {"rate": rate},
        {"model": model, "optimizer": optimizer, "seen": seen},
        save_every=20,
        keep_last=1,
        store_once=True,
        guard=milepost.Guard("loss/total_loss"),
        tags=["base"],
        notes="A note.",
        group="release",
        project="formats",
    ) as run:
        for _ in run.epochs(last // len(loader)):
            for batch in run.batches(loader):
                loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean() + 1
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                seen.samples += len(batch)
                if run.step in glitches:
                    glitches.clear()
                    loss = float("nan")
                run.log({"loss": {"total_loss": loss}, f"varying/{run.step % 3}": seen.samples})
                if "more" in words:
                    run.log({"bias": model[1].bias})
                if run.step % 80 == 0:
                    image = milepost.Image(torch.linspace(0, 1, 16).view(4, 4), caption="A ramp.")
                    run.log({"image": image, "histogram": milepost.Histogram(batch), "text": milepost.Text("Hello.")})
                    run.alert("An epoch is over.")
                if "killed" in words:
                    run.wait()  # A frame for each step, so that the open journal gets an index.
                    if run.step == KILLED_AT:
                        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    leave_out_this_machine("tracked_loop.py", *sys.argv[1:])
    train(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])
