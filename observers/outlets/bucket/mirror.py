"""Mirroring a live run to a bucket from a background thread. The run folder is the queue."""

import shlex
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

from milepost.core.notices import logger
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import Checkpoint
from milepost.observers.outlets.background import BackgroundMirror
from milepost.observers.outlets.bucket.client import Bucket
from milepost.observers.outlets.bucket.index import ConflictError
from milepost.observers.outlets.bucket.upload import RunUpload
from milepost.observers.outlets.followed import CheckpointList

UPDATE_SECONDS = 15.0
SILENCE_SECONDS = 20.0
_LOOK_SECONDS = 0.25
_RETRY_SECONDS = 2.0


class BucketMirror(BackgroundMirror):
    def __init__(self, bucket: Bucket) -> None:
        super().__init__(bucket, "milepost-bucket")
        self._bucket = bucket
        self._refused = False

    def _wait_for(self, thread: threading.Thread, path: Path) -> None:
        """For as long as the server keeps answering."""
        thread.join(2)
        if thread.is_alive():
            logger.info(f"waiting for run {path.name!r} to reach {self._bucket}")
        while thread.is_alive() and self._bucket.silence < SILENCE_SECONDS:
            thread.join(_LOOK_SECONDS)

    def _last_words(self, path: Path) -> str:
        if self._complete:
            return f"run {path.name!r} is in {self._bucket}{self._but_for_damage}"
        lacking = f"{self._bucket} does not have all of run {path.name!r}. The run folder has it"
        command = shlex.join(["milepost", "sync", str(self._bucket), "--root", str(path.parent)])
        if self._refused:
            return lacking
        return f"{lacking}. To send the rest: {command}"

    def _follow(self, path: Path) -> None:
        upload = RunUpload(path, self._bucket)
        checkpoints = CheckpointList(RunFolder(path).checkpoints_path)
        last = False
        while not last and not self._refused and not self._abandoned.is_set():
            last = self._closing.is_set()
            try:
                saved = checkpoints.read()
                if last:  # It must send all.
                    upload.update()
                else:
                    upload.update(give_way=partial(_is_outdated, checkpoints, saved))
            except Exception as error:
                self._refused = isinstance(error, ConflictError)
                outlook = "has stopped" if self._refused else "keeps trying"
                self._report(error, outlook)
                self._closing.wait(_RETRY_SECONDS)
                continue
            self._complete = last
            self._report(None)
            self._name_damage(upload.damage, path)
            with suppress(OSError):
                for _ in range(int(UPDATE_SECONDS / _LOOK_SECONDS)):
                    if self._closing.wait(_LOOK_SECONDS) or _is_outdated(checkpoints, saved):
                        break


def _is_outdated(checkpoints: CheckpointList, saved: list[Checkpoint]) -> bool:
    """A new checkpoint waits neither for the next update nor for a backlog: the machine may be about to go."""
    return checkpoints.read() is not saved
