"""Every cause of an alert, and what becomes of one: it is logged, sent, and kept in the attempt's record."""

import dataclasses
import logging
import math
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from milepost.core.errors import MilepostError
from milepost.core.notices import EVERY_RANK, logger
from milepost.core.ranks.group import Ranks
from milepost.core.ranks.mailbox import Mailbox
from milepost.core.run.alerting.ledger import Ledger
from milepost.core.run.alerting.non_finite import NonFinite, NonFiniteWatch
from milepost.core.run.attempt_files import AttemptFiles
from milepost.core.run.capture import clean
from milepost.core.run.mirroring import Notifier
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import DEAD, Alert, AttemptRecord, Incident

MAX_TEXT = 2000
MAX_TITLE = 200
MAX_IN_FLOOD = 500  # Half of what a record keeps, so that a flood pushes no earlier alert out of it.
_MAX_NAMED = 5
_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}


class Alerts:
    """Those of one launch, from any thread. The other ranks post theirs to the first, which speaks for the job.

    It exists from the claim on, since a job may fail before it has an attempt. No method raises.
    """

    def __init__(self, name: str, ranks: Ranks, key: str, notifier: Notifier) -> None:
        self._name = name
        self._rank = ranks.rank
        self._notifier = notifier
        self._files: AttemptFiles | None = None
        self._ledger = Ledger()
        self._deciding = threading.RLock()  # A signal handler may raise an alert.
        self._has_failed = False
        self._has_flooded = False
        self._mailbox = ranks.mailbox(f"{key}/alerts", lambda letter: self._raise(*letter))

    def keep_in(self, files: AttemptFiles, attempts: Sequence[AttemptRecord], guarded: str | None) -> None:
        """On the first rank, once there is an attempt. `attempts` are those before it.

        The `guarded` curve gets no alert when it is not finite, since the guard reports that.
        """
        own = [attempt for attempt in attempts if attempt.inherited_from is None]
        reported: set[str] = set()
        for attempt in [*own, files.record]:
            if attempt.rewind is not None:
                reported.clear()
            last = math.inf if attempt.goes_back_to is None else attempt.goes_back_to
            reported.update(curve for alert in attempt.alerts if alert.step <= last for curve in alert.curves)
        if guarded is not None:
            reported.add(guarded)
        self._files = files
        self._ledger = Ledger(alert for attempt in own for alert in attempt.alerts)
        files.journal.watch = NonFiniteWatch(reported, self._not_finite)

    # The causes.

    def from_script(self, step: int, text: object, title: object, level: object, *, is_set_up: bool) -> None:
        alert = _alert("script", step, text, _level_named(level), title)
        self._raise(alert, self._rank, is_set_up)

    def diverged(self, step: int, evidence: str) -> None:
        self._raise(_alert("divergence", step, f"the resume has diverged, and training goes on: {evidence}"))

    def incident(self, incident: Incident) -> None:
        """Every rank calls this."""
        if not self._rank:
            self._raise(_alert("incident", incident.step, incident, title=f"{incident.kind} incident"))

    def _not_finite(self, found: list[NonFinite]) -> None:
        first, *others = found
        text = f"{first.curve} is {first.value}"
        if others:
            text += f". Also not finite: {', '.join(one.curve for one in others[:_MAX_NAMED])}"
        if len(others) > _MAX_NAMED:
            text += f" and {len(others) - _MAX_NAMED} more"
        alert = _alert("non-finite", first.step, text)
        self._raise(dataclasses.replace(alert, curves=[one.curve for one in found]))

    def failed(self, step: int, error: BaseException, folder: Path | None = None) -> None:
        """`folder` is that of a run whose attempt has begun."""
        self._mailbox.collect()  # If another rank has failed first, this error is only a consequence.
        cause = "".join(traceback.format_exception_only(error))
        where = f" on rank {self._rank}" if self._rank else ""
        alert = _alert("failure", step, f"the run has failed{where}: {cause}", "error")
        if self._raise(alert, self._rank) and self._rank == 1 and folder is not None and _was_killed(folder):
            self._notifier.send(self._name, alert)

    # Closing.

    def stop_listening(self) -> None:
        self._mailbox.close()

    def stop_keeping(self) -> None:
        """The run's lock goes next. Later alerts are only logged and sent."""
        self._files = None

    def close(self) -> None:
        self._mailbox.close()
        self._notifier.close()

    def disown(self) -> None:
        """In a forked child, which may send but must not write."""
        self._deciding = threading.RLock()
        self._files = None
        self._mailbox = Mailbox(None, "", None)
        self._rank = 0

    # What becomes of an alert.

    def _raise(self, alert: Alert, rank: int = 0, is_set_up: bool = False) -> bool:
        with self._deciding:
            if not self._is_news(alert, rank, is_set_up):
                return False
        if self._rank:
            self._mailbox.post((alert, rank, is_set_up))
            return True
        self._notifier.send(self._name, alert)  # First, since the failure to tell of may be that of the disk.
        if alert.kind not in ("failure", "divergence") or rank:  # Those two have been said already.
            level = _LEVELS[alert.level]
            logger.log(level, f"alert of run {self._name!r} at step {alert.step}: {alert}", extra=EVERY_RANK)
        files = self._files
        if files is not None:
            with suppress(OSError, MilepostError):  # The journal reports a folder that cannot be written.
                files.add_alert(alert)
                if alert.kind == "script":  # A failure alone must not take a finished run's status from it.
                    files.create()
        return True

    def _is_news(self, alert: Alert, rank: int, is_set_up: bool) -> bool:
        # These two are about a launch and not about a step, so they are news even if the last launch had the same.
        if alert.kind == "failure":
            is_first = not self._has_failed
            self._has_failed = True
            return is_first
        if alert.kind == "divergence":
            return True
        if self._ledger.is_flood(alert):
            self._keep_unsent(alert, rank, is_set_up)
            return False
        is_new = self._ledger.enter(alert, rank, is_set_up=is_set_up)
        if is_new:
            self._ledger.count_as_sent(alert)
        return is_new

    def _keep_unsent(self, alert: Alert, rank: int, is_set_up: bool) -> None:
        if not self._has_flooded:
            self._has_flooded = True
            logger.warning(f"run {self._name!r} raises too many alerts, so some are not sent, such as: {alert}")
        files = self._files
        if files is None or len(files.record.alerts) >= MAX_IN_FLOOD:
            return
        if self._ledger.enter(alert, rank, is_set_up=is_set_up):
            files.add_alert_later(alert)


def _alert(kind: str, step: int, text: object, level: str = "warning", title: object = None) -> Alert:
    shown_title = "" if title is None else " ".join(_plain(title, MAX_TITLE).split())
    return Alert(step, _plain(text, MAX_TEXT), shown_title, level, kind, time.time())


def _plain(text: object, limit: int) -> str:
    # Secrets go first, since one that is cut off would not be recognised.
    whole = clean(str(text)).strip().encode(errors="backslashreplace").decode()
    if len(whole) <= limit:
        return whole
    return f"{whole[: limit - 1]}…"


def _level_named(level: object) -> str:
    """A line that raises an alert may first run after days, so a wrong level must not end the run."""
    name = str(getattr(level, "name", level)).lower()  # W&B has an enum, with WARN.
    if name == "warn":
        return "warning"
    if name not in _LEVELS:
        logger.warning(f"an alert's level is one of {', '.join(_LEVELS)}, so {level!r:.40} counts as warning")
        return "warning"
    return name


def _was_killed(folder: Path) -> bool:
    """Whether the first rank is gone without having told of a failure."""
    try:
        attempt, _ = RunFolder(folder).newest_attempt()
    except (OSError, MilepostError):
        return False
    return attempt.status == DEAD and all(alert.kind != "failure" for alert in attempt.alerts)
