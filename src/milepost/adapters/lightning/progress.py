"""The counters of Lightning's loops, and the settings that callbacks change as training goes on."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from milepost.adapters.dials import Dials

_ADJUSTABLE = ("accumulate_grad_batches", "gradient_clip_val", "limit_train_batches", "limit_val_batches")


class Progress:
    """Not through the loops' own `load_state_dict`. That sets them `restarting`, and then they guess at what was done.

    To Lightning, a resumed epoch begins as any other. Its counters are put right just before its first batch.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        loop = trainer.fit_loop.epoch_loop
        self._trackers = {
            "epochs": trainer.fit_loop.epoch_progress,
            "batches": loop.batch_progress,
            "schedulers": loop.scheduler_progress,
            "updates": loop.automatic_optimization.optim_progress,
            "manual updates": loop.manual_optimization.optim_step_progress,
            "validation": loop.val_loop.batch_progress,
        }
        self._loaded: Mapping[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        loop = trainer.fit_loop.epoch_loop
        return {
            **{name: tracker.state_dict() for name, tracker in self._trackers.items()},
            # The next two are the steps that loggers are told.
            "logged step": loop._batches_that_stepped,
            "validated": dict(loop.val_loop._seen_batches_per_dataloader),
            # A stop that has been granted is left out, so that a longer launch or a fork goes on.
            "awaits stop": bool(trainer.should_stop) and not trainer.fit_loop._can_stop_early,
            # DDP leaves the ranks their own buffers in the first step after a validation.
            "shares buffers": getattr(self._ddp, "require_forward_param_sync", True),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loaded = state
        self.set_to(state)

    def set_to(self, state: Mapping[str, Any]) -> None:
        loop = self._trainer.fit_loop.epoch_loop
        for name, tracker in self._trackers.items():
            tracker.load_state_dict(copy.deepcopy(state[name]))
        loop._batches_that_stepped = state["logged step"]
        loop.val_loop._seen_batches_per_dataloader.clear()
        loop.val_loop._seen_batches_per_dataloader.update(state["validated"])
        self._trainer.should_stop = state["awaits stop"]
        if self._ddp is not None:
            self._ddp.require_forward_param_sync = state["shares buffers"]

    def load_again(self) -> None:
        if self._loaded is not None:
            self.set_to(self._loaded)

    def set_batches_done(self, count: int) -> None:
        """In this epoch. With another batch size, they are not as many as the checkpoint says."""
        current = self._trackers["batches"].current
        current.ready = current.started = current.processed = current.completed = count

    @property
    def is_in_epoch(self) -> bool:
        """Whether the hooks for the end of an epoch are yet to be called."""
        epochs = self._trackers["epochs"].current
        return epochs.started > epochs.processed

    @property
    def _ddp(self) -> DistributedDataParallel | None:
        model = self._trainer.model
        return model if isinstance(model, DistributedDataParallel) else None


@contextmanager
def as_in_epoch(trainer: Any, epoch: int) -> Iterator[None]:
    """Within this block, `trainer.current_epoch` is an earlier one."""
    epochs = trainer.fit_loop.epoch_progress.current
    now = epochs.completed
    epochs.completed = epoch
    try:
        yield
    finally:
        epochs.completed = now


def dials_of(trainer: Any) -> Dials:
    def counts(holder: str, name: str, value: Any) -> bool:
        if holder == "trainer":
            return name in _ADJUSTABLE
        return holder != "model."  # The module's own attributes are saved with its hooks' state.

    module = trainer.lightning_module
    return Dials(module, {"trainer": vars(trainer), "hparams": module.hparams}, counts)
