"""The trainer: setting a run up in the order of the hooks, ending it, and evaluating outside it."""

import copy
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from itertools import chain
from typing import Any

from milepost.core.errors import UsageError
from milepost.core.ranks.group import current_ranks
from milepost.core.rng import branched_rng, capture_rng, derive_seed, private_rng, restore_rng, seed_all
from milepost.core.run.attempt import Attempt
from milepost.core.run.batches.batches import Batches
from milepost.core.run.determinism import deterministic_where_possible
from milepost.core.run.guard import GoingBack
from milepost.core.run.launch import Launch
from milepost.core.run.opening.claim import Claim
from milepost.core.run.stepping.loop_exit import LoopExit
from milepost.core.store.files import StrPath
from milepost.core.store.root import resolve_root
from milepost.core.training.config import Config
from milepost.core.training.config_checks import validated
from milepost.core.training.devices import choose_device
from milepost.core.training.dry_passes import lazy_layers, make_lazy_layers_of_method, require_made, traceless
from milepost.core.training.epochs import Epochs, epochs_of, with_last_step
from milepost.core.training.evaluation import Evaluator, Stage, as_loaders, enter_training_mode, limited
from milepost.core.training.hooks.callback import Callback
from milepost.core.training.hooks.callback_dict import CallbackDict
from milepost.core.training.launching import trainer_launch
from milepost.core.training.looping.ema_snapshots import EMASnapshots
from milepost.core.training.looping.loop import TrainingLoop
from milepost.core.training.looping.step import TrainingStep
from milepost.core.training.looping.updater import Updater
from milepost.core.training.method import Method
from milepost.core.training.metrics.metric_log import MetricLog
from milepost.core.training.metrics.metric_objects import find_metric_objects
from milepost.core.training.metrics.shared_metrics import SharedMetricLog
from milepost.core.training.optimization.schedule import warn_if_spent
from milepost.core.training.save_hooks import SaveHooks
from milepost.core.training.state import LoopState, TrainerState, average_names
from milepost.core.training.stored_weights import find_weights, warm_start, weights_from, weights_kept
from milepost.core.training.strategies.parallel import Parallel
from milepost.core.training.strategies.plan import apply_strategies
from milepost.core.training.strategies.precision import Precision
from milepost.core.training.stream import peek, training_batches
from milepost.core.training.view import ViewedTrainer


class BaseTrainer(ViewedTrainer):
    """Trains a `Method` in a run that its caller has claimed. `milepost.Trainer` adds the claiming."""

    # The order of the hooks leaves these to be built in set-up, each between the two hooks that announce it.
    model: Method
    strategies: list[str]
    _batches: Batches
    _validation: list[Iterable[Any]]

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
        self._given_settings = self.config.trainer  # `config` gets the last step that follows from them.
        self._root = resolve_root(root)
        self._fork = None if fork is None else os.fspath(fork)
        self._ranks = current_ranks()
        self.device = choose_device(self.config.trainer.device)
        self._parallel = Parallel(self.config.trainer, self._ranks, self.device)
        self._precision = Precision(self.config.strategy.precision, self.device)
        self._metric_log = MetricLog(self._record)
        if self._parallel.kind is not None:
            self._metric_log = SharedMetricLog(self._record, self._record_shares, self._ranks)

        self.callbacks = CallbackDict(self.config, self)
        self.callbacks.log_to(self._metric_log)
        if not isinstance(callbacks, Mapping):
            callbacks = {f"callback_{index}": one for index, one in enumerate(callbacks, len(self.callbacks))}
        for name, callback in callbacks.items():
            self.callbacks.add(name, callback)
        self._call = self.callbacks.call
        self._ema_snapshots = EMASnapshots(self.config.trainer, self.callbacks)
        self._evaluator = Evaluator(self._call, self._metric_log, self.device, self._precision, self.config.seed)

        self._progress = LoopState()
        self._claim = None
        self._prepared: Method | None = None
        self._trained: Method | None = None

    def launch_for(self, model: Method) -> Launch:
        method = type(model)
        launch = trainer_launch(self._config_with(model), self._root, method.__name__, method, self.callbacks)
        return dataclasses.replace(launch, fork=self._fork)

    def train_in(self, claim: Claim, model: Method, dataset: Any, validation: Any) -> None:
        epochs = None
        if self._given_settings.max_epochs is not None:
            epochs = epochs_of(self.config, len(training_batches(dataset, self.config, self.device).dataset))
        self._adopt(model, self._training_config(model, epochs))
        self._trained = model
        self._claim = claim
        replay = claim.launch.replay  # Unless it is to make a checkpoint, it is only for its observers.
        self.callbacks.outlives_watchers = replay is None or replay.checkpoint is not None
        self._metric_log.clear()
        with self._kernels(), ExitStack() as ending:
            try:
                attempt = self._set_up(claim, dataset, validation, ending)
                self._check_sanity()
                self._train_guarded(attempt)
                self._call("on_train_end", model, iteration=self.step)
            except BaseException as error:
                self._end_with(error, claim)
                raise
            finally:
                if not claim.is_inherited:  # A child that a hook has forked is only leaving.
                    self._call("on_app_end", model, iteration=self.step)

    def validate(self, model: Method, data: Any, checkpoint: StrPath | None = None) -> list[dict[str, float]]:
        """Evaluate, and return a dict of metrics for each loader. After `run`, the run gets them too.

        Args:
            model: The method.
            data: A data set, a `DataLoader`, a list of batches, or a list of data sets and loaders.
            checkpoint: "best", a reference or a path. Its weights stand in for the model's during the pass.
        """
        return self._evaluate("validation", model, data, checkpoint)

    def test(self, model: Method, data: Any, checkpoint: StrPath | None = None) -> list[dict[str, float]]:
        """As `validate` with the same `model`, `data` and `checkpoint`, but with `test_step` and the test hooks."""
        return self._evaluate("test", model, data, checkpoint)

    # Training.

    def _train_guarded(self, attempt: Attempt) -> None:
        while True:
            with suppress(GoingBack):
                return self._loop(attempt).run()
            self._call("on_load_checkpoint_start", self.model)
            attempt.go_back()
            self.model.resume_iter = self._progress.resume_iter
            self._call("on_load_checkpoint_end", self.model, iteration=self.step)
            self._begin_training()

    def _loop(self, attempt: Attempt) -> TrainingLoop:
        settings = self.config.trainer
        step = TrainingStep(
            self.model,
            self._batches,
            settings.grad_accum_rounds,
            self.device,
            self._precision,
            self._updater,
            self.callbacks,
            self._metric_log,
        )
        return TrainingLoop(
            attempt,
            settings,
            self._epochs,
            self._progress,
            step,
            self._evaluator,
            self._validation,
            self._ema_snapshots,
            self._ranks,
        )

    def _end_with(self, error: BaseException, claim: Claim) -> None:
        if claim.attempt is not None and claim.attempt.is_open:
            claim.attempt.loop.stop_looking_ahead()
            claim.attempt.loop.leave_step(LoopExit.EXCEPTION)  # A main function may catch it, and return.
            if isinstance(error, Exception):
                with suppress(OSError):
                    claim.attempt.loop.wait_alone()  # A save in flight is announced before the last hooks.
        if not claim.is_inherited:
            self._call("on_exception", self.model, error, iteration=self.step)

    # Validation and test.

    def _check_sanity(self) -> None:
        """The first batches of each loader. What is logged is checked and dropped, and all state is put back."""
        settings = self.config.trainer
        if self.step or not settings.num_sanity_val_steps or settings.limit_val_batches == 0:
            return
        count = None if settings.num_sanity_val_steps == -1 else settings.num_sanity_val_steps
        loaders = [limited(loader, count, "trainer.num_sanity_val_steps") for loader in self._validation]
        log = self._metric_log
        evaluator = Evaluator(self.callbacks.call_for_sanity, log, self.device, self._precision, self.config.seed)
        self.sanity_checking = True
        try:
            with traceless(self.model, self.callbacks), self._not_counting(), log.forgetting():
                evaluator.run("validation", self.model, loaders, 0, lambda: False)
        finally:
            self.sanity_checking = False

    @contextmanager
    def _not_counting(self) -> Iterator[None]:
        """For a pass that is no part of training: afterwards the callbacks have their state back."""
        callbacks_before = copy.deepcopy(self.callbacks.state_dict())
        should_stop_before = self.should_stop
        yield
        self.callbacks.load_state_dict(callbacks_before)
        self.should_stop = should_stop_before

    def _evaluate(self, stage: Stage, model: Method, data: Any, checkpoint: StrPath | None) -> list[dict[str, float]]:
        loaders = self._limited(stage, self._loaders(data))
        if model is not self._prepared:
            used = isinstance(model, Method) and model._metric_log is not None
            self._adopt(model, self._config_with(model))
            # Setting it up once more would reset the EMAs that another trainer made, and repeat the warm start.
            keeping = weights_kept(model) if used else nullcontext()
            with keeping:
                batches = chain.from_iterable(loaders)
                self._init_model(lambda: next(batches, None), lambda batch: getattr(model, f"{stage}_step")(batch, 0))
            self._metric_log.drop_step()
        path = self._ranks.once(lambda: find_weights(checkpoint, self._root, self.config.name, self.attempt))
        with self._not_counting(), self._kernels(), weights_from(path, model), self._metric_log.diverted() as points:
            results = self._evaluator.run(stage, model, loaders, self.step, lambda: False) or []
        if model is self._trained and self.attempt is not None:
            self.attempt.attach_scores(points, path)
        return [{name: float(value) for name, value in result.items()} for result in results]

    def _loaders(self, data: Any) -> list[Iterable[Any]]:
        # Under FSDP each forward pass needs every rank, so they cannot take shares of uneven size.
        return as_loaders(data, self.config.dataloader_train.batch_size, split=self._parallel.kind == "ddp")

    def _limited(self, stage: Stage, loaders: list[Iterable[Any]]) -> list[Iterable[Any]]:
        key = "limit_val_batches" if stage == "validation" else "limit_test_batches"
        return [limited(loader, getattr(self.config.trainer, key), f"trainer.{key}") for loader in loaders]

    # Set-up.

    def _config_with(self, model: Method) -> Config:
        if not isinstance(model, Method):
            raise UsageError(f"the Trainer takes a subclass of milepost.Method, not a {type(model).__name__}")
        return self.config.model_copy(update={"model": model.config, "trainer": self._given_settings})

    def _training_config(self, model: Method, epochs: Epochs | None) -> Config:
        """As the loop and the callbacks see it. The run stores it as it was given."""
        config = self._config_with(model)
        if config.trainer.limit_val_batches == 0:
            config = config.model_copy(update={"trainer": config.trainer.model_copy(update={"validation_iter": None})})
        if epochs is None:
            return config
        return with_last_step(config, epochs)

    def _kernels(self) -> AbstractContextManager[None]:
        if self.config.trainer.deterministic:
            return deterministic_where_possible()
        return nullcontext()

    def _adopt(self, model: Method, config: Config) -> None:
        self.config = config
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
        self._init_model(
            lambda: peek(training_batches(dataset, config, self.device)),
            lambda batch: [model.training_step(part, 1) for part in model.split_batch(batch)],
        )

        call("on_optimizer_init_start", model)
        self._updater = Updater(
            model,
            config.trainer.last_step,
            self._metric_log,
            self._parallel,
            shares_skips=self.callbacks.has_own_steering,
        )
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
        self._count_epochs()
        state.data.attach(self._batches)
        loaders = self._loaders(validation)
        self._validation = self._limited("validation", loaders)
        given = loaders[0] if len(loaders) == 1 else (loaders or None)
        call("on_dataloader_init_end", model, self._batches, given, iteration=self.step)

        for name in model.optimizer_dict:
            enter_training_mode(model.model_dict[name])
        warn_if_spent(model.scheduler_dict, self.config.trainer.last_step)
        self._begin_training()
        return attempt

    def _count_epochs(self) -> None:
        self._epochs = epochs_of(self.config, len(self._batches.dataset), self._progress.epoch_offset)
        if self._epochs.offset:  # Only the restored state tells of it, and it moves the last step.
            self._adopt(self.model, self._training_config(self.model, self._epochs))
            for schedule in self.model.scheduler_dict.values():
                schedule.max_iter = self.config.trainer.last_step

    def _begin_training(self) -> None:
        self._call("on_train_begin", self.model, iteration=self.step)
        self._progress.resume_iter = self.model.resume_iter
        if self.step:  # What set-up logs counts only once.
            self._metric_log.drop_step()
        else:
            self._metric_log.close_step()
            for masters in self._updater.masters.values():
                masters.take_changes()  # A set-up hook may have loaded weights.

    def _init_model(self, first_batch: Callable[[], Any], forward: Callable[[Any], object]) -> None:
        """The two arguments are for a model with lazy layers."""
        self._call("on_model_init_start", self.model)
        self._parallel.place(self.model)
        averages = average_names(self.callbacks)
        if lazy_layers(self.model):
            with private_rng(), self._precision.forward_pass():
                make_lazy_layers_of_method(self.model, forward, first_batch(), self.config.seed)
            if self._parallel.kind is not None:
                require_made(self.model, averages, "training on several ranks")
            if self._precision.pure:
                require_made(self.model, averages, f"strategy.precision={self.config.strategy.precision}")
        has_history = self._claim is not None and self._claim.has_history
        if self.config.trainer.warm_start is not None and not has_history:
            warm_start(self.model, self._root, self.config.trainer.warm_start)
        self.model.grad_scaler = self._precision.scaler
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
