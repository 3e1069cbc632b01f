from collections import UserDict
from dataclasses import dataclass
from operator import attrgetter, itemgetter

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from milepost.core.training.devices import size_of, to_device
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
