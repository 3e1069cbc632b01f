"""Which steps are saved, and when each copy is written: the same on every rank."""

import time
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from milepost.core.errors import UsageError
from milepost.core.notices import logger
from milepost.core.ranks.group import Ranks, reminding
from milepost.core.run.checking.checker import Checker
from milepost.core.run.recording.pooling import PooledRecorder
from milepost.core.run.saving.checkpoints import Checkpoints
from milepost.core.run.stepping.bookmark import Bookmark
from milepost.core.run.stepping.updates import Updates

Errand = Literal["step", "write", "leave"]


class Agreed(NamedTuple):
    stop: int  # A signal's number, or 0.
    is_overdue: bool  # Whether the clock asks for a save.
    awaits_update: bool  # Whether this step is no place for a save by count, time or signal.
    furthest: int  # The highest step that a rank has given.
    is_suspicious: bool  # Whether a rank's guard has a bad value.
    sound_step: int  # The lowest that a rank's guard has given.


class Saver:
    """Serves the step loop, which passes the step in. `pool` is the recorder of a run with several ranks.

    `of_guard` gives what a checkpoint's place holds for the guard. `wake` is called when a write has ended.
    """

    def __init__(
        self,
        name: str,
        checkpoints: Checkpoints,
        bookmark: Bookmark,
        checker: Checker,
        updates: Updates,
        ranks: Ranks,
        pool: PooledRecorder | None,
        of_guard: Callable[[], dict[str, Any]],
        wake: Callable[[], None],
    ) -> None:
        self.is_owed = checkpoints.saved_step is None  # A save at the next boundary, whatever the policy says.
        self.is_spare = False  # Whether that save counts as an autosave, unless the policy asks for it too.
        self.is_due = False  # A save by the policy, which may be waiting for an update.
        self.has_nothing_to_save = False  # A run with neither a state nor a loop goes on from its last point.
        self._name = name
        self._checkpoints = checkpoints
        self._policy = checkpoints.policy
        self._bookmark = bookmark
        self._checker = checker
        self._updates = updates
        self._ranks = ranks
        self._pool = pool
        self._of_guard = of_guard
        self._wake = wake
        self._copied_at_break = False  # Such a copy is written only if the run ends with that `break`.
        self._failure_at_break: Exception | None = None
        self._covers_until: float | None = None  # After a `break`, later points are no part of the step.

    @property
    def is_idle(self) -> bool:
        """Whether only a signal, the clock, `wake` or the policy's next step can give it anything to do."""
        is_busy = self.is_owed or self.is_due or self._checkpoints.is_holding
        return self._pool is None and not is_busy

    def has(self, step: int) -> bool:
        return self._checkpoints.saved_step == step

    def vouches_for(self, step: int) -> bool:
        """Whether the step has been saved on purpose, and so is whole."""
        return self.has(step) and not self._copied_at_break

    # Between two steps.

    def watch_updates(self, step: int) -> None:
        """Name what has taken part in the step, and would be missing from its checkpoint."""
        self._updates.end_step(step)
        for cause in self._updates.new_omissions(step):
            self._checker.suspect(cause)
            logger.warning(f"{cause}, so a resume would start it afresh. Add it to `state`")

    def agree(
        self,
        errand: Errand,
        step: int,
        received: int = 0,
        awaits_update: bool = False,
        *,
        anew: bool = False,
        is_suspicious: bool = False,
        sound_step: int = 0,
    ) -> Agreed:
        """Whatever a loop can do on some ranks only starts with this call, since gloo hangs on calls that differ.

        Among several ranks, it takes the copy that any of them owes, holds or wants `anew`.
        """
        checkpoints = self._checkpoints
        is_overdue = self._policy.is_overdue(checkpoints.is_writing)
        if self._pool is None:
            return Agreed(received, is_overdue, awaits_update, step, is_suspicious, sound_step)
        anew |= self.is_owed and errand == "step"
        keeps_copy = checkpoints.is_holding and not anew
        wants_save = anew or (keeps_copy and not self._copied_at_break)
        highest = self._ranks.highest(
            *(received, is_overdue, awaits_update, is_suspicious, wants_save, keeps_copy),
            *(self._pool.due, not self._pool.on_host),
            *(errand == "step", errand == "write", errand == "leave"),
            *(step, -step, -sound_step),
        )
        stop, overdue, awaiting, suspicious, saving, keeping, exchange, on_gpu, *where = highest
        stepping, writing, leaving, latest, earliest, least_sound = where
        if stepping + writing + leaving > 1 or (stepping and latest != -earliest):
            self.exchange_points(step)
            checkpoints.wait()
            raise self._gone_apart(step, by_writing=bool(writing))
        if saving:  # One rank's wish holds for all.
            self._copied_at_break = False
            if not keeps_copy:
                self.copy(step, together=not keeping)
        if stop:
            self.exchange_points(step)
        elif exchange:
            last = step - 1 if on_gpu else step  # Reading this step's points would wait for the GPU.
            self.exchange_points(last)
        return Agreed(stop, bool(overdue), bool(awaiting), latest, bool(suspicious), -least_sound)

    def save_if_due(self, step: int, agreed: Agreed) -> None:
        """The copy is held until `release`. After `agree`, all ranks decide alike here."""
        self.is_due |= self._policy.asks_at(step)
        if self.is_owed:
            self.copy(step, together=True)
        elif self.has(step):
            self.is_due = False
            self.exchange_points(step)  # Its checkpoint may be ahead of them, and no resume would log them again.
        elif (self.is_due or agreed.is_overdue) and not agreed.awaits_update:
            self.copy(step, autosave=self._policy.is_automatic and not self.is_due, together=True)

    def exchange_points(self, last: int) -> None:
        if self._pool is not None:
            self._pool.exchange(last)

    # Copying and writing.

    def capture(self, step: int) -> dict[Any, Any]:
        """All that a checkpoint of this moment holds."""
        of_loop = self._bookmark.to_store()
        of_loop["place"] |= self._of_guard()
        return self._checkpoints.state.capture(of_loop, self._updates.accumulating(step))

    def copy(self, step: int, *, autosave: bool = False, together: bool = False) -> None:
        """Unless the ranks are known to be `together`, this waits for none of them, and copies the whole state."""
        if self.has_nothing_to_save:
            return
        self._copied_at_break = False
        if self._covers_until is not None:
            self._covers_until = time.time()
        autosave |= self.is_spare and not (self.is_due or self._policy.asks_at(step))
        self._checkpoints.copy(step, lambda: self.capture(step), autosave=autosave, together=together)
        self.is_owed = False
        self.is_due = False

    def put_off(self, step: int) -> None:
        """If this step is saved, save it once more at the next boundary, which is to be its place."""
        if self.has(step):
            self._checkpoints.drop_copy()
            self.is_owed = True

    def write_now(self, step: int, *, anew: bool) -> None:
        """Start writing the held copy, or one that is taken `anew`. Every rank calls this."""
        if self._pool is not None:
            with reminding("waiting for the other ranks. Each must call run.wait(), and run.save() outside a step"):
                self.agree("write", step, anew=anew)
            self.exchange_points(step)
        elif anew:
            self.copy(step)
        self.release(step)

    def wait(self) -> None:
        self._checkpoints.wait()
        self._checker.wait()

    def wait_alone(self, step: int) -> None:
        """As `write_now` and `wait`, for a rank that cannot count on the others. They would never join a new write."""
        if self._ranks.size == 1:
            self.release(step)
        self._checkpoints.wait()

    # After a `break`.

    def copy_at_break(self, step: int, *, is_saved: bool) -> None:
        """Now, since the code after the loop may well load other weights. This runs where nothing can be raised."""
        self._covers_until = time.time()
        if is_saved:
            return
        try:
            self.copy(step)
            self._copied_at_break = True
        except Exception as error:
            self._failure_at_break = error

    def raise_failure_at_break(self) -> None:
        failure = self._failure_at_break
        self._failure_at_break = None
        if failure is not None:
            raise failure

    def keep_copy_at_break(self) -> None:
        self._copied_at_break = False

    def drop_copy_at_break(self) -> None:
        """Another loop follows. A resume from that copy would miss the code between the two."""
        if self._copied_at_break:
            self._checkpoints.drop_copy()
        self._copied_at_break = False
        self._covers_until = None

    def release(self, step: int) -> None:
        """Let the held copy be written, now that its step has no more points to log."""
        if self._checkpoints.is_holding and not self._copied_at_break:
            self.exchange_points(step)
            self._checkpoints.release(self._covers_until or time.time(), self._wake)
            self._bookmark.saved_address = self._bookmark.address
            self._checker.after_save(step)
            self.is_spare = False

    def _gone_apart(self, step: int, *, by_writing: bool) -> UsageError:
        where = f"at step {step} of run {self._name!r} some ranks"
        if by_writing:
            return UsageError(
                f"{where} called run.wait(), or run.save() outside a step, and others did not. Call it on every rank."
            )
        return UsageError(
            f"{where} left the loop, and others did not. Give every rank as many batches, "
            "and decide on `break` by a value that is the same on every rank."
        )
