"""One call of `fit`: follows Lightning through its loops, and takes a resumed one back to its place.

A callback hears that `fit` has its ranks, that a batch has come, and what has gone wrong. The other moments have no
hook, since they lie before or after all hooks of a kind, so there a method of a loop is wrapped.
"""

import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from milepost.adapters.attachment import Attachment
from milepost.adapters.lightning import settings
from milepost.adapters.lightning.feeding import Feeding
from milepost.adapters.lightning.hooked import AveragedWeights, Callbacks, Hooked, PathsAndClocks
from milepost.adapters.lightning.logged import Logged
from milepost.adapters.lightning.packages import callbacks_of_kind, part_of
from milepost.adapters.lightning.pickling import Wraps, reduced_to
from milepost.adapters.lightning.progress import Progress, as_in_epoch, dials_of
from milepost.core.checkpoint.weights import WITH_AVERAGE
from milepost.core.run.guard import GoingBack, cannot_go_back
from milepost.core.run.opening.swept import trials_folder
from milepost.core.run.signals import STOP_SIGNALS
from milepost.core.run.stepping.driven import DrivenLoop
from milepost.core.store.orders import scratch_folder


class Fitting:
    """Its wrappers stay on until `wraps` is closed."""

    def __init__(self, trainer: Any, attachment: Attachment, wraps: Wraps) -> None:
        self.failure: BaseException | None = None  # Lightning turns a KeyboardInterrupt into an exit.
        self._trainer = trainer
        self._attachment = attachment
        self._wraps = wraps
        self._feeding = Feeding(trainer, attachment.state, wraps)
        self._find_checkpoint: Callable[[], Any] = lambda: None
        self._training: _Training | None = None
        self._add_callback()
        # It is where `ckpt_path` is looked up, and also `trainer.ckpt_path` and what SLURM's requeuing has left.
        wraps.wrap(trainer._checkpoint_connector, "_select_ckpt_path", self._put_off_checkpoint)
        wraps.wrap(trainer.fit_loop, "on_run_start", self._begin)
        wraps.wrap(trainer.fit_loop, "run", self._run)

    def _add_callback(self) -> None:
        trainer = self._trainer
        kind = part_of(trainer).Callback
        hooks = {
            "__module__": __package__,
            "__reduce__": lambda callback: reduced_to(kind, callback),
            "setup": lambda *unused, **others: self._claim(),
            "on_train_batch_start": lambda *unused: self._attachment.driven.begin_step(),  # type: ignore[union-attr]
            "on_exception": lambda callback, trainer, module, error: setattr(self, "failure", error),
        }
        callback = type("Milepost", (kind,), hooks)()
        trainer.callbacks.insert(0, callback)  # What the others log as a batch starts belongs to its step.
        self._wraps.callback(lambda: trainer.callbacks.remove(callback))

    def _put_off_checkpoint(self, plain: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        def find() -> Any:
            with suppress(ValueError):  # For "best" or "hpc", there is none.
                return plain(*arguments, **options)

        self._find_checkpoint = find

    def _claim(self) -> None:
        trainer = self._trainer
        settings.refuse_inexact(trainer)
        _take_signals(trainer, self._wraps)
        config, free_keys = settings.config_of(trainer)
        claimed = self._attachment.claim(config, free_keys, best=settings.best_metric(trainer))
        if claimed.has_history:
            self._feeding.rehearse()
        self._attachment.set_aside(self._find_checkpoint(), "ckpt_path", "load_from_checkpoint")
        for doubt in settings.doubts(trainer):
            self._attachment.doubt(doubt)
        aside = scratch_folder()
        for saver in callbacks_of_kind(trainer, "ModelCheckpoint"):
            if aside is not None:  # Its files would take the real run's names, or be found by `ckpt_path="last"`.
                saver.dirpath = str(aside / "lightning")
            elif "sweep" in claimed.launch.meta:
                saver.dirpath = trials_folder(saver.dirpath or f"{trainer.default_root_dir}/checkpoints", claimed.name)

    def _begin(self, plain: Callable[[], None]) -> None:
        """Only after `on_train_start`, so that all set-up code does the same in every launch."""
        if self._training is None:
            plain()
            self._training = _Training(self._trainer, self._attachment, self._feeding, self._wraps)

    def _run(self, plain: Callable[[], None]) -> None:
        """When the guard goes back, the loop over epochs begins anew, without its set-up."""
        while True:
            with suppress(GoingBack):
                return plain()
            assert self._training is not None
            self._training.go_back()


class _Training:
    """From the first epoch on. Making it restores the state."""

    def __init__(self, trainer: Any, attachment: Attachment, feeding: Feeding, wraps: Wraps) -> None:
        self._trainer = trainer
        self._attachment = attachment
        self._feeding = feeding
        self._progress = Progress(trainer)
        self._fit_loop = trainer.fit_loop
        self._epoch_loop = trainer.fit_loop.epoch_loop

        module = trainer.lightning_module
        data = trainer.datamodule
        schedulers = [one.scheduler for one in trainer.lr_scheduler_configs]
        elsewhere = [module, *trainer.optimizers, *schedulers, *attachment.state.values()]
        of_lightning = vars(part_of(trainer).LightningModule())
        owners = {"module": Hooked(trainer, module, elsewhere, of_lightning)}
        if data is not None:
            owners["datamodule"] = Hooked(trainer, data, elsewhere)
        # They follow the cadences, which a resume may change, and may count seconds under any name.
        unchecked = {
            "trainer": self._progress,
            "logged": Logged(trainer),
            "adjusted": dials_of(trainer),
            "callbacks": Callbacks(trainer, elsewhere),
            WITH_AVERAGE: AveragedWeights(trainer),
            **owners,
        }
        self._owners = list(owners.values())
        self._paths_and_clocks = PathsAndClocks(trainer)
        # They are loaded in this order. Hooks are to find the weights there, and some set a rate as they load.
        state = {"model": module, **unchecked, **_trained(trainer)}
        self._length = settings.length_of_training(trainer), settings.expected_steps(trainer)
        self._take_up(attachment.begin(state, *self._length, unchecked=list(unchecked)))

        if self._driven.is_over or self._has_nothing_left():
            self._end_at_once()
            return
        wraps.wrap(self._fit_loop, "on_advance_start", self._begin_epoch)
        wraps.wrap(self._epoch_loop, "on_run_start", self._reach_batches)
        wraps.wrap(self._epoch_loop, "advance", self._before_batch)
        wraps.wrap(self._fit_loop, "on_advance_end", self._end_epoch)
        wraps.wrap(self._fit_loop, "on_run_end", self._end)
        wraps.wrap(trainer, "save_checkpoint", self._save_file)

    def go_back(self) -> None:
        if any(one._initialized for one in callbacks_of_kind(self._trainer, "StochasticWeightAveraging")):
            raise cannot_go_back("StochasticWeightAveraging has begun, and has replaced the scheduler")
        self._feeding.put_back()
        self._take_up(self._attachment.go_back(*self._length))

    def _take_up(self, driven: DrivenLoop) -> None:
        """The state has just been restored."""
        feeding = self._feeding
        self._driven = driven
        self._is_reopened = False
        self._has_begun_epoch = False
        assert self._attachment.attempt is not None
        self._loop = self._attachment.attempt.loop
        bookmark = self._loop.bookmark
        notes = bookmark.saved_notes or {}
        feeding.begin(self._owners, notes.get("data"), is_fork=bookmark.is_fork)
        if not bookmark.is_fork:
            self._paths_and_clocks.load_state_dict(notes.get("callbacks", {}))
        self._progress.load_again()
        # How things stood before the hooks of this epoch. A resume calls those again, and they must do as they did.
        self._epoch_start: dict[str, Any] = notes.get("epoch start", {"data": {}})
        feeding.settings.load_state_dict(self._epoch_start["data"])
        bookmark.take_notes = lambda: {
            "data": feeding.state_dict(),
            "callbacks": self._paths_and_clocks.state_dict(),
            "epoch start": self._epoch_start,
        }
        self._named_files = _count_named_files(self._trainer)

    def _has_nothing_left(self) -> bool:
        trainer = self._trainer
        return 0 <= trainer.max_steps <= trainer.global_step or 0 <= trainer.max_epochs <= trainer.current_epoch

    def _end_at_once(self) -> None:
        self._driven.finish(is_epoch_over=False)
        if self._driven.is_over and self._progress.is_in_epoch:  # Its last checkpoint came before these hooks.
            self._fit_loop.on_advance_end()
        if not self._has_nothing_left():
            self._trainer.should_stop = True

    def _begin_epoch(self, plain: Callable[[], None]) -> None:
        epoch = self._trainer.current_epoch
        if self._has_begun_epoch:
            self._feeding.training.loaders.end()
        self._has_begun_epoch = True
        self._driven.begin_epoch(epoch)
        if self._driven.resumes_in_epoch:
            self._progress.set_to(self._epoch_start["progress"])
            if epoch == 0 and self._feeding.begins_early:
                self._feeding.reopen()
                self._is_reopened = True
        else:
            self._feeding.leave_checkpoint()
            self._fit_loop.setup_data()
            self._note_epoch_start()
        self._loop.bookmark.lead_in(self._loop.step)  # Again, since new loaders may have drawn random numbers.
        with self._feeding.settings.watching():
            plain()

    def _note_epoch_start(self) -> None:
        self._epoch_start = {"progress": self._progress.state_dict(), "data": self._feeding.settings.state_dict()}

    def _reach_batches(self, plain: Callable[[Any], None], fetcher: Any) -> None:
        if not self._driven.resumes_in_epoch:
            plain(fetcher)
            self._driven.reach_batches()
            return
        with as_in_epoch(self._trainer, 0):  # Or it would begin a pass of its own.
            plain(fetcher)
        if not self._is_reopened:
            self._feeding.reopen()
        self._progress.load_again()
        self._driven.reach_batches()
        self._progress.set_batches_done(self._feeding.batches_done)

    def _before_batch(self, plain: Callable[[Any], None], fetcher: Any) -> None:
        if not self._epoch_loop._should_accumulate():  # Whether the last batch's gradients wait for more.
            self._driven.end_step()
        plain(fetcher)

    def _end_epoch(self, plain: Callable[[], None]) -> None:
        self._driven.end_batches()
        trainer = self._trainer
        is_cut_short = not trainer.is_last_batch and 0 <= trainer.max_steps <= trainer.global_step
        if is_cut_short:  # Lightning now calls the hooks for an epoch's end, which a longer launch must not have had.
            self._driven.finish(is_epoch_over=False)
        with self._feeding.settings.watching():
            plain()

    def _save_file(self, plain: Callable[..., None], *arguments: Any, **options: Any) -> None:
        """A resume from before its first `last.ckpt` would leave that stale, and go on in `last-v1.ckpt`."""
        plain(*arguments, **options)
        count = _count_named_files(self._trainer)
        if count > self._named_files and not self._driven.is_finished:
            self._named_files = count
            self._loop.save_soon(is_spare=True)

    def _end(self, plain: Callable[[], None]) -> None:
        """Before `on_train_end`, which may put averaged weights into the model. A relaunch calls that again."""
        if not self._driven.is_finished:
            self._feeding.training.loaders.end()
            self._note_epoch_start()
            self._driven.finish(is_epoch_over=True)
        plain()


def _count_named_files(trainer: Any) -> int:
    savers = callbacks_of_kind(trainer, "ModelCheckpoint")
    return sum(bool(path) for one in savers for path in (one.best_model_path, one.last_model_path))


def _trained(trainer: Any) -> dict[str, Any]:
    state: dict[str, Any] = {}
    schedulers = [one.scheduler for one in trainer.lr_scheduler_configs]
    for name, objects in (("optimizer", trainer.optimizers), ("scheduler", schedulers)):
        if len(objects) == 1:
            state[name] = objects[0]
        elif objects:
            state[f"{name}s"] = dict(enumerate(objects))
    if trainer.scaler is not None:
        state["scaler"] = trainer.scaler
    elif trainer.precision_plugin.state_dict():
        state["precision"] = trainer.precision_plugin
    return state


def _take_signals(trainer: Any, wraps: Wraps) -> None:
    """Lightning's handler of SIGTERM would end training without a save, so it is not installed.

    The one that requeues a SLURM job is, before ours, which then calls it once the run is saved.
    """
    connector = trainer._signal_connector

    def requeue(plain: Callable[..., None], *arguments: Any) -> None:
        with Wraps() as without:  # Its checkpoint is not needed, and would wait for ranks that had no signal.
            without.replace(trainer, "save_checkpoint", lambda path: None)
            plain(*arguments)

    def put_back(number: int, ours: Any, before: Any) -> None:
        if signal.getsignal(number) is ours:  # Or the script holds the run open.
            signal.signal(number, before)

    wraps.wrap(connector, "_slurm_sigusr_handler_fn", requeue)
    connector.register_signal_handlers()
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS if number != signal.SIGTERM}
    connector.teardown()
    for number, handler in handlers.items():
        if signal.getsignal(number) is not handler:
            wraps.callback(put_back, number, handler, signal.signal(number, handler))
    wraps.replace(connector, "register_signal_handlers", lambda: None)
