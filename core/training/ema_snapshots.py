"""Storing the power EMAs every few steps, from which any other can be reconstructed afterwards."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from milepost.core.checkpoint.snapshot import Snapshot, Snapshotter
from milepost.core.checkpoint.state import capture, parameter_paths
from milepost.core.checkpoint.write_sharded import write_together
from milepost.core.errors import UsageError
from milepost.core.run.saving_writer import SavingWriter
from milepost.core.run.writer import Writer
from milepost.core.store.files import remove_leftovers, sync_folder, writing
from milepost.core.store.records import Position
from milepost.core.training.callbacks.ema import EMACallback
from milepost.core.training.config import TrainerConfig
from milepost.core.training.hooks.callback_dict import CallbackDict
from milepost.core.training.method import Method


class EMASnapshots:
    """Copies the EMAs on the training thread, and writes one copy at a time in the background."""

    def __init__(self, config: TrainerConfig, callbacks: CallbackDict) -> None:
        self._every, self._last = config.ema_snapshot_iter, config.max_iter
        self._averages = [one for one in callbacks.values() if isinstance(one, EMACallback) and one.type == "power"]
        if self._every and not self._averages:
            raise UsageError(
                f"trainer.ema_snapshot_iter={self._every}, but only power EMAs are of use as snapshots, and there is "
                "none. Set trainer.callbacks.ema.type=power, or trainer.ema_snapshot_iter=None",
                keys=["trainer.ema_snapshot_iter"],
            )
        self._writer: SavingWriter | None = None
        self._snapshotter = Snapshotter()
        self._in_flight: Future[None] | None = None  # Unlike a Saver, it can be awaited from two threads.

    @contextmanager
    def recorded_by(self, writer: Writer) -> Iterator[None]:
        """Only within this block are snapshots taken, and only for a writer that records: not in a replay."""
        if not self._every or not isinstance(writer, SavingWriter):
            yield
            return
        folder = writer.folder.ema_snapshots_path
        writer.ranks.once(lambda: _prepare(folder))
        # No resume repeats the steps before a checkpoint, so their snapshots must reach the disk first.
        self._writer, self._in_flight, writer.before_commit = writer, None, self._wait
        try:
            with ThreadPoolExecutor(1, "milepost-ema") as self._thread:
                yield
            self._wait()
        finally:
            self._writer = None

    def after_step(self, model: Method, step: int) -> None:
        writer = self._writer
        if writer is None or writer.number is None or not self._every or (step % self._every and step != self._last):
            return
        self._wait()
        averages = [one for one in self._averages if one.ema_name in model.model_dict]
        modules = {one.ema_name: model.model_dict[one.ema_name] for one in averages}
        position = Position(writer.number, step)
        meta = {
            **writer.describe(position),
            "averages": {one.ema_name: {"gamma": one.gamma, "n": one._count(model, step)} for one in averages},
            "parameters": list(dict.fromkeys(path[-1] for path in parameter_paths(modules))),
        }
        snapshot = self._snapshotter.take(capture({"model": modules}))
        writer.exchange_points()
        self._in_flight = self._thread.submit(self._write, writer, position, snapshot, meta)

    def _write(self, writer: SavingWriter, position: Position, snapshot: Snapshot, meta: dict[str, Any]) -> None:
        writer.flush()  # Whoever reads a snapshot checks it against the logged betas.
        write_together(writer.folder.ema_snapshot_path(position), snapshot, meta, writer.ranks.lane("ema snapshots"))

    def _wait(self) -> None:
        if (in_flight := self._in_flight) is not None:
            in_flight.result()


def _prepare(folder: Path) -> None:
    with writing(folder):
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)
        remove_leftovers(folder)
