"""Values and state on their way from the device to the host, and batches on their way there."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sacred
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import TensorDataset

import milepost
from milepost.core.checkpoint.digest import weighted_sums
from milepost.core.checkpoint.snapshot import Snapshotter
from milepost.core.checkpoint.write import write_checkpoint
from milepost.core.run.recording.reduction import Reduction
from milepost.core.transfer import Transfer
from tests.support.toys import Regression, regression_data, train


def fall_behind(device):
    """Give the GPU some tenths of a second of work, so that all that follows arrives late."""
    if device.type == "cuda":
        torch.cuda._sleep(500_000_000)


class HeldBack(TorchFunctionMode):
    """Keeps a copy waiting, as a busy device would."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_:
            self.copy = args
            return args[0]
        return function(*args, **(kwargs or {}))


def test_another_thread_waits_for_a_transfer_without_calling_torch(device):
    values = [1.5, *torch.tensor([0.1, math.nan, -math.inf], dtype=torch.float64, device=device), 7]
    with HeldBack() as held:
        transfer = Transfer(values)
    calls = []

    class Noting(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function)
            return function(*args, **(kwargs or {}))

    def wait():
        with Noting():
            return transfer.wait()

    host, source = held.copy
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(wait)
        host[:2] = source[:2]
        threading.Event().wait(0.05)
        was_early = result.done() or transfer.has_arrived
        host[2:] = source[2:]
    assert (repr(result.result()), was_early, calls) == ("[1.5, 0.1, nan, -inf, 7]", False, [])


def test_a_buffer_is_reused_only_once_its_last_transfer_has_arrived(device):
    values = list(torch.arange(7.0, device=device))
    with HeldBack() as late:
        Transfer(values)
    with HeldBack() as following:
        transfer = Transfer(values)
    torch.Tensor.copy_(*late.copy)
    assert not transfer.has_arrived
    with HeldBack() as third:
        Transfer(values)
    assert third.copy[0] is late.copy[0] is not following.copy[0]


def test_points_are_right_when_the_device_lags_and_the_tensor_is_reused(tmp_path, device):
    value = torch.zeros((), dtype=torch.float64, device=device)
    with milepost.start("a", root=tmp_path) as run:
        fall_behind(device)
        for _ in run.steps(20):
            run.log({"x": value.add_(0.1), "half": value.to(torch.bfloat16), "host": 1})
    expected = torch.full((20,), 0.1, dtype=torch.float64).cumsum(0)
    run = milepost.open(tmp_path)["a"]
    assert run.curve("x").values.tolist() == expected.tolist()
    assert run.curve("half").values.tolist() == expected.to(torch.bfloat16).tolist()


def test_a_snapshot_is_neither_written_early_nor_overtaken_by_the_next_update(tmp_path, device):
    weight = torch.zeros(1024, 1024, device=device).T
    snapshotter = Snapshotter()
    snapshotter.take({"w": weight}).wait()
    fall_behind(device)
    snapshot = snapshotter.take({"w": weight.add_(1)})
    weight += 1
    write_checkpoint(tmp_path / "a.h5", snapshot, {})
    assert milepost.load_checkpoint(tmp_path / "a.h5")["w"].eq(1).all()


@pytest.mark.parametrize(
    "pairs", [[(1.0, 2), (4.0, 1)], [(math.nan, 0), (0.3, 3), (math.nan, 0)], [(0.1, 3), (0.1, 4), (0.1, 6)]]
)
def test_weights_on_the_device_give_the_mean_of_weights_on_the_host(device, pairs):
    def mean(convert):
        (value, weight), *rest = pairs
        reduction = Reduction("mean", value, convert(weight))
        for value, weight in rest:
            reduction.add(value, convert(weight))
        return float(reduction.value)

    assert mean(lambda weight: torch.tensor(weight, dtype=torch.float64, device=device)) == mean(float)


def test_data_may_lie_on_the_device(tmp_path, device):
    on_host = regression_data()
    on_device = TensorDataset(*(tensor.to(device) for tensor in on_host.tensors))
    config = {"name": "b", "trainer": {"max_iter": 6}, "dataloader_train": {"batch_size": 8, "num_workers": 1}}
    milepost.Trainer(config, root=tmp_path).run(Regression(), on_device, on_device)
    expected = train(tmp_path, data=on_host).curve("loss/total_loss").values.tolist()
    assert milepost.open(tmp_path)["b"].curve("loss/total_loss").values.tolist() == expected


@pytest.mark.parametrize("hold", [TensorDataset, lambda rows: list(zip(rows))])
def test_a_data_set_on_a_device_is_loaded_without_workers(hold):
    batches = milepost.Batches(hold(torch.ones(300, 3, device="meta")), 4, num_workers=2, pin_memory=True)
    assert (next(batches)[0].is_meta, batches.num_workers) == (True, 0)


def test_logging_from_compiled_code_gives_every_point_and_compiles_nothing_anew(tmp_path, device):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    class Compiled(Regression):
        @torch.compile(backend=backend)
        def loss(self, x):
            loss = self.net(x).square().mean()
            self.log("inner", loss)
            self.log_dict({"twice": 2 * loss})
            return loss + 0

        def training_step(self, data_batch, iteration):
            counts.append(len(graphs))
            return self.loss(data_batch[0])

    counts = []
    run = train(tmp_path, model=Compiled())
    losses = run.curve("loss/total_loss").values
    assert (run.curve("inner").values.tolist(), run.curve("twice").values.tolist()) == (list(losses), list(2 * losses))
    assert counts == [0, 3, 3, 3, 3, 3]

    with milepost.start("b", root=tmp_path) as run:
        step = torch.compile(lambda x: run.log({"x": x + 1}), backend=backend)
        for number in run.steps(4):
            step(torch.tensor(number, device=device))
    assert (milepost.open(tmp_path)["b"].curve("x").values.tolist(), len(graphs)) == ([2, 3, 4, 5], 4)


def test_sacreds_heartbeat_leaves_a_tensor_on_a_device_to_the_scripts_thread(tmp_path, monkeypatch):
    monkeypatch.setenv("MILEPOST_ROOT", str(tmp_path))
    ex = sacred.Experiment("a", interactive=True, save_git_info=False)
    milepost.track(ex)
    stored = []

    @ex.main
    def main(_run):
        _run.info.update(epoch=3, losses=[torch.ones((), device="meta")])
        for event in (_run._emit_heartbeat, lambda: _run.log_scalar("x", 1), _run._emit_heartbeat):
            event()
            [run] = milepost.open(tmp_path).values()
            stored.append(run.attempts[0].info)

    ex.run()
    assert stored[0] == {"epoch": 3, "losses": None}
    assert stored[1] == stored[2] != stored[0]


def test_ranks_tell_alike_tensors_by_sums_that_the_device_computes(device):
    tensors = [torch.randn(5, 7).to(dtype) for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.int8)]
    on_device = weighted_sums([tensor.to(device).T for tensor in tensors])
    assert all(map(torch.equal, on_device, weighted_sums([tensor.T.contiguous() for tensor in tensors])))


def test_media_are_copied_without_waiting_for_the_device(device, torch_settings, tmp_path):
    values = torch.zeros(3, 4, 5, dtype=torch.bfloat16, device=device)
    with milepost.start("a", root=tmp_path) as run:
        for step in run.steps(20):
            if device.type == "cuda":
                torch.cuda.set_sync_debug_mode("error")
            values.fill_(100 + step)
            run.log({"image": milepost.Image(values), "bins": milepost.Histogram(values, 1)})
    run = milepost.open(tmp_path)["a"]
    assert [item.load().getpixel((0, 0)) for item in run.media("image")] == [(n, n, n) for n in range(101, 121)]
    assert [item.load().edges[0] for item in run.media("bins")] == [n - 0.5 for n in range(101, 121)]
