"""A method with a sparse embedding, and what plain PyTorch makes of it."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import milepost


def tokens():
    """Rows come twice in a batch, and some steps leave a row out."""
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(torch.randint(12, (40,), generator=generator), torch.randn(40, 1, generator=generator))


class Lookup(milepost.Method):
    def __init__(self, config=None, only_table=False):
        super().__init__(config)
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Embedding(12, 3, sparse=True), nn.Linear(3, 1))
        self.net[1].requires_grad_(not only_table)

    def training_step(self, data_batch, iteration):
        x, y = data_batch
        return (self.net(x).float() - y).square().mean() / 4


def plain_weights(build, limit, only_table):
    """After four steps on 8 samples, and each step's gradient norm. It clips dense gradients."""
    model = Lookup(only_table=only_table)
    model.net[0].sparse = False
    parameters = [one for one in model.parameters() if one.requires_grad]
    optimizer = build(parameters, lr=0.05)
    norms = []
    for step, batch in zip(range(4), milepost.Batches(tokens(), 8), strict=False):
        optimizer.zero_grad()
        model.training_step(batch, step).backward()
        norms.append(nn.utils.clip_grad_norm_(parameters, limit or torch.inf).item())
        if only_table:
            parameters[0].grad = parameters[0].grad.to_sparse(1)
        optimizer.step()
    return model.net.state_dict(), norms
