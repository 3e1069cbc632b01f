"""The base class of callbacks: every hook, in the order it fires, and what may be logged in it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from milepost.core.training.metrics.levels import EPOCH, EVALUATION, NOTHING, SETUP, TRAINING, Level
from milepost.core.training.metrics.logs import Logs

if TYPE_CHECKING:
    from milepost.core.training.trainer import Trainer

_Hook = TypeVar("_Hook", bound=Callable[..., None])

HOOK_LEVELS: dict[str, Level] = {}


def _logs(level: Level) -> Callable[[_Hook], _Hook]:
    def declare(hook: _Hook) -> _Hook:
        HOOK_LEVELS[hook.__name__] = level
        return hook

    return declare


class Callback(Logs):
    """Override the hooks you need. Their names and keywords are those of NVIDIA FastGen.

    A callback that only watches sets `steers = False`, and may then be added or removed on resume.
    `config` and `trainer` are None when it is called by hand.
    """

    steers: bool = True
    _first_rank_only = False  # True of those that would do the same on every rank, such as printing.
    config: Any = None
    trainer: "Trainer | None" = None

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
    def on_optimizer_step_begin(self, model: Any, iteration: int = 0) -> None:
        """Gradients are complete and unscaled; no weight has moved yet."""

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
    def on_app_end(self, model: Any, iteration: int = 0) -> None:
        """Last of all, also after an error or a stop signal."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must hold for this callback to continue."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""
