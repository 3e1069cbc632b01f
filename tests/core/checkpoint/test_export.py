from collections import Counter, defaultdict, deque
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from milepost.core.checkpoint.export import export_checkpoint
from milepost.core.checkpoint.snapshot import Snapshotter
from milepost.core.checkpoint.state import capture
from milepost.core.checkpoint.weights import read_weights
from milepost.core.checkpoint.write import write_checkpoint
from milepost.core.errors import DamageError, NotFoundError, UsageError
from milepost.core.store.checkpoints.checkpoint_file import open_until


def network():
    net = nn.Sequential(nn.Conv2d(2, 2, 3), nn.Conv2d(2, 2, 3)).to(memory_format=torch.channels_last)
    net[1].bias = net[0].bias
    return net


def assert_equal(a, b):
    torch.testing.assert_close(dict(a), dict(b), rtol=0, atol=0)


def test_trainer_state_exports_to_every_format(save, tmp_path):
    net, ema = network(), network()
    state = capture({"model": {"net": net, "ema": ema}, "optimizer": {"net": torch.optim.Adam(net.parameters())}})
    odd = [np.array(["a"]), np.datetime64("2020"), deque([1]), Path("x"), frozenset([1]), defaultdict(int), b"", b"a"]
    odd += [Counter("a"), {1}, 1j, 2**3000, np.zeros(1, "i1,f4"), torch.Size([1]), torch.int8, bytearray(b"a")]
    state |= {"callbacks": {"a": {"n": np.int64(3), "x": np.arange(2, dtype=">i4"), "odd": odd}}, "_milepost": {}}
    source = save(state, step=12)
    for name in ("a.PTH", "a.SafeTensors", "a.H5"):
        export_checkpoint(source, tmp_path / name)
        assert_equal(read_weights(tmp_path / name, "ema"), ema.state_dict())
    content = torch.load(tmp_path / "a.PTH", weights_only=True)
    assert list(content) == ["model", "optimizer", "scheduler", "grad_scaler", "callbacks", "iteration"]
    assert content["iteration"] == 12 and content["callbacks"]["a"]["x"].tolist() == [0, 1]
    assert_equal(content["model"]["net"], net.state_dict())
    assert (tmp_path / "a.H5").read_bytes() == source.read_bytes()
    export_checkpoint(source, tmp_path / "net.safetensors", "net")
    assert_equal(safetensors.torch.load_file(tmp_path / "net.safetensors"), net.state_dict())
    with pytest.raises(NotFoundError, match="Did you mean 'ema'"):
        read_weights(source, "emma")
    with pytest.raises(UsageError, match="must end in"):
        export_checkpoint(source, tmp_path / "a.onnx")


@pytest.mark.parametrize("name", ["model", "student"])
def test_own_loop_state_is_sorted_into_fastgen_groups(save, tmp_path, name):
    net = network()
    adam = torch.optim.Adam(net.parameters())
    state = capture({name: net, "adam": adam, "decay": torch.optim.lr_scheduler.StepLR(adam, 1)})
    source = save(state | {"data": {"position": 5}, "_milepost": {"torch": torch.get_rng_state()}}, step=3)
    export_checkpoint(source, tmp_path / "a.pth")
    content = torch.load(tmp_path / "a.pth", weights_only=True)
    groups = [list(content[group]) for group in ("model", "optimizer", "scheduler", "callbacks")]
    assert groups == [[name], ["adam"], ["decay"], ["data"]]
    export_checkpoint(source, tmp_path / "a.safetensors")
    for path in (source, tmp_path / "a.pth", tmp_path / "a.safetensors"):
        assert_equal(read_weights(path), net.state_dict())


def test_bare_state_dict_is_read_and_pickled_objects_are_not(tmp_path):
    net = network()
    torch.save({f"_orig_mod.{key}": value for key, value in net.state_dict().items()}, tmp_path / "bare.pt")
    assert_equal(read_weights(tmp_path / "bare.pt"), net.state_dict())
    torch.save({"model": net}, tmp_path / "pickled.pt")
    with pytest.raises(DamageError, match="unpickling"):
        read_weights(tmp_path / "pickled.pt")


@pytest.mark.parametrize("name", ["a.h5", "a.pth", "a.safetensors"])
def test_missing_and_foreign_weights_are_named(tmp_path, name):
    with pytest.raises(NotFoundError, match=name):
        read_weights(tmp_path / name)
    (tmp_path / name).write_text("not weights" * 20)
    with pytest.raises(DamageError, match=name):
        read_weights(tmp_path / name)


def test_an_export_that_format_1_made_of_several_ranks_checkpoint_needs_no_other_file(tmp_path):
    write_checkpoint(tmp_path / "a.h5", Snapshotter().take({"w": torch.ones(2)}), {"rank": 0, "world_size": 2})
    with ExitStack() as closing:
        assert len(list(open_until(closing, tmp_path / "a.h5").all_ranks())) == 1
