"""A method that is awkward to average, on any number of ranks: `NAME PRECISION [FORK]`.

Each step checks its averaged gradients against a plain sum of every rank's own, and prints how many buckets had left
before the backward pass reached the first layer.
"""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import milepost
from milepost.core.training.strategies import averaging
from tests.support.toys import regression_data

WIDTH = 64
averaging.MOST_BYTES = 4 * WIDTH**2  # A bucket for each wide layer.
name, precision, *fork = sys.argv[1:]
sent = []


def counted(tensor, *arguments, all_reduce=dist.all_reduce, **options):
    if tensor.numel() > WIDTH:
        sent.append(tensor.numel())
    return all_reduce(tensor, *arguments, **options)


dist.all_reduce = counted


class Net(nn.Module):
    """Its layers are not registered in the order of their use, and it has no `forward`."""

    def __init__(self):
        super().__init__()
        self.never = nn.Linear(3, 3)
        self.first = nn.Linear(3, WIDTH)
        self.last = nn.Linear(WIDTH, WIDTH)
        self.twice = nn.Linear(WIDTH, WIDTH)
        self.rare = nn.Linear(WIDTH, WIDTH)
        self.rare.weight.data = self.rare.weight.data.T  # Not contiguous.

    def features(self, x, rare, on_first_layer):
        x = self.first(x).tanh()
        x.register_hook(on_first_layer)
        if rare:
            x = self.rare(x).tanh()
        for _ in range(2):  # Each adds to the gradient in a backward pass of its own.
            x = checkpoint(self.twice, x, use_reentrant=True).tanh()
        return self.last(x)


def loss_of(modules, x, iteration, on_first_layer=lambda grad: None):
    rare = iteration in (3, 5) and dist.get_rank() == 1
    features = modules["net"].features(x, rare, on_first_layer)
    if iteration % 3 == 1:
        return modules["critic"](features.detach()).float().square().mean()
    return features.float().square().mean()


class Awkward(milepost.Method):
    def __init__(self):
        super().__init__({"net_optimizer": {"lr": 0.001}})
        torch.manual_seed(0)
        self.net = Net()
        self.critic = nn.Linear(WIDTH, 7)

    def optimizer_configs(self):
        return dict.fromkeys(("net", "critic"), self.config.net_optimizer)

    def updated_modules(self, iteration):
        return ("critic",) if iteration % 3 == 1 else ("net",)

    def training_step(self, data_batch, iteration):
        self.batches.append(data_batch[0])
        return loss_of(self.model_dict, data_batch[0], iteration, lambda grad: self.early.append(len(sent)))


class Check(milepost.Callback):
    steers = False
    kept = ()

    def on_training_step_begin(self, model, iteration=0):
        model.batches, model.early = [], [0]
        sent.clear()

    def on_optimizer_step_begin(self, model, iteration=0):
        print(f"step {iteration}: {model.early[-1]} of {len(sent)} early")
        [updated] = model.updated_modules(iteration)
        twins = copy.deepcopy(model.model_dict)
        for x in model.batches:
            (loss_of(twins, x, iteration) / len(model.batches)).backward()
        stepped = model.master_weights.get(updated) or dict(model.model_dict[updated].named_parameters())
        assert all(torch.equal(grad, then) for grad, then in self.kept), "a gradient that was kept has changed"
        if iteration == 2:
            self.kept = [(one.grad.detach(), one.grad.clone()) for one in stepped.values() if one.grad is not None]
        for key, twin in twins[updated].named_parameters():
            grad = stepped[key].grad
            total = torch.zeros(twin.shape) if twin.grad is None else twin.grad.float().contiguous()
            dist.all_reduce(total)
            if not total.any():
                assert grad is None, key
                continue
            assert grad.stride() == stepped[key].stride(), key
            error = (grad - total / dist.get_world_size()).norm() / grad.norm()
            assert error < (1e-5 if precision == "fp32" else 2e-2), (key, error)


trainer = {"max_iter": 6, "save_ckpt_iter": 4, "validation_iter": None, "grad_accum_rounds": 2, "ddp": True}
config = {"name": name, "trainer": trainer, "dataloader_train": {"batch_size": 2}, "strategy": {"precision": precision}}
milepost.Trainer(config, callbacks=[Check()], fork=fork[0] if fork else None).run(Awkward(), regression_data(48))
