"""What a rank knows of torchrun's agent: the process that starts the ranks of one machine, and outlives a restart."""

import functools
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

from milepost.core.notices import EVERY_RANK, logger

WATCH_SECONDS = 1.0


def has_agent() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_only_agent() -> bool:
    """Whether the launcher that started this rank has started all of them."""
    return os.environ.get("WORLD_SIZE") == os.environ.get("LOCAL_WORLD_SIZE", "1")


@functools.cache
def stop_with_agent() -> None:
    """The ranks of an agent that was killed would train on, and keep the run from those of the next agent."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(WATCH_SECONDS)
        logger.warning("torchrun is gone, so this rank stops", extra=EVERY_RANK)
        os.kill(os.getpid(), signal.SIGTERM)

    if has_agent():
        threading.Thread(target=watch, name="milepost-agent", daemon=True).start()


def leave_note(key: str, text: str) -> None:
    """For the ranks that this agent starts later, and for no others."""
    path = _note(key)
    if path is not None:
        with suppress(OSError):  # Old folders under /tmp may have been swept away.
            path.write_text(text)


def read_note(key: str) -> str | None:
    path = _note(key)
    if path is not None:
        with suppress(OSError):
            return path.read_text() or None
    return None


def _note(key: str) -> Path | None:
    """Each agent makes a new folder for its logs, and names FOLDER/attempt_N/LOCAL_RANK/error.json to a rank."""
    attempt = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent
    if not attempt.name.startswith("attempt_"):
        return None
    return attempt.parent / f"milepost-{key}"
