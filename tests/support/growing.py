"""A live run that grows on demand, far quicker than by training. It is written with the store's own classes."""

import os
import time
from dataclasses import replace

import numpy as np

from milepost.core.store.artifacts import ArtifactWriter, EncodedMedium
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal.journal_writer import JournalWriter
from milepost.core.store.records import COMPLETED, INTERRUPTED, RUNNING, TEXT, Position


class GrowingRun:
    """Goes on with a real run that has ended. Its checkpoints are links to that run's last, so it cannot resume."""

    def __init__(self, path):
        self.folder = RunFolder(path)
        self.record = self.folder.attempts()[-1]
        self.step = self.record.step
        self._checkpoint = self.folder.all_checkpoints()[-1].path
        self._random = np.random.default_rng(0)
        self._lock = self.folder.lock
        assert self._lock.acquire()
        self._launch()

    def _launch(self):
        number = self.record.number + 1
        base = Position(self.record.number, self.step)
        blank = {"status": RUNNING, "stopped": None, "step": None, "journal_rows": 0, "artifact_count": 0}
        self.record = replace(self.record, number=number, started=time.time(), base=base, **blank)
        path = self.folder.attempt_path(number)
        path.mkdir()
        self.artifacts = ArtifactWriter(path, number)
        self._journal = JournalWriter()
        self._journal.start(path)
        self.folder.write_attempt(self.record)

    def log(self, steps, names=("loss",)):
        """`names` may be a function of the step."""
        for _ in range(steps):
            self.step += 1
            own = names(self.step) if callable(names) else names
            self._journal.append(self.step, own, self._random.random(len(own)).tolist())
        self._journal.flush()

    def print(self, text):
        with open(self.folder.output_path(self.record.number), "a") as file:
            file.write(text)

    def add_media(self, count):
        """One text a step."""
        media = []
        for _ in range(count):
            self.step += 1
            media.append(EncodedMedium(self.step, "sample", TEXT, {"number": 0, "time": time.time()}, b"A sample."))
        self.artifacts.add_media(media)

    def add_files(self, count):
        """One artifact a step, each with a name of its own."""
        for _ in range(count):
            self.step += 1
            self.artifacts.add(self.step, f"file-{self.step}.txt", b"A file.")

    def save(self, count=1):
        """One checkpoint a step."""
        if not self._journal.rows:  # Else readers would ask the checkpoint how many rows there must be.
            self.log(1)
        for _ in range(count):
            self.step += 1
            os.link(self._checkpoint, self.folder.checkpoint_path(Position(self.record.number, self.step)))
        self._journal.flush(durable=True)
        self._write_record()

    def relaunch(self):
        self._close(INTERRUPTED)
        self._launch()

    def end(self):
        self._close(COMPLETED)
        self._lock.release()

    def _close(self, status):
        self._journal.close()
        self._write_record(status=status, stopped=time.time(), step=self.step)

    def _write_record(self, **changes):
        counts = {"journal_rows": self._journal.durable_rows, "artifact_count": self.artifacts.count}
        self.record = replace(self.record, **counts, **changes)
        self.folder.write_attempt(self.record)
