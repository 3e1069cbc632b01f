"""Models that no rank builds or loads whole."""

import re

import pytest
import safetensors.torch
import torch

import milepost
from milepost.core.checkpoint.snapshot import Snapshotter
from milepost.core.checkpoint.write import write_checkpoint
from milepost.core.methods.edm import EDM

BUILDING = "tests/support/ranked_building.py"
NET = {"model_channels": 128, "channel_mult": [1], "num_blocks": 2, "attn_resolutions": []}
DMD2 = ("tests/support/metered.py", "experiments/dmd2.py", "with")
NEW_RUN = (
    *("tiny", "trainer.fsdp=True", "trainer.max_iter=0", "trainer.validation_iter=None"),
    *(f"model.net.{key}={value}" for key, value in NET.items()),
)


def first_weights(run):
    state = milepost.load_checkpoint(run.checkpoints[0].path)
    return state["model"], state["method"], state.get("master_weights", {})


@pytest.mark.parametrize("kind", ["fsdp", pytest.param("ddp", marks=pytest.mark.soak)])
def test_any_initialisation_gives_the_bits_of_one_process(launch, launch_ranks, tmp_path, kind):
    launch(BUILDING, "one").expect()
    launch_ranks(2, BUILDING, "many", kind).expect()
    runs = milepost.open(tmp_path / "runs")
    torch.testing.assert_close(first_weights(runs["many"]), first_weights(runs["one"]), rtol=0, atol=0)


def test_a_write_on_one_rank_only_is_refused(launch_ranks):
    assert "the ranks do different things" in launch_ranks(2, BUILDING, "a", "fsdp", "lopsided").expect(1).output


@pytest.fixture
def net_bytes(tmp_path):
    """The size of one net, whose weights are in `net.h5`, `net.pth` and `net.safetensors`."""
    weights = EDM({"net": NET}).net.state_dict()
    write_checkpoint(tmp_path / "net.h5", Snapshotter().take({"net": weights}), {})
    torch.save(weights, tmp_path / "net.pth")
    safetensors.torch.save_file(weights, tmp_path / "net.safetensors")
    return sum(one.nbytes for one in weights.values())


def peak(world, when):
    return max(map(int, re.findall(rf"peak when {when}: (\d+)", world.expect().output)))


def test_no_rank_holds_a_whole_net_of_dmd2_or_its_teacher(launch_ranks, net_bytes):
    world = launch_ranks(3, *DMD2, *NEW_RUN, "name=a", "model.teacher=net.h5")
    assert peak(world, "built") < net_bytes
    assert peak(world, "set up") < (4 / 3 + 0.5) * net_bytes  # With the fake score, the teacher and the EMA.


@pytest.mark.soak
def test_every_way_of_loading_keeps_to_a_ranks_share(launch, launch_ranks, tmp_path, net_bytes):
    def nets(*words):
        return peak(launch_ranks(4, *DMD2, *words), "set up") / net_bytes

    launch(*DMD2, *NEW_RUN, "name=one", "model.teacher=net.h5").expect()
    assert nets(*NEW_RUN, "name=a", "model.teacher=net.pth") < 1.5
    assert nets(*NEW_RUN, "name=b", "model.teacher=net.safetensors") < 1.5
    sharded = launch_ranks(4, *DMD2, *NEW_RUN, "name=c", "model.teacher=a")
    assert peak(sharded, "built") < net_bytes
    runs = milepost.open(tmp_path / "runs")
    for name in "abc":
        torch.testing.assert_close(first_weights(runs[name]), first_weights(runs["one"]), rtol=0, atol=0)
    pure = ("strategy.precision=pure_bf16", "trainer.warm_start=b")
    assert nets(*NEW_RUN, "name=pure", "model.teacher=a", *pure) < 1.6

    # While it restores, a rank has its share twice. These forks leave out master weights and an EMA.
    assert nets("name=a", "trainer.max_iter=1") < 2.4
    assert nets("name=d", "fork=pure@0", "strategy.precision=fp32") < 2.4
    assert nets("name=e", "fork=one@0", "trainer.callbacks.ema=None") < 2
