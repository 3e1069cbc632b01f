"""The training loop."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

from torch import Tensor

from milepost.core.errors import UsageError, suggest
from milepost.core.notices import logger
from milepost.core.rng import branched_rng, capture_rng, derive_seed, restore_rng, seed_all
from milepost.core.run.batches.batches import Batches
from milepost.core.run.exactness import make_deterministic
from milepost.core.run.recording.values import Scalar
from milepost.core.run.run_writer import open_writer
from milepost.core.run.writer import Writer
from milepost.core.store.files import StrPath
from milepost.core.store.folder import resolve_root
from milepost.core.training.config import Config
from milepost.core.training.config_checks import validated
from milepost.core.training.devices import choose_device, to_device
from milepost.core.training.ema_snapshots import EMASnapshots
from milepost.core.training.evaluation import Evaluator, Stage, as_loaders
from milepost.core.training.hooks.callback import Callback
from milepost.core.training.hooks.callback_dict import CallbackDict
from milepost.core.training.launching import trainer_launch
from milepost.core.training.method import Method, step_result
from milepost.core.training.metrics.levels import TRAINING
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
from milepost.core.training.stream import training_batches
from milepost.core.training.updater import Updater


class Trainer:
    """Trains a `Method` as a run under `root`, or resumes the run that `config["name"]` names.

    `callbacks` are objects to call after those of the config.
    """

    def __init__(
        self,
        config: Config | Mapping[str, Any] | None = None,
        *,
        callbacks: Mapping[str, Callback] | Sequence[Callback] = (),
        root: StrPath | None = None,
    ) -> None:
        if isinstance(config, Mapping) and "model" in config:
            raise UsageError("give the config's `model` group to the method, and the rest to the Trainer")
        self.config = config if isinstance(config, Config) else validated(Config, config or {})
        self._writer = Writer(self.config.name or "")
        self._ranks = self._writer.ranks
        self.device = choose_device(self.config.trainer.device)
        self._parallel = Parallel(self.config.trainer, self._ranks, self.device)
        self._after_backward: list[Callable[[], None]] = []
        self._root = resolve_root(root)
        self._loop = LoopState()
        record, share = lambda values: self._writer.log(values), lambda values: self._writer.log_reductions(values)
        self._metric_log = SharedMetricLog(record, share, self._ranks) if self._parallel.kind else MetricLog(record)
        self.callbacks = CallbackDict(self.config, self)
        if not isinstance(callbacks, Mapping):
            callbacks = {f"callback_{index}": one for index, one in enumerate(callbacks, len(self.callbacks))}
        for name, callback in callbacks.items():
            self.callbacks.add(name, callback)
        self._call = self.callbacks.call
        self._ema_snapshots = EMASnapshots(self.config.trainer, self.callbacks)
        self._precision = Precision(self.config.strategy.precision, self.device)
        self._evaluator = Evaluator(self.callbacks, self._metric_log, self.device, self._precision, self.config.seed)
        self._prepared: Method | None = None
        self._trained: Method | None = None

    def run(self, model: Method, dataset: Any, validation: Any = None) -> None:
        """Train up to `max_iter` on a map-style data set or on `Batches`."""
        self._run(model, dataset, validation, None)

    def validate(self, model: Method, data: Any, checkpoint: StrPath | None = None) -> list[dict[str, float]]:
        """Evaluate on one or several loaders, and return each one's metrics. After `run`, the run gets them too.

        `checkpoint` is a reference, a path or "best", whose weights stand in for the model's meanwhile.
        """
        return self._evaluate("validation", model, data, checkpoint)

    def test(self, model: Method, data: Any, checkpoint: StrPath | None = None) -> list[dict[str, float]]:
        """As `validate`, with `test_step` and the test hooks."""
        return self._evaluate("test", model, data, checkpoint)

    def _run(self, model: Method, dataset: Any, validation: Any, writer: Writer | None) -> None:
        """`writer` is one that is open already."""
        self._adopt(model)
        self._trained = model
        self._metric_log.clear()
        with nullcontext(writer) if writer else self._open_run() as self._writer:
            try:
                self._set_up(dataset, validation)
                with self._ema_snapshots.recorded_by(self._writer):
                    self._train()
                self._call("on_train_end", model, iteration=self.step)
            except Exception:
                with suppress(OSError):
                    self._writer.wait_after_failure()  # A save in flight is announced before the last hook.
                raise
            finally:
                self._writer.listener = None
                self._call("on_app_end", model, iteration=self.step)
                if isinstance(batches := getattr(self, "_batches", None), Batches):
                    batches.close()

    def _train(self) -> None:
        settings, writer, log = self.config.trainer, self._writer, self._metric_log
        self._unchecked_metric = settings.best_metric
        self._pick_up()
        self._after_backward.append(self._after_first_backward)
        for step in writer.steps(self.step if self.should_stop else settings.max_iter):  # Saves and stops in between.
            if self._ends_epoch(step - 1):
                self._call("on_train_epoch_begin", self.model, iteration=step)
            with log.within("training_step", TRAINING):
                self._train_step(step)
            log.close_step()
            self._ema_snapshots.after_step(self.model, step)
            if self._ends_epoch(step):
                log.show_epoch()
                self._call("on_train_epoch_end", self.model, iteration=step)
                log.close_epoch()
            if settings.validates_at(step):
                self._validate()
            if self._ranks.size > 1:  # One rank's wish stops all.
                self.should_stop = bool(self._ranks.highest(self.should_stop)[0])
            if self.should_stop and not self._loop.validation_due:
                break
        writer.ensure_saved()

    def _train_step(self, step: int) -> None:
        model, call, log, updater = self.model, self._call, self._metric_log, self._updater
        rounds, precision = self.config.trainer.grad_accum_rounds, self._precision
        log.batch_size = self._batches.batch_size
        updater.begin(step)
        call("on_training_step_begin", model, iteration=step)
        for accum_iter in range(rounds):
            batch = precision.cast(model, to_device(next(self._batches), self.device))
            call("on_training_accum_step_begin", model, batch, iteration=step, accum_iter=accum_iter)
            splits = tuple(model.split_batch(batch))
            for index, split in enumerate(splits, 1):
                with precision.forward_pass():
                    losses, output = step_result(model.training_step(split, step), training=True)
                for key, loss in losses.items():
                    log.log_plain(f"loss/{key}", loss, prog_bar=key == "total_loss")
                call("on_backward_begin", model, split, output, losses, iteration=step, accum_iter=accum_iter)
                last = accum_iter == rounds - 1 and index == len(splits)
                updater.backward(losses["total_loss"], parts=rounds * len(splits), last=last)
                for listener in self._after_backward:
                    listener()
        updater.finish_gradients()
        call("on_optimizer_step_begin", model, iteration=step)
        updater.step()
        call("on_training_step_end", model, batch, output, losses, iteration=step)

    def _after_first_backward(self) -> None:
        self._after_backward = [one for one in self._after_backward if one != self._after_first_backward]
        self._updater.warn_of_untrained()

    def _validate(self) -> None:
        """A stop signal cuts validation short. It then counts as not begun, and the next attempt starts with it."""
        self._updater.warn_of_untrained()  # A callback may have unfrozen some since the first step.
        before = copy.deepcopy((self.callbacks.state_dict(), self._metric_log.state_dict(), self.should_stop))
        results = self._evaluator.run(
            "validation", self.model, self._validation, self.step, lambda: self._writer.stop_requested
        )
        self._loop.validation_due = results is None
        if results is None:
            self.callbacks.load_state_dict(before[0])
            self._metric_log.load_state_dict(before[1])
            self.should_stop = before[2]
        else:
            self._check_best_metric()

    def _check_best_metric(self) -> None:
        """Once, and only a warning: a later step may log the metric, or `milepost eval` attach it."""
        metric, self._unchecked_metric = self._unchecked_metric, None
        if metric is not None and metric not in (names := self._metric_log.names()):
            alike = [name for name in names if name[:3] == metric[:3]]  # Or `val_loss` gets a training loss.
            logger.warning(
                f"trainer.best_metric={metric!r} has not been logged by step {self.step}. Unless it comes "
                f"later, or from `milepost eval`, no checkpoint is the best.{suggest(metric, alike or names)}"
            )

    def _evaluate(self, stage: Stage, model: Method, data: Any, checkpoint: StrPath | None) -> list[dict[str, float]]:
        if model is not self._prepared:
            used = getattr(model, "_metric_log", None) is not None
            self._adopt(model)
            # Setting it up once more would reset the EMAs that another trainer made, and repeat the warm start.
            with weights_kept(model) if used else nullcontext():
                self._init_model()
            self._metric_log.drop_step()
        loaders = self._loaders(data)
        before = copy.deepcopy((self.callbacks.state_dict(), self.should_stop))
        path = self._ranks.once(lambda: find_weights(checkpoint, self._root, self.config.name, self._writer))
        with weights_from(path, model), self._metric_log.diverted() as points:
            results = self._evaluator.run(stage, model, loaders, self.step, lambda: False) or []
        self.callbacks.load_state_dict(before[0])  # This pass is no part of training, and must not count for it.
        self.should_stop = before[1]
        if model is self._trained:
            self._writer.attach(points, path)
        return [{name: float(value) for name, value in result.items()} for result in results]

    def _loaders(self, data: Any) -> list[Iterable[Any]]:
        # Under FSDP each forward pass needs every rank, so they cannot take shares of uneven size.
        return as_loaders(data, self.config.dataloader_train.batch_size, split=self._parallel.kind == "ddp")

    def _pick_up(self) -> None:
        """Before a resumed run's first step: the validation that a stop signal cut short."""
        if self._loop.validation_due:
            list(self._writer.steps(self.step))  # Leaves set-up, so that points belong to the restored step.
            self._validate()
            self._writer.save()
        if self._writer.resumed and self.step >= (last := self.config.trainer.max_iter):
            logger.info(f"no step is left to train: trainer.max_iter={last}, and the run is at step {self.step}")

    def _adopt(self, model: Method) -> None:
        if not isinstance(model, Method):
            raise UsageError(f"the Trainer takes a subclass of milepost.Method, not a {type(model).__name__}")
        if self.config.trainer.deterministic:
            make_deterministic()
        self.model = model
        self.config = self.config.model_copy(update={"model": model.config})
        model._metric_log = self._metric_log
        for callback in self.callbacks.values():
            callback.config = self.config

    def _open_run(self) -> Writer:
        return open_writer(trainer_launch(self.config, self._root, type(self.model).__name__, self.callbacks._watchers))

    def _set_up(self, dataset: Any, validation: Any) -> None:
        config, model, call = self.config, self.model, self._call
        seed_all(derive_seed(config.seed))
        call("on_app_begin")
        self._init_model()

        call("on_optimizer_init_start", model)
        self._updater = Updater(model, config.trainer.max_iter, self._metric_log, self._parallel)
        call("on_optimizer_init_end", model)

        call("on_load_checkpoint_start", model)
        self._metric_log.close_step()
        state = TrainerState(config, model, self.callbacks, self._metric_log, self._updater.masters)
        self._loop, self._writer.listener = state.loop, SaveHooks(self.callbacks, model)
        arithmetic = {
            "micro-batch size": config.dataloader_train.batch_size,
            "device": self.device.type,
            "parallelism": self._parallel.kind,
        }
        if not self._ranks.first:  # Set-up drew the same numbers on all ranks, and the steps must not.
            restore_rng(branched_rng(capture_rng(), self._ranks.rank))
        self._writer.begin(state.objects, adapt=state.adapt, arithmetic=arithmetic, strategies=self.strategies)
        model.resume_iter = self._loop.resume_iter
        call("on_load_checkpoint_end", model, iteration=self.step)

        call("on_dataloader_init_start", model, iteration=self.step)
        self._batches = training_batches(dataset, config, self.device)
        self._global_batch, self._epoch_length = config.global_batch, len(self._batches.dataset)
        state.data.attach(self._batches)
        self._validation = self._loaders(validation)
        given = self._validation[0] if len(self._validation) == 1 else self._validation or None
        call("on_dataloader_init_end", model, self._batches, given, iteration=self.step)

        for name in model.optimizer_dict:
            model.model_dict[name].train()
        warn_if_spent(model.scheduler_dict, config.trainer.max_iter)
        call("on_train_begin", model, iteration=self.step)
        self._loop.resume_iter = model.resume_iter
        if self.step:  # What set-up logs counts only once.
            self._metric_log.drop_step()
        else:
            self._metric_log.close_step()
            for masters in self._updater.masters.values():
                masters.take_changes()  # A set-up hook may have loaded weights.

    def _init_model(self) -> None:
        self._call("on_model_init_start", self.model)
        if self._parallel.kind != "fsdp":  # The whole model may not fit on one GPU.
            self.model.to(self.device)
        if (source := self.config.trainer.warm_start) is not None and not self._writer.has_history:
            warm_start(self.model, self._root, source)
        self.model.grad_scaler = self._precision.scaler
        averages = average_names(self.callbacks)
        self.strategies = apply_strategies(self.model, self.config.strategy, self._precision, averages)
        self._call("on_model_init_end", self.model)
        self.strategies += self._parallel.spread(self.model)
        self._metric_log.objects = find_metric_objects(self.model, self.callbacks)
        self._prepared = self.model

    def _ends_epoch(self, step: int) -> bool:
        return step * self._global_batch % self._epoch_length < self._global_batch

    # What callbacks may ask and tell.

    @property
    def step(self) -> int:
        """The step in progress, or else the last one done."""
        return self._writer.step

    @property
    def epoch(self) -> int:
        """The pass over the data in which the current step began, from 0."""
        return max(self.step - 1, 0) * self._global_batch // self._epoch_length

    @property
    def should_stop(self) -> bool:
        """Set it to complete the run after the current step."""
        return self._loop.should_stop

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self._loop.should_stop = bool(value)

    @property
    def callback_metrics(self) -> dict[str, Scalar]:
        """The latest value of every metric: a float, or a tensor while it is on a GPU."""
        return self._metric_log.latest()

    @property
    def _progress_metrics(self) -> dict[str, Scalar]:
        return self._metric_log.on_bar()

    @property
    def _checkpoint_stall(self) -> float:
        return self._writer.stall

    @property
    def updated_modules(self) -> Sequence[str]:
        return self._updater.modules

    def grad_norms(self) -> dict[str, Tensor]:
        """The gradient norm of each module that this step updates. The first call of a step measures and logs them."""
        return self._updater.grad_norms()

    def add_artifact(self, name: str, content: bytes | StrPath) -> None:
        """Store bytes, or a copy of the file at a path, with the current step. After `run` it does nothing."""
        if not self._writer.closed:
            self._writer.add_artifact(name, content)

    def skip_update(self, flag: Tensor) -> None:
        """If the 0-d `flag` is true, none of this step's optimizers moves a weight."""
        self._updater.skip(flag)
