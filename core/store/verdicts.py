"""What the verdicts of a run's attempts say to a reader. Pure functions of its records."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from milepost.core.store.records import CLOSE, DIVERGED, UNCHECKED, VERIFIED, AttemptRecord, Position

BEST_TO_WORST = (VERIFIED, UNCHECKED, CLOSE, DIVERGED)


class Link(msgspec.Struct, frozen=True):
    """The few fields of an attempt's record from which a run's verdict follows."""

    number: int
    base: Position | None
    verdict: Literal["verified", "close", "diverged", "unchecked"]
    inherited_from: str | None
    follows_decision: bool


def run_verdict(attempts: Sequence[AttemptRecord | Link]) -> str | None:
    """The worst verdict among the resumes on the branch of the last of `attempts`. None if it never resumed."""
    by_number = {attempt.number: attempt for attempt in attempts}
    resumes = resume_verdicts(attempts)
    found = []
    attempt = attempts[-1]
    while attempt.base is not None:
        if attempt.number in resumes:
            found.append(resumes[attempt.number])
        if attempt.base.attempt not in by_number:
            found.append(UNCHECKED)  # A record is lost, so nothing vouches for the steps before.
            break
        attempt = by_number[attempt.base.attempt]
    return max(found, key=BEST_TO_WORST.index, default=None)


def resume_verdicts(attempts: Sequence[AttemptRecord | Link]) -> dict[int, str]:
    """By attempt number, for those that resumed.

    A run's first attempt did not. A fork's first own and one that follows a guard's decision are meant to differ.
    """
    makers = {attempt.number: attempt.inherited_from for attempt in attempts}
    verdicts: dict[int, str] = {}
    for attempt in attempts:
        if attempt.base is None:
            continue
        leaves_parent = makers.get(attempt.base.attempt, attempt.inherited_from) != attempt.inherited_from
        # A fork that is launched again before its first save has its parent's base too, but may have compared.
        if not (leaves_parent or attempt.follows_decision) or attempt.verdict != UNCHECKED:
            verdicts[attempt.number] = attempt.verdict
    return verdicts


def is_exact(attempt: AttemptRecord) -> bool | None:
    """None where nothing speaks against it, and nothing has shown it either."""
    if attempt.inexact:
        return False
    if attempt.verdict == VERIFIED:
        return True
    return None


def grounds(evidence: str, inexact: Sequence[str]) -> str:
    """An attempt's evidence and its reasons in words, each said once. Empty if it has neither."""
    if not inexact:
        return evidence
    if not evidence:
        return f"not exact: {'; '.join(inexact)}"
    # The reason for a difference quotes the evidence, which may in turn name other reasons as likely causes.
    others = [reason for reason in inexact if evidence not in reason and reason not in evidence]
    if not others:
        return evidence
    return f"{evidence.removesuffix('.')}. Not exact: {'; '.join(others)}"
