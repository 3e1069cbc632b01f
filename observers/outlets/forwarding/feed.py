"""A run's branch as an outlet needs it: its points and images in the order of their steps, first the past ones."""

import io
import re
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
from PIL import Image

from milepost.core.errors import DamageError, DamageWarning
from milepost.core.store import lineage
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal.blocks import Points, concatenate
from milepost.core.store.journal.journal_reader import JournalFollower
from milepost.core.store.records import Artifact, Position

_STEPS_AT_ONCE = 4096  # As Python objects, points take many times the memory of their arrays.


class Picture(NamedTuple):
    series: str
    content: bytes
    width: int
    height: int


@dataclass(frozen=True)
class Row:
    """What a step logged. `at` is where that is drawn, which differs only with Sacred's `log_scalar`."""

    step: int
    at: int
    time: float
    scalars: dict[str, float] = field(default_factory=dict)
    pictures: list[Picture] = field(default_factory=list)


class Feed:
    """The branch of attempt `number`, less what an outlet has that `holds` the branch of some attempt up to a step.

    `history` gives the steps up to `past`, and each call of `news` what has been logged at later ones.
    Whatever is damaged is left out with a `DamageWarning`.
    """

    def __init__(self, folder: RunFolder, number: int, past: int, holds: Position | None) -> None:
        self._folder = folder
        self._past = Position(number, past)
        self._reached = past
        self._follower = JournalFollower(folder.attempt_path(number))
        self._branch = folder.branch(Position(number, lineage.OPEN_END))
        self._held_points: dict[str, Points] = {}
        self._handed_out: set[tuple[int, str, str]] = set()
        if holds is not None:
            self._note_held(holds)

    def history(self) -> Iterator[Row]:
        curves = {name: self._curve(name, self._past) for name in self._folder.metric_names()}
        images = self._images(self._branch)
        for first in range(0, self._past.step + 1, _STEPS_AT_ONCE):
            yield from self._rows(curves, images, first, min(first + _STEPS_AT_ONCE - 1, self._past.step))
        for name, points in self._held_points.items():  # A copy, as a mask makes it, lets the rest go.
            self._held_points[name] = points.take(points.steps > self._past.step)

    def news(self, *, ended: bool) -> Iterator[Row]:
        # An image is stored at once and a point a moment later, so images wait for the points of their step.
        first = self._past.step + 1
        for batch in self._follower.poll():
            self._reached = max(self._reached, *(int(points.steps[-1]) for points in batch.values()))
            yield from self._rows(batch, self._images(self._branch), first, self._reached)
        yield from self._rows({}, self._images(self._branch), first, lineage.OPEN_END if ended else self._reached)

    def _note_held(self, holds: Position) -> None:
        number = holds.attempt
        if number not in {attempt.number for attempt in self._folder.attempts()}:
            number = self._past.attempt  # Unnamed, or lost with its machine. Most likely it went this one's way.
        end = Position(number, lineage.OPEN_END)  # It may have got less far than its own start, while it caught up.
        for name in self._folder.metric_names():
            self._held_points[name] = lineage.cut(self._curve(name, end), 0, holds.step)
        images = self._images(self._folder.branch(end))
        self._handed_out = {_identity(image) for image in images if image.step <= holds.step}

    def _curve(self, name: str, end: Position) -> Points:
        points = self._folder.curve(name, end)
        if points.at is None:
            return points
        return points.take(np.argsort(points.steps, kind="stable"))

    def _images(self, branch: list[lineage.Segment]) -> list[Artifact]:
        """Unlike the run's `artifacts`, these include each step's version of a name that is used again."""
        try:
            artifacts = self._folder.all_artifacts()
        except DamageError as error:
            warnings.warn(f"no image is forwarded: {error}", DamageWarning, stacklevel=1)
            return []
        images = {}
        for artifact in artifacts:
            is_image = artifact.kind == "artifact" and artifact.content_type in ("image/png", "image/jpeg")
            if is_image and lineage.on_branch(branch, artifact.attempt, artifact.step):
                images[artifact.step, artifact.name] = artifact
        return list(images.values())

    def _rows(self, curves: Mapping[str, Points], images: list[Artifact], first: int, last: int) -> Iterator[Row]:
        """Those of the steps `first` to `last`."""
        rows: dict[tuple[int, int], Row] = {}
        for name, curve in curves.items():
            held = lineage.cut(self._held_points.get(name, concatenate([])), first, last)
            points = _without(lineage.cut(curve, first, last), held)
            columns = (points.steps, points.drawn_at, points.times, points.values)
            for step, at, when, value in zip(*(column.tolist() for column in columns), strict=True):
                if (step, at) not in rows:
                    rows[step, at] = Row(step, at, when)
                rows[step, at].scalars[name] = value

        due = defaultdict(list)
        for image in images:
            if first <= image.step <= last and _identity(image) not in self._handed_out:
                self._handed_out.add(_identity(image))
                due[image.step, image.step].append(image)

        for place in sorted(rows.keys() | due.keys()):
            row = rows.pop(place, None) or Row(*place, time.time())
            row.pictures.extend(filter(None, map(self._read_picture, due[place])))  # Only one step's are in memory.
            if row.scalars or row.pictures:
                yield row

    def _read_picture(self, image: Artifact) -> Picture | None:
        try:
            content = self._folder.read_artifact(image)
        except (DamageError, OSError) as error:
            warnings.warn(f"{image.name!r} is not forwarded: {error}", DamageWarning, stacklevel=1)
            return None
        try:
            decoded = Image.open(io.BytesIO(content))
            decoded.load()
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
            warnings.warn(f"{image.name!r} is not forwarded: Pillow cannot read it", stacklevel=1)
            return None
        series = re.sub(r"[_-]?\d+$", "", PurePosixPath(image.name).stem) or "images"
        return Picture(series, content, *decoded.size)


def _identity(image: Artifact) -> tuple[int, str, str]:
    return image.step, image.name, image.digest


def _without(points: Points, held: Points) -> Points:
    """Compared bit by bit, so that the steps which an exact resume repeats are not sent twice, NaN or not."""
    if not len(held.steps):
        return points
    return points.take(~np.isin(_as_bytes(points), _as_bytes(held)))


def _as_bytes(points: Points) -> np.ndarray:
    return np.column_stack([points.drawn_at, points.values.view(np.int64)]).view("V16").ravel()
