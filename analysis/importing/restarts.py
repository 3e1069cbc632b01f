"""Finding a run's restarts in its event files, and what each of them has abandoned.

TensorBoard has no attempts, and its tags need not share a scale of steps or a writer. So the tag with the most points
sets the pace, and only a writer that takes that tag over from one that has ended is a restart.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from milepost.analysis.importing.event_file import SCALAR, Column, Tag
from milepost.analysis.importing.layout import Part
from milepost.core.store.journal.blocks import Floats, Integers


class Entries(NamedTuple):
    """A tag's points or media, in the order of their sessions. `kept` is false for those that were abandoned."""

    sessions: Integers
    steps: Integers
    times: Floats
    values: Floats
    kept: np.ndarray


@dataclass(frozen=True)
class Session:
    """What a writer wrote up to its end or its next restart. `purge` is the first step that it declared void."""

    part: Part
    opened: float
    first_time: float
    last_time: float
    purge: int | None
    columns: dict[Tag, tuple[Integers, Floats, Floats]]  # Steps, times and values.


class History:
    """The sessions of a run, oldest first, each with the number of its attempt, and the entries of every tag."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.pace = _pace_of(parts)
        in_order = sorted(parts, key=lambda part: (part.file.opened, part.file.path))
        sessions = [session for part in in_order for session in _sessions(part, self.pace)]
        self.sessions = sorted(sessions, key=lambda session: session.opened)
        self.entries = _joined(self.sessions)
        self.attempt_of = np.ones(len(self.sessions), np.int64)
        self._last_times = np.array([session.last_time for session in self.sessions])
        self._file_of = np.unique([str(one.part.file.path) for one in self.sessions], return_inverse=True)[1]
        self._has_pace = np.array([self.pace in session.columns for session in self.sessions], bool)
        self._is_subfolder = np.array([bool(one.part.before or one.part.after) for one in self.sessions], bool)
        for number in range(1, len(self.sessions)):
            self._follow(number)

    def _follow(self, number: int) -> None:
        """Abandon what this session replaces, and settle its attempt."""
        session = self.sessions[number]
        # A script may give times of its own, and then only the file's opening shows that it came later.
        ended = self._last_times <= max(session.opened, session.first_time)
        ended |= self._file_of == self._file_of[number]
        ended[number:] = False
        is_restart = bool(self._has_pace[number] and (ended & self._has_pace).any())
        replaced = self._replaced(number, ended, is_restart)
        touched = np.zeros(len(self.sessions), bool)
        for tag, which in replaced.items():
            self.entries[tag].kept[which] = False
            touched[self.entries[tag].sessions[which]] = True
        if is_restart:
            touched |= ended & self._has_pace
        # Only an earlier attempt can have a tail. Other writers of the same restart join the attempt that it began.
        current = self.attempt_of[number - 1]
        self.attempt_of[number] = current + (self.attempt_of[touched] == current).any()

    def _replaced(self, number: int, ended: np.ndarray, is_restart: bool) -> dict[Tag, np.ndarray]:
        """By tag, which entries of the sessions that have `ended` this one takes the place of."""
        session = self.sessions[number]
        old = {tag: one.kept & ended[one.sessions] for tag, one in self.entries.items()}
        replaced = {}
        for tag, (steps, _, _) in session.columns.items():
            entries = self.entries[tag]
            is_stepless = not entries.steps.any() and (len(steps) > 1 or old[tag].sum() > 1)
            if not is_stepless:
                replaced[tag] = old[tag] & np.isin(entries.steps, steps)
        if is_restart:
            for tag, which in self._gone_back_on(number, old).items():
                replaced[tag] = replaced.get(tag, False) | which
        return replaced

    def _gone_back_on(self, number: int, old: dict[Tag, np.ndarray]) -> dict[Tag, np.ndarray]:
        """Which of the `old` entries lie beyond the step that a restart goes on from, though it may not get to them."""
        assert self.pace is not None
        session = self.sessions[number]
        pace = self.entries[self.pace]
        paced = pace.steps[old[self.pace]]
        first = int(session.columns[self.pace][0].min())
        if session.purge is not None:
            first = min(first, session.purge)
        elif first >= paced.max(initial=first):
            return {}
        void_since = pace.times[old[self.pace]][paced >= first].min(initial=math.inf)
        reach = _reach(paced, first)
        # Within a file, a step that goes back may also be a counter that starts anew with each epoch.
        is_sure = session.purge is not None or self._file_of[number] not in self._file_of[:number]
        same_script = self._has_pace | self._is_subfolder

        found = {}
        for tag, entries in self.entries.items():
            own = old[tag] & same_script[entries.sessions]
            steps = entries.steps[own]
            if not len(steps):
                continue
            void = np.zeros(len(own), bool)
            if tag == self.pace or (is_sure and steps.max() <= reach):
                void |= entries.steps >= first
            # A tag on a larger scale tells by itself that it went back, unless each launch logs it from the start.
            again = session.columns[tag][0].min() if tag in session.columns else math.inf
            if steps.min() < again <= steps.max():
                void |= entries.steps >= again
                if steps.max() > reach and entries.times[own].min() < void_since:
                    void |= entries.times > void_since  # Counts of tokens, say, need not repeat exactly.
            found[tag] = own & void
        return found


def _reach(paced: Integers, first: int) -> int:
    """How far the steps of a tag may have got, if it is on the scale of the pace: up to that tag's next point."""
    last = np.unique(paced)[-2:].tolist() or [first]
    return 2 * last[-1] - last[0]


def _pace_of(parts: Sequence[Part]) -> Tag | None:
    """Frameworks add `epoch` to whatever they log, also to a test after training, which is no restart."""
    counts: Counter[Tag] = Counter()
    for part in parts:
        for (name, kind), column in part.file.columns.items():
            counts[Tag(part.name_of(name), kind)] += len(np.unique(column.steps))
    return max(counts, key=lambda tag: (tag.kind == SCALAR, not tag.name.endswith("epoch"), counts[tag]), default=None)


def _sessions(part: Part, pace: Tag | None) -> list[Session]:
    columns = {Tag(part.name_of(name), kind): column for (name, kind), column in part.file.columns.items()}
    starts = sorted({0, *part.file.purges, *_steps_back(columns, pace, list(part.file.purges))})
    pieces: dict[int, dict[Tag, tuple[Integers, Floats, Floats]]] = defaultdict(dict)
    for tag, column in columns.items():
        places, steps, times, values = map(np.asarray, column)
        bounds = [*np.searchsorted(places, starts), len(places)]
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            own = slice(bounds[number], bounds[number + 1])
            pieces[number][tag] = _without_echoes(steps[own], times[own], values[own])
    sessions: list[Session] = []
    for number, own_columns in sorted(pieces.items()):
        times = np.concatenate([column[1] for column in own_columns.values()])
        opened = part.file.opened
        if sessions:
            opened = max(sessions[-1].opened, times.min())
        purge = part.file.purges.get(starts[number])
        sessions.append(Session(part, opened, times.min(), times.max(), purge, own_columns))
    return sessions


def _steps_back(columns: dict[Tag, Column], pace: Tag | None, purges: Sequence[int]) -> list[int]:
    """The places in a file where the pace goes back to a step that it has had. Any other is only out of order."""
    if pace not in columns:
        return []
    places = np.asarray(columns[pace].places)
    steps = np.asarray(columns[pace].steps)
    is_repeat = np.ones(len(steps), bool)
    is_repeat[np.unique(steps, return_index=True)[1]] = False
    # Other tags may be logged before the pace in a step, and then go back first.
    falls = [np.asarray(one.places)[1:][np.diff(one.steps) < 0] for one in columns.values()]
    marks = np.sort(np.concatenate(falls))
    found = []
    for index in np.flatnonzero((np.diff(steps) < 0) & is_repeat[1:]):
        if not any(places[index] < purge <= places[index + 1] for purge in purges):
            found.append(int(marks[np.searchsorted(marks, places[index], "right")]))
    return found


def _without_echoes(steps: Integers, times: Floats, values: Floats) -> tuple[Integers, Floats, Floats]:
    """Without a point that repeats the one before, as `epoch` does. A tag that was given no steps keeps them all."""
    is_new = np.ones(len(steps), bool)
    if steps.any():
        is_new[1:] = (steps[1:] != steps[:-1]) | (values[1:] != values[:-1])
    return steps[is_new], times[is_new], values[is_new]


def _joined(sessions: Sequence[Session]) -> dict[Tag, Entries]:
    pieces = defaultdict(list)
    for number, session in enumerate(sessions):
        for tag, (steps, times, values) in session.columns.items():
            pieces[tag].append((np.full(len(steps), number), steps, times, values, np.ones(len(steps), bool)))
    return {tag: Entries(*map(np.concatenate, zip(*own, strict=True))) for tag, own in pieces.items()}
