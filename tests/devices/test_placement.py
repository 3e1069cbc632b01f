"""Where restored tensors and generators end up. These tests need no GPU, and touch none."""

from collections import deque
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import milepost
from milepost.core.rng import capture_rng, private_rng, restore_rng, seed_all


class Holder:
    """Takes over the tensors that it is given."""

    def __init__(self, **held):
        self.held = held

    def state_dict(self):
        return self.held

    def load_state_dict(self, state):
        self.held = state


class Labels(TorchFunctionMode):
    """`to("cuda:N")` only labels a copy. Unlike a fake tensor, that has bytes for a checkpoint."""

    def __init__(self):
        super().__init__()
        self.labelled = {}  # It keeps the tensors, so that no other gets their address.

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to and str(args[-1]).startswith("cuda"):
            tensor = args[0].clone()
            self.labelled[tensor.data_ptr()] = (torch.device(args[-1]), tensor)
            return tensor
        if function in (torch.Tensor.device.__get__, torch.Tensor.is_cpu.__get__) and args[0].layout is torch.strided:
            with suppress(KeyError):
                device, _ = self.labelled[args[0].data_ptr()]
                return device if function == torch.Tensor.device.__get__ else False
        return function(*args, **(kwargs or {}))


@pytest.fixture
def generators(monkeypatch):
    """torch finds two GPUs, of which there is nothing but their generators."""
    both = [torch.Generator(), torch.Generator()]

    def own(device):
        return both[device if isinstance(device, int) else device.index]

    answers = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "init": lambda: None,
        "device_count": lambda: 2,
        "current_device": lambda: 0,
        "get_device_name": lambda device=None: "none",
        "manual_seed_all": lambda seed: [one.manual_seed(seed) for one in both],
        "get_rng_state": lambda device: own(device).get_state(),
        "set_rng_state": lambda state, device: own(device).set_state(state),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    return both


def objects_on(model, holder):
    held = {} if holder is None else {"mean": torch.zeros(2).to(holder)}
    return {"model": nn.ParameterList([torch.zeros(2).to(model)]), "holder": Holder(**held)}


@pytest.mark.parametrize(
    ("before", "stored", "now", "expected"),
    [
        # The devices of the model and of the holder's tensor as they were constructed, and where that was saved from.
        (("cuda:0", "cuda:0"), "cuda:0", ("cuda:1", "cuda:1"), "cuda:1"),
        (("cuda:0", None), "cuda:0", ("cuda:1", None), "cuda:1"),
        (("cuda:0", None), "cuda:1", ("cuda:1", None), "cuda:0"),
        (("cuda:0", "cpu"), "cuda:0", ("cuda:0", "cpu"), "cuda:0"),  # Training has replaced a placeholder.
        (("cuda:0", "cuda:0"), "cpu", ("cuda:0", "cuda:0"), "cpu"),  # Training has moved it off the GPU.
        (("cuda:0", "cuda:0"), "cuda:0", ("cuda:0", "cpu"), "cpu"),
        (("cuda:0", "cuda:1"), "cuda:1", ("cuda:0", "cuda:0"), "cuda:0"),
        (("cuda:0", None), "cuda:0", ("cpu", None), "cpu"),
        (("cuda:0", None), "cpu", ("cuda:0", None), "cpu"),
        (("cpu", "cpu"), "cpu", ("cuda:1", "cuda:1"), "cuda:1"),
        (("cpu", None), "cuda:1", ("cpu", None), "cuda:1"),
    ],
)
def test_a_tensor_returns_to_the_device_that_this_process_uses_for_it(
    tmp_path, generators, before, stored, now, expected
):
    with Labels() as labels:
        earlier = objects_on(*before)
        with milepost.start("a", state=earlier, root=tmp_path) as run:
            for _ in run.steps(1):
                earlier["holder"].held = {"mean": torch.ones(2).to(stored)}
        later = objects_on(*now)
        made_before = len(labels.labelled)
        with milepost.start("a", state=later, root=tmp_path):
            mean = later["holder"].held["mean"]
            assert (str(mean.device), mean.tolist()) == (expected, [1, 1])
        assert len(labels.labelled) - made_before == (expected != "cpu")  # A GPU may have no room for the model twice.


@pytest.mark.parametrize("suffix", [".h5", ".pth"])
def test_a_checkpointer_loads_beside_the_tensors_that_are_there(tmp_path, suffix):
    def holder(device):
        return Holder(means=[torch.ones(2, device=device)], noise=torch.get_rng_state(), count=torch.ones(()))

    checkpointer = milepost.Checkpointer({"save_dir": tmp_path})
    path = checkpointer.save({}, callbacks=holder("cpu"), path=tmp_path / f"a{suffix}")
    loaded = holder("meta")
    checkpointer.load({}, callbacks=loaded, path=path)
    assert (loaded.held["means"][0].is_meta, loaded.held["noise"].is_cpu, loaded.held["count"].is_cpu) == (True,) * 3


@pytest.mark.parametrize("moves_late", [False, True])
def test_a_run_takes_its_state_and_its_noise_to_another_gpu(tmp_path, generators, moves_late):
    def train(name, gpu, last):
        seed_all(0)
        model = nn.Linear(2, 2, bias=False)
        on_gpu = nn.Parameter(model.weight.detach().to(f"cuda:{gpu}"))
        if not moves_late:
            model.weight = on_gpu
        holder = Holder()
        with milepost.start(name, state={"model": model, "holder": holder}, root=tmp_path, save_every=2) as run:
            model.weight = on_gpu
            for step in run.steps(4):
                if step == 1:
                    shared = torch.zeros(2).to(f"cuda:{gpu}").requires_grad_()
                    holder.held = {"nested": [(shared,), deque([shared])], "on the host": torch.ones(2)}
                run.log({"noise": torch.rand((), generator=generators[gpu])})
                if step == last:
                    raise TimeoutError
        return holder.held

    with Labels():
        train("unbroken", 0, None)
        with pytest.raises(TimeoutError):
            train("a", 0, 3)
        held = train("a", 1, None)
        (first,), (second,) = held["nested"]
        assert (str(first.device), first.requires_grad, held["on the host"].is_cpu) == ("cuda:1", True, True)
    assert first is second
    runs = milepost.open(tmp_path)
    assert runs["a"].curve("noise").values.tolist() == runs["unbroken"].curve("noise").values.tolist()
    assert runs["a"].attempts[-1].verdict == "verified"


def test_the_generator_of_mps_is_saved_and_kept_from_a_private_block(monkeypatch):
    generator = torch.Generator()
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    for name, method in {
        "get_rng_state": "get_state",
        "set_rng_state": "set_state",
        "manual_seed": "manual_seed",
    }.items():
        monkeypatch.setattr(torch.mps, name, getattr(generator, method))
    saved = capture_rng()
    expected = torch.rand(2, generator=generator)
    restore_rng(saved)
    with private_rng(5):
        assert generator.initial_seed() == 5
    assert torch.equal(torch.rand(2, generator=generator), expected)


def test_a_restore_keeps_the_tensors_of_an_optimizer_that_a_graph_has_captured(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.1))
    checkpointer = milepost.Checkpointer({"save_dir": tmp_path})
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    checkpointer.save({"net": model}, {"net": optimizer})
    captured = [optimizer.param_groups[0]["lr"], *optimizer.state[model.weight].values()]
    expected = [one.clone() for one in captured]
    optimizer.param_groups[0]["lr"].fill_(0.5)
    optimizer.step()
    checkpointer.load({"net": model}, {"net": optimizer})
    now = [optimizer.param_groups[0]["lr"], *optimizer.state[model.weight].values()]
    assert list(map(id, now)) == list(map(id, captured))
    assert all(map(torch.equal, now, expected))


def test_a_stream_that_draws_on_the_gpu_goes_on_with_the_same_batches(tmp_path, generators):
    def train(name, gpu, last):
        seed_all(0)
        stream = (one for _ in range(3) for one in torch.rand(2, generator=generators[gpu]))
        with milepost.start(name, state=objects_on(f"cuda:{gpu}", None), root=tmp_path, save_every=3) as run:
            for batch in run.batches(stream):
                run.log({"x": batch + torch.rand((), generator=generators[gpu])})
                if run.step == last:
                    raise TimeoutError
        return milepost.open(tmp_path)[name].curve("x").values.tolist()

    with Labels():
        unbroken = train("unbroken", 0, None)
        with pytest.raises(TimeoutError):
            train("a", 0, 5)
        assert train("a", 1, None) == unbroken


def test_what_the_script_moves_to_a_gpu_after_the_start_stays_there(tmp_path, generators):
    with Labels():
        for device in ("cpu", "cuda:1"):
            objects = objects_on("cpu", "cpu")
            with milepost.start("a", state=objects, root=tmp_path) as run:
                objects["model"][0] = nn.Parameter(objects["model"][0].detach().to(device))
                objects["holder"].held = {"mean": objects["holder"].held["mean"].to(device)}
                for _ in run.steps(run.step + 1):
                    seen = str(objects["holder"].held["mean"].device)
            assert seen == device
