"""From the differences between re-executed steps and their record, to a verdict. Pure functions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from milepost.core.errors import counted
from milepost.core.run.checking.fingerprints import Fingerprint, Print
from milepost.core.run.recording.comparison import Mismatch
from milepost.core.store.records import CLOSE, DIVERGED, UNCHECKED, VERIFIED

_ULPS = 2e-6  # Some roundings of a float32, as a share of the value.
_WATCHED = 3  # So many fingerprints after a rounding must stay close. Later on, training has amplified it.


class Tolerance(NamedTuple):
    point: float  # As a share of the point's value.
    state: float  # As a share of how far that part of the state has moved since the checkpoint.


SAME_ARITHMETIC = Tolerance(1e-4, 0.01)
OTHER_ARITHMETIC = Tolerance(0.01, 0.1)  # With other hardware, or kernels that are known not to be deterministic.


class Drift(NamedTuple):
    """A part of the state that differs."""

    step: int
    part: str
    is_rounding: bool
    is_generator: bool = False


@dataclass
class Findings:
    """What the steps `first` to `last` have shown."""

    first: int
    last: int
    points: int = 0
    fingerprinted: list[int] = field(default_factory=list)
    mismatches: list[Mismatch] = field(default_factory=list)  # The first of each curve.
    drifts: list[Drift] = field(default_factory=list)

    @property
    def first_difference(self) -> int | None:
        return min([one.step for one in self.mismatches] + [one.step for one in self.drifts], default=None)


def drifts_at(
    step: int, recorded: Fingerprint, repeated: Fingerprint, base: Fingerprint | None, tolerance: Tolerance
) -> Iterator[Drift]:
    """`base` is the state as it was restored."""
    for part, kinds in recorded.parts.items():
        rounded = {}
        for kind, old in kinds.items():
            new = repeated.parts.get(part, {}).get(kind)
            if new is not None and (new.exact, new.bits) != (old.exact, old.bits):
                began = None if base is None else base.parts.get(part, {}).get(kind)
                rounded[kind] = _is_rounding(old, new, began, tolerance)
        if rounded:
            named = [kind for kind, is_rounding in rounded.items() if not is_rounding] or list(rounded)
            words = part
            if any(named):
                words += f" ({', '.join(filter(None, named[:4]))})"
            yield Drift(step, words, all(rounded.values()))
    for name, state in recorded.generators.items():
        if name not in recorded.undrawn and repeated.generators.get(name, state) != state:
            yield Drift(step, name, is_rounding=False, is_generator=True)


def _is_rounding(old: Print, new: Print, began: Print | None, tolerance: Tolerance) -> bool:
    moved = 0 if began is None else math.dist(old.sketch, began.sketch)
    return old.exact == new.exact and math.dist(old.sketch, new.sketch) <= _ULPS * old.norm + tolerance.state * moved


def judge(findings: Findings, tolerance: Tolerance, causes: Sequence[str]) -> tuple[str, str]:
    """The verdict, and the evidence in words. `causes` are what is known to have changed or to be amiss."""
    first = findings.first_difference
    if first is None:
        if not findings.points and not findings.fingerprinted:
            return UNCHECKED, "no step was executed again that had left something to compare"
        steps = f"steps {findings.first} to {findings.last} match"
        if findings.first == findings.last:
            steps = f"step {findings.first} matches"
        amounts = {"point": findings.points, "fingerprint": len(findings.fingerprinted)}
        listed = " and ".join(counted(count, what) for what, count in amounts.items() if count)
        return VERIFIED, f"{steps} the record, in {listed}"

    where = _where(findings)
    if _only_rounds(findings, first, tolerance):
        cause = "; ".join(causes) or "kernels that are not deterministic"
        return CLOSE, f"{where}, by no more than rounding. Likely cause: {cause}"
    if not any("`state`" in cause for cause in causes):  # An omission that is known needs no guess beside it.
        causes = [*causes, _guess(findings, first)]
    return DIVERGED, f"{where}. Likely cause: {'; or '.join(causes)}"


def _only_rounds(findings: Findings, first: int, tolerance: Tolerance) -> bool:
    exact_before = [step for step in findings.fingerprinted if findings.first <= step < first]
    if tolerance is SAME_ARITHMETIC and len(exact_before) >= 2:
        return False  # Such kernels would have shown at once. This is a small effect of something that is missing.
    watched = [step for step in findings.fingerprinted if step >= first][:_WATCHED]
    if not all(drift.is_rounding for drift in findings.drifts if drift.step in watched):
        return False
    earliest = [one for one in findings.mismatches if one.step == first]
    return all(math.isclose(one.recorded, one.repeated, rel_tol=tolerance.point) for one in earliest)


def _where(findings: Findings) -> str:
    places: dict[int, list[str]] = {}
    if findings.mismatches:
        curve = min(findings.mismatches, key=lambda one: one.step)
        places[curve.step] = [f"the curve {curve.name!r} (it was {curve.recorded!r}, and is {curve.repeated!r})"]
    if findings.drifts:
        step = min(drift.step for drift in findings.drifts)
        parts = [drift.part for drift in findings.drifts if drift.step == step]
        places.setdefault(step, []).extend(parts[:4])
    return "; ".join(f"step {step} differs in {_listed(names)}" for step, names in sorted(places.items()))


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _guess(findings: Findings, first: int) -> str:
    """The likeliest cause of a divergence that begins at step `first`."""
    if any(drift.is_generator for drift in findings.drifts if drift.step == first):
        return (
            "the steps drew other random numbers, as when a DataLoader is read without `run.batches`, "
            "or a validation loader has persistent workers and no `generator`"
        )
    if not findings.drifts and findings.fingerprinted and first <= max(findings.fingerprinted):
        return (
            "the curve depends on a variable outside `state`, such as a running total, or it reads the clock and "
            "belongs in `volatile`"
        )
    if any(one.step == first == findings.first and "loss" in one.name.lower() for one in findings.mismatches):
        return (
            "the step's input is not in `state`: a batch that was fetched ahead, a loader's position, an environment "
            "or a generator"
        )
    if not findings.drifts:
        return "a variable or a scheduler is not in `state`, or the curve reads the clock and belongs in `volatile`"
    if findings.points:
        return "the update depends on something that is not in `state`: an optimizer, a scheduler or a counter"
    return "something that the steps use is not in `state`"
