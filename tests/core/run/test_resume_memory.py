"""A resume reads weights straight into the live tensors, and keeps every promise of a whole load."""

import functools
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import milepost
from milepost.core.errors import DamageError, StateError

PEAK = """
import re, torch, milepost
def resident(field):
    return 1024 * int(re.findall(field + r":\\s+(\\d+)", open("/proc/self/status").read())[0])
for name, width in (("small", 2), ("large", 4096)):  # The first has everything imported.
    net = torch.nn.Linear(width, width)
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = resident("VmRSS")
    with milepost.start(name, state={"net": net}) as run:
        assert run.resumed and bool(net.weight.min() == net.weight.max() == 3)
        extra = resident("VmHWM") - before
print(extra / net.weight.nbytes)
"""


def store(state, name="a"):
    with milepost.start(name, state=state):
        pass


def weights(module):
    return {key: value.tolist() for key, value in module.state_dict().items()}


def two_layers(outputs=8):
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, outputs))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_resume_does_not_hold_the_weights_twice():
    for name, width in (("small", 2), ("large", 4096)):
        net = nn.Linear(width, width)
        nn.init.constant_(net.weight, 3)
        store({"net": net}, name)
    assert float(subprocess.check_output([sys.executable, "-c", PEAK], text=True)) < 0.25


def test_misfit_in_the_last_tensor_leaves_the_first_unchanged():
    store({"net": two_layers()})
    net = two_layers(outputs=9)
    before = weights(net)
    with pytest.raises(StateError, match="nothing was loaded"):
        store({"net": net})
    assert weights(net) == before


def test_damage_in_the_last_tensor_leaves_the_first_unchanged(stored):
    store({"net": (first := two_layers())})
    [checkpoint] = stored().checkpoints
    data = bytearray(checkpoint.path.read_bytes())
    data[data.index(first[1].bias.detach().numpy().tobytes())] ^= 1
    checkpoint.path.write_bytes(data)
    net = two_layers()
    before = weights(net)
    with pytest.raises(DamageError, match="no good checkpoint"):
        store({"net": net})
    assert weights(net) == before


@pytest.mark.parametrize("change", [{"memory_format": torch.channels_last}, {"dtype": torch.float64}], ids=str)
def test_weights_arrive_in_another_layout_or_a_wider_dtype(change):
    first, second = nn.Conv2d(3, 4, 2), nn.Conv2d(3, 4, 2).to(**change)
    store({"net": first})
    store({"net": second})
    assert weights(second) == weights(first)


def test_own_loading_code_that_borrows_the_name_of_torchs_gets_ordinary_tensors():
    class Keeper(nn.Linear):
        @functools.wraps(nn.Module._load_from_state_dict)
        def _load_from_state_dict(self, state_dict, prefix, *others):
            self.kept = state_dict[prefix + "weight"]

    first, second = Keeper(8, 8), Keeper(8, 8)
    store({"net": first})
    store({"net": second})
    assert type(second.kept) is torch.Tensor and torch.equal(second.kept, first.weight)


def test_a_subclass_of_a_quantization_observer_takes_the_stored_shapes():
    class Observer(torch.ao.quantization.PerChannelMinMaxObserver):
        pass

    first, second = Observer(), Observer()
    first(torch.randn(3, 4))
    store({"net": first})
    store({"net": second})
    assert second.min_val.shape == (3,) and torch.equal(second.min_val, first.min_val)


def test_own_loading_code_gets_ordinary_tensors_and_nothing_else_stays_alive():
    class Keeper(nn.Linear):
        def _load_from_state_dict(self, state_dict, prefix, *others):
            self.kept = state_dict[prefix + "weight"]

    class Sharer:
        def __init__(self, net):
            self.state_dict = lambda: {"bias": net[0].bias.detach()}

        def load_state_dict(self, saved):
            self.values, self.seen = saved["bias"].numpy().tolist(), weakref.ref(saved["bias"])

    first, second = (nn.Sequential(nn.Linear(8, 8), Keeper(8, 8)) for _ in range(2))
    store({"net": first, "other": Sharer(first)})
    with milepost.start("a", state={"net": second, "other": (sharer := Sharer(second))}):
        assert sharer.seen() is None
        assert not any(Path(f"/dev/fd/{one}").resolve().suffix == ".h5" for one in os.listdir("/dev/fd"))
    assert sharer.values == first[0].bias.tolist() and weights(second[0]) == weights(first[0])
    assert second[1].kept.tolist() == first[1].weight.tolist()
