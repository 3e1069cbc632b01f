"""What callbacks may ask of their trainer, and tell it. `TrainerView` describes each member."""

from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor

from milepost.core.run.attempt import Attempt
from milepost.core.run.opening.claim import Claim
from milepost.core.run.recording.reduction import Reduction
from milepost.core.run.recording.values import Scalar
from milepost.core.store.files import StrPath
from milepost.core.training.epochs import Epochs
from milepost.core.training.looping.updater import Updater
from milepost.core.training.metrics.metric_log import MetricLog
from milepost.core.training.state import LoopState


class ViewedTrainer:
    """The trainer's base class. It only reads these attributes, which the trainer sets."""

    sanity_checking = False
    _claim: Claim | None  # The newest run, which later passes add their scores to.
    _progress: LoopState
    _metric_log: MetricLog
    _updater: Updater
    _epochs: Epochs

    @property
    def attempt(self) -> Attempt | None:
        return None if self._claim is None else self._claim.attempt

    @property
    def step(self) -> int:
        attempt = self.attempt
        return 0 if attempt is None else attempt.loop.step

    @property
    def epoch(self) -> int:
        return self._epochs.epoch_of(self.step)

    @property
    def should_stop(self) -> bool:
        return self._progress.should_stop

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self._progress.should_stop = bool(value)

    @property
    def callback_metrics(self) -> dict[str, Scalar]:
        return self._metric_log.latest()

    @property
    def progress_metrics(self) -> dict[str, Scalar]:
        return self._metric_log.on_bar()

    @property
    def checkpoint_stall(self) -> float:
        attempt = self.attempt
        return 0.0 if attempt is None else attempt.stall

    @property
    def updated_modules(self) -> Sequence[str]:
        return self._updater.modules

    def grad_norms(self) -> dict[str, Tensor]:
        """The gradient norm of each module that this step updates, from `on_optimizer_step_begin` on.

        The first call of a step measures and logs them.
        """
        return self._updater.grad_norms()

    def add_artifact(self, name: str, content: bytes | StrPath) -> None:
        """Store `content`, bytes or a file's path, under `name` with the current step. After `run` it does nothing."""
        claim = self._claim
        if claim is None or self.sanity_checking:
            return
        is_over = claim.attempt is not None and not claim.attempt.is_open
        if claim.is_inherited or not is_over:  # A forked child is refused, where a pass after `run` is let off.
            claim.add_artifact(name, content)

    def alert(self, text: str, title: str | None = None, level: str = "warning") -> None:
        """Raise an alert with `text`, `title` and `level`, as the run of `start` does."""
        if self._claim is not None:
            self._claim.when_begun(lambda attempt: attempt.alert(text, title, level))

    def skip_update(self, flag: Tensor) -> None:
        """If the 0-d tensor `flag` is true on any rank, no optimizer moves a weight in this step."""
        self._updater.skip(flag)

    def _record(self, values: Mapping[str, Scalar]) -> None:
        claim = self._claim
        if claim is None:
            return
        if claim.attempt is None:
            claim.when_begun(partial(Attempt.log, values=values))
        else:
            claim.attempt.log(values)  # Directly, since every step comes here.

    def _record_shares(self, values: Mapping[str, Reduction]) -> None:
        if self._claim is not None:
            self._claim.when_begun(partial(Attempt.log_shares, values=values))
