"""The `runs` document: a run as Sacred's tools and Omniboard expect it. The exact records are stored elsewhere."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import accumulate
from pathlib import Path
from typing import Any

import bson
from bson import ObjectId

from milepost.core.store.files import Stamp
from milepost.core.store.record_files import encode_record
from milepost.core.store.records import DEAD, RUNNING, Artifact, AttemptRecord, Manifest
from milepost.core.store.verdicts import resume_verdicts, run_verdict
from milepost.observers.outlets.mongo.connection import Document

# Together these keep the document well under MongoDB's 16 MB.
MAX_VALUE_BYTES = 2**20
MAX_OUTPUT_BYTES = 64 * 2**10
MAX_LISTED = 1000
_TOO_LARGE = "(too large to show here; see milepost.records)"


def describe_attempts(manifest: Manifest, attempts: Sequence[AttemptRecord]) -> Document:
    """The fields that follow from the records, under the dotted names that an update takes."""
    newest = attempts[-1]
    experiment = {key: newest.code.get(key, []) for key in ("dependencies", "repositories")}
    # Sacred has no DEAD. Its tools take RUNNING with an old heartbeat to mean the same.
    status = RUNNING if newest.status == DEAD else newest.status
    stop_time = date(newest.stopped) if newest.stopped else None
    return {
        "format": "MongoObserver-0.7.0",
        "status": status,
        "start_time": date(manifest.created),
        "stop_time": stop_time,
        "command": text(str(newest.meta.get("command", "main"))),
        "experiment.name": text(manifest.experiment),
        "experiment.base_dir": "",
        "experiment.mainfile": displayable(newest.code.get("mainfile")),
        **{f"experiment.{key}": displayable(value) for key, value in experiment.items()},
        "host": displayable(newest.host),
        "config": displayable(newest.config),
        "meta": displayable(newest.meta),
        "result": displayable(newest.result),
        "fail_trace": [text(line[-4000:]) for line in newest.fail_trace[-200:]],
        "milepost.manifest": encode_record(manifest.to_record()),
        "milepost.parent": displayable(manifest.to_record()["parent"]),
        "milepost.verdict": run_verdict(attempts),
        "milepost.incidents": len(newest.incidents) or None,
    }


class AttemptSummaries:
    """`milepost.attempts`. The newest record changes at every save, and the others are not described again."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[AttemptRecord, Document]] = {}

    def of(self, attempts: Sequence[AttemptRecord]) -> list[Document]:
        verdicts = resume_verdicts(attempts)
        summaries = []
        for attempt in attempts[-MAX_LISTED:]:
            if attempt.number not in self._known or self._known[attempt.number][0] is not attempt:
                self._known[attempt.number] = attempt, _summary(attempt, verdicts.get(attempt.number))
            summaries.append(self._known[attempt.number][1])
        return summaries


def describe_info(newest: AttemptRecord) -> Document:
    """The script's `info`, after the guard's incidents if there are any. Omniboard shows it as a tree."""
    incidents = [{"text": str(one), **vars(one)} for one in newest.incidents[-MAX_LISTED:]]
    info: Document = {}
    if incidents:
        info["incidents"] = displayable(incidents)
    return {**info, **displayable(newest.info)}


def describe_artifacts(artifacts: Sequence[Artifact], ids: Mapping[str, ObjectId]) -> Document:
    """Only stored files are listed: a reference to a missing one ends Omniboard's server."""
    stored = [artifact for artifact in artifacts if artifact.file in ids]
    shown = [one for one in stored if one.kind != "resource"][-MAX_LISTED:]
    resources = [one for one in stored if one.kind == "resource"][-MAX_LISTED:]
    return {
        "artifacts": [{"name": text(one.name[-500:]).replace("/", "_"), "file_id": ids[one.file]} for one in shown],
        "resources": [[text(one.name[-1000:]), one.digest] for one in resources],
    }


class OutputTail:
    """The end of a branch's logs, joined, from the start of a line. Only a log that has changed is read again."""

    def __init__(self) -> None:
        self._logs: Sequence[tuple[Path, Stamp | None]] = ()
        self._earlier: list[tuple[Path, bytes]] = []  # The ends of all but the newest, as far as they may be shown.
        self._text = ""

    def of(self, logs: Sequence[tuple[Path, Stamp | None]]) -> str:
        if logs == self._logs:
            return self._text
        if logs[:-1] != self._logs[:-1]:
            self._earlier = _ends([path for path, _ in logs[:-1]])
        ends = [*_ends([logs[-1][0]]), *self._earlier]
        data = b"".join(end for _, end in reversed(ends))
        if len(data) <= MAX_OUTPUT_BYTES:
            self._text = data.decode(errors="replace")
        else:
            sizes = accumulate(len(end) for _, end in ends)
            cut = next(path for (path, _), size in zip(ends, sizes, strict=True) if size > MAX_OUTPUT_BYTES)
            lines = data[-MAX_OUTPUT_BYTES:].split(b"\n", 1)[-1]
            self._text = f"[… the rest is in {text(str(cut))}]\n" + lines.decode(errors="replace")
        self._logs = logs
        return self._text


def _ends(paths: Sequence[Path]) -> list[tuple[Path, bytes]]:
    """Newest first, and one byte more than is shown, which tells that there is more."""
    ends = []
    room = MAX_OUTPUT_BYTES + 1
    for path in reversed(paths):
        with suppress(FileNotFoundError), open(path, "rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - room, 0))
            end = file.read(room)
            ends.append((path, end))
            room -= len(end)
        if not room:
            break
    return ends


def displayable(value: Any) -> Any:
    """Plain data as both BSON and a browser's JSON can hold it, and of a bounded size."""
    shown = _convert(value)
    if _size(shown) <= MAX_VALUE_BYTES:
        return shown
    if not isinstance(shown, dict):
        return _TOO_LARGE
    for key, item in shown.items():
        if _size(item) > MAX_VALUE_BYTES // 64:
            shown[key] = _TOO_LARGE
    if _size(shown) > MAX_VALUE_BYTES:
        return {"note": _TOO_LARGE}
    return shown


def text(value: str) -> str:
    """Without the lone surrogates that stand for undecodable bytes in a path, which BSON refuses."""
    return value.encode(errors="backslashreplace").decode()


def date(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def _summary(attempt: AttemptRecord, verdict: str | None) -> Document:
    base = attempt.base._asdict() if attempt.base else None
    return {
        "number": attempt.number,
        "status": attempt.status,
        "start_time": date(attempt.started),
        "base": base,
        "step": attempt.step,
        "went_back": attempt.went_back,
        "verdict": verdict,
        "hostname": displayable(attempt.host.get("hostname")),
    }


def _convert(value: Any) -> Any:
    if isinstance(value, dict):
        # The same stand-ins as Sacred's.
        keys = (text(key).replace(".", ",").replace("$", "@").replace("\0", "\\0") for key in value)
        return dict(zip(keys, map(_convert, value.values()), strict=True))
    if isinstance(value, list | tuple):
        return [_convert(item) for item in value]
    if (isinstance(value, float) and not math.isfinite(value)) or (isinstance(value, int) and abs(value) >= 2**63):
        return str(value)
    return text(value) if isinstance(value, str) else value


def _size(value: Any) -> int:
    return len(bson.encode({"": value}))
