"""Forwarding an attempt to W&B or TensorBoard, by a process of its own. Callbacks, `start` and `attach` all use it."""

import inspect
import json
import os
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from milepost.core.errors import MilepostError, UsageError, require_extra, suggest
from milepost.core.notices import logger
from milepost.core.store.folder import RunFolder
from milepost.core.store.orders import scratch_folder
from milepost.core.store.records import COMPLETED
from milepost.observers.outlets.detached import start_detached
from milepost.observers.outlets.forwarding import process
from milepost.observers.outlets.forwarding.event_files import place_of

EXIT_SECONDS = 30
# To ask W&B for the arguments of its `init` takes seconds, so that is left for the unusual ones.
_USUAL_ARGUMENTS = {"project", "entity", "group", "name", "id", "tags", "notes", "job_type", "config", "dir", "mode"}
_MODES = (None, "online", "offline", "disabled", "shared")


class Forwarding:
    """An outlet that may be started again once it is closed. `purpose` is what an error calls it."""

    def __init__(self, sink: str, options: dict[str, Any], purpose: str) -> None:
        require_extra(sink, extra=sink, purpose=purpose)
        self.sink = sink
        self.options = options
        self._started: tuple[subprocess.Popen[bytes], RunFolder, int] | None = None

    def start(self, folder: RunFolder) -> None:
        """Forward the newest attempt, and those that the guard begins after it."""
        if scratch_folder() is not None:  # The launches of `milepost check` are no run of the user's.
            return
        if self._started is not None:  # A trainer begins training again when the guard has gone back.
            return
        folder = RunFolder(folder.path, warn=False)
        try:
            number = folder.newest_attempt()[0].number
            self._started = self._start_process(folder, number), folder, number
        except OSError as error:
            logger.warning(f"forwarding to {self.sink} could not start: {error}")

    def close(self) -> None:
        """Call once the attempt's final record is written."""
        attempt = None
        if self._started is not None:
            _, folder, number = self._started
            with suppress(OSError, MilepostError):
                attempt = process.last_of_launch(folder.attempts(), number)
        self.finish(completed=attempt is not None and attempt.status == COMPLETED)

    def finish(self, *, completed: bool) -> None:
        """Call once the attempt's last point is in its journal."""
        if self._started is None:
            return
        forwarder, folder, number = self._started
        self._started = None
        word = process.DONE if completed else "stopped"
        outcome = f"{word}\n".encode()
        deadline = time.monotonic() + EXIT_SECONDS
        try:
            forwarder.communicate(outcome, timeout=EXIT_SECONDS)
            if forwarder.returncode:
                # W&B's own process dies of SIGTERM, whatever it inherits. A second forwarder sends what is missing.
                forwarder = self._start_process(folder, number)
                forwarder.communicate(outcome, timeout=deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            logger.info(f"{self.sink} is still being sent points, by process {forwarder.pid}")
        if forwarder.returncode:
            logger.warning(f"forwarding to {self.sink} failed. The run folder has every point.")

    def _start_process(self, folder: RunFolder, number: int) -> "subprocess.Popen[bytes]":
        order = {"sink": self.sink, "folder": str(folder.path), "attempt": number}
        options = {process.OPTIONS_VARIABLE: json.dumps(self.options)}
        return start_detached(process.__name__, json.dumps(order), environment=options)


def to_tensorboard(log_dir: Any, purpose: str) -> Forwarding:
    """`log_dir` is a folder or s3://BUCKET/PREFIX. None or True means the run folder."""
    if log_dir is True or not log_dir:
        return Forwarding("tensorboard", {"log_dir": None}, purpose)
    if not isinstance(log_dir, str | os.PathLike):
        raise UsageError(f"{purpose} takes True or a folder, not a {type(log_dir).__name__}")
    return Forwarding("tensorboard", {"log_dir": str(place_of(log_dir))}, purpose)


def to_wandb(arguments: Any, purpose: str) -> Forwarding:
    """`arguments` are those of `wandb.init`, or True for none. No error quotes a value, since one may be a key."""
    if arguments is True:
        arguments = {}
    if not isinstance(arguments, Mapping):
        raise UsageError(f"{purpose} takes True or a dict of wandb.init's arguments, not a {type(arguments).__name__}")
    options = {name: _as_json(value, f"{name} in {purpose}") for name, value in arguments.items()}
    if options.get("dir"):
        options["dir"] = os.path.abspath(options["dir"])
    forwarding = Forwarding("wandb", options, purpose)
    if options.get("mode") not in _MODES:
        raise UsageError(f"mode in {purpose} is one of {', '.join(_MODES[1:])}")
    for name in ("config", "settings"):
        if not isinstance(options.get(name) or {}, dict):
            raise UsageError(f"{name} in {purpose} must be a dict")
    if not options.keys() <= _USUAL_ARGUMENTS | {"settings"}:
        import wandb

        known = inspect.signature(wandb.init).parameters
        for name in options.keys() - known.keys():
            raise UsageError(f"{purpose}: wandb.init has no argument {name!r}.{suggest(str(name), known)}")
    return forwarding


def _as_json(value: Any, what: str) -> Any:
    try:
        return json.loads(json.dumps(value, default=os.fspath))
    except (TypeError, ValueError):
        raise UsageError(
            f"{what} goes to another process, so it must be plain data: text, numbers, lists or dicts"
        ) from None
