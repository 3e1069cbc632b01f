"""Two gloo ranks: a step beside torch's DistributedDataParallel, a checkpoint's size, and FSDP's memory at set-up."""

import copy
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import milepost
from benchmarks.measure import Row, listed, reset_peak, resident
from milepost.core.store.files import size_of
from tests.support.mongod import free_port
from tests.support.ranks import LOOPBACK

Result = TypeVar("Result")

RANKS = 2
WIDTH, LAYERS, TOKENS = 384, 6, 32
LARGE_WIDTH, LARGE_LAYERS = 1024, 16
TURNS = {2: 400, 16: 100}  # By batch size. With the small one, averaging is much of a step.
WARM_UP = 5


def transformer(width: int, layers: int) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(layers))
    )


def data(width: int) -> TensorDataset:
    return TensorDataset(*torch.randn(2, 64, TOKENS, width, generator=torch.Generator().manual_seed(0)))


def loss_of(net: nn.Module, batch: list[Tensor]) -> Tensor:
    return nn.functional.mse_loss(net(batch[0]), batch[1])


class Regression(milepost.Method):
    def __init__(self, net: nn.Module) -> None:
        super().__init__({"net_optimizer": {"lr": 1e-4}})
        self.net = net

    def training_step(self, data_batch: Any, iteration: int) -> Any:
        return loss_of(self.net, data_batch)


def train(root: Path, net: nn.Module, width: int, batch: int, callbacks: list[Any], **settings: Any) -> None:
    settings = {"save_ckpt_iter": None, "validation_iter": None, "device": "cpu", **settings}
    config = {"name": "a", "trainer": settings, "dataloader_train": {"batch_size": batch}}
    milepost.Trainer(config, callbacks=callbacks, root=root).run(Regression(net), data(width))


class TorchsTurn(milepost.Callback):
    """Before each of the trainer's steps, a bare loop takes the one before it on a twin in torch's DDP."""

    def __init__(self, twin: nn.Module, batch: int) -> None:
        self.pairs: list[tuple[float, float]] = []  # The seconds of a step: the trainer's, and the bare loop's.
        self._twin = twin
        self._batch = batch

    def on_train_begin(self, model: Any, iteration: int = 0) -> None:
        self._wrapped = nn.parallel.DistributedDataParallel(self._twin)
        self._optimizer = torch.optim.Adam(self._twin.parameters(), lr=1e-4, fused=True)
        self._batches = milepost.Batches(data(WIDTH), self._batch)

    def on_training_step_begin(self, model: Any, iteration: int = 0) -> None:
        if iteration > 1:
            ours = self._lap()
            self._optimizer.zero_grad()
            loss_of(self._wrapped, next(self._batches)).backward()
            self._optimizer.step()
            self.pairs.append((ours, self._lap()))
        is_last = iteration == self.config.trainer.max_iter
        if is_last and not all(map(torch.equal, model.parameters(), self._twin.parameters())):
            raise AssertionError("the trainer and torch's DDP have different weights")
        self._since = perf_counter()

    def _lap(self) -> float:
        dist.barrier()  # Or one contender would wait for a rank that the other has made late.
        began = self._since
        self._since = perf_counter()
        return self._since - began


class PeakOfSetUp(milepost.Callback):
    def on_load_checkpoint_start(self, model: Any) -> None:
        self.peak = resident("VmHWM")


def _steps(root: Path, batch: int) -> list[tuple[float, float]]:
    net = transformer(WIDTH, LAYERS)
    turn = TorchsTurn(copy.deepcopy(net), batch)
    train(root, net, WIDTH, batch, [turn], ddp=True, max_iter=WARM_UP + TURNS[batch] + 1)
    return turn.pairs[WARM_UP:]


def _checkpoint_bytes(root: Path) -> int:
    train(root, transformer(WIDTH, LAYERS), WIDTH, 2, [milepost.EMACallback()], ddp=True, max_iter=2)
    path = Path(milepost.open(root)["a"].checkpoints[-1].path)
    return size_of(path)


def _memory_of_set_up(root: Path, is_sharded: bool) -> tuple[int, int]:
    """The rise of this rank's peak, and the size of the net and its EMA."""
    train(root / "imports", transformer(8, 1), 8, 1, [], fsdp=True, max_iter=0)
    before = reset_peak()
    with milepost.sharded_init() if is_sharded else nullcontext():
        net = transformer(LARGE_WIDTH, LARGE_LAYERS)
    size = 2 * sum(one.nbytes for one in net.parameters())
    watcher = PeakOfSetUp()
    train(root, net, LARGE_WIDTH, 1, [milepost.EMACallback(), watcher], fsdp=True, max_iter=0)
    return watcher.peak - before, size


def _as_rank(environment: dict[str, Any], action: Callable[..., Result], *arguments: Any) -> Result:
    os.environ.update({key: str(value) for key, value in environment.items()})
    torch.set_num_threads(1)
    return action(*arguments)


def on_ranks(size: int, action: Callable[..., Result], *arguments: Any) -> list[Result]:
    """What `action(root, *arguments)` returns in each of `size` new processes."""
    shared = {**LOOPBACK, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as root, ProcessPoolExecutor(size, spawn, max_tasks_per_child=1) as pool:
        places = [{**shared, "RANK": rank, "LOCAL_RANK": rank} for rank in range(size)]
        running = [pool.submit(_as_rank, place, action, Path(root), *arguments) for place in places]
        return [one.result() for one in running]


def rows() -> Iterator[Row]:
    for batch in TURNS:
        pairs = on_ranks(RANKS, _steps, batch)[0]
        low, ratio, high = statistics.quantiles([ours / theirs for ours, theirs in pairs], n=4)
        medians = dict(zip(("Milepost", "torch"), map(statistics.median, zip(*pairs, strict=True)), strict=True))
        yield Row(
            f"a `ddp` step on two ranks, 11M parameters, {batch * TOKENS} tokens a rank",
            f"{ratio - 1:+.1%} over a bare loop with torch's DDP, with the same weights",
            "within 5%",
            ratio <= 1.05,
            f"{listed(medians, 'ms', 1e3)}; quartiles {low - 1:+.1%} and {high - 1:+.1%}",
        )

    sizes = {"two ranks": on_ranks(RANKS, _checkpoint_bytes)[0], "one process": on_ranks(1, _checkpoint_bytes)[0]}
    ratio = sizes["two ranks"] / sizes["one process"]
    result = f"{ratio:.3f}× that of one process"
    yield Row("the size of its checkpoint", result, "within 1.1×", ratio <= 1.1, listed(sizes, "MB", 1e-6))

    sharded, size = max(on_ranks(4, _memory_of_set_up, True))
    whole, _ = max(on_ranks(4, _memory_of_set_up, False))
    yield Row(
        "a rank's peak memory while four CPU ranks build and shard a net and its EMA for `fsdp`",
        f"{sharded / size:.2f}× the model, of which 0.25 is its own shards",
        "less than the model",
        sharded < size,
        listed({"with `sharded_init`": sharded, "without": whole, "the model": size}, "MB", 1e-6),
    )
