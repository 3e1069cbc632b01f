"""One training step: from its micro-batches to new weights, with the hooks in between."""

from dataclasses import dataclass

import torch

from milepost.core.run.batches.batches import Batches
from milepost.core.store.names import OWN_LOSSES
from milepost.core.training.devices import to_device
from milepost.core.training.hooks.callback_dict import CallbackDict
from milepost.core.training.looping.updater import Updater
from milepost.core.training.method import Method, step_result
from milepost.core.training.metrics.metric_log import MetricLog
from milepost.core.training.strategies.precision import Precision


@dataclass
class TrainingStep:
    model: Method
    batches: Batches
    rounds: int  # The micro-batches of a step.
    device: torch.device
    precision: Precision
    updater: Updater
    callbacks: CallbackDict
    log: MetricLog
    has_run_backward: bool = False

    def __post_init__(self) -> None:
        # Few callbacks have these two hooks, and asking a list costs less than an empty call.
        self._after_backward = self.callbacks.listeners("on_after_backward")
        self._before_zero_grad = self.callbacks.listeners("on_before_zero_grad")
        # Gradients that a hook may still change must not be on their way to other ranks.
        self._may_send_early = not self.callbacks.steer_in("on_after_backward")

    def run(self, step: int) -> None:
        model = self.model
        call = self.callbacks.call
        self.log.batch_size = self.batches.batch_size
        self.updater.begin(step)
        call("on_training_step_begin", model, iteration=step)
        for accum_iter in range(self.rounds):
            batch = self.precision.cast(model, to_device(next(self.batches), self.device))
            call("on_training_accum_step_begin", model, batch, iteration=step, accum_iter=accum_iter)
            splits = tuple(model.split_batch(batch))
            for index, split in enumerate(splits, 1):
                with self.precision.forward_pass():
                    losses, output = step_result(model.training_step(split, step), training=True)
                self._log_losses(losses)
                call("on_backward_begin", model, split, output, losses, iteration=step, accum_iter=accum_iter)
                last = accum_iter == self.rounds - 1 and index == len(splits)
                self.updater.backward(losses["total_loss"], self.rounds * len(splits), last, self._may_send_early)
                if self._after_backward:
                    call("on_after_backward", model, iteration=step, accum_iter=accum_iter)
                if not self.has_run_backward:  # Only now is it known which parameters get gradients.
                    self.has_run_backward = True
                    self.updater.warn_of_untrained()
        self.updater.finish_gradients()
        call("on_optimizer_step_begin", model, iteration=step)
        self.updater.step()
        if self._before_zero_grad:  # They are zeroed as the next step begins, but a resume has none there to show.
            call("on_before_zero_grad", model, iteration=step)
        call("on_training_step_end", model, batch, output, losses, iteration=step)

    def _log_losses(self, losses: dict[str, torch.Tensor]) -> None:
        curves = {f"loss/{key}": loss for key, loss in losses.items()}
        leading = curves.keys() & OWN_LOSSES or {"loss/total_loss"}
        for name, loss in curves.items():
            self.log.log_plain(name, loss, prog_bar=name in leading)
