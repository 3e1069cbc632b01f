"""The process that follows an attempt's journal and feeds a sink.

Apart from the trainer, a sink can neither take its time, draw from its random generators, nor fail it.
Its standard input gives one line of JSON to start it, and then a line with the outcome, or the end of the file.
"""

import json
import re
import sys
import threading
import time
from pathlib import Path, PurePosixPath

from milepost.core.store.folder import RunFolder
from milepost.core.store.journal_reader import JournalFollower
from milepost.observers.forwarding.sinks import SINKS, Sink, Source

POLL_SECONDS = 2.0
DONE = "done"


def forward(folder: RunFolder, number: int, sink: Sink, ending: threading.Event) -> None:
    follower, sent = JournalFollower(folder.attempt_path(number)), 0
    last = False
    while not last:
        last = ending.wait(POLL_SECONDS)
        for batch in follower.poll():
            rows: dict[int, tuple[float, dict[str, float]]] = {}
            for name, points in batch.items():
                for step, value, when in zip(*(one.tolist() for one in (points.drawn_at, *points[1:3])), strict=True):
                    rows.setdefault(step, (when, {}))[1][name] = value
            for step in sorted(rows):
                sink.scalars(step, *rows[step])
        artifacts = [artifact for artifact in folder.all_artifacts() if artifact.attempt == number]
        for artifact in artifacts[sent:]:
            if artifact.kind == "artifact" and artifact.content_type in ("image/png", "image/jpeg"):
                series = re.sub(r"[_-]?\d+$", "", PurePosixPath(artifact.name).stem) or "images"
                sink.image(artifact.step, time.time(), series, folder.read_artifact(artifact))
        sent = len(artifacts)
        sink.flush()


def main() -> None:
    order = json.loads(sys.stdin.readline())
    outcome: list[str] = []
    ending = threading.Event()

    def await_end() -> None:
        outcome.append(sys.stdin.readline().strip())
        ending.set()

    threading.Thread(target=await_end, daemon=True).start()
    folder = RunFolder(Path(order["folder"]))
    attempt = next(one for one in folder.attempts() if one.number == order["attempt"])
    source = Source(folder.path, folder.manifest().uid, attempt.config, attempt.base.step if attempt.base else None)
    sink = SINKS[order["sink"]](source, order["options"])
    forward(folder, attempt.number, sink, ending)
    sink.close(failed=outcome != [DONE])


if __name__ == "__main__":
    main()
