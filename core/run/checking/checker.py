"""Taking fingerprints after each checkpoint, and holding a resume to the tail that it executes again.

The training thread only copies a sample of the state. All else happens on the thread that writes checkpoints.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from milepost.core.checkpoint.placement import Placement
from milepost.core.notices import EVERY_RANK, logger
from milepost.core.ranks.group import Ranks
from milepost.core.run.attempt_files import AttemptFiles
from milepost.core.run.checking.fingerprints import Fingerprint, Sample, generator_hashes, joined
from milepost.core.run.checking.tail import Row, Tail, append_fingerprint
from milepost.core.run.checking.verdicts import Findings, Tolerance, drifts_at, judge
from milepost.core.run.recording.comparison import compare_points
from milepost.core.run.recording.recorder import DiscardingRecorder, Recorder
from milepost.core.run.recording.values import Scalar
from milepost.core.run.saving.background import BackgroundWriter
from milepost.core.store import lineage
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import CLOSE, DIVERGED, UNCHECKED, JournalId
from milepost.core.store.volatile import is_volatile

SECOND_FINGERPRINT = 3  # One is taken a step after a checkpoint, and one at the first update from this many on.
EARLY_STEPS = 10  # A long tail is judged after so many steps, and again at its end.
_WORTH_WAITING = 10  # Seconds for which a verdict is held back, so that one line can speak of the whole tail.


class LoopView(Protocol):
    step: int
    in_step: bool

    @property
    def in_epochs(self) -> bool: ...

    def exchange_points(self, *, but_newest: bool = False) -> None: ...
    def wait(self) -> None: ...


class Checker(Protocol):
    """The step loop calls these on every rank alike."""

    next_step: float  # `after_step` and `before_step` have nothing to do before it.

    def begin(self, loop: LoopView, last: int) -> None:
        """The attempt's first step is next."""

    def after_save(self, step: int) -> None: ...

    def before_step(self, loop: LoopView) -> None:
        """Another step is about to begin, so all that belongs to `loop.step` has been logged."""

    def after_step(self, loop: LoopView, *, is_whole: bool) -> bool:
        """Returns whether it wants a save. A step is not whole if its gradients still wait for their update."""

    def after_epoch(self) -> None: ...

    def after_loop(self, loop: LoopView) -> None:
        """The code after the script's outermost loop is next."""

    def look_ahead(self) -> Recorder | None:
        """The steps from here on are for their fingerprints alone. Returns what takes their points, if that helps."""

    def suspect(self, cause: str) -> None: ...

    def compare_now(self, loop: LoopView) -> str:
        """In words, on the first rank: how the steps so far compare with the record."""

    def wait(self) -> None:
        """Return once all that a resume would compare is stored."""

    def close(self, patience: float | None) -> None:
        """Give the verdict, if that is still open. It is not collective."""


class NoChecker:
    """For a launch that saves no checkpoint."""

    next_step = math.inf

    def begin(self, loop: LoopView, last: int) -> None: ...
    def after_save(self, step: int) -> None: ...
    def before_step(self, loop: LoopView) -> None: ...
    def after_epoch(self) -> None: ...
    def after_loop(self, loop: LoopView) -> None: ...
    def suspect(self, cause: str) -> None: ...
    def wait(self) -> None: ...
    def close(self, patience: float | None) -> None: ...

    def after_step(self, loop: LoopView, *, is_whole: bool) -> bool:
        return False

    def look_ahead(self) -> Recorder | None:
        return None

    def compare_now(self, loop: LoopView) -> str:
        return ""


@dataclass
class Standard:
    """What an attempt is held to. Only the first rank has it."""

    tail: Tail
    tolerance: Tolerance
    causes: list[str]
    ignores_idle_generators: bool = False  # Those of another launch, which differ without any effect.
    uncompared: Sequence[str] = ()  # Curves that the two attempts do not mean alike.
    sound_until: int | None = None  # If the guard has gone back from the tail: beyond this step it may be faulty.


class _Collector(DiscardingRecorder):
    def __init__(self) -> None:
        self.rows: list[Row] = []

    def record(
        self, step: int, names: Sequence[str], values: Sequence[Scalar], on_host: bool, when: float | None = None
    ) -> None:
        self.rows += [(step, name, float(value)) for name, value in zip(names, values, strict=True)]


class Verifier:
    """The checker of a recorded attempt that begins at step `base`. With `every_step`, each one is fingerprinted."""

    def __init__(
        self,
        objects: Mapping[Any, Any],
        placement: Placement,
        volatile: Sequence[str],
        ranks: Ranks,
        background: BackgroundWriter,
        files: AttemptFiles | None,
        base: int,
        standard: Standard | None,
        on_divergence: Callable[[int, str], None],
        *,
        every_step: bool = False,
    ) -> None:
        self._objects = objects
        self._placement = placement
        self._volatile = volatile
        self._ranks = ranks.in_background
        self._background = background
        self._files = files
        self._base = base
        self._standard = standard
        self._on_divergence = on_divergence
        self._every_step = every_step
        self.tail_end, self._wanted = ranks.once(self._plan)
        self._judged_at: list[int] = []  # Each is judged a step later, since points may follow the end of a step.
        if self.tail_end > base:
            early = min(max(base + EARLY_STEPS, *self._wanted[:2], 0), self.tail_end)
            self._judged_at = sorted({early, self.tail_end})
        self.next_step = math.inf
        self._saved = -math.inf  # The step of the checkpoint whose fingerprints are still to be taken.
        self._generators: dict[str, str] = {}
        self._collector: _Collector | None = None
        self._step = base
        self._began = 0.0
        self._is_after_loop = False
        self._last_job: Future[None] | None = None
        self._samples: list[Sample | None] = []  # Freeing their pinned memory calls CUDA, which only this thread may.
        # These belong to the background thread.
        self._repeated: dict[int, Fingerprint] = {}
        self._told = ""
        self._is_settled = False
        self._has_failed = False

    def _plan(self) -> tuple[int, list[int]]:
        if self._standard is None:
            return self._base, []
        steps = [step for step in self._standard.tail.fingerprints if step > self._base]
        return self._standard.tail.last, steps if self._every_step else steps[:4]

    # On the training thread.

    def begin(self, loop: LoopView, last: int) -> None:
        self._began = time.monotonic()
        if self._wanted or self._every_step:
            self._generators = generator_hashes(self._objects, self._placement)
            self._fingerprint(self._base, is_kept=self._every_step)
        if self._standard is not None and self.tail_end == self._base:
            self._tell(UNCHECKED, f"nothing was recorded after step {self._base}")
            self._is_settled = True
        self._schedule()

    def after_save(self, step: int) -> None:
        if not self._every_step:
            self._saved = step
            self._generators = generator_hashes(self._objects, self._placement)
        self._schedule()

    def before_step(self, loop: LoopView) -> None:
        if self._is_after_loop:
            self._is_after_loop = False
            self._schedule()
            if self._files is not None:  # Or a replay would take the code between two loops for that after the last.
                self._files.update(invocation={**self._files.record.invocation, "several_loops": True})

    def after_step(self, loop: LoopView, *, is_whole: bool) -> bool:
        step = self._step = loop.step
        if step < self.next_step:
            return False
        since_save = step - self._saved
        is_last_of_save = is_whole and (since_save >= SECOND_FINGERPRINT or self._collector is not None)
        is_kept = self._every_step or since_save == 1 or (is_last_of_save and since_save < math.inf)
        if is_last_of_save:
            self._saved = -math.inf
        if self._collector is not None:
            loop.exchange_points()
        if is_kept or step in self._wanted:
            self._fingerprint(step, is_kept=is_kept)
        if self._judged_at and step > self._judged_at[0]:
            self._judged_at = [one for one in self._judged_at if one >= step]
            loop.exchange_points(but_newest=True)
            self._submit(partial(self._judge, step - 1, is_final=not self._judged_at))
        self._schedule()
        return False

    def after_epoch(self) -> None:
        return None

    def after_loop(self, loop: LoopView) -> None:
        self._step = max(self._step, loop.step)
        self._is_after_loop = True
        self._schedule()

    def look_ahead(self) -> Recorder | None:
        self._collector = _Collector()
        return self._collector

    def suspect(self, cause: str) -> None:
        if self._standard is not None:
            self._standard.causes.append(cause)

    def compare_now(self, loop: LoopView) -> str:
        loop.exchange_points()
        self._submit(partial(self._judge, loop.step, is_final=loop.step >= self.tail_end))
        self.wait()
        return "" if self._files is None else self._files.record.evidence

    def wait(self) -> None:
        if self._last_job is not None:
            self._last_job.result()
        if self._files is not None:
            self._files.flush()

    def close(self, patience: float | None) -> None:
        if self._began:
            self._submit(partial(self._judge, lineage.OPEN_END, is_final=True))
        if self._last_job is not None:
            wait([self._last_job], patience)

    def _schedule(self) -> None:
        steps: list[float] = [step for step in self._wanted if step > self._step]
        steps += [step + 1 for step in self._judged_at]
        if self._every_step or self._saved > -math.inf:
            steps.append(self._step + 1)
        if self._is_after_loop:
            steps.append(self._step)
        self.next_step = min(steps, default=math.inf)

    def _fingerprint(self, step: int, *, is_kept: bool) -> None:
        sample = None
        try:
            sample = Sample(self._objects, self._placement, self._volatile, self._generators)
        except Exception as error:
            self._complain(error)
        rows: list[Row] = []
        if self._collector is not None and is_kept:
            rows = self._collector.rows
            self._collector.rows = []
        if self._last_job is None or self._last_job.done():
            self._samples.clear()
        self._samples.append(sample)
        self._submit(partial(self._store, step, sample, rows, is_kept))

    def _submit(self, job: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                job()
            except Exception as error:  # Watching must not fail the training.
                self._complain(error)

        self._last_job = self._background.submit(guarded)

    def _complain(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            logger.warning(f"resumes are checked less closely, since that has failed: {error!r}", extra=EVERY_RANK)

    # On the background thread.

    def _store(self, step: int, sample: Sample | None, rows: Sequence[Row], is_kept: bool) -> None:
        own = self._ranks.each(lambda: None if sample is None else sample.finish())
        by_rank = [one for one in self._ranks.gather(own) if one is not None]
        if self._files is None or len(by_rank) < self._ranks.size:
            return
        fingerprint = joined(by_rank)
        if step <= self.tail_end:
            self._repeated[step] = fingerprint
        if is_kept and self._files.exist:
            append_fingerprint(self._files, step, fingerprint, rows)

    def _judge(self, last: int, *, is_final: bool) -> None:
        standard = self._standard
        if standard is None or self._is_settled:
            return
        findings = self._compare(standard, min(last, self.tail_end))
        verdict, evidence = judge(findings, standard.tolerance, standard.causes)
        parting = findings.first_difference
        if verdict == DIVERGED and parting is not None and self._is_fault_of_tail(standard, parting):
            findings = self._compare(standard, parting - 1)
            verdict, evidence = judge(findings, standard.tolerance, standard.causes)
            parts = f"step {parting} differs from the try that met an incident"
            evidence = parts if verdict == UNCHECKED else f"{evidence}; {parts}"
            if verdict == UNCHECKED:  # As after each decision of the guard's, which has said all that there is to say.
                self._told = verdict
            is_final = True
        self._is_settled = is_final or verdict == DIVERGED
        pace = (time.monotonic() - self._began) / max(findings.last - self._base, 1)
        is_rest_long = pace * (self.tail_end - findings.last) > _WORTH_WAITING
        self._tell(verdict, evidence, aloud=self._is_settled or (is_rest_long and verdict != UNCHECKED))

    def _is_fault_of_tail(self, standard: Standard, step: int) -> bool:
        """What a resume lacks shows in its first steps. A fault, though, may take long to show in the guarded curve."""
        return standard.sound_until is not None and step > min(standard.sound_until, self._base + SECOND_FINGERPRINT)

    def _compare(self, standard: Standard, last: int) -> Findings:
        assert self._files is not None
        self._files.flush()
        folder = RunFolder(self._files.folder.path, warn=False)
        journal = folder.reader(JournalId(self._files.number))
        findings = Findings(self._base + 1, self._base + 1)
        # What follows a checkpoint within its step is executed again too. At step 0 that is all of the set-up.
        first = max(self._base, 1)
        for name in journal.names:
            if is_volatile(name, self._volatile) or name in standard.uncompared:
                continue
            recorded = standard.tail.curve(name)
            repeated = lineage.cut(journal.points(name), first, last)
            steps = repeated.steps
            nth = np.arange(len(steps)) - np.searchsorted(steps, steps)
            at_base = steps == self._base
            nth[at_base] += np.count_nonzero(recorded.steps == self._base) - np.count_nonzero(at_base)
            matched, mismatch = compare_points(name, recorded, steps, nth, repeated.values)
            findings.points += len(matched)
            findings.last = int(matched.max(initial=findings.last))
            if mismatch is not None:
                findings.mismatches.append(mismatch)

        base = self._repeated.get(self._base)
        for step, fingerprint in self._repeated.items():
            # At the base, only another launch has anything to tell.
            is_telling = step > self._base or standard.ignores_idle_generators
            if step <= last and step in standard.tail.fingerprints and is_telling:
                findings.fingerprinted.append(step)
                findings.last = max(findings.last, step)
                findings.drifts += drifts_at(
                    step, standard.tail.fingerprints[step], fingerprint, base, standard.tolerance
                )
        has_effect = findings.mismatches or not all(drift.is_generator for drift in findings.drifts)
        if standard.ignores_idle_generators and not has_effect:
            findings.drifts = []
        return findings

    def _tell(self, verdict: str, evidence: str, *, aloud: bool = True) -> None:
        assert self._files is not None
        self._files.set_verdict(verdict, evidence)
        if not aloud or verdict == self._told:
            return
        self._told = verdict
        resume = f"the resume of run {self._files.folder.name!r}"
        if verdict == DIVERGED:
            logger.warning(f"{resume} has diverged, and training goes on: {evidence}")
            self._on_divergence(self._base, evidence)
        elif verdict == CLOSE:
            logger.warning(f"{resume} is close, but not exact: {evidence}")
        else:
            logger.info(f"{resume} is {verdict}: {evidence}")
