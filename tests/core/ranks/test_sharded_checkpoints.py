"""What three ranks write, as one process sees it."""

import shutil
from functools import partial

import h5py
import pytest
import torch

import milepost
from milepost.core.errors import DamageError
from milepost.core.store.folder import RunFolder
from milepost.core.store.upkeep.verification import find_damage
from tests.support.compare import assert_same_run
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


def test_replicas_are_stored_once_and_random_streams_once_each(launch_ranks, tmp_path):
    last = train(launch_ranks, tmp_path, "ddp")[0].checkpoints[-1]
    for name in ("0.0.weight", "0.1.running_mean"):
        assert [part is not None for part in stored(last, f"state/model/net/{name}")] == [True, False, False]
    assert len({bytes(part.numpy()) for part in stored(last, "state/_milepost/rng/torch")}) == 3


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
