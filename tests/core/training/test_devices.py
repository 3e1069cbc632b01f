from collections import UserDict
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from milepost.core.errors import UsageError
from milepost.core.training.devices import choose_device, size_of, to_device
from milepost.core.training.strategies.precision import Precision
from tests.support.toys import Regression

META = torch.device("meta")  # It stands in for a GPU.


class OwnDict(dict):
    pass


@dataclass(frozen=True)
class Fields:
    x: object
    text: str = "kept"


@pytest.mark.parametrize(
    ("wrap", "read"),
    [
        (lambda x: {"x": x}, itemgetter("x")),
        (lambda x: UserDict(x=x), itemgetter("x")),  # What a tokenizer of `transformers` returns is one.
        (lambda x: OwnDict(x=x), itemgetter("x")),
        (Fields, attrgetter("x")),
        (lambda x: ["text", Fields(UserDict(x=[x]))], lambda batch: batch[1].x["x"][0]),
        (lambda x: pack_sequence([x]), attrgetter("data")),
    ],
)
def test_the_tensors_of_any_usual_batch_are_moved_cast_and_counted(wrap, read):
    x = torch.ones(5, 3)
    batch = wrap(x)
    moved, cast = to_device(batch, META), Precision("pure_bf16", META).cast(Regression(), batch)
    assert (read(moved).device, read(cast).dtype, size_of(batch)) == (META, torch.bfloat16, 5)
    assert type(moved) is type(cast) is type(batch)
    assert torch.equal(read(batch), x)  # A list of validation batches is used again.


def test_an_object_that_knows_how_moves_itself():
    class Graph:
        def to(self, device):
            return device

    assert to_device([Graph(), "text", Fields], META) == [META, "text", Fields]


TORCHRUN = {"TORCHELASTIC_RUN_ID": "a", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "2"}
SRUN = {"SLURM_LOCALID": "1", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "2"}


@pytest.fixture
def choose(monkeypatch):
    """On a machine with so many GPUs, gives the kind of device that a rank gets, and the GPUs that it selects."""

    def on(gpus, name, environment, current=None):
        selected = []
        for key, value in environment.items():
            monkeypatch.setenv(key, value)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: current is not None)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
        monkeypatch.setattr(torch.cuda, "set_device", selected.append)
        return choose_device(name).type, selected

    return on


@pytest.mark.parametrize(
    ("gpus", "name", "environment", "expected"),
    [
        (1, "auto", {}, ("cuda", [])),
        (2, "auto", TORCHRUN, ("cuda", [1])),
        (2, "cpu", TORCHRUN, ("cpu", [])),
        (4, "cuda:3", TORCHRUN, ("cuda", [3])),
        (1, "auto", TORCHRUN, ("cpu", [])),
        (1, "auto", {**TORCHRUN, "LOCAL_RANK": "0"}, ("cpu", [])),
        (1, "auto", {**TORCHRUN, "CUDA_VISIBLE_DEVICES": "GPU-own"}, ("cuda", [0])),
        (1, "auto", SRUN, ("cuda", [0])),
        (2, "cuda", SRUN, ("cuda", [1])),
    ],
)
def test_a_rank_selects_its_own_gpu_or_none(choose, gpus, name, environment, expected):
    assert choose(gpus, name, environment) == expected


def test_the_gpu_that_a_script_has_selected_stays(choose):
    assert choose(4, "auto", TORCHRUN, current=3) == ("cuda", [])


@pytest.mark.parametrize(("other_has_chosen", "selected"), [(False, [1]), (True, [])])
def test_with_the_scripts_own_group_gpu_0_is_a_choice_only_beside_others(
    choose, monkeypatch, other_has_chosen, selected
):
    ranks = SimpleNamespace(size=2, gather=lambda own: [other_has_chosen, own])
    monkeypatch.setattr("milepost.core.training.devices.script_has_set_up_group", lambda: True)
    monkeypatch.setattr("milepost.core.training.devices.current_ranks", lambda: ranks)
    assert choose(2, "auto", TORCHRUN, current=0) == ("cuda", selected)


@pytest.mark.parametrize(("name", "world"), [("cuda", "2"), ("auto", "4")])
def test_too_few_gpus_are_refused_unless_all_ranks_can_take_the_cpu(choose, name, world):
    with pytest.raises(UsageError, match="2 ranks of this machine need a GPU each, and torch sees 1"):
        choose(1, name, {**TORCHRUN, "WORLD_SIZE": world})
