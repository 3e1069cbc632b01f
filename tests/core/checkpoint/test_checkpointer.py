from types import SimpleNamespace

import pytest
import torch
from torch import nn

from milepost.core.checkpoint.checkpointer import Checkpointer
from milepost.core.errors import NotFoundError, StateError


class Counting:
    def __init__(self, count):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def groups(steps):
    model = nn.ModuleDict({"net": nn.Linear(2, 2)})
    adam = torch.optim.Adam(model.parameters())
    decay = torch.optim.lr_scheduler.StepLR(adam, 1)
    for _ in range(steps):
        model["net"](torch.randn(2)).sum().backward()
        adam.step()
        decay.step()
    return model, {"net": adam}, {"net": decay}, torch.amp.GradScaler("cpu", init_scale=2.0**steps), Counting(steps)


@pytest.mark.parametrize("name", [None, "deep/a.pth"])
def test_every_group_comes_back(tmp_path, name):
    checkpointer, saved, loaded = Checkpointer(SimpleNamespace(save_dir=tmp_path)), groups(3), groups(0)
    path = checkpointer.save(*saved, path=name and tmp_path / name, iteration=3)
    assert checkpointer.load(*loaded, path=path) == 3
    assert torch.equal(loaded[0]["net"].weight, saved[0]["net"].weight)
    moments = [objects[1]["net"].state_dict()["state"] for objects in (loaded, saved)]
    torch.testing.assert_close(*moments, rtol=0, atol=0)
    assert (loaded[2]["net"].last_epoch, loaded[3].get_scale(), loaded[4].count) == (3, 8.0, 3)
    assert checkpointer.load({"net": nn.Linear(2, 2)}, path=path) == 3


def test_load_takes_the_newest_and_starts_afresh_only_without_any(tmp_path):
    checkpointer, model = Checkpointer({"save_dir": str(tmp_path / "new")}), {"net": nn.Linear(2, 2)}
    assert checkpointer.load(model) == 0
    checkpointer.save(model, path=tmp_path / "new" / "mine.pth", iteration=2)
    assert checkpointer.load(model) == 2
    for iteration in (10_000_000, 9_000_000):
        checkpointer.save(model, iteration=iteration)
    assert checkpointer.load(model) == 10_000_000


@pytest.mark.parametrize("suffix", [".h5", ".pth"])
def test_mistyped_path_and_unmatched_keys_are_errors(tmp_path, suffix):
    checkpointer, model = Checkpointer({"save_dir": tmp_path}), {"net": nn.Linear(2, 2)}
    path = checkpointer.save(model, path=tmp_path / f"a{suffix}")
    with pytest.raises(NotFoundError, match="typo"):
        checkpointer.load(model, path=tmp_path / f"typo{suffix}")
    with pytest.raises(StateError, match=r"missing from the checkpoint: '0\.weight'"):
        checkpointer.load({"net": nn.Sequential(nn.Linear(2, 2))}, path=path)
    with pytest.raises(StateError, match="optimizer"):
        checkpointer.load(*groups(0)[:2], path=path)
