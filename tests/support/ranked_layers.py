"""Two ranks with sparse and lazy layers, other optimizers and epochs. They compare with what one process would get."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import milepost
from milepost.core.checkpoint.shards import whole
from milepost.core.ranks.group import alone
from tests.support.lookups import Lookup, plain_weights, tokens
from tests.support.toys import Regression, regression_data

dist.init_process_group("gloo")


def train(name, kind, model, data, callbacks, **settings):
    trainer = {kind: True, "max_iter": 4, "grad_accum_rounds": 2, **settings}
    config = {"name": f"{name}_{kind}", "trainer": trainer, "dataloader_train": {"batch_size": 2}}
    trainer = milepost.Trainer(config, callbacks=callbacks)
    trainer.run(model, data, data)
    return trainer.step, {key: whole(value) for key, value in model.net.state_dict().items()}


for name, kind, group, plain in (
    ("adam", "ddp", {}, torch.optim.Adam),
    ("adam", "fsdp", {}, torch.optim.Adam),
    ("sgd", "ddp", {"type": "sgd"}, lambda parameters, lr: torch.optim.SGD(parameters, lr, 0.9)),
    ("sparse", "ddp", {"_target_": "torch.optim.SparseAdam"}, torch.optim.SparseAdam),
    ("rmsprop", "fsdp", {"_target_": "torch.optim.RMSprop"}, torch.optim.RMSprop),
    ("adafactor", "ddp", {"_target_": "torch.optim.Adafactor"}, torch.optim.Adafactor),
):
    for last in (2, 4):
        model = Lookup({"net_optimizer": {"lr": 0.05, **group}}, only_table=name == "sparse")
        _, weights = train(name, kind, model, tokens(), [milepost.GradClipCallback(0.05)], max_iter=last)
    with alone():
        expected, _ = plain_weights(plain, 0.05, name == "sparse")
    torch.testing.assert_close(weights, expected, msg=f"{name}, {kind}")

with pytest.raises(milepost.UsageError, match="cannot update sharded weights"):
    train("adafactor", "fsdp", Lookup({"net_optimizer": {"_target_": "torch.optim.Adafactor"}}), tokens(), [])


class Matrix(Regression):
    def __init__(self):
        super().__init__({"net_optimizer": {"_target_": "torch.optim.Muon", "lr": 0.05}})
        self.net = nn.Linear(3, 8, bias=False)
        self.register_buffer("wanted", torch.randn(3, 8))

    def training_step(self, data_batch, iteration):
        return (self.net(torch.eye(3)) - self.wanted).square().mean()


# Muon orthogonalises in bfloat16, where shards round otherwise than a whole matrix. So torch's FSDP is the standard.
plain = Matrix()
fully_shard(plain.net)
optimizer = torch.optim.Muon(plain.parameters(), lr=0.05)
for step in range(4):
    optimizer.zero_grad()
    plain.training_step(None, step).backward()
    optimizer.step()
_, weights = train("muon", "fsdp", Matrix(), tokens(), [])
torch.testing.assert_close(weights["weight"], whole(plain.net.weight), rtol=0, atol=0)

for kind in ("ddp", "fsdp"):
    found = []
    for name, epochs in (("resumed", 1), ("resumed", 2), ("unbroken", 2)):
        model = Regression()
        model.net[0] = nn.LazyLinear(8)
        model.net[3] = nn.utils.parametrizations.weight_norm(nn.Linear(8, 1))
        settings = {"max_iter": None, "max_epochs": epochs, "limit_train_batches": 4, "limit_val_batches": 0.5}
        step, weights = train(
            name, kind, model, regression_data(), [milepost.EMACallback(beta=0.5)], num_sanity_val_steps=1, **settings
        )
        assert step == 2 * epochs
        found.append([weights, {key: whole(value) for key, value in model.ema.state_dict().items()}])
    torch.testing.assert_close(found[1], found[2], rtol=0, atol=0)


class Erasing(milepost.Callback):
    def on_after_backward(self, model, iteration=0, accum_iter=0):
        for parameter in model.net.parameters():
            parameter.grad.data.zero_()  # Through `data`, torch does not note the change.


_, weights = train("erased", "ddp", Regression(), regression_data(), [Erasing()])
torch.testing.assert_close(weights, Regression().net.state_dict(), rtol=0, atol=0)
