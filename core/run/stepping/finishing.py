"""Saving the step at which a script has stopped, if it is whole on every rank."""

from milepost.core.ranks.group import Ranks
from milepost.core.run.guard import GoingBack, cannot_go_back
from milepost.core.run.guarding.sentry import Sentry
from milepost.core.run.signals import Stopped, StopSignals
from milepost.core.run.stepping.epoch_loop import EpochLoop
from milepost.core.run.stepping.loop_exit import LoopExit
from milepost.core.run.stepping.step_loop import StepLoop


def finish(loop: StepLoop, epochs: EpochLoop, ranks: Ranks, signals: StopSignals) -> bool:
    """Every rank calls this when the script is done. Returns whether the step is saved."""
    saver = loop.saver
    bookmark = loop.bookmark
    if loop.halted is not None:  # The script has caught it.
        return False
    loop.refuse_drift()
    if loop.in_epochs:  # A variable has kept their iterator from hearing of a `break`.
        epochs.leave(LoopExit.UNCLEAR)
    if bookmark.is_before_place and bookmark.passes.was_in_pass:
        loop.mark_inexact("the script has ended without getting back to the epoch in which it was saved")
    saver.raise_failure_at_break()

    is_in_doubt = loop.is_in_doubt()
    saver.is_owed &= not loop.in_step  # Such a save was for the step's end, which has not come.
    saver.agree("leave", loop.step)
    is_cut_short, is_in_doubt_anywhere = ranks.highest(loop.left_by is LoopExit.EXCEPTION, is_in_doubt)
    if is_cut_short:
        loop.exchange_points()
        loop.wait_alone()
        loop.ends_together = True
        return False

    if loop.sentry is not None and not bookmark.is_before_place:
        _look_once_more(loop, loop.sentry, ranks)
    if is_in_doubt_anywhere:
        loop.mark_doubt()
    loop.in_step = False
    saver.keep_copy_at_break()
    loop.ensure_saved()
    [number] = ranks.highest(signals.ours_to_raise)
    loop.ends_together = True
    if number:
        raise Stopped(number)
    return True


def _look_once_more(loop: StepLoop, sentry: Sentry, ranks: Ranks) -> None:
    """After a `break`, the last step's value has yet to be judged. It is too late to go back from here."""
    is_suspicious, least_sound = ranks.highest(sentry.is_suspicious(loop, "end"), -sentry.sound_step)
    try:
        sentry.act(loop, "end", is_suspicious=bool(is_suspicious), sound_step=-least_sound)
    except GoingBack:
        raise cannot_go_back("the script has left its loop") from None
    sentry.warn_if_unseen()
