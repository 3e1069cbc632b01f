"""The loop of the README."""

import torch

import milepost
from benchmarks.preemption import task

folder, save_every, weights = task.arguments()
model, loader = task.build()
optimizer, scheduler = task.optimize(model)

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
with milepost.start("a", state=state, root=folder, save_every=save_every, keep_last=1, keep_first=False) as run:
    for _ in run.epochs(task.EPOCHS):
        for batch in run.batches(loader):
            values = model(batch)
            optimizer.zero_grad()
            values["loss"].backward()
            optimizer.step()
            scheduler.step()
            task.announce(run.step)
            run.log(values)
torch.save(model.state_dict(), weights)
