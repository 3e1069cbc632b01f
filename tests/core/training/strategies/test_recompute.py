import copy
import gc
import pickle
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.func import functional_call

import milepost
from milepost.core.errors import UsageError
from milepost.core.methods.edm import EDM
from milepost.core.training.strategies.recompute import apply_recompute, matching_blocks
from tests.support.compare import curves, final_state, leaves
from tests.support.denoisers import image_batch, small_method
from tests.support.toys import Regression, regression_data


class Residual(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.up, self.middle, self.dropout, self.down = nn.Linear(4, 32), middle, nn.Dropout(0.3), nn.Linear(32, 4)

    def forward(self, x, debug=1.0):  # `checkpoint` has a keyword of this name.
        return x + debug * self.down(self.dropout(self.middle(self.up(x)).tanh()))


class Deep(nn.Module):
    recompute_blocks = ("blocks",)

    def __init__(self, middle=nn.GELU):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Residual(middle()) for _ in range(3))
        self.head = nn.Sequential(nn.Tanh(), nn.Linear(4, 1))

    def forward(self, x):
        for block in self.blocks:
            x = block(x, debug=0.5)
        return self.head(x)


def recomputed(net, blocks=True):
    apply_recompute(net, blocks)
    return net


def loss_of(net, size=16):
    torch.manual_seed(1)
    return net(torch.randn(size, 4)).float().square().sum()


def outcome(net, loss):
    loss.backward()
    return leaves([loss, [one.grad for one in net.parameters()], net.state_dict(), torch.get_rng_state()])


def count_passes(net):
    calls = Counter()
    for index, block in enumerate(net.blocks):
        block.up.register_forward_hook(lambda *_, index=index: calls.update([index]))
    return calls


def saved_bytes(net):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss_of(net, 1024)
    return sum(storage.nbytes() for storage in storages.values())


MIDDLES = {
    "stateless": nn.GELU,
    "batch_norm": lambda: nn.BatchNorm1d(32),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32)),
}


@pytest.mark.parametrize("middle", MIDDLES.values(), ids=MIDDLES)
@pytest.mark.parametrize("autocast", [False, True])
def test_loss_gradients_buffers_and_generator_keep_their_bits(middle, autocast):
    def two_passes(net):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast, cache_enabled=False):
            loss = loss_of(net) + loss_of(net, 5)
        loss.backward(retain_graph=True)
        return outcome(net, loss)

    assert two_passes(recomputed(Deep(middle))) == two_passes(Deep(middle))


@pytest.mark.parametrize("size", [0, 1])
def test_tiny_and_empty_batches(size):
    net, plain = recomputed(Deep()), Deep()
    assert outcome(net, loss_of(net, size)) == outcome(plain, loss_of(plain, size))


def test_default_blocks_of_the_unet_give_the_same_gradients():
    def step(blocks):
        method = small_method(EDM)
        apply_recompute(method.net, blocks)
        torch.manual_seed(0)
        return outcome(method.net, method.train().training_step(image_batch(), 1)[0]["total_loss"])

    assert step(True) == step(False)


def test_only_chosen_blocks_run_twice_however_often_and_deeply_they_match():
    net = recomputed(recomputed(Deep(), ["blocks.[02]", "blocks.0.*"]), ["blocks.2", "blocks.2.up"])
    calls = count_passes(net)
    loss_of(net).backward()
    assert calls == {0: 2, 1: 1, 2: 2}
    assert list(matching_blocks(net, ["Residual", "Linear"])) == ["blocks.0", "blocks.1", "blocks.2", "head.1"]


def test_far_less_is_saved_for_backward_but_only_in_training():
    assert saved_bytes(recomputed(Deep())) < saved_bytes(Deep()) / 10
    assert saved_bytes(recomputed(Deep()).eval()) == saved_bytes(Deep().eval())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_runs_on_its_own_weights(duplicate):
    net, plain = recomputed(Deep()), Deep()
    twin = duplicate(net)
    for parameter in net.parameters():
        nn.init.zeros_(parameter)
    calls = count_passes(twin)
    assert outcome(twin, loss_of(twin)) == outcome(plain, loss_of(plain))
    assert calls == {0: 2, 1: 2, 2: 2}


def test_second_pass_sees_the_modes_and_the_frozen_weights_of_the_first():
    def step(net):
        net.blocks[1].requires_grad_(False)
        loss = loss_of(net)
        net.eval().requires_grad_(True)
        return outcome(net, loss), [one.training for one in net.modules()], [p.requires_grad for p in net.parameters()]

    assert step(recomputed(Deep())) == step(Deep())


def test_second_pass_sees_the_weights_lent_by_functional_call():
    def step(net):
        lent = {name: 2 * one for name, one in net.named_parameters()}
        return outcome(net, loss_of(lambda x: functional_call(net, lent, x)))

    assert step(recomputed(Deep())) == step(Deep())


def test_a_block_that_overwrites_its_input_is_refused():
    net = recomputed(nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.ELU(inplace=True), nn.Linear(4, 4))))
    with pytest.raises(UsageError, match="a Sequential that changes its input in place"):
        loss_of(net)


def test_declarations_are_relative_and_a_guess_is_announced(capsys):
    outer = nn.ModuleDict({"inner": Deep(), "blocks": nn.Sequential(nn.Linear(1, 1))})
    assert list(matching_blocks(outer, True)) == ["inner.blocks.0", "inner.blocks.1", "inner.blocks.2"]
    apply_recompute(outer, True)
    assert capsys.readouterr().err == ""
    apply_recompute(nn.Sequential(nn.Linear(4, 4), *Deep().blocks), True)
    assert "declares no recompute_blocks, so strategy.recompute takes: 1, 2, 3\n" in capsys.readouterr().err


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh("cpu", (1,))
    gc.collect()
    dist.destroy_process_group()


def test_blocks_can_be_sharded_afterwards(one_rank):
    net, plain = recomputed(Deep()), Deep()
    for module in (net.blocks[0].down, *net.blocks, net):
        fully_shard(module, mesh=one_rank)
    calls = count_passes(net)
    loss_of(net).backward()
    loss_of(plain).backward()
    assert calls == {0: 2, 1: 2, 2: 2}
    assert leaves([one.grad.full_tensor() for one in net.parameters()]) == leaves([p.grad for p in plain.parameters()])


def train(root, name, blocks, model=None):
    config = {"name": name, "trainer": {"max_iter": 4}, "strategy": {"recompute": blocks}}
    trainer = milepost.Trainer({**config, "dataloader_train": {"batch_size": 8}}, root=root)
    model, calls = model or Regression(), []
    next(model.net.children()).register_forward_hook(lambda *_: calls.append(1))
    trainer.run(model, regression_data())
    return milepost.open(root)[name], trainer.strategies, len(calls)


def test_a_run_repeats_its_forward_passes_and_ends_the_same(tmp_path):
    (run, *effects), (plain, *no_effects) = train(tmp_path, "on", True), train(tmp_path, "off", False)
    assert (effects, no_effects) == ([["recompute"], 8], [[], 4])
    assert curves(run) == curves(plain)
    assert final_state(run, "model") == final_state(plain, "model")


def test_a_pattern_that_matches_nothing_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"'Linaer' matches no block .* Did you mean 'Linear'"):
        train(tmp_path, "a", ["Tanh", "Linaer"])


def test_true_is_refused_for_a_net_without_blocks(tmp_path):
    model = Regression()
    model.net = Residual(nn.GELU())
    with pytest.raises(UsageError, match="finds no default blocks"):
        train(tmp_path, "a", True, model)
