"""A run's branch as an outlet needs it: its points and media in the order of their steps, first the past ones."""

import io
import math
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from milepost.core.errors import DamageError, DamageWarning
from milepost.core.store import lineage
from milepost.core.store.files import Stamp, stamp_of
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal.blocks import Points
from milepost.core.store.journal.journal_reader import JournalFollower
from milepost.core.store.media import Bins, decode_bins, media_by_name
from milepost.core.store.records import HISTOGRAM, TEXT, Artifact, Position
from milepost.core.store.source import CurveReader

_STEPS_AT_ONCE = 4096  # As Python objects, points take many times the memory of their arrays.

_Named = tuple[str, Artifact]  # A medium, and the name of its series.


class Picture(NamedTuple):
    content: bytes
    width: int
    height: int
    caption: str | None


class Held(NamedTuple):
    """An outlet has the branch of an attempt up to a step, but for what was attached to it after a time."""

    position: Position
    time: float = math.inf


@dataclass(frozen=True)
class Row:
    """What a step logged. `at` is where that is drawn, which differs if it was logged with a step of its own."""

    step: int
    at: int
    time: float
    scalars: dict[str, float] = field(default_factory=dict)
    media: dict[str, list[Picture | Bins | str]] = field(default_factory=dict)


class Feed:
    """The branch of attempt `number`, less what an outlet has that `holds` the branch of some attempt up to a step.

    `history` gives the steps up to `past`, and each call of `news` what has been logged at later ones.
    Whatever is damaged is left out with a `DamageWarning`.
    """

    def __init__(self, folder: RunFolder, number: int, past: int, holds: Held | None) -> None:
        self._folder = folder
        self._past = Position(number, past)
        self._reached = past
        self._follower = JournalFollower(folder.attempt_path(number))
        self._branch = folder.branch(Position(number, lineage.OPEN_END))
        self._index_stamp: Stamp | None = None
        self._listed: list[Artifact] = []  # The attempt's artifacts, as of that stamp.
        self._waiting: list[Artifact] = []  # Those of them that `news` has not yet got to.
        self._held_points: dict[str, Points] = {}
        self._handed_out: set[tuple[int, str, int, str]] = set()
        if holds is not None:
            self._note_held(holds)

    def history(self) -> Iterator[Row]:
        reader = CurveReader(self._folder)
        curves = {name: _by_step(reader.curve(name, self._past)) for name in self._folder.metric_names()}
        media = _named(self._branch, self._artifacts())
        # Only the stretches that hold something, since a script may count its steps in tokens.
        steps = [np.unique(curve.steps) for curve in curves.values()]
        steps.append(np.array([medium.step for _, medium in media], np.int64))
        logged = np.unique(np.concatenate(steps))
        logged = logged[logged <= self._past.step]
        starts = logged[::_STEPS_AT_ONCE]
        spanned: list[dict[str, Points]] = [{} for _ in starts]  # Names may come and go.
        for name, curve in curves.items():
            if len(curve.steps):
                first, last = starts.searchsorted(curve.steps[[0, -1]], "right").tolist()
                for own in spanned[max(first - 1, 0) : last]:
                    own[name] = curve
        for number, own in enumerate(spanned):
            stretch = logged[number * _STEPS_AT_ONCE :][:_STEPS_AT_ONCE]
            yield from self._rows(own, media, int(stretch[0]), int(stretch[-1]))
        for name, points in self._held_points.items():  # A copy, as a mask makes it, lets the rest go.
            self._held_points[name] = points.take(points.steps > self._past.step)

    def news(self, *, ended: bool) -> Iterator[Row]:
        # A medium is stored sooner or later than the points of its step. It waits for them, but not for ever.
        first = self._past.step + 1
        is_quiet = True
        for batch in self._follower.poll():
            is_quiet = False
            self._reached = max(self._reached, *(int(points.steps[-1]) for points in batch.values()))
            yield from self._rows(batch, self._new_media(self._reached), first, self._reached)
        if ended or is_quiet:
            scores = self._scores() if ended else {}
            yield from self._rows(scores, self._new_media(lineage.OPEN_END), first, lineage.OPEN_END)

    def _new_media(self, last: int) -> list[_Named]:
        """The attempt's own up to step `last`, but for those of earlier calls. There may be tens of thousands."""
        stamp = stamp_of(self._folder.index_path(self._past.attempt))
        if stamp != self._index_stamp:
            self._index_stamp = stamp
            listed = self._artifacts(self._past.attempt)
            if listed[: len(self._listed)] == self._listed:
                self._waiting += listed[len(self._listed) :]
            else:
                self._waiting += listed
            self._listed = listed
        due = [one for one in self._waiting if one.step <= last]
        self._waiting = [one for one in self._waiting if one.step > last]
        return _named(self._branch, due)

    def _scores(self) -> dict[str, Points]:
        """What has been attached to this attempt beside its own journal, as by a test after training."""
        segment = self._branch[-1]
        sides = [one for one in self._folder.journals() if one.side and one.attempt == segment.attempt]
        names = {name for side in sides for name in self._folder.names_in(side)}
        return {name: lineage.join((self._folder.points_in(side, name), segment) for side in sides) for name in names}

    def _note_held(self, holds: Held) -> None:
        number, step = holds.position
        if number not in {attempt.number for attempt in self._folder.attempts()}:
            number = self._past.attempt  # Unnamed, or lost with its machine. Most likely it went this one's way.
            holds = Held(holds.position)
        end = Position(number, lineage.OPEN_END)  # It may have got less far than its own start, while it caught up.
        reader = CurveReader(self._folder)
        for name in self._folder.metric_names():
            points = lineage.cut(_by_step(reader.curve(name, end)), 0, step)
            self._held_points[name] = points.take(points.times <= holds.time)
        for _, medium in _named(reader.branch(end), self._artifacts()):
            if medium.step <= step and not (medium.is_medium and medium.logged_at > holds.time):
                self._handed_out.add(_identity(medium))

    def _artifacts(self, number: int | None = None) -> list[Artifact]:
        """One attempt's, or all."""
        try:
            if number is None:
                return self._folder.all_artifacts()
            attempt = self._folder.read_attempt(number)
            return self._folder.artifacts_of(attempt) if attempt else []
        except DamageError as error:
            warnings.warn(f"no medium is forwarded: {error}", DamageWarning, stacklevel=1)
            return []

    def _rows(self, curves: Mapping[str, Points], media: list[_Named], first: int, last: int) -> Iterator[Row]:
        """Those of the steps `first` to `last`."""
        rows: dict[tuple[int, int], Row] = {}
        for name, curve in curves.items():
            points = lineage.cut(curve, first, last)
            if name in self._held_points:
                points = _without(points, lineage.cut(self._held_points[name], first, last))
            columns = (points.steps, points.drawn_at, points.times, points.values)
            for step, at, when, value in zip(*(column.tolist() for column in columns), strict=True):
                if (step, at) not in rows:
                    rows[step, at] = Row(step, at, when)
                rows[step, at].scalars[name] = value

        due = defaultdict(list)
        for name, medium in media:
            if first <= medium.step <= last and _identity(medium) not in self._handed_out:
                self._handed_out.add(_identity(medium))
                due[medium.step, medium.drawn_at].append((name, medium))

        for place in sorted(rows.keys() | due.keys()):
            row = rows.pop(place, None) or Row(*place, time.time())
            for name, medium in due[place]:  # Only one step's are in memory.
                content = self._read(medium)
                if content is not None:
                    row.media.setdefault(name, []).append(content)
            if row.scalars or row.media:
                yield row

    def _read(self, medium: Artifact) -> Picture | Bins | str | None:
        try:
            content = self._folder.read_artifact(medium)
            if medium.kind == HISTOGRAM:
                return decode_bins(content, medium.file)
        except (DamageError, OSError) as error:
            warnings.warn(f"{medium.name!r} is not forwarded: {error}", DamageWarning, stacklevel=1)
            return None
        if medium.kind == TEXT:
            return content.decode(errors="replace")
        try:
            decoded = Image.open(io.BytesIO(content), formats=("PNG", "JPEG"))
            decoded.load()
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
            warnings.warn(f"{medium.name!r} is not forwarded: Pillow cannot read it", stacklevel=1)
            return None
        return Picture(content, *decoded.size, medium.caption)


def _by_step(points: Points) -> Points:
    if points.at is None:
        return points
    return points.take(np.argsort(points.steps, kind="stable"))


def _named(branch: list[lineage.Segment], artifacts: list[Artifact]) -> list[_Named]:
    return [(name, one) for name, series in media_by_name(branch, artifacts).items() for one in series]


def _identity(medium: Artifact) -> tuple[int, str, int, str]:
    return medium.step, medium.name, medium.number, medium.digest


def _without(points: Points, held: Points) -> Points:
    """Compared bit by bit, so that the steps which an exact resume repeats are not sent twice, NaN or not."""
    if not len(held.steps):
        return points
    return points.take(~np.isin(_as_bytes(points), _as_bytes(held)))


def _as_bytes(points: Points) -> np.ndarray:
    return np.column_stack([points.drawn_at, points.values.view(np.int64)]).view("V16").ravel()
