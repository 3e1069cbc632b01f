"""What three ranks write, as one process sees it."""

import shutil
from functools import partial

import h5py
import pytest
import torch

import milepost
from milepost.cli import main
from milepost.core.errors import DamageError
from milepost.core.store.checkpoints.checkpoint_file import read_meta
from milepost.core.store.files import size_of
from milepost.core.store.folder import RunFolder
from milepost.core.store.upkeep.verification import find_damage
from tests.support.compare import assert_same_run, leaves
from tests.support.damage import flip
from tests.support.processes import Process
from tests.support.ranks import World
from tests.support.shared import made_once

SCRIPT = "tests/support/ranked_training.py"


def words(kind):
    return "a", f"{kind}=true", "noisy=true", 'optimizer="adam"'


def train(launch_ranks, tmp_path, kind):
    world = launch_ranks(3, SCRIPT, *words(kind)).expect()
    return milepost.open(tmp_path / "runs")["a"], world.output


@pytest.fixture
def sharded(tmp_path_factory, tmp_path):
    """This test's copy of a run that three ranks have trained with FSDP."""

    def fill(folder):
        World(partial(Process, cwd=folder), 3, SCRIPT, words("fsdp")).expect()

    shutil.copytree(made_once(tmp_path_factory, "sharded", fill) / "runs", tmp_path / "runs")
    return milepost.open(tmp_path / "runs")["a"]


def stored(checkpoint, name):
    """What plain h5py finds under this name in each rank's file."""
    found = []
    for path in sorted(checkpoint.path.iterdir()):
        with h5py.File(path) as file:
            found.append(torch.as_tensor(file[name][()]) if name in file else None)
    return found


def test_each_rank_stores_its_own_rows_of_the_net_the_average_and_the_moments(sharded):
    last = sharded.checkpoints[-1]
    state = milepost.load_checkpoint(last.path)
    for name, whole in {
        "model/net/0.0.weight": state["model"]["net"]["0.0.weight"],
        "model/ema/0.0.weight": state["model"]["ema"]["0.0.weight"],
        "optimizer/net/state/0/exp_avg": state["optimizer"]["net"]["state"][0]["exp_avg"],
    }.items():
        parts = stored(last, f"state/{name}")
        assert [len(part) for part in parts] == [3, 3, 1]
        assert torch.equal(torch.cat(parts), whole)
    assert [len(part) for part in stored(last, "state/model/net/1.weight")] == [1, 0, 0]


def assert_shared_out(checkpoint, of_one_process):
    whole = size_of(of_one_process.path)
    assert [size_of(path) / whole for path in checkpoint.path.iterdir()] == pytest.approx([1 / 3] * 3, abs=0.04)
    assert size_of(checkpoint.path) < 1.1 * whole


def test_replicas_are_shared_out_and_random_streams_stored_once_each(launch, launch_ranks, tmp_path):
    settings = (*words("ddp")[1:], "width=30000", "max_iter=1")
    launch_ranks(3, SCRIPT, "a", *settings).expect()
    launch(SCRIPT, "one", *settings).expect()
    runs = milepost.open(tmp_path / "runs")
    last = runs["a"].checkpoints[-1]
    assert_shared_out(last, runs["one"].checkpoints[-1])
    assert len({bytes(part.numpy()) for part in stored(last, "state/_milepost/rng/torch")}) == 3


@pytest.fixture
def replicated(tmp_path_factory, tmp_path):
    """This test's copy of the runs of a script with torch's DDP. Its ranks have checked what they copy and get back."""

    def fill(folder):
        World(partial(Process, cwd=folder), 3, "tests/support/ranked_replicas.py", ()).expect()

    shutil.copytree(made_once(tmp_path_factory, "replicated", fill), tmp_path, dirs_exist_ok=True)
    return milepost.open(tmp_path / "runs")


def test_every_way_of_saving_shares_out_the_writing(replicated):
    checkpoints = replicated["a"].checkpoints[1:]
    assert [one.step for one in checkpoints] == [2, 3, 4, 5]
    for checkpoint in checkpoints:
        assert_shared_out(checkpoint, replicated["one"].checkpoints[-1])
    copies = [sum(part is not None for part in stored(one, "state/values/bit")) for one in checkpoints]
    assert copies == [1, 1, 2, 2]


def test_one_process_reads_what_was_shared_out(replicated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    last = replicated["a"].checkpoints[-1]
    net = leaves(torch.load(tmp_path / "net.pt"))
    assert leaves(milepost.load_checkpoint(last.path)["net"]) == net
    for command in ("verify a", "diff a@4 a@5", "export a a.h5", "verify a.h5"):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(command.split())
    assert leaves(milepost.load_checkpoint(tmp_path / "a.h5")["net"]) == net
    for path, version in ((last.path / "rank-00001.h5", 2), (tmp_path / "a.h5", 1)):
        with h5py.File(path) as file:
            assert file.attrs["format"] == version


def test_harm_to_another_ranks_share_is_named(replicated, tmp_path):
    last = replicated["a"].checkpoints[-1]
    flip(last.path / "rank-00001.h5")
    [message] = find_damage(RunFolder(tmp_path / "runs" / "a"))
    assert "rank-00001.h5" in message
    with pytest.raises(DamageError, match=r"rank-00001\.h5"):
        milepost.load_checkpoint(last.path)


def test_a_nan_in_any_ranks_share_spoils_the_checkpoint(replicated):
    assert [read_meta(one.path)["finite"] for one in replicated["nan"].checkpoints] == [True, False]


@pytest.mark.parametrize("harm", ["flipped", "missing", "foreign"])
def test_harm_to_one_ranks_file_is_named_and_all_ranks_go_back_together(launch_ranks, sharded, tmp_path, harm):
    run = sharded
    shutil.copytree(tmp_path / "runs" / "a", tmp_path / "runs" / "whole")
    file = run.checkpoints[-1].path / "rank-00002.h5"
    if harm == "flipped":
        with h5py.File(file) as opened:
            offset = opened["state/model/net/0.0.weight"].id.get_offset()
        data = bytearray(file.read_bytes())
        data[offset] ^= 1
        file.write_bytes(data)
    elif harm == "missing":
        file.unlink()
    else:
        shutil.copy(run.checkpoints[-2].path / file.name, file)
    [message] = find_damage(RunFolder(tmp_path / "runs" / "a"))
    assert file.name in message
    with pytest.raises(DamageError, match=file.name):
        milepost.load_checkpoint(run.checkpoints[-1].path)
    run, output = train(launch_ranks, tmp_path, "fsdp")
    assert file.name in output
    assert run.attempts[-1].base.step == 6
    assert_same_run(run, milepost.open(tmp_path / "runs")["whole"])


def test_a_rank_that_cannot_write_stops_all_and_commits_nothing(launch_ranks, tmp_path):
    world = launch_ranks(2, SCRIPT, "a", "fsdp=true", "full_disk=6").expect(1)
    assert "rank-00001.h5: File too large" in world.ranks[0].output
    run = milepost.open(tmp_path / "runs")["a"]
    assert run.status == "FAILED"
    assert [path.name[:13] for path in sorted(run.checkpoints[0].path.parent.iterdir())] == [
        "step-00000000",
        "step-00000003",
    ]
