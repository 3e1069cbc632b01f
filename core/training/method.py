"""The base class of a training method: the modules, and the maths of one step."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import nn

from milepost.core.errors import UsageError
from milepost.core.training.config import MethodConfig, OptimizerConfig
from milepost.core.training.config_checks import validated
from milepost.core.training.metrics.logs import Logs
from milepost.core.training.targets import class_record

if TYPE_CHECKING:
    from milepost.core.training.optimization.schedule import Schedule

StepResult = tuple[dict[str, torch.Tensor], dict[str, Any]]


class Method(Logs, nn.Module):
    """What the trainer trains. A subclass builds `net` (and any other modules) and defines `training_step`.

    Every child module is saved in checkpoints under its attribute name. In the methods below, `data_batch` is a batch
    on the device, and `iteration` is the step, from 1.

    Args:
        config: The `model` group of the config, as a dict or a `Config`.

    Attributes:
        Config: The subclass of `MethodConfig` that declares the method's keys.
        config: The checked settings, as a `Config`.
        net: The module that is trained, unless `optimizer_configs` names others.
        optimizer_dict: The optimizer of each trained module, from `on_optimizer_init_end` on.
        master_weights: Under a pure half precision, the float32 weights of each module, which hold the gradients.
        casts_inputs: Set it if the modules cast their own inputs. Otherwise, under a pure half precision, the trainer
            casts floating batches and buffers.
        unsharded: The names of the modules that FSDP leaves whole on every rank.
    """

    Config: ClassVar[type[MethodConfig]] = MethodConfig
    net: nn.Module
    casts_inputs: ClassVar[bool] = False
    unsharded: ClassVar[tuple[str, ...]] = ()
    _pretrained: ClassVar[tuple[str, ...]] = ()  # The modules that only a new run loads, so no fork can add them.

    def __init__(self, config: Any = None) -> None:
        super().__init__()
        if not isinstance(config, self.Config):
            config = validated(self.Config, config or {}, prefix="model.")
        self.config: Any = config
        self.resume_iter = 0
        self.grad_scaler: torch.amp.GradScaler | None = None
        self.master_weights: dict[str, dict[str, torch.Tensor]] = {}
        self.optimizer_dict: dict[str, torch.optim.Optimizer] = {}
        self.scheduler_dict: dict[str, Schedule] = {}

    @classmethod
    def _class_records(cls, config: Any) -> dict[str, dict[str, Any]]:
        """The `classes` of its checkpoints."""
        return {"method": class_record(cls)}

    def _check_contract(self) -> None:
        """Refuse at set-up what would fail later. The model is on its device, and the run is not recorded yet."""

    def _fitted_to_net(self, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The weights of a warm start, which another method may have trained, as this one's `net` takes them."""
        return weights

    @property
    def model_dict(self) -> dict[str, nn.Module]:
        """The modules, by name."""
        return {name: module for name, module in self._modules.items() if module is not None}

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def optimizer_configs(self) -> Mapping[str, OptimizerConfig]:
        """The optimizer of each module that is trained. The trainer puts these modules in training mode."""
        return {"net": self.config.net_optimizer}

    def updated_modules(self, iteration: int) -> Sequence[str]:
        """The modules whose optimizers step in this iteration."""
        return tuple(self.optimizer_dict)

    def split_batch(self, data_batch: Any) -> Iterable[Any]:
        """The parts of a training batch that each get a forward and a backward pass, as in truncated BPTT."""
        return (data_batch,)

    def training_step(self, data_batch: Any, iteration: int) -> StepResult:
        """Return `(loss_dict, output_batch)`. `loss_dict["total_loss"]` is minimised; each entry is logged."""
        raise NotImplementedError(f"{type(self).__name__} must define training_step")

    def validation_step(self, data_batch: Any, iteration: int) -> StepResult:
        """Like `training_step`, in eval mode and without gradients. Losses are logged as `val/<key>`."""
        return self.training_step(data_batch, iteration)

    def test_step(self, data_batch: Any, iteration: int) -> StepResult:
        """Like `validation_step`. Losses are logged as `test/<key>`."""
        return self.validation_step(data_batch, iteration)


def step_result(result: Any, *, training: bool) -> StepResult:
    """What a step returned, as `(loss_dict, output_batch)`. A bare loss or a bare `loss_dict` will do."""
    if isinstance(result, tuple) and len(result) == 2:
        losses, output = result
    else:
        losses = result
        output = {}
    if isinstance(losses, torch.Tensor):
        return {"total_loss": losses}, output
    if losses is None and not training:
        return {}, output
    if not isinstance(losses, dict) or (training and "total_loss" not in losses):
        raise UsageError(
            f"a step must return (loss_dict, output_batch) with loss_dict['total_loss'], not {result!r:.200}"
        )
    return losses, output
