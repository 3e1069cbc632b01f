"""Follows a `transformers.Trainer` through its loop, and takes a resumed one back to its place.

A callback hears of steps, epochs and logs. Two methods are wrapped on the instance: `train`, since no callback hears
of a failure, and `_run_epoch`, since the only other way into the middle of an epoch is a checkpoint of the Trainer's.
"""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from milepost.adapters.attachment import Attachment, disable_wandb
from milepost.adapters.transformers.loaders import FedLoader, make_eval_loaders, make_late_generators
from milepost.adapters.transformers.settings import (
    FREE_KEYS,
    best_metric,
    default_keys,
    describe_arguments,
    describe_model,
    refuse_inexact,
)
from milepost.adapters.transformers.trainer_state import BestWeights, Callbacks, Progress
from milepost.adapters.wraps import Wraps
from milepost.core.checkpoint.pretrained.processor import store_processor
from milepost.core.errors import UsageError
from milepost.core.media.medium import split_media
from milepost.core.run.batches.loader_pass import LoaderPass, length_of
from milepost.core.run.guard import GoingBack
from milepost.core.run.opening.swept import trials_folder
from milepost.core.run.stepping.driven import DrivenLoop
from milepost.core.store.orders import scratch_folder
from milepost.core.store.volatile import is_clock_reading


def attach_to(trainer: Trainer, attachment: Attachment) -> None:
    refuse_inexact(trainer)
    earlier = trainer.pop_callback(Adapter)
    if isinstance(earlier, Adapter):
        earlier.wraps.close()
    trainer.add_callback(Adapter(trainer, attachment))
    _drop_loggers_for_repeats(trainer)  # Already, since an `evaluate` may come before training.


def _drop_loggers_for_repeats(trainer: Trainer) -> None:
    """`milepost check` and `replay` only repeat steps, which W&B, TensorBoard and the like must not get again."""
    if scratch_folder() is None:
        return
    for callback in list(trainer.callback_handler.callbacks):
        kinds = [kind for kind in type(callback).__mro__ if kind.__module__.startswith("transformers.integrations")]
        if kinds:
            trainer.remove_callback(callback)
        if any(kind.__name__ == "WandbCallback" for kind in kinds):
            disable_wandb()


class Adapter(TrainerCallback):
    def __init__(self, trainer: Trainer, attachment: Attachment) -> None:
        self.wraps = Wraps()
        self.wraps.wrap(trainer, "train", self._train)
        self._trainer = trainer
        self._attachment = attachment
        self._model_config = describe_model(trainer.model)  # Now, since training and saving add to it.
        self._training: _Training | None = None

    def _train(
        self, plain: Callable[..., Any], resume_from_checkpoint: Any = None, *arguments: Any, **options: Any
    ) -> Any:
        trainer = self._trainer
        trial = arguments[0] if arguments else options.get("trial")
        if trial is not None:
            raise UsageError("hyperparameter_search() trains many times, and attach() makes one run. Leave it out")
        refuse_inexact(trainer)
        _drop_loggers_for_repeats(trainer)
        claimed = self._attachment.claim(
            describe_arguments(trainer) | self._model_config,
            FREE_KEYS,
            default_keys=default_keys(trainer, self._model_config),
            best=best_metric(trainer),
            averaged_by={"loss": ("logging_strategy", "logging_steps", "logging_first_step")},
        )
        try:
            trainer.args.output_dir = trials_folder(trainer.args.output_dir or "", claimed.name)
            checkpoint = _find_checkpoint(resume_from_checkpoint, trainer.args.output_dir)
            self._attachment.set_aside(checkpoint, "resume_from_checkpoint", "from_pretrained")
            aside = scratch_folder()
            if aside is not None:  # Its checkpoints would replace the real run's, or rotate them away.
                trainer.args.output_dir = str(aside / "transformers")
                trainer.args.push_to_hub = False
            trainer.remove_callback(self)
            trainer.callback_handler.callbacks.insert(0, self)  # The others are to see what it restores and corrects.
            self._training = _Training(trainer, self._attachment)
            with Wraps() as wraps:
                wraps.wrap(trainer, "_run_epoch", self._training.run_epoch)
                if self._attachment.guarded == "loss":
                    wraps.wrap(trainer, "training_step", self._training.note_loss)
                output = plain(None, *arguments, **options)
        except BaseException as error:
            self._attachment.end(error)
            raise
        finally:
            self._training = None
        self._attachment.end(None)
        return output

    def on_train_begin(self, *unused: Any, **others: Any) -> None:
        if self._training is None:
            raise UsageError("this training has gone round attach(). Call `trainer.train()` after that line")

    def on_epoch_begin(self, *unused: Any, **others: Any) -> None:
        assert self._training is not None
        self._training.begin_epoch()

    def on_step_end(self, *unused: Any, **others: Any) -> None:
        assert self._training is not None
        self._training.note_update()

    def on_epoch_end(self, *unused: Any, **others: Any) -> None:
        assert self._training is not None
        self._training.end_batches()

    def on_save(self, *unused: Any, **others: Any) -> None:
        if self._training is not None:
            self._training.best.note_save()

    def on_train_end(self, *unused: Any, **others: Any) -> None:
        assert self._training is not None
        self._attachment.scored_step = self._training.best.load()

    def on_log(self, *unused: Any, **others: Any) -> None:
        if self._training is not None and "train_runtime" in others["logs"]:
            self._training.correct_speeds(others["logs"])
        _, media = split_media(others["logs"])
        for name in media:  # The Trainer saves its history as JSON, and the other callbacks know only numbers.
            for logs in (others["logs"], *self._trainer.state.log_history[-1:]):
                logs.pop(name, None)
        if media:
            self._attachment.log_numbers(media)
        if self._trainer.is_world_process_zero():  # Every rank has the same numbers.
            numbers = dict(others["logs"])
            if self._attachment.scored_step is not None:  # The best weights are those of an earlier epoch.
                numbers.pop("epoch", None)
            self._attachment.log_numbers(numbers)

    def on_evaluate(self, *unused: Any, **others: Any) -> None:
        self._attachment.save_if_best(others["metrics"])

    def on_predict(self, *unused: Any, **others: Any) -> None:
        if self._training is None:
            self.on_log(logs=others["metrics"])


class _Training:
    """One call of `train`. The Trainer counts its epochs from 0 and their batches from the first, also in a resume."""

    def __init__(self, trainer: Trainer, attachment: Attachment) -> None:
        self.best = BestWeights(trainer)
        self._trainer = trainer
        self._attachment = attachment
        self._epoch: int | None = None
        self._counting: dict[str, Any] = {}  # The callbacks, and `trainer.state`.
        self._at_epoch_start: dict[str, Any] = {}  # Their numbers.
        self._at_place: dict[str, Any] = {}  # The checkpoint's, while callbacks hear of a resumed epoch.
        self._batches_in_epoch = 1
        self._batches: LoaderPass | None = None
        self._has_given_batch = False  # In this epoch, since the run was last restored.
        self._is_update_done = False
        self._shares_of_loss: list[Any] = []  # Those of this step's batches.

    @property
    def driven(self) -> DrivenLoop:
        assert self._attachment.driven is not None
        return self._attachment.driven

    def begin_epoch(self) -> None:
        if self._epoch is None:
            self._begin_run()
            self._epoch = self.driven.first_epoch
        else:
            self._epoch += 1
        if not self._has_steps_left():
            return
        self.driven.begin_epoch(self._epoch)
        numbers = _numbers_of(self._counting)
        if self.driven.resumes_in_epoch:  # The other callbacks hear of it again, and must do what they did then.
            self._at_place = numbers
            _set_numbers(self._counting, self._at_epoch_start)
        else:
            numbers["state"] = {name: numbers["state"][name] for name in ("epoch", "global_step")}
            self._at_epoch_start = numbers

    def run_epoch(self, plain_run_epoch: Callable[..., None], **arguments: Any) -> None:
        """Once the guard has gone back, it also runs the earlier epochs that the Trainer's loop has left behind."""
        trainer = self._trainer
        epoch = self._epoch
        while True:
            try:
                self._run_one_epoch(plain_run_epoch, arguments)
                if self._epoch == epoch or trainer.control.should_training_stop:
                    return
            except GoingBack:
                self._go_back()
            trainer.control = trainer.callback_handler.on_epoch_begin(trainer.args, trainer.state, trainer.control)

    def _go_back(self) -> None:
        trainer = self._trainer
        last = trainer.state.max_steps
        self._epoch = self._attachment.go_back(last, last).first_epoch - 1
        self._take_up_notes()
        self._is_update_done = False
        trainer.control.should_training_stop = False

    def _run_one_epoch(self, plain_run_epoch: Callable[..., None], arguments: dict[str, Any]) -> None:
        trainer = self._trainer
        arguments = dict(arguments)
        assert self._epoch is not None
        _set_numbers(self._counting, self._at_place)
        self._at_place = {}
        loader = arguments["train_dataloader"]
        is_read = False
        if self._has_steps_left():
            self._batches_in_epoch = arguments["steps_in_epoch"]
            arguments |= {"epoch": self._epoch, "train_dataloader": FedLoader(loader, self._read)}
            done = self.driven.batches_done(loader)
            if done and length_of(loader) is not None:  # To the Trainer, this epoch is as short as what is left of it.
                left = self._batches_in_epoch - done
                updates = math.ceil(left / trainer.args.gradient_accumulation_steps)
                arguments |= {"steps_in_epoch": left, "num_update_steps_per_epoch": updates}
            plain_run_epoch(**arguments)
            assert self._batches is not None
            is_read = self._batches.count == length_of(loader) or getattr(loader, "end_of_dataloader", False)
        if trainer.control.should_training_stop or not self._has_steps_left(after=1):
            self.driven.finish(is_epoch_over=is_read)
            trainer.control.should_training_stop = True
            self.best.before_loading()

    def end_batches(self) -> None:
        """The Trainer stops for good if it has had no batch. But they may all have been done, or been passed over."""
        if self._batches is not None and self._batches.count and not self._has_given_batch:
            self._trainer.control.should_training_stop = False
        self.driven.end_batches()

    def note_loss(self, plain_training_step: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """The curve `loss` would tell the guard little: it is a mean of many steps, and leaves out those with NaN."""
        share = plain_training_step(*arguments, **options)
        self._shares_of_loss.append(share.detach())
        return share

    def note_update(self) -> None:
        assert self._epoch is not None and self._batches is not None
        if self._shares_of_loss:
            self._attachment.watch(sum(self._shares_of_loss))
            self._shares_of_loss.clear()
        self._is_update_done = True
        self._trainer.state.epoch = self._epoch + self._batches.count / self._batches_in_epoch

    def correct_speeds(self, summary: dict[str, Any]) -> None:
        """The Trainer has divided the steps of all launches by the seconds of this one."""
        assert self._attachment.attempt is not None
        loop = self._attachment.attempt.loop
        for name in summary.keys() & {"train_samples_per_second", "train_steps_per_second"}:
            summary[name] = round(summary[name] * (1 - loop.first_step / max(loop.step, 1)), 3)
            self._trainer.state.log_history[-1][name] = summary[name]

    def _begin_run(self) -> None:
        """Only now, so that what callbacks do as training begins, they do to the same state in every launch."""
        trainer = self._trainer
        make_eval_loaders(trainer)
        if trainer.args.world_size > 2 and not getattr(trainer.model_wrapped, "find_unused_parameters", True):
            self._attachment.doubt(
                "beyond two ranks, DDP sums gradients in another order in the first step of each launch. "
                "ddp_find_unused_parameters=True keeps one order"
            )
        saved = {"model": trainer.model, "optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
        elsewhere = [*saved.values(), *self._attachment.state.values()]
        elsewhere += [trainer, trainer.model_wrapped, trainer.args, trainer.state, trainer.control]
        callbacks = Callbacks(trainer.callback_handler.callbacks[1:], elsewhere)
        self._counting = {**callbacks.by_name, "state": trainer.state}
        state = {
            **saved,
            "trainer": Progress(trainer, elsewhere, self._attachment.options.volatile),
            "callbacks": callbacks,
            "best": self.best,
        }
        last = trainer.state.max_steps
        # The running sums depend on how often they are logged, which may change.
        self._attachment.begin(state, last, last, unchecked=("trainer", "best"))
        attempt = self._attachment.attempt
        assert attempt is not None
        self._take_up_notes()
        if attempt.loop.step == 0 and attempt.ranks.first:
            store_processor(attempt.add_artifact, trainer.processing_class)

    def _take_up_notes(self) -> None:
        assert self._attachment.attempt is not None
        bookmark = self._attachment.attempt.loop.bookmark
        self._at_epoch_start = bookmark.saved_notes or {}
        bookmark.take_notes = lambda: self._at_epoch_start

    def _has_steps_left(self, after: int = 0) -> bool:
        state = self._trainer.state
        assert self._epoch is not None
        is_within = state.global_step < state.max_steps and self._epoch + after < state.num_train_epochs
        return is_within and not self.driven.is_over

    def _read(self, loader: Any) -> Iterator[Any]:
        make_late_generators(loader)
        self._has_given_batch = False
        batches = self._batches = self.driven.open_batches(loader)
        while True:
            if self._is_update_done:  # It has also been logged, evaluated and saved by now.
                self._is_update_done = False
                self.driven.end_step()
            try:
                batch = next(batches)
            except StopIteration:
                return
            if self.driven.passes_over_batch():
                for _ in range(self._trainer.args.gradient_accumulation_steps - 1):
                    next(batches, None)
                continue
            self.driven.begin_step()
            self._has_given_batch = True
            yield batch


def _numbers_of(holders: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    def is_number(value: Any) -> bool:
        return type(value) in (int, float, bool) and not is_clock_reading(value)

    return {key: {name: one for name, one in vars(its).items() if is_number(one)} for key, its in holders.items()}


def _set_numbers(holders: Mapping[str, Any], numbers: Mapping[str, Mapping[str, Any]]) -> None:
    for key in holders.keys() & numbers.keys():
        vars(holders[key]).update(numbers[key])


def _find_checkpoint(given: Any, folder: str | None) -> Any:
    if given is not True:
        return given
    if folder and os.path.isdir(folder):
        return get_last_checkpoint(folder)
    return None
