"""What every adapter does with its run: opening it as training begins, passing on what is logged, and closing it."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from milepost._options import Options
from milepost.adapters.attributes import expect_earlier_state, take_lost
from milepost.core.errors import UsageError
from milepost.core.notices import logger
from milepost.core.run.attempt import Attempt
from milepost.core.run.guard import cannot_go_back
from milepost.core.run.opening.claim import Claim
from milepost.core.run.recording.nesting import flat_metrics
from milepost.core.run.recording.values import are_known_floats, checked_step, kept, kept_values, scalar
from milepost.core.run.stepping.driven import DrivenLoop
from milepost.core.store.names import check_run_name
from milepost.core.store.orders import scratch_folder
from milepost.core.store.plain_data.plain import Difference
from milepost.core.store.volatile import is_volatile


class Attachment:
    """An adapter calls `claim` and `begin` as its framework starts to train, and `end` when that call is over.

    Neither the model nor the ranks need exist before then. After a failure, the next such call is a resume.
    """

    def __init__(self, name: str | None, config: Any, state: Mapping[str, Any], options: Options) -> None:
        if name is not None:
            check_run_name(name)
        self.launch = options.launch(name, config)
        self.options = options
        self.claimed: Claim | None = None
        self.driven: DrivenLoop | None = None
        self.is_held = False  # Whether the script's `with` block closes the run.
        self.state = state
        self.scored_step: int | None = None  # That of the weights which the framework has loaded after training.
        self._best = math.inf
        self._early: list[Callable[[Attempt], None]] = []
        self._names: set[str] = set()
        self._unnamable: set[Any] = set()

    @property
    def attempt(self) -> Attempt | None:
        return None if self.claimed is None else self.claimed.attempt

    def claim(
        self,
        config: Mapping[str, Any],
        free_keys: Iterable[str],
        *,
        default_keys: Iterable[str] = (),
        best: tuple[str, str] | None = None,
        averaged_by: Mapping[str, Sequence[str]] | None = None,
    ) -> Claim:
        """`config` is plain data from the framework. `best` is the metric and mode by which that picks a model."""
        if self.driven is not None and self.driven.is_finished:
            raise UsageError(
                f"run {self.launch.name!r} has been trained by this launch already. "
                "To train again, first call milepost.attach with another name"
            )
        self.close(None)
        given = self.launch
        retention = given.retention
        if best is not None and retention.best_metric is None:
            retention = dataclasses.replace(retention, best_metric=best[0], best_mode=best[1])
        launch = dataclasses.replace(
            given,
            config={**config, **given.config},
            given_config=None,
            free_keys=(*(key for key in free_keys if key not in given.config), *given.free_keys),
            default_keys=frozenset(default_keys),
            retention=retention,
            averaged_by=averaged_by or {},
            fork_command=_fork_with_attach,
        )
        self.driven = None
        self._best = math.inf
        with self.options.ranks():
            self.claimed = self.options.claim(launch)
        self.launch = dataclasses.replace(given, name=self.claimed.name)
        return self.claimed

    def set_aside(self, checkpoint: Any, argument: str, loader: str) -> None:
        """After `claim`: the framework's checkpoint, which the script has given as `argument`, never takes effect."""
        assert self.claimed is not None
        if not checkpoint:
            return
        if self.claimed.has_history or scratch_folder() is not None:
            logger.info(f"{argument} is set aside: the run goes on from its own state, not from {checkpoint}")
        elif "://" in str(checkpoint) or os.path.exists(checkpoint):
            raise UsageError(
                f"a new run starts at step 0, and cannot go on from the framework's checkpoint {checkpoint}. To start "
                f"from its weights, load them with {loader}. Then leave out {argument}, or move that checkpoint away"
            )

    def doubt(self, cause: str) -> None:
        """Before `begin`. A first launch warns of it, and a resume is recorded as not exact."""

        def tell(attempt: Attempt) -> None:
            assert self.driven is not None
            if attempt.loop.step == 0:
                logger.warning(f"a resume of this run may not be exact: {cause}")
            elif not self.driven.is_over:
                attempt.mark_inexact(cause)

        self._early.append(tell)

    def begin(
        self, state: Mapping[str, Any], length: Any, last_step: int, *, unchecked: Sequence[str] = ()
    ) -> DrivenLoop:
        """Restore `state`, if the run has a checkpoint. The framework must have built all of it by now."""
        assert self.claimed is not None
        for name in self.state.keys() & state.keys():
            raise UsageError(f"attach() saves the trainer's {name!r} by itself. Leave it out of `state`, or rename it")
        with self.options.ranks():
            attempt = self.claimed.begin({**state, **self.state}, unchecked=unchecked)
        self.driven = _drive(attempt, length, last_step)
        if self.driven.is_over:
            logger.info(f"training has ended at step {attempt.loop.step}. To train on, fork or change its length")
        while self._early:
            self._early.pop(0)(attempt)
        return self.driven

    def go_back(self, length: Any, last_step: int) -> DrivenLoop:
        """The guard has halted the loop. Restore the state, and the loaders as a relaunch would find them."""
        attempt = self.attempt
        assert attempt is not None
        expect_earlier_state()
        attempt.go_back()
        for name in take_lost():
            raise cannot_go_back(f"no checkpoint holds {name} as it was when training began")
        bookmark = attempt.loop.bookmark
        bookmark.return_to(bookmark.stand())
        self._best = math.inf
        self.driven = _drive(attempt, length, last_step)
        return self.driven

    def watch(self, value: Any) -> None:
        """Give the guard this step's own value. The curve would not do: its points may be means, or far apart."""
        attempt = self.attempt
        if attempt is not None and attempt.loop.sentry is not None:
            attempt.watched = None
            attempt.loop.watch(scalar(attempt.loop.sentry.metric, value))

    @property
    def guarded(self) -> str | None:
        return None if self.launch.guard is None else self.launch.guard.metric

    def when_begun(self, action: Callable[[Attempt], None]) -> None:
        if self.attempt is None:
            self._early.append(action)
        else:
            action(self.attempt)

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        """Before training, points wait for step 0. After it they are scores of the last step, and replace no point."""
        attempt = self.attempt
        if step is not None:
            step = checked_step(step)
        if attempt is None or self.driven is None:
            self._early.append(partial(Attempt.log, values=kept_values(values), step=step))
        elif self.driven.is_finished:
            values = kept_values(values)
            if self.driven.is_over:  # The time that this launch has taken says nothing of the run.
                values = {name: one for name, one in values.items() if not is_volatile(name, self.options.volatile)}
            if step is None:
                step = self.scored_step
            attempt.attach_scores(values, step)
        else:
            attempt.log(values, step)

    def log_numbers(self, values: Mapping[str, Any]) -> None:
        """Of what the framework logs, all that a curve can hold, and media."""
        attempt = self.attempt
        is_trained = self.driven is not None and self.driven.is_finished
        if attempt is not None and not attempt.is_open and not is_trained:
            return  # Training has failed, so the weights are those of no checkpoint.
        if are_known_floats(values, self._names):
            return self.log(values)
        numbers = {}
        for name, value in flat_metrics({str(key): one for key, one in values.items()}, self._leave_out).items():
            try:
                numbers[name] = kept(name, value)
            except UsageError as error:
                if not isinstance(value, str | None):
                    self._leave_out(name, error)
        self._names.update(numbers)
        self.log(numbers)

    def _leave_out(self, name: str, error: UsageError) -> None:
        if name not in self._unnamable:
            self._unnamable.add(name)
            logger.warning(f"{error}, so it gets no curve")

    def save_if_best(self, scores: Mapping[str, Any]) -> None:
        """After a validation: save a new best step, so that `a@best` finds it. It is pruned once it is beaten."""
        if self.claimed is None or self.attempt is None or self.driven is None or self.driven.is_finished:
            return
        retention = self.claimed.launch.retention
        if retention.keep_best and retention.best_metric is not None and retention.best_metric in scores:
            score = float(scores[retention.best_metric])
            if retention.best_mode == "max":
                score = -score
            if score < self._best:
                self._best = score
                self.attempt.loop.save_soon(is_spare=True)

    def end(self, error: BaseException | None) -> None:
        if error is not None or not self.is_held:
            self.close(error)

    def close(self, error: BaseException | None) -> None:
        if self.claimed is not None:
            self.claimed.close(error)


def disable_wandb() -> None:
    """A script may count on its framework's logger to call `wandb.init`. When that is muted, this stands in."""
    import wandb

    if wandb.run is None:
        wandb.init(mode="disabled")


def _drive(attempt: Attempt, length: Any, last_step: int) -> DrivenLoop:
    return DrivenLoop(attempt.loop, attempt.epochs, length, last_step, partial(_mark_lost, attempt))


def _mark_lost(attempt: Attempt) -> None:
    for name in take_lost():
        attempt.mark_inexact(f"{name} was made during training, so this launch had nothing to restore it into")


def _fork_with_attach(reference: str, changes: Sequence[Difference]) -> str:
    return (
        f"milepost.attach(trainer, NEW_NAME, fork={reference!r}, …). "
        "If it does not alter training, name it in `may_change`"
    )
