"""From a step's losses to new weights."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from milepost.core.checkpoint.shards import local
from milepost.core.errors import UsageError, listed, suggest
from milepost.core.notices import logger
from milepost.core.training.config import OptimizerConfig
from milepost.core.training.method import Method
from milepost.core.training.metrics.metric_log import MetricLog
from milepost.core.training.optimization.optimizers import build_optimizer
from milepost.core.training.optimization.schedule import Schedule
from milepost.core.training.optimization.sparse import densify_gradients, keep_rows, rows_of_all_ranks, total_norm
from milepost.core.training.strategies.averaging import Averaging
from milepost.core.training.strategies.parallel import Parallel
from milepost.core.training.strategies.precision import MasterWeights, Unscaling, take_gradient


class Updater:
    """Owns the optimizers, and takes those of one step through it together."""

    def __init__(self, model: Method, max_iter: int, log: MetricLog, parallel: Parallel, *, shares_skips: bool) -> None:
        self._shares_skips = shares_skips and parallel.kind is not None
        self._parallel = parallel
        self.modules: Sequence[str] = ()
        self.masters = {name: MasterWeights(model, name) for name in model.master_weights}
        self._model = model
        self._log = log
        self._scaler = model.grad_scaler
        self._norms: dict[str, Tensor] | None = None
        self._skip: Tensor | None = None
        self._averaging: Averaging | None = None
        self._accumulating = False
        self._untrained: set[str] = set()
        model.optimizer_dict = {}
        model.scheduler_dict = {}
        for name, config in model.optimizer_configs().items():
            if name not in model.model_dict:
                hint = suggest(name, model.model_dict)
                raise UsageError(f"{type(model).__name__} has no module {name!r} to train.{hint}")
            parameters = model.model_dict[name].named_parameters()
            named = model.master_weights.get(name) or {key: one for key, one in parameters if one.requires_grad}
            model.optimizer_dict[name] = build_optimizer(config, named, _key_of(config, model, name))
            model.scheduler_dict[name] = Schedule(model.optimizer_dict[name], config, max_iter)
        self._only_sparse = [
            name for name, one in model.optimizer_dict.items() if isinstance(one, torch.optim.SparseAdam)
        ]

    def begin(self, step: int) -> None:
        self.modules = self._model.updated_modules(step)
        self._norms = None
        self._skip = None
        self._accumulating = True
        for schedule in self._model.scheduler_dict.values():
            schedule.advance_to(step)
        for name in self.modules:
            for tensor in self._tensors(name):
                tensor.grad = None

    def backward(self, loss: Tensor, parts: int, last: bool, may_send_early: bool) -> None:
        """Add the gradients of one of the step's `parts`."""
        self._parallel.before_backward(self.modules, last=last)
        if parts > 1:
            loss = loss / parts
        if self._scaler is not None:
            loss = self._scaler.scale(loss.float())
        if last and self._parallel.kind:
            tensors = [tensor for name in self.modules for tensor in self._tensors(name)]
            self._averaging = self._parallel.begin_averaging(self.modules, tensors)
        if self._averaging is not None and self._parallel.kind == "ddp" and may_send_early:
            self._backward_while_averaging(loss, self._averaging)
        else:
            loss.backward()
        for name, masters in self.masters.items():
            if name in self.modules:
                masters.take_gradients()
            else:
                masters.drop_gradients()

    def finish_gradients(self) -> None:
        """Average, unscale and check them. The scale then moves, once for all of the step's optimizers."""
        self._accumulating = False
        only_sparse = self._require_sparse() if self._only_sparse else ()
        if self._averaging is not None:
            rows = rows_of_all_ranks(only_sparse)
            self._parallel.finish_averaging(self.modules, self._averaging)
            self._averaging = None  # It holds this rank's own gradients.
            for tensor, used in rows:
                keep_rows(tensor, used)
        for name in self.modules:
            densify_gradients(self._model.optimizer_dict[name])
        if self._scaler is not None:
            self._unscale(self._scaler)

    def _unscale(self, scaler: torch.amp.GradScaler) -> None:
        grads = [grad for name in self.modules for grad in self._grads(name)]
        if not grads:
            return
        one = torch.ones((), dtype=grads[0].dtype, device=grads[0].device)
        self._log.log("amp/loss_scale", scaler.scale(one))
        gradients = Unscaling(grads)
        scaler.unscale_(cast(Any, gradients))
        scaler.step(cast(Any, gradients))
        scaler.update()
        self._log.log("amp/skipped", gradients.overflowed)
        self.skip(gradients.overflowed)

    def grad_norms(self) -> dict[str, Tensor]:
        if self._norms is None:
            if self._accumulating:  # The first answer stands for the whole step, and clipping relies on it.
                raise UsageError(
                    f"grad_norms() was called in {self._log.place}, before the step's gradients are complete. "
                    "Call it in on_optimizer_step_begin or later."
                )
            self._norms = {}
            for name in self.modules:
                grads = self._grads(name)
                if grads:
                    norm = total_norm(grads)
                else:
                    norm = local(self._tensors(name)[0]).new_zeros(())
                self._norms[name] = norm
                self._log.log_plain(f"grad_norm/{name}", norm)
        return self._norms

    def skip(self, flag: Tensor) -> None:
        self._skip = flag if self._skip is None else self._skip | flag

    def step(self) -> None:
        if self._shares_skips:  # If only some ranks skipped, their weights would drift apart.
            self._skip = self._parallel.on_any_rank(self._skip)
        for name in self.modules:
            optimizer = self._model.optimizer_dict[name]
            self._log.log_plain(f"lr/{name}", optimizer.param_groups[0]["lr"])
            _step_unless(optimizer, self._skip)
            if name in self.masters:
                self.masters[name].publish()
        if self._parallel.kind:
            self._parallel.share_buffers(self._model.model_dict[name] for name in self._model.optimizer_dict)

    def warn_of_untrained(self) -> None:
        """Name, each once, the parameters that the loss reaches and that no optimizer holds."""
        held = {id(tensor) for name in self._model.optimizer_dict for tensor in self._tensors(name)}
        names = [
            name
            for name, one in self._model.named_parameters()
            if one.grad is not None and id(one) not in held and name not in self._untrained
        ]
        if names:
            self._untrained.update(names)
            logger.warning(
                f"the parameters {listed(names, 4)} get gradients, but no optimizer updates them. To train "
                "them, have them unfrozen at set-up, in `net` or in another module that optimizer_configs() names. "
                "Otherwise freeze them with requires_grad_(False)."
            )

    def _require_sparse(self) -> list[Tensor]:
        """This step's tensors whose optimizer takes no dense gradient."""
        tensors = []
        for name in self._only_sparse:
            if name not in self.modules:
                continue
            tensors += self._tensors(name)
            dense = {id(one) for one in self._tensors(name) if one.grad is not None and not one.grad.is_sparse}
            if dense:
                named = self._model.master_weights.get(name) or dict(self._model.model_dict[name].named_parameters())
                keys = [f"{name}.{key}" for key, one in named.items() if id(one) in dense]
                raise UsageError(
                    f"SparseAdam takes only sparse gradients, and those of {listed(keys, 4)} are dense. Give it a "
                    "module of its own in optimizer_configs(), with only embeddings that have sparse=True, and do "
                    "not shard that module. Or choose another optimizer: all others take both kinds"
                )
        return tensors

    def _backward_while_averaging(self, loss: Tensor, averaging: Averaging) -> None:
        def arrive(tensor: Tensor, parameter: Tensor) -> None:
            if parameter is not tensor:
                take_gradient(parameter, tensor)
            averaging.arrive(tensor)

        halves = {id(master): half for masters in self.masters.values() for half, master in masters.pairs()}
        with ExitStack() as hooks:
            for tensor in averaging.tensors:
                parameter = halves.get(id(tensor), tensor)
                if parameter.requires_grad:  # A callback may have frozen it.
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(arrive, tensor)))
            loss.backward()

    def _tensors(self, name: str) -> list[Tensor]:
        """Asked of the optimizer each time, since a callback may add a parameter group to it."""
        groups = self._model.optimizer_dict[name].param_groups
        if len(groups) == 1:
            return groups[0]["params"]
        return [tensor for group in groups for tensor in group["params"]]

    def _grads(self, name: str) -> list[Tensor]:
        return [tensor.grad for tensor in self._tensors(name) if tensor.grad is not None]


def _key_of(config: OptimizerConfig, model: Method, module: str) -> str:
    keys = [f"model.{key}" for key, value in model.config if value is config]
    if keys:
        return keys[0]
    return f"the optimizer of {module}"


def _is_fused(optimizer: torch.optim.Optimizer) -> bool:
    """Only torch's own are known to heed `found_inf`."""
    return bool(optimizer.defaults.get("fused")) and type(optimizer).__module__.startswith("torch.optim")


def _step_unless(optimizer: torch.optim.Optimizer, skip: Tensor | None) -> None:
    if skip is not None and skip.is_cuda and _is_fused(optimizer):
        # The attribute through which GradScaler, too, tells a fused optimizer to do nothing.
        optimizer.found_inf = skip.float()  # type: ignore[attr-defined]
        try:
            optimizer.step()
        finally:
            del optimizer.found_inf  # type: ignore[attr-defined]
    elif skip is None or not skip:
        optimizer.step()
