"""How an attempt ends: its status, and the order in which it closes."""

import time
import traceback
from collections.abc import Callable
from typing import Any

from milepost.core.errors import UsageError
from milepost.core.notices import logger
from milepost.core.run.guard import GoingBack, GuardError
from milepost.core.run.launch import Launch
from milepost.core.run.parts import Holdings, Parts
from milepost.core.run.recording.pooling import PooledRecorder
from milepost.core.run.sampler import Sampler
from milepost.core.run.signals import Stopped, raise_stop_behind
from milepost.core.run.stepping.counted_steps import CountedSteps
from milepost.core.run.stepping.epoch_loop import EpochLoop
from milepost.core.run.stepping.finishing import finish
from milepost.core.run.stepping.loop_exit import LoopExit
from milepost.core.run.stepping.step_loop import StepLoop
from milepost.core.store.plain_data.plain import differences, to_plain
from milepost.core.store.plain_data.redaction import redact_text
from milepost.core.store.records import COMPLETED, FAILED, INTERRUPTED

VERDICT_SECONDS = 5


class GivenWay(KeyboardInterrupt):
    """It ends an attempt as interrupted, and is never raised."""


class Ending:
    """`pool` is the recorder of a run with several ranks. `shut` refuses all further calls of the script."""

    def __init__(
        self,
        holdings: Holdings,
        parts: Parts,
        loop: StepLoop,
        epochs: EpochLoop,
        counted: CountedSteps,
        pool: PooledRecorder | None,
        sampler: Sampler | None,
        result: Any,
        shut: Callable[[], None],
    ) -> None:
        self.result = result
        self._holdings = holdings
        self._parts = parts
        self._files = parts.files
        self._loop = loop
        self._epochs = epochs
        self._counted = counted
        self._pool = pool
        self._sampler = sampler
        self._shut = shut

    def close(self, error: BaseException | None) -> None:
        if self._loop.is_adrift and isinstance(error, Exception) and not isinstance(error, GuardError):
            error.add_note("The guard had ended this epoch early, to go back. Run the same command again, and it does")
        try:
            self._loop.stop_looking_ahead()  # Whatever has ended a step that ran ahead, the run was saved before it.
            raise_stop_behind(error)
        except Stopped as stop:
            if not isinstance(error, Stopped):
                self._close(stop)
                raise
        self._close(error)

    def close_for_next(self) -> None:
        """The guard goes back, so the launch keeps its lock, its mirrors and its signals."""
        self._holdings.signals.defer()
        if self._sampler is not None:
            self._sampler.close()
            self._sampler = None
        self._parts.checker.close(None)
        if self._files is not None:
            self._files.close()
        self._record_end(INTERRUPTED, GivenWay())
        self._files = None  # Whatever fails from here on leaves that record as it is.
        self._holdings.of_attempt.close()

    def _close(self, error: BaseException | None) -> None:
        signals = self._holdings.signals
        signals.defer()
        with self._holdings.resources:
            self._alert_of(error)  # At once: this rank may be killed while it waits for a save, or for the others.
            try:
                if self._sampler is not None:
                    self._sampler.close()
                status = self._settle(error)
            except BaseException as failure:
                if isinstance(failure, Stopped):
                    self._part_together()
                if error is None or isinstance(error, Stopped):
                    self._alert_of(failure)
                    self._record_end(self._status_after(failure), failure)
                    raise
                if failure is not error:
                    logger.warning(f"while closing the run: {failure}")
                status = self._status_after(error)
            else:
                if status != FAILED:
                    self._part_together()
            self._record_end(status, error)
        if error is None and signals.ours_to_raise:  # It came too late for the save, but must still end the script.
            raise Stopped(signals.ours_to_raise)

    def _alert_of(self, error: BaseException | None) -> None:
        if error is not None and is_failure(error, self._holdings.launch):
            self._holdings.alerts.failed(self._loop.step, error, self._holdings.launch.root / self._holdings.name)

    def _part_together(self) -> None:
        """The first rank may upload for long. A rank that went ahead would time out, or have torchrun end the job."""
        if self._loop.ends_together:
            self._holdings.parting.callback(self._holdings.ranks.leave_together)

    def _settle(self, error: BaseException | None) -> str:
        """Bring to disk what is sound, and return the status."""
        patience: float | None = VERDICT_SECONDS  # After a failure, another rank may never send its fingerprint.
        try:
            if error is None or self._exits_after_break(error):
                status = self._finish()
                patience = None
                return status
            if isinstance(error, Stopped) and error.at_once:
                patience = 0
            else:
                self._salvage()
            return self._status_after(error)
        finally:
            self._parts.checker.close(patience)
            self._holdings.alerts.stop_listening()
            self._shut()
            if self._files is not None:
                self._files.close()

    def _exits_after_break(self, error: BaseException) -> bool:
        """A `break` has its copy, and a script without a loop has no other end.

        Several ranks, though, cannot count on each other once one is exiting.
        """
        is_whole = self._loop.left_by is LoopExit.BREAK or self._counted.has_moved
        return _is_clean_exit(error) and is_whole and self._holdings.ranks.size == 1

    def _finish(self) -> str:
        if not finish(self._loop, self._epochs, self._holdings.ranks, self._holdings.signals):
            if self._loop.in_step:
                name = self._holdings.name
                logger.warning(f"an exception cut step {self._loop.step} of run {name!r} short, so it is not saved")
            return INTERRUPTED
        if self._parts.conclude is not None:
            self.result = self._parts.conclude(self._loop)
        return COMPLETED

    def _salvage(self) -> None:
        """The state may be half updated, so only copies that were taken before are written."""
        try:
            self._loop.wait_alone()
        finally:
            if self._pool is not None:
                self._pool.salvage()

    def _status_after(self, error: BaseException) -> str:
        if _is_clean_exit(error):
            return INTERRUPTED if self._loop.in_step else COMPLETED
        return FAILED if is_failure(error, self._holdings.launch) else INTERRUPTED

    def _record_end(self, status: str, error: BaseException | None) -> None:
        files = self._files
        if files is None:
            return
        result = _storable(self.result) if status == COMPLETED else files.record.result
        if not files.exist:
            if status != COMPLETED or not differences({"": self._parts.result}, {"": result}):
                return
            files.create()  # The run was finished, and all that this launch adds is another result.
            files.journal.close()
        trace = []
        if status == FAILED:
            trace = [redact_text(line) for line in _trace_of(error)]
        try:
            files.update_with_counts(
                status=status, stopped=time.time(), step=self._loop.step, result=result, fail_trace=trace
            )
        except OSError:
            if error is None:  # Otherwise the first failure says more.
                raise
        if status == INTERRUPTED and not isinstance(error, GivenWay):
            self._tell_how_to_resume(error)

    def _tell_how_to_resume(self, error: BaseException | None) -> None:
        command = self._holdings.resume_command
        if command is None:
            return
        cause = f" by {error.signal_name}" if isinstance(error, Stopped) else ""
        if self._holdings.signals.is_only_paused:
            cause = " by its sweep"
        step = self._parts.checkpoints.durable_step
        saved = "not saved yet" if step is None else f"saved at step {step}"
        logger.info(f"run {self._holdings.name!r} was stopped{cause}, and is {saved}. To resume it:\n  {command}")


def is_failure(error: BaseException, launch: Launch) -> bool:
    return not _is_clean_exit(error) and not isinstance(
        error, (Stopped, KeyboardInterrupt, GoingBack, *launch.interruptions)
    )


def _is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and not error.code


def _trace_of(error: BaseException | None) -> list[str]:
    if isinstance(error, GuardError) and error.__cause__ is None:  # Its frames are ours, and its words say all.
        return traceback.format_exception_only(error)
    return traceback.format_exception(error)


def _storable(result: Any) -> Any:
    try:
        return to_plain(result, "the result")
    except UsageError as error:
        logger.warning(f"{error}, so it is not stored")
        return None
