"""The base class of callbacks: every hook, in the order it fires, and what may be logged in it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import torch

from milepost.core.run.attempt import Attempt
from milepost.core.run.recording.values import Scalar
from milepost.core.store.files import StrPath
from milepost.core.training.config import Config
from milepost.core.training.method import Method
from milepost.core.training.metrics.levels import EPOCH, EVALUATION, NOTHING, SETUP, TRAINING, Level
from milepost.core.training.metrics.logs import Logs

_Hook = TypeVar("_Hook", bound=Callable[..., None])

HOOK_LEVELS: dict[str, Level] = {}


def _logs(level: Level) -> Callable[[_Hook], _Hook]:
    def declare(hook: _Hook) -> _Hook:
        HOOK_LEVELS[hook.__name__] = level
        return hook

    return declare


class CutShort(BaseException):
    """A long `on_validation_end` raises it after a stop signal, on all ranks. The next attempt validates again."""


class TrainerView(Protocol):
    """What a callback may ask of its trainer, and tell it."""

    model: Method
    config: Config
    device: torch.device
    should_stop: bool  # Set it to complete the run after the current step.
    sanity_checking: bool  # Whether this is the validation before step 1.

    @property
    def callbacks(self) -> Mapping[str, "Callback"]: ...

    @property
    def attempt(self) -> Attempt | None:
        """None until the state has been restored."""

    @property
    def step(self) -> int:
        """The step in progress, or else the last one done."""

    @property
    def epoch(self) -> int:
        """The pass over the data in which the current step began, from 0."""

    @property
    def callback_metrics(self) -> dict[str, Scalar]:
        """The latest value of every metric: a float, or a tensor while it is on a GPU."""

    @property
    def progress_metrics(self) -> dict[str, Scalar]:
        """Those of `callback_metrics` that were logged with `prog_bar`."""

    @property
    def checkpoint_stall(self) -> float:
        """The seconds that training has waited for saves."""

    @property
    def updated_modules(self) -> Sequence[str]:
        """The modules whose optimizers step in this step."""

    def grad_norms(self) -> dict[str, torch.Tensor]:
        """The gradient norm of each module that this step updates. The first call of a step measures and logs them."""

    def add_artifact(self, name: str, content: bytes | StrPath) -> None:
        """Store bytes, or a copy of the file at a path, with the current step. After `run` it does nothing."""

    def alert(self, text: str, title: str | None = None, level: str = "warning") -> None:
        """Log `text`, keep it with the run, and send it to `MILEPOST_ALERT_URL`. `level` is info, warning or error."""

    def skip_update(self, flag: torch.Tensor) -> None:
        """If the 0-d `flag` is true, none of this step's optimizers moves a weight."""


class Callback(Logs):
    """Override the hooks you need. They are NVIDIA FastGen's, with a few of Lightning's added.

    In every hook, `model` is the method and `iteration` the step. `data_batch` is the batch, and `loss_dict` and
    `output_batch` are what the method returned for it. `accum_iter` counts the micro-batches of a step, `idx` the
    validation or test loaders, and `step` the batches of one of them, each from 0. `dataloader_train` and
    `dataloader_val` are the loaders, and `path` is the checkpoint's file.

    Attributes:
        steers: Set it to False in a callback that only watches. Such a callback may be added or removed on a resume.
        config: The run's typed config, or None if the callback is called by hand.
        trainer: The `Trainer`, or None if the callback is called by hand.
    """

    steers: bool = True
    _first_rank_only = False  # True of those that would do the same on every rank, such as printing.
    # Guarding the random generators from a watcher costs 0.1 ms a hook. A class that sets this vouches that its own
    # hooks leave them as they are; those that a subclass defines are still guarded.
    _keeps_generators = False
    _joins_sanity = True  # False for the built-ins that would score, print or stop the run in the sanity validation.
    # The arguments that decide what a watcher's curves measure. A resume may not change them, or a curve would mix two
    # measures, and retention would compare them.
    _measured_by: tuple[str, ...] = ()
    config: Any = None
    trainer: TrainerView | None = None

    @_logs(SETUP)
    def on_app_begin(self) -> None:
        """First of all."""

    @_logs(SETUP)
    def on_model_init_start(self, model: Any) -> None:
        """Before the model moves to its device and gets its EMAs."""

    @_logs(SETUP)
    def on_model_init_end(self, model: Any) -> None:
        """The model is on its device and has its EMAs."""

    @_logs(SETUP)
    def on_optimizer_init_start(self, model: Any) -> None:
        """Before the optimizers are built."""

    @_logs(SETUP)
    def on_optimizer_init_end(self, model: Any) -> None:
        """`model.optimizer_dict` and `model.scheduler_dict` are filled."""

    @_logs(SETUP)
    def on_load_checkpoint_start(self, model: Any) -> None:
        """Before state is restored. Fires for a new run too."""

    @_logs(SETUP)
    def on_load_checkpoint_end(self, model: Any, iteration: int = 0) -> None:
        """State is restored; `iteration` is 0 for a new run."""

    @_logs(SETUP)
    def on_dataloader_init_start(self, model: Any, iteration: int = 0) -> None:
        """Before the loaders are built."""

    @_logs(SETUP)
    def on_dataloader_init_end(
        self, model: Any, dataloader_train: Any, dataloader_val: Any, iteration: int = 0
    ) -> None:
        """The training loader stands at its restored position."""

    @_logs(SETUP)
    def on_train_begin(self, model: Any, iteration: int = 0) -> None:
        """Before the first step of every attempt; `iteration` steps are done."""

    @_logs(EPOCH)
    def on_train_epoch_begin(self, model: Any, iteration: int = 0) -> None:
        """Before the first step of a pass over the data. It does not fire again on a resume in mid-epoch."""

    @_logs(TRAINING)
    def on_training_step_begin(self, model: Any, iteration: int = 0) -> None:
        """Step `iteration` starts; the first is 1."""

    @_logs(TRAINING)
    def on_training_accum_step_begin(
        self, model: Any, data_batch: Any, iteration: int = 0, accum_iter: int = 0
    ) -> None:
        """Before the forward pass of each micro-batch."""

    @_logs(TRAINING)
    def on_backward_begin(
        self, model: Any, data_batch: Any, output_batch: Any, loss_dict: Any, iteration: int = 0, accum_iter: int = 0
    ) -> None:
        """Before each backward pass."""

    @_logs(TRAINING)
    def on_after_backward(self, model: Any, iteration: int = 0, accum_iter: int = 0) -> None:
        """After each backward pass. Gradients are this rank's sum so far, and still carry the loss scale."""

    @_logs(TRAINING)
    def on_optimizer_step_begin(self, model: Any, iteration: int = 0) -> None:
        """Gradients are complete and unscaled; no weight has moved yet."""

    @_logs(TRAINING)
    def on_before_zero_grad(self, model: Any, iteration: int = 0) -> None:
        """The optimizers have stepped, and the gradients that they used are still there."""

    @_logs(TRAINING)
    def on_training_step_end(
        self, model: Any, data_batch: Any, output_batch: Any, loss_dict: Any, iteration: int = 0
    ) -> None:
        """The weights are updated. The arguments are those of the last micro-batch."""

    @_logs(EPOCH)
    def on_train_epoch_end(self, model: Any, iteration: int = 0) -> None:
        """After the step that completes a pass over the data."""

    @_logs(EPOCH)
    def on_validation_begin(self, model: Any, iteration: int = 0, idx: int = 0) -> None:
        """Before validation loader `idx`."""

    @_logs(EVALUATION)
    def on_validation_step_begin(
        self, model: Any, data_batch: Any, step: int = 0, iteration: int = 0, idx: int = 0
    ) -> None:
        """Before validation batch `step`, counted from 0."""

    @_logs(EVALUATION)
    def on_validation_step_end(
        self,
        model: Any,
        data_batch: Any,
        output_batch: Any,
        loss_dict: Any,
        step: int = 0,
        iteration: int = 0,
        idx: int = 0,
    ) -> None:
        """After validation batch `step`."""

    @_logs(EPOCH)
    def on_validation_end(self, model: Any, iteration: int = 0, idx: int = 0) -> None:
        """After validation loader `idx`, whose metrics are now in `trainer.callback_metrics`."""

    @_logs(EPOCH)
    def on_test_begin(self, model: Any, iteration: int = 0, idx: int = 0) -> None:
        """Before test loader `idx`."""

    @_logs(EVALUATION)
    def on_test_step_begin(self, model: Any, data_batch: Any, step: int = 0, iteration: int = 0, idx: int = 0) -> None:
        """Before test batch `step`, counted from 0."""

    @_logs(EVALUATION)
    def on_test_step_end(
        self,
        model: Any,
        data_batch: Any,
        output_batch: Any,
        loss_dict: Any,
        step: int = 0,
        iteration: int = 0,
        idx: int = 0,
    ) -> None:
        """After test batch `step`."""

    @_logs(EPOCH)
    def on_test_end(self, model: Any, iteration: int = 0, idx: int = 0) -> None:
        """After test loader `idx`, whose metrics are now in `trainer.callback_metrics`."""

    @_logs(NOTHING)
    def on_save_checkpoint_start(self, model: Any, iteration: int = 0) -> None:
        """Before the state is copied."""

    @_logs(NOTHING)
    def on_save_checkpoint_end(self, model: Any, iteration: int = 0) -> None:
        """The state is copied, but not yet on disk."""

    @_logs(NOTHING)
    def on_save_checkpoint_success(self, model: Any, iteration: int = 0, path: str | None = None) -> None:
        """Checkpoint `iteration` is durable. This may come steps later, so it must not steer."""

    @_logs(NOTHING)
    def on_train_end(self, model: Any, iteration: int = 0) -> None:
        """The last step is done and saved."""

    @_logs(NOTHING)
    def on_exception(self, model: Any, exception: BaseException, iteration: int = 0) -> None:
        """In place of `on_train_end`, after an error or a stop signal. For a signal `exception` is a SystemExit."""

    @_logs(NOTHING)
    def on_app_end(self, model: Any, iteration: int = 0) -> None:
        """Last of all, also after an error or a stop signal."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must hold for this callback to continue."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""
