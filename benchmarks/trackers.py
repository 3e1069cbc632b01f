"""Each tracker behind one interface, set up as its documentation advises for speed."""

import os
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pymongo

import milepost

METRICS = tuple(f"loss/part_{number}" for number in range(20))
Values = dict[str, float]
Log = Callable[[Values, int], object]
# Given the steps and a function that logs one, it runs the loop.
Loop = Callable[[Iterable[int], Log], None]


def random_rows(count: int) -> list[Values]:
    """Noise, which no store can compress."""
    rows = np.random.default_rng(0).random((count, len(METRICS)))
    return [dict(zip(METRICS, row, strict=True)) for row in rows.tolist()]


def require_points(tracker: str, found: int, expected: int) -> None:
    if found != expected:
        raise RuntimeError(f"{tracker} holds {found} points of {expected}")


class Tracker:
    """One run in an empty folder. `url` is an empty MongoDB database, for those that use one."""

    def __init__(self, folder: Path, url: str | None = None) -> None:
        self.folder, self.url = folder, url

    def record(self, steps: int, loop: Loop) -> None:
        """Open a run, hand `loop` steps 1 to `steps`, and return once all is stored."""
        raise NotImplementedError

    def count(self) -> int:
        """Read the last metric afresh, and count its points."""
        raise NotImplementedError

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file() and not path.is_symlink())


class Bare(Tracker):
    """The floor: pack a row and hand it to a buffered file."""

    _ROW = struct.Struct(f"<qd{len(METRICS)}d")

    def record(self, steps: int, loop: Loop) -> None:
        with open(self.folder / "rows", "wb") as file:
            write, pack = file.write, self._ROW.pack
            loop(range(1, steps + 1), lambda values, step: write(pack(step, time.time(), *values.values())))

    def count(self) -> int:
        return self.size() // self._ROW.size


class Milepost(Tracker):
    def record(self, steps: int, loop: Loop) -> None:
        with milepost.start("run", root=self.folder, mongo=self.url) as run:
            loop(run.steps(steps), lambda values, step: run.log(values))

    def count(self) -> int:
        return len(milepost.open(self.url or self.folder)["run"].curve(METRICS[-1]))


class Sacred(Tracker):
    """With its stock `MongoObserver`."""

    def record(self, steps: int, loop: Loop) -> None:
        from sacred import Experiment
        from sacred.observers import MongoObserver

        def main(_run: Any) -> None:
            def log(values: Values, step: int) -> None:
                for name, value in values.items():
                    _run.log_scalar(name, value, step)

            loop(range(1, steps + 1), log)

        with self._database() as database:
            experiment = Experiment("run", save_git_info=False)
            experiment.observers.append(MongoObserver(client=database.client, db_name=database.name))
            experiment.main(main)
            run = experiment.run(options={"--capture": "no", "--loglevel": "ERROR"})
            run._heartbeat.join()  # Sacred itself waits only 2 s for its last points.

    def count(self) -> int:
        with self._database() as database:
            return len(database.metrics.find_one({"run_id": 1, "name": METRICS[-1]})["values"])

    def size(self) -> int:
        with self._database() as database:
            database.client.admin.command("fsync")
            sizes = database.command("dbStats", freeStorage=1)
        return int(sizes["totalSize"] - sizes["totalFreeStorageSize"])

    @contextmanager
    def _database(self) -> Iterator[Any]:
        with pymongo.MongoClient(self.url) as client:
            yield client.get_default_database()


class Trackio(Tracker):
    """It fixes its folder when it is imported, so the runs of a process are projects in `TRACKIO_DIR`."""

    def record(self, steps: int, loop: Loop) -> None:
        import trackio

        run = trackio.init(self.folder.name, "run", auto_log_cpu=False, auto_log_gpu=False, capture_console=False)
        loop(range(1, steps + 1), run.log)
        trackio.finish()

    def fill(self, rows: list[Values]) -> None:
        from trackio.sqlite_storage import SQLiteStorage

        SQLiteStorage.bulk_log(self.folder.name, "run", rows, range(1, len(rows) + 1))

    def count(self) -> int:
        from trackio.sqlite_storage import SQLiteStorage

        return len(SQLiteStorage.get_metric_values(self.folder.name, "run", METRICS[-1]))

    def size(self) -> int:
        return sum(path.stat().st_size for path in Path(os.environ["TRACKIO_DIR"]).glob(f"{self.folder.name}.db*"))


class Wandb(Tracker):
    def record(self, steps: int, loop: Loop) -> None:
        import wandb

        settings = wandb.Settings(silent=True, console="off", x_disable_stats=True, x_disable_meta=True)
        with wandb.init(dir=self.folder, mode="offline", settings=settings) as run:
            loop(range(1, steps + 1), run.log)
        wandb.teardown()

    def count(self) -> int:
        return sum(METRICS[-1] in row for row in wandb_history(next(self.folder.glob("wandb/offline-run-*/*.wandb"))))


def wandb_history(file: Path) -> Iterator[dict[str, str]]:
    """The logged rows, with JSON values. W&B has no reader for this LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = file.read_bytes()
    block = 2**15
    header = struct.Struct("<IHB")
    position = header.size
    record = b""
    while position + header.size <= len(data):
        _, size, kind = header.unpack_from(data, position)
        position += header.size + size
        if position > len(data):  # The process was killed while it wrote this.
            return
        record += data[position - size : position]
        if kind in (1, 4):  # A whole record, or the last piece of one.
            items = Record.FromString(record).history.item
            yield {item.key or ".".join(item.nested_key): item.value_json for item in items}
            record = b""
        room = -position % block
        if room < header.size:
            position += room


class TensorBoard(Tracker):
    def record(self, steps: int, loop: Loop) -> None:
        from torch.utils.tensorboard import SummaryWriter

        def log(values: Values, step: int) -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, step)

        with SummaryWriter(self.folder, max_queue=steps * len(METRICS)) as writer:  # So that it never waits.
            loop(range(1, steps + 1), log)

    def count(self) -> int:
        return next(self.folder.glob("events.*")).read_bytes().count(METRICS[-1].encode())


class Mlflow(Tracker):
    """On SQLite, its default, with asynchronous logging."""

    def record(self, steps: int, loop: Loop) -> None:
        from mlflow.entities import Metric

        def log(values: Values, step: int) -> None:
            now = int(time.time() * 1000)
            client.log_batch(self._run, [Metric(*item, now, step) for item in values.items()], synchronous=False)

        client = self._start()
        loop(range(1, steps + 1), log)
        client._tracking_client.store.shut_down_async_logging()  # Waits for the queue, as `mlflow.end_run` does.
        client.set_terminated(self._run)

    def fill(self, rows: list[Values]) -> None:
        """Only the metric that is read, which saves minutes here and can only help it."""
        from mlflow.entities import Metric

        points = [Metric(METRICS[-1], row[METRICS[-1]], step, step) for step, row in enumerate(rows, 1)]
        self._start().log_batch(self._run, points)

    def count(self) -> int:
        return len(self._client().get_metric_history(self._run, METRICS[-1]))

    def _client(self) -> Any:
        from mlflow import MlflowClient

        return MlflowClient(f"sqlite:///{self.folder}/mlflow.db")

    def _start(self) -> Any:
        client = self._client()
        experiment = client.create_experiment("run", artifact_location=str(self.folder / "artifacts"))
        self._run = client.create_run(experiment).info.run_id
        return client
