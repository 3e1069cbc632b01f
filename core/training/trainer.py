"""The training loop."""

import copy
import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from functools import partial
from typing import Any

from torch import Tensor

from milepost.core.errors import UsageError, suggest
from milepost.core.notices import logger
from milepost.core.ranks.group import current_ranks
from milepost.core.rng import branched_rng, capture_rng, derive_seed, restore_rng, seed_all
from milepost.core.run.attempt import Attempt
from milepost.core.run.batches.batches import Batches
from milepost.core.run.determinism import deterministic_where_possible
from milepost.core.run.guard import GoingBack
from milepost.core.run.launch import Launch
from milepost.core.run.opening.claim import Claim
from milepost.core.run.recording.reduction import Reduction
from milepost.core.run.recording.values import Scalar
from milepost.core.run.stepping.loop_exit import LoopExit
from milepost.core.store.files import StrPath
from milepost.core.store.folder import resolve_root
from milepost.core.training.config import Config
from milepost.core.training.config_checks import validated
from milepost.core.training.devices import choose_device
from milepost.core.training.ema_snapshots import EMASnapshots
from milepost.core.training.evaluation import Evaluator, Stage, as_loaders
from milepost.core.training.hooks.callback import Callback
from milepost.core.training.hooks.callback_dict import CallbackDict
from milepost.core.training.launching import trainer_launch
from milepost.core.training.method import Method
from milepost.core.training.metrics.levels import TRAINING
from milepost.core.training.metrics.metric_log import MetricLog
from milepost.core.training.metrics.metric_objects import find_metric_objects
from milepost.core.training.metrics.shared_metrics import SharedMetricLog
from milepost.core.training.optimization.schedule import warn_if_spent
from milepost.core.training.save_hooks import SaveHooks
from milepost.core.training.state import LoopState, TrainerState, average_names
from milepost.core.training.step import TrainingStep
from milepost.core.training.stored_weights import find_weights, warm_start, weights_from, weights_kept
from milepost.core.training.strategies.parallel import Parallel
from milepost.core.training.strategies.plan import apply_strategies
from milepost.core.training.strategies.precision import Precision
from milepost.core.training.stream import training_batches
from milepost.core.training.updater import Updater


class BaseTrainer:
    """Trains a `Method` in a run that its caller has claimed. `milepost.Trainer` adds the claiming."""

    # The order of the hooks leaves these to be built in set-up, each between the two hooks that announce it.
    model: Method
    strategies: list[str]
    _updater: Updater
    _batches: Batches
    _validation: list[Iterable[Any]]
    _global_batch: int
    _epoch_length: int

    def __init__(
        self,
        config: Config | Mapping[str, Any] | None = None,
        *,
        callbacks: Mapping[str, Callback] | Sequence[Callback] = (),
        root: StrPath | None = None,
        fork: StrPath | None = None,
    ) -> None:
        if isinstance(config, Mapping) and "model" in config:
            raise UsageError("give the config's `model` group to the method, and the rest to the Trainer")
        self.config = config if isinstance(config, Config) else validated(Config, config or {})
        self._root = resolve_root(root)
        self._fork = None if fork is None else os.fspath(fork)
        self._ranks = current_ranks()
        self.device = choose_device(self.config.trainer.device)
        self._parallel = Parallel(self.config.trainer, self._ranks, self.device)
        self._precision = Precision(self.config.strategy.precision, self.device)
        self._metric_log = MetricLog(self._record)
        if self._parallel.kind is not None:
            self._metric_log = SharedMetricLog(self._record, self._record_shares, self._ranks)

        self.after_backward: list[Callable[[], None]] = []
        self.callbacks = CallbackDict(self.config, self)
        self.callbacks.log_to(self._metric_log)
        if not isinstance(callbacks, Mapping):
            callbacks = {f"callback_{index}": one for index, one in enumerate(callbacks, len(self.callbacks))}
        for name, callback in callbacks.items():
            self.callbacks.add(name, callback)
        self._call = self.callbacks.call
        self._ema_snapshots = EMASnapshots(self.config.trainer, self.callbacks)
        self._evaluator = Evaluator(self.callbacks, self._metric_log, self.device, self._precision, self.config.seed)

        self._progress = LoopState()
        self._claim: Claim | None = None  # The newest run, which later passes add their scores to.
        self._prepared: Method | None = None
        self._trained: Method | None = None
        self._unchecked_metric: str | None = None

    def launch_for(self, model: Method) -> Launch:
        method = type(model)
        launch = trainer_launch(self._config_with(model), self._root, method.__name__, method, self.callbacks.watchers)
        return dataclasses.replace(launch, fork=self._fork)

    def train_in(self, claim: Claim, model: Method, dataset: Any, validation: Any) -> None:
        self._adopt(model)
        self._trained = model
        self._claim = claim
        replay = claim.launch.replay  # Unless it is to make a checkpoint, it is only for its observers.
        self.callbacks.outlives_watchers = replay is None or replay.checkpoint is not None
        self._metric_log.clear()
        with self._kernels(), ExitStack() as ending:
            try:
                attempt = self._set_up(claim, dataset, validation, ending)
                self._train_guarded(attempt)
                self._call("on_train_end", model, iteration=self.step)
            except BaseException as error:
                if claim.attempt is not None and claim.attempt.is_open:
                    claim.attempt.loop.stop_looking_ahead()
                    claim.attempt.loop.leave_step(LoopExit.EXCEPTION)  # A main function may catch it, and return.
                    if isinstance(error, Exception):
                        with suppress(OSError):
                            claim.attempt.loop.wait_alone()  # A save in flight is announced before the last hook.
                raise
            finally:
                if not claim.is_inherited:  # A child that a hook has forked is only leaving.
                    self._call("on_app_end", model, iteration=self.step)

    def validate(self, model: Method, data: Any, checkpoint: StrPath | None = None) -> list[dict[str, float]]:
        """Evaluate on one or several loaders, and return each one's metrics. After `run`, the run gets them too.

        `checkpoint` is a reference, a path or "best", whose weights stand in for the model's meanwhile.
        """
        return self._evaluate("validation", model, data, checkpoint)

    def test(self, model: Method, data: Any, checkpoint: StrPath | None = None) -> list[dict[str, float]]:
        """As `validate`, with `test_step` and the test hooks."""
        return self._evaluate("test", model, data, checkpoint)

    # Training.

    def _train_guarded(self, attempt: Attempt) -> None:
        while True:
            with suppress(GoingBack):
                return self._train(attempt)
            self._call("on_load_checkpoint_start", self.model)
            attempt.go_back()
            self.model.resume_iter = self._progress.resume_iter
            self._call("on_load_checkpoint_end", self.model, iteration=self.step)
            self._begin_training()

    def _train(self, attempt: Attempt) -> None:
        settings = self.config.trainer
        loop = attempt.loop
        log = self._metric_log
        progress = self._progress
        self._unchecked_metric = settings.best_metric
        self._pick_up(attempt)
        training_step = TrainingStep(
            self.model,
            self._batches,
            settings.grad_accum_rounds,
            self.device,
            self._precision,
            self._updater,
            self.callbacks,
            log,
            self.after_backward,
        )
        last = loop.begin_loop(loop.step if self.should_stop else settings.max_iter)
        while loop.step < last:
            step = loop.begin_step()
            while step in loop.decisions.steps and loop.decisions.passes_over(step):
                self._batches.pass_over(settings.grad_accum_rounds)
            if self._ends_epoch(step - 1):
                self._call("on_train_epoch_begin", self.model, iteration=step)
            with log.within("training_step", TRAINING):
                training_step.run(step)
            log.close_step()
            self._ema_snapshots.after_step(attempt, self.model, step)
            if self._ends_epoch(step):
                log.show_epoch()
                self._call("on_train_epoch_end", self.model, iteration=step)
                log.close_epoch()
            if settings.validates_at(step):
                self._validate(attempt)
            if self._ranks.size > 1:  # One rank's wish stops all.
                self.should_stop = bool(self._ranks.highest(self.should_stop)[0])
            loop.may_look_ahead = not (
                progress.validation_due or progress.should_stop or settings.validates_at(step + 1)
            )
            if progress.should_stop:
                loop.end_with_step()
            loop.end_step()  # Saves and stop signals take effect here.
            if progress.should_stop:
                break
        loop.end_loop()
        loop.ensure_saved()

    def _ends_epoch(self, step: int) -> bool:
        return step * self._global_batch % self._epoch_length < self._global_batch

    def _pick_up(self, attempt: Attempt) -> None:
        """Before a resumed run's first step: the validation that a stop signal cut short."""
        loop = attempt.loop
        if self._progress.validation_due:
            loop.begin_loop(loop.step)  # An empty loop ends set-up, so that points belong to the restored step.
            loop.end_loop()
            self._validate(attempt)
            loop.save_again()
        last = self.config.trainer.max_iter
        if attempt.resumed and loop.step >= last:
            logger.info(f"no step is left to train: trainer.max_iter={last}, and the run is at step {loop.step}")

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

    # Validation and test.

    def _validate(self, attempt: Attempt) -> None:
        """A stop signal cuts validation short. It then counts as not begun, and the next attempt starts with it."""
        self._updater.warn_of_untrained()  # A callback may have unfrozen some since the first step.
        callbacks_before = copy.deepcopy(self.callbacks.state_dict())
        metrics_before = copy.deepcopy(self._metric_log.state_dict())
        should_stop_before = self.should_stop
        results = self._evaluator.run(
            "validation", self.model, self._validation, self.step, lambda: attempt.loop.stop_requested
        )
        self._progress.validation_due = results is None
        if results is None:
            self.callbacks.load_state_dict(callbacks_before)
            self._metric_log.load_state_dict(metrics_before)
            self.should_stop = should_stop_before
        else:
            self._check_best_metric()

    def _check_best_metric(self) -> None:
        """Once, and only a warning: a later step may log the metric, or `milepost eval` attach it."""
        metric = self._unchecked_metric
        self._unchecked_metric = None
        if metric is None or metric in self._metric_log.names():
            return
        names = self._metric_log.names()
        alike = [name for name in names if name[:3] == metric[:3]]  # Or `val_loss` gets a training loss.
        logger.warning(
            f"trainer.best_metric={metric!r} has not been logged by step {self.step}. Unless it comes "
            f"later, or from `milepost eval`, no checkpoint is the best.{suggest(metric, alike or names)}"
        )

    def _evaluate(self, stage: Stage, model: Method, data: Any, checkpoint: StrPath | None) -> list[dict[str, float]]:
        if model is not self._prepared:
            used = isinstance(model, Method) and model._metric_log is not None
            self._adopt(model)
            # Setting it up once more would reset the EMAs that another trainer made, and repeat the warm start.
            with weights_kept(model) if used else nullcontext():
                self._init_model()
            self._metric_log.drop_step()
        loaders = self._loaders(data)
        callbacks_before = copy.deepcopy(self.callbacks.state_dict())
        should_stop_before = self.should_stop
        path = self._ranks.once(lambda: find_weights(checkpoint, self._root, self.config.name, self.attempt))
        with self._kernels(), weights_from(path, model), self._metric_log.diverted() as points:
            results = self._evaluator.run(stage, model, loaders, self.step, lambda: False) or []
        self.callbacks.load_state_dict(callbacks_before)  # This pass is no part of training, and must not count for it.
        self.should_stop = should_stop_before
        if model is self._trained and self.attempt is not None:
            self.attempt.attach_scores(points, path)
        return [{name: float(value) for name, value in result.items()} for result in results]

    def _loaders(self, data: Any) -> list[Iterable[Any]]:
        # Under FSDP each forward pass needs every rank, so they cannot take shares of uneven size.
        return as_loaders(data, self.config.dataloader_train.batch_size, split=self._parallel.kind == "ddp")

    # Set-up.

    def _config_with(self, model: Method) -> Config:
        if not isinstance(model, Method):
            raise UsageError(f"the Trainer takes a subclass of milepost.Method, not a {type(model).__name__}")
        return self.config.model_copy(update={"model": model.config})

    def _kernels(self) -> AbstractContextManager[None]:
        return deterministic_where_possible() if self.config.trainer.deterministic else nullcontext()

    def _adopt(self, model: Method) -> None:
        self.config = self._config_with(model)
        self.model = model
        model._metric_log = self._metric_log
        for callback in self.callbacks.values():
            callback.config = self.config

    def _set_up(self, claim: Claim, dataset: Any, validation: Any, ending: ExitStack) -> Attempt:
        config = self.config
        model = self.model
        call = self._call
        seed_all(derive_seed(config.seed))
        call("on_app_begin")
        self._init_model()

        call("on_optimizer_init_start", model)
        self._updater = Updater(model, config.trainer.max_iter, self._metric_log, self._parallel)
        call("on_optimizer_init_end", model)

        call("on_load_checkpoint_start", model)
        self._metric_log.close_step()
        state = TrainerState(config, model, self.callbacks, self._metric_log, self._updater.masters)
        self._progress = state.loop
        attempt = self._begin(claim, state, ending)
        model.resume_iter = self._progress.resume_iter
        call("on_load_checkpoint_end", model, iteration=self.step)

        call("on_dataloader_init_start", model, iteration=self.step)
        self._batches = ending.enter_context(closing(training_batches(dataset, config, self.device)))
        self._global_batch = config.global_batch
        self._epoch_length = len(self._batches.dataset)
        state.data.attach(self._batches)
        self._validation = self._loaders(validation)
        given = self._validation[0] if len(self._validation) == 1 else self._validation
        call("on_dataloader_init_end", model, self._batches, given if self._validation else None, iteration=self.step)

        for name in model.optimizer_dict:
            model.model_dict[name].train()
        warn_if_spent(model.scheduler_dict, config.trainer.max_iter)
        self._begin_training()
        return attempt

    def _begin_training(self) -> None:
        self._call("on_train_begin", self.model, iteration=self.step)
        self._progress.resume_iter = self.model.resume_iter
        if self.step:  # What set-up logs counts only once.
            self._metric_log.drop_step()
        else:
            self._metric_log.close_step()
            for masters in self._updater.masters.values():
                masters.take_changes()  # A set-up hook may have loaded weights.

    def _init_model(self) -> None:
        self._call("on_model_init_start", self.model)
        self._parallel.place(self.model)
        has_history = self._claim is not None and self._claim.has_history
        if self.config.trainer.warm_start is not None and not has_history:
            warm_start(self.model, self._root, self.config.trainer.warm_start)
        self.model.grad_scaler = self._precision.scaler
        averages = average_names(self.callbacks)
        self.strategies = apply_strategies(self.model, self.config.strategy, self._precision, averages)
        self._call("on_model_init_end", self.model)
        self.strategies += self._parallel.spread(self.model)
        self.model._check_contract()
        self._metric_log.objects = find_metric_objects(self.model, self.callbacks)
        self._prepared = self.model

    def _begin(self, claim: Claim, state: TrainerState, ending: ExitStack) -> Attempt:
        if not self._ranks.first:  # Set-up drew the same numbers on all ranks, and the steps must not.
            restore_rng(branched_rng(capture_rng(), self._ranks.rank))
        arithmetic = {
            "micro-batch size": self.config.dataloader_train.batch_size,
            "device": self.device.type,
            "parallelism": self._parallel.kind,
        }
        hooks = ending.enter_context(closing(SaveHooks(self.callbacks, self.model)))
        return claim.begin(
            state.objects,
            adapt=state.adapt,
            listener=hooks,
            arithmetic=arithmetic,
            strategies=self.strategies,
            unchecked=("callbacks", "metrics", "trainer"),  # They follow the cadences, which a resume may change.
        )

    # What callbacks may ask and tell. `TrainerView` describes it.

    @property
    def attempt(self) -> Attempt | None:
        return None if self._claim is None else self._claim.attempt

    @property
    def step(self) -> int:
        attempt = self.attempt
        return 0 if attempt is None else attempt.loop.step

    @property
    def epoch(self) -> int:
        return max(self.step - 1, 0) * self._global_batch // self._epoch_length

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
        return self._updater.grad_norms()

    def add_artifact(self, name: str, content: bytes | StrPath) -> None:
        claim = self._claim
        if claim is None:
            return
        is_over = claim.attempt is not None and not claim.attempt.is_open
        if claim.is_inherited or not is_over:  # A forked child is refused, where a pass after `run` is let off.
            claim.add_artifact(name, content)

    def alert(self, text: str, title: str | None = None, level: str = "warning") -> None:
        if self._claim is not None:
            self._claim.when_begun(lambda attempt: attempt.alert(text, title, level))

    def skip_update(self, flag: Tensor) -> None:
        self._updater.skip(flag)
