"""Saving and loading a state of 1 GB: a net of 100 matrices, its EMA and Adam's two moments. Memory needs Linux."""

import multiprocessing
import os
import shutil
import statistics
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.data import TensorDataset

import milepost
from benchmarks.measure import Row, listed, reset_peak, resident, rounded, seconds, side_by_side

LAYERS, WIDTH = 100, 800
SIZE = 4 * LAYERS * WIDTH * WIDTH * 4
ROUNDS = 3


def _net(layers: int = LAYERS) -> nn.Module:
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers)))


def _trained() -> dict[str, Any]:
    net = _net()
    optimizer = torch.optim.Adam(net.parameters())
    for parameter in net.parameters():
        parameter.grad = torch.randn_like(parameter)
        optimizer.step()
        parameter.grad = None
    return {"net": net, "ema": _net(), "optimizer": optimizer}


class _Savers:
    """Each way of saving the same state. All leave an idle disk behind, and clear up outside the time they report."""

    def __init__(self, state: dict[str, Any], run: Any, folder: Path) -> None:
        self.run, self._state, self._folder = run, state, folder
        self._steps = run.steps(10**6)
        self.tensors = {f"{name}.{k}": v for name in ("net", "ema") for k, v in state[name].state_dict().items()}
        for number, moments in state["optimizer"].state_dict()["state"].items():
            self.tensors |= {f"{name}.{number}": value for name, value in moments.items()}
        self._held = [tensor.clone() for tensor in self.tensors.values()]
        # Kept between saves, so that it can reuse its staging buffers. It offers that only where it can pin them.
        self._writer = dcp.FileSystemWriter(folder / "dcp", cache_staged_state_dict=torch.cuda.is_available())
        self.next_step()

    def state_dicts(self) -> dict[str, Any]:
        return {name: one.state_dict() for name, one in self._state.items()}

    def end_step(self) -> Callable[[], bool]:
        """Let the step's save be written, and return a test of whether it has been."""
        next(self._steps)
        waiting = threading.Thread(target=self.run.wait)
        waiting.start()
        return lambda: not waiting.is_alive()

    def next_step(self) -> None:
        next(self._steps)
        self.run.wait()
        self._clear(self.run.path / "checkpoints")

    def stall(self) -> float:
        # The end of the step counts too, since that is when the copy is handed to its thread.
        taken = seconds(self.run.save) + seconds(lambda: next(self._steps))
        self.next_step()
        return taken

    def durable(self) -> float:
        taken = seconds(self.run.save) + seconds(self.run.wait)
        self.next_step()
        return taken

    def copy(self) -> float:
        return seconds(lambda: [held.copy_(one) for held, one in zip(self._held, self.tensors.values(), strict=True)])

    def torch_save(self) -> float:
        return self._to_file(lambda path: torch.save(self.state_dicts(), path))

    def safetensors(self) -> float:
        return self._to_file(partial(safetensors.torch.save_file, self.tensors))

    def async_save(self) -> float:
        start = time.perf_counter()
        future: Any = dcp.async_save(self.state_dicts(), storage_writer=self._writer, no_dist=True)
        taken = time.perf_counter() - start
        future.result()
        self._clear(self._folder / "dcp")
        return taken

    def raw(self) -> float:
        def write(path: Path) -> None:
            with open(path, "xb") as file:
                file.writelines(tensor.numpy().data for tensor in self.tensors.values())
                file.flush()
                os.fsync(file.fileno())

        return self._to_file(write)

    def _to_file(self, write: Callable[[Path], object]) -> float:
        (folder := self._folder / "peer").mkdir(exist_ok=True)
        taken = seconds(lambda: write(folder / "state"))
        self._clear(folder)
        return taken

    def _clear(self, folder: Path) -> None:
        files = list(folder.iterdir())
        if sum(file.stat().st_size for file in files) < SIZE:
            raise RuntimeError(f"{folder} does not hold the whole state")
        for file in files:
            file.unlink()
        os.sync()


def _stall(savers: _Savers) -> Row:
    peers = {"torch.save": savers.torch_save, "safetensors": savers.safetensors, "dcp.async_save": savers.async_save}
    times = side_by_side({"Milepost": savers.stall, "copy": savers.copy, **peers}, 5)
    ratio, best = times["Milepost"] / times["copy"], min(peers, key=times.__getitem__)
    return Row(
        "stall when saving 1 GB in 400 tensors",
        f"{ratio:.2f}× a copy into held buffers; {rounded(times[best] / times['Milepost'])}× faster than {best}",
        "within 1.2× of the copy, ahead of every peer",
        ratio <= 1.2 and times["Milepost"] < times[best],
        listed(times, "ms", 1e3),
    )


def _durable(savers: _Savers) -> Row:
    times = side_by_side({"Milepost": savers.durable, "raw": savers.raw}, ROUNDS)
    ratio = times["Milepost"] / times["raw"]
    work = "time until that save is durable, copy and checksums included"
    return Row(work, f"{ratio:.2f}× a raw write and fsync", "within 1.25×", ratio <= 1.25, listed(times, "ms", 1e3))


def _busy(savers: _Savers, name: str, work: Callable[[], object]) -> Row:
    """What a loop of `work` loses while a save is written behind it, and how much longer that save takes."""

    def pace(until: Callable[[], bool]) -> tuple[int, float]:
        count, start = 0, time.perf_counter()
        while not until():
            work()
            count += 1
        return count, time.perf_counter() - start

    rounds = []
    for _ in range(3):
        savers.run.save()
        idle = seconds(savers.run.wait)
        savers.next_step()
        timer = threading.Timer(0.5, lambda: None)
        timer.start()
        count, taken = pace(timer.finished.is_set)
        usual = taken / count
        savers.run.save()
        count, taken = pace(savers.end_step())
        savers.next_step()
        rounds.append((taken - count * usual, taken, idle))
    lost, busy, idle = map(statistics.median, zip(*rounds, strict=True))
    return Row(
        f"writing that save behind a busy training thread: {name}",
        f"the thread loses {lost / busy:.0%} of its time meanwhile; the write takes {busy / idle:.1f}× as long",
        figures=listed({"lost": lost, "write": busy, "write behind an idle thread": idle}, "ms", 1e3),
    )


def _load(savers: _Savers, folder: Path) -> Row:
    torch.save(savers.state_dicts(), theirs := folder / "state.pt")
    savers.run.save()
    savers.run.wait()
    [ours] = (savers.run.path / "checkpoints").iterdir()
    os.sync()

    def timed(load: Callable[[Path], Any], path: Path) -> float:
        loaded = []  # Freeing it is no part of loading.
        taken = seconds(lambda: loaded.append(load(path)))
        torch.testing.assert_close(loaded[0]["net"]["0.weight"], savers.tensors["net.0.weight"], rtol=0, atol=0)
        return taken

    loads = {"Milepost": (milepost.load_checkpoint, ours), "torch.load": (torch.load, theirs)}
    times = side_by_side({name: partial(timed, *how) for name, how in loads.items()}, ROUNDS)
    ratio = times["Milepost"] / times["torch.load"]
    result = f"{ratio:.2f}× the time of torch.load"
    return Row("verified load of it, from the page cache", result, "no slower", ratio <= 1, listed(times, "ms", 1e3))


def _memory_of_saving(root: Path) -> int:
    state = _trained()
    before = reset_peak()
    with milepost.start("own", root=root, state=state, save_every=1, keep_last=1, keep_first=False) as run:
        list(run.steps(1))
    return resident("VmHWM") - before


def _memory_of_resuming(root: Path) -> int:
    """Adam's moments, half of the state, come into being by loading. They are state, and not extra."""
    net = _net()
    state = {"net": net, "ema": _net(), "optimizer": torch.optim.Adam(net.parameters())}
    before = reset_peak()
    with milepost.start("own", root=root, state=state) as run:
        if run.step != 1:
            raise RuntimeError("the run was not resumed")
        return resident("VmHWM") - before - SIZE // 2


class _Deep(milepost.Method):
    def __init__(self) -> None:
        super().__init__({"net_optimizer": {"type": "adam"}})
        self.net = _net()

    def training_step(self, data_batch: Any, iteration: int) -> Any:
        return self.net(data_batch[0]).square().mean()


class _PeakOfLoading(milepost.Callback):
    steers = False

    def on_load_checkpoint_start(self, model: Any) -> None:
        self.before = reset_peak()

    def on_load_checkpoint_end(self, model: Any, iteration: int = 0) -> None:
        self.extra = resident("VmHWM") - self.before - (SIZE // 2 if iteration else 0)


def _memory_of_trainer(root: Path, last: int) -> int:
    settings = {"max_iter": last, "validation_iter": None}
    config = {"name": "trainer", "trainer": settings, "dataloader_train": {"batch_size": 2}}
    peak = _PeakOfLoading()
    trainer = milepost.Trainer(config, callbacks=[milepost.EMACallback(), peak], root=root)
    trainer.run(_Deep(), TensorDataset(torch.randn(8, WIDTH)))
    return peak.extra


def _memory(root: Path) -> Iterator[Row]:
    # A new process for each, or memory that was freed earlier would be reused unseen.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        saving = fresh.submit(_memory_of_saving, root).result()
        loading = {"own loop": fresh.submit(_memory_of_resuming, root).result()}
        shutil.rmtree(root)
        fresh.submit(_memory_of_trainer, root, 1).result()
        loading["Trainer"] = fresh.submit(_memory_of_trainer, root, 2).result()
    for work, extra, limit in (("saving", {"own loop": saving}, 1.1), ("resuming", loading, 0.25)):
        ratio, figures = max(extra.values()) / SIZE, listed({**extra, "state": SIZE}, "MB", 1e-6)
        yield Row(f"extra memory while {work}", f"{ratio:.2f}× the state", f"{limit}×", ratio <= limit, figures)


def _speed(folder: Path) -> Iterator[Row]:
    warnings.filterwarnings("ignore", module="torch.distributed")
    state, small = _trained(), nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 256))
    batch = torch.randn(256, 256)
    with milepost.start("a", root=folder / "runs", state=state) as run:
        savers = _Savers(state, run, folder)
        yield _stall(savers)
        yield _durable(savers)
        yield _busy(savers, "pure Python", lambda: sum(number * number for number in range(10_000)))
        yield _busy(savers, "torch", lambda: small(batch).sum().backward())
        yield _load(savers, folder)


def rows() -> Iterator[Row]:
    torch.set_num_threads(1)  # For every contender. It leaves a core to whatever works in the background.
    for part in (_speed, _memory):
        with tempfile.TemporaryDirectory() as folder:
            yield from part(Path(folder))
