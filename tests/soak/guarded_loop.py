"""Epochs with bad gradients that are skipped, an outlier that is passed over, and glitches: `guarded_loop.py NAME`."""

import sys

import torch
from torch import nn

import milepost
from tests.support.faults import strikes

torch.manual_seed(0)
data = torch.randn(200, 16)
loader = torch.utils.data.DataLoader(data, 8, shuffle=True, generator=torch.Generator().manual_seed(1))
model = nn.Sequential(nn.Linear(16, 256), nn.BatchNorm1d(256), nn.Dropout(0.1), nn.Linear(256, 1))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
guard = milepost.Guard("loss", on_nan="skip", on_spike="other_data")

with milepost.start(sys.argv[1], state=state, save_every=13, keep_last=1, guard=guard) as run:
    for epoch in run.epochs(7):
        for x in run.batches(loader):
            target = 1000 if (epoch, run.batch) in ((1, 24), (3, 7)) else x.sum(1, keepdim=True).sin()
            loss = (model(x) - target).square().mean()
            optimizer.zero_grad()
            loss.backward()
            if run.step in (26, 27, 139):
                model[0].weight.grad.fill_(torch.nan)
            optimizer.step()
            if strikes(run.step):
                model[3].weight.data[0, 0] = torch.inf
            run.log({"loss": loss})
        scheduler.step()
        run.log({"norm": model[0].weight.norm()})
