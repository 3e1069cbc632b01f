"""The usual checkpoint of a PyTorch loop, with care: it is renamed into place, and TensorBoard drops redone steps."""

from itertools import islice

import torch
from torch.utils.tensorboard import SummaryWriter

from benchmarks.preemption import task

folder, save_every, weights = task.arguments()
model, loader = task.build()
optimizer, scheduler = task.optimize(model)

parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
step = 0
if (folder / "last.pt").exists():
    saved = torch.load(folder / "last.pt")
    step = saved["step"]
    for name, part in parts.items():
        part.load_state_dict(saved[name])

with SummaryWriter(folder, purge_step=step + 1) as writer:
    for _ in range(step // task.BATCHES, task.EPOCHS):
        for batch in islice(loader, step % task.BATCHES, None):
            values = model(batch)
            optimizer.zero_grad()
            values["loss"].backward()
            optimizer.step()
            scheduler.step()
            step += 1
            task.announce(step)
            for name, value in values.items():
                writer.add_scalar(name, value.item(), step)
            if step % save_every == 0:
                writer.flush()
                saved = {name: part.state_dict() for name, part in parts.items()}
                torch.save({**saved, "step": step}, folder / "last.tmp")
                (folder / "last.tmp").replace(folder / "last.pt")
torch.save(model.state_dict(), weights)
