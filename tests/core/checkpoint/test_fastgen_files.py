"""Files in FastGen's layout, written by torch.save as its trainer writes them."""

import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from omegaconf import DictConfig, ListConfig
from torch import nn

import milepost
from milepost.core.checkpoint.export import export_checkpoint
from milepost.core.checkpoint.weights import read_pth, read_weights
from milepost.core.errors import DamageError, StateError, UsageError
from tests.support.compare import leaves


class Schedule:
    def __init__(self):
        self.cycle_ends = np.cumsum([0, 100])
        self.warm_up_steps = ListConfig([10], flags={"allow_objects": True})

    def __call__(self, step):
        return 1 / np.sqrt(step + self.cycle_ends[1])


def parts():
    net = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
    return net, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, Schedule())


def step(net, optimizer, schedule):
    net(torch.arange(12.0).reshape(3, 4).square()).pow(3).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()


def save(path, net, optimizer, schedule, **changes):
    content = {
        "model": {"net": net.state_dict()},
        "optimizer": {"net": optimizer.state_dict()},
        "scheduler": {"net": schedule.state_dict()},
        "grad_scaler": None,
        "callbacks": None,
        "iteration": np.int64(1),
    }
    torch.save({**content, **changes}, path)


def as_numpy_1_wrote(path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data.replace(b"numpy._core", b"numpy.core"))


@pytest.mark.parametrize("is_old", [False, True])
def test_training_goes_on_from_a_file_with_numpy_values_and_configs(tmp_path, is_old):
    path = tmp_path / "0000001.pth"
    trained = parts()
    trained[1].param_groups[0]["betas"] = ListConfig([0.5, 0.9], flags={"allow_objects": True})
    step(*trained)
    save(path, *trained)
    if is_old:
        as_numpy_1_wrote(path)
    weights = leaves(trained[0].state_dict())
    export_checkpoint(path, tmp_path / "net.safetensors")
    for read in (
        read_weights(path),
        read_weights(path, keep=lambda _, one: one),
        read_weights(tmp_path / "net.safetensors"),
    ):
        torch.testing.assert_close(dict(read), dict(trained[0].state_dict()), atol=0, rtol=0)

    fresh = parts()
    groups = [{"net": one, "discriminator": None} for one in fresh]
    scaler = torch.amp.GradScaler(enabled=False)
    assert milepost.Checkpointer({"save_dir": tmp_path}).load(*groups, scaler, {}, None, torch.device("cpu")) == 1
    assert leaves(fresh[0].state_dict()) == weights
    step(*trained)
    step(*fresh)
    assert leaves(fresh[0].state_dict()) == leaves(trained[0].state_dict()) != weights


def test_values_come_back_as_plain_data(tmp_path):
    arrays = [np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)), np.empty(0), np.array(True), np.array(["é"])]
    config = DictConfig({"a": [1, {"b": "c"}], "d": None, "e": 0.5})
    scalars = (np.float32(0.5), np.bool_(True), np.uint8(3), np.str_("x"), np.dtype("f2"))
    torch.save({"arrays": arrays, "inner": config.a, "config": config, "scalars": scalars}, tmp_path / "a.pth")
    content = read_pth(tmp_path / "a.pth")
    for read, written in zip(content["arrays"], arrays, strict=True):
        assert read.shape == written.shape and read.tolist() == written.tolist()
    assert repr(content["config"]) == "{'a': [1, {'b': 'c'}], 'd': None, 'e': 0.5}"
    assert content["inner"] == [1, {"b": "c"}]
    assert repr(content["scalars"][:4]) == "(0.5, True, 3, 'x')" and content["scalars"][4] == np.float16


def test_nothing_that_a_file_names_is_run_or_stays_allowed(tmp_path):
    class Acting:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    allowed = set(torch.serialization.get_safe_globals())
    for value in (Acting(), np.array([Acting()]), np.array([None]), np.zeros(1, [("a", "f4")])):
        torch.save({"a": value}, tmp_path / "a.pth")
        with pytest.raises(DamageError, match="unrestricted unpickling"):
            read_pth(tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_load_without_strict_takes_what_both_have_also_from_a_compiled_module(tmp_path, caplog):
    trained = parts()
    weights = {f"_orig_mod.{key}": value for key, value in trained[0].state_dict().items() if key != "0.bias"}
    save(tmp_path / "0000001.pth", *trained, model={"net": {**weights, "logvar": torch.ones(1)}, "fake_score": weights})
    checkpointer = milepost.Checkpointer({"save_dir": tmp_path})
    net = parts()[0]
    bias = net[0].bias.clone()
    with pytest.raises(StateError, match="fake_score"):
        checkpointer.load({"net": net})
    assert checkpointer.load({"net": net, "ema": parts()[0]}, strict=False) == 1
    assert torch.equal(net[0].weight, trained[0][0].weight) and torch.equal(net[0].bias, bias)
    assert "model.ema, model.net.0.bias" in caplog.text
    for unrelated in ({"net": nn.Linear(1, 1)}, {"other": net}):
        with pytest.raises(StateError, match="has none of"):
            checkpointer.load(unrelated, strict=False)


@pytest.mark.parametrize(("preempted_at", "newest"), [(7, 7), (3, 5)])
def test_file_of_a_preemption_counts_by_its_iteration(tmp_path, preempted_at, newest):
    save(tmp_path / "0000005.pth", *parts(), iteration=5)
    save(tmp_path / "latest_ar.pth", *parts(), iteration=preempted_at)
    assert milepost.Checkpointer({"save_dir": tmp_path}).load({"net": parts()[0]}) == newest


@pytest.mark.soak
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_sharded_checkpoint_is_refused_with_a_command_that_works(tmp_path):
    net = parts()[0]
    dcp.save(net.state_dict(), checkpoint_id=tmp_path / "0000001.net_model")
    torch.save({"scheduler": {}, "grad_scaler": None, "callbacks": None, "iteration": 1}, tmp_path / "0000001.pth")
    with pytest.raises(UsageError, match="sharded") as refusal:
        read_weights(tmp_path / "0000001.pth")
    subprocess.run([sys.executable, *str(refusal.value).split(": python ")[1].split()], cwd=tmp_path, check=True)
    torch.testing.assert_close(read_weights(tmp_path / "net.pth"), dict(net.state_dict()))
