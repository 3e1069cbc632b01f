"""Attaching media to a step that a run has already taken, as a test after training does."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from milepost.core.errors import UsageError
from milepost.core.media.media_writer import Logged
from milepost.core.media.medium import Medium
from milepost.core.store.artifacts import ArtifactWriter
from milepost.core.store.folder import RunFolder
from milepost.core.store.media import branch_media
from milepost.core.store.names import check_metric_name
from milepost.core.store.records import Position


def attach_media(
    folder: RunFolder, position: Position, media: Mapping[str, Sequence[Medium]], *, is_held: bool
) -> None:
    """As with scores, a name that the step has keeps what it has. So a finished script may be launched again.

    Only who holds the run may add to an index, so this takes the lock unless the run `is_held` by the caller.
    """
    with ExitStack() as stack:
        if not is_held:
            lock = folder.lock
            if not lock.acquire():
                raise UsageError(f"cannot add {min(media)!r} to run {folder.name!r}, since another launch holds it now")
            stack.callback(lock.release)
        stored = branch_media(folder.branch(position), folder.all_artifacts())
        known = {one.name for one in stored if one.step == position.step}
        ArtifactWriter(folder.attempt_path(position.attempt), position.attempt).add_media(
            Logged(position.step, check_metric_name(name), medium, time.time()).encode(number)
            for name, items in media.items()
            if name not in known
            for number, medium in enumerate(items)
        )
