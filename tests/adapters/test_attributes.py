"""The state of objects that export none, through real checkpoints."""

import collections
import io
import time

import numpy as np
import pytest
import torch
from torch import nn

import milepost
from milepost.adapters.attributes import Attributes
from milepost.adapters.plain_values import MAX_ITEMS

Experience = collections.namedtuple("Experience", "seen reward")


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@pytest.fixture
def relaunch(tmp_path):
    def launch(holder, change=lambda: None):
        with milepost.start("a", state={"holder": Attributes(holder)}, root=tmp_path) as run:
            for _ in run.steps(1):
                change()
        return milepost.load_checkpoint(milepost.open(tmp_path)["a"].checkpoints[-1].path)["holder"]

    return launch


def test_what_training_has_changed_comes_back_and_the_rest_is_the_scripts(relaunch):
    def build(rate):
        return Holder(rate=rate, count=0, outputs=[], teacher=nn.Linear(1, 1), average=nn.Linear(1, 1), began=None)

    def change():
        first.count = 3
        first.outputs.append(torch.ones(2))
        first.average.bias.data.fill_(7)
        first.began = time.time()
        first.late = "new"

    first = build(0.1)
    assert relaunch(first, change).keys() == {"count", "outputs", "average", "late", "_to load"}
    second = build(0.2)
    outputs = second.outputs
    relaunch(second)
    assert (second.rate, second.count, second.late, second.average.bias.item()) == (0.2, 3, "new", 7)
    assert second.outputs is outputs and outputs[0].tolist() == [1, 1]


def test_tensors_that_are_shared_stay_shared_and_those_that_were_replaced_do_not_overwrite(relaunch):
    def build():
        shared = torch.zeros(2)
        layer = nn.Linear(1, 1)
        return Holder(views={"kept": shared[:1], "replaced": shared[1:]}, parameters=[layer.bias]), shared, layer

    def change():
        first.views["kept"] += 1
        first.views["replaced"] = torch.full((1,), 2.0)
        first.parameters[0].data += 1

    first = build()[0]
    relaunch(first, change)
    second, shared, layer = build()
    relaunch(second)
    assert (shared.tolist(), second.views["replaced"].item()) == ([1, 0], 2)
    assert second.parameters[0] is layer.bias


def test_neither_unchanged_data_nor_the_flags_of_something_opened_are_kept(relaunch):
    def change():
        holder.writer = io.StringIO()
        holder.is_open = True
        holder.has_pruned = True

    holder = Holder(rows=list(range(MAX_ITEMS + 1)), writer=None, is_open=False, has_pruned=False)
    assert relaunch(holder, change) == {"has_pruned": True}


def test_a_change_that_set_up_code_makes_again_is_undone():
    holder = Holder(is_first_batch=False)
    attributes = Attributes(holder)
    saved = attributes.state_dict()
    holder.is_first_batch = True
    attributes.load_state_dict(saved)
    assert holder.is_first_batch is False


def test_simple_objects_come_back_in_place_or_anew(relaunch):
    def change():
        first.meter.total += 2
        first.seen.append(Holder(step=1))

    first, second = (Holder(meter=Holder(total=0), seen=[]) for _ in range(2))
    relaunch(first, change)
    meter = second.meter
    relaunch(second)
    assert second.meter is meter and meter.total == 2
    assert [(type(one), one.step) for one in second.seen] == [(Holder, 1)]


@pytest.mark.parametrize(
    "change",
    [
        lambda one: one["a"].data.mul_(0.5),
        lambda one: one["a"][7:8].zero_(),
        lambda one: one.update(a=one["a"] * 0.5),
        lambda one: one.update(count=1),
    ],
)
def test_something_large_is_stored_only_once_it_has_changed(change):
    holder = Holder(average={"a": torch.ones(1 << 19), "count": 0}, teacher=nn.Linear(1024, 512))
    attributes = Attributes(holder)
    assert attributes.state_dict() == {}
    change(holder.average)
    assert attributes.state_dict().keys() - {"_in place"} == {"average"}


def test_a_model_that_is_made_during_training_is_named_at_the_first_save(relaunch, capfd):
    holder = Holder(average=None)
    relaunch(holder, lambda: setattr(holder, "average", nn.Linear(1, 1)))
    assert capfd.readouterr().err.count("will not bring back Holder.average, since it was made during training") == 1


@pytest.mark.parametrize("weight", [0.5, torch.tensor([0.5, 2.0])])
def test_a_change_in_the_middle_of_a_long_list_comes_back(relaunch, weight):
    first = Holder(weights=[1.0] * (MAX_ITEMS + 1))
    second = Holder(weights=[1.0] * (MAX_ITEMS + 1))
    relaunch(first, lambda: first.weights.__setitem__(7, weight))
    relaunch(second)
    assert torch.equal(torch.as_tensor(second.weights[7]), torch.as_tensor(weight))


@pytest.mark.parametrize("filled", [0, MAX_ITEMS // 2 + 1])
def test_a_replay_buffer_comes_back_however_full_it_began(relaunch, filled):
    def build():
        buffer = collections.deque((Experience(number, 0.0) for number in range(filled)), maxlen=max(filled, 1))
        return Holder(memory=Holder(buffer=buffer))

    first, second = build(), build()
    relaunch(first, lambda: first.memory.buffer.append(Experience(np.ones(2), 1.0)))
    relaunch(second)
    buffer = second.memory.buffer
    assert (len(buffer), buffer.maxlen) == (max(filled, 1), max(filled, 1))
    assert (type(buffer[-1]), buffer[-1].seen.tolist(), buffer[-1].reward) == (Experience, [1, 1], 1.0)
