"""An exponential moving average of the network's weights."""

from typing import Annotated, Any, Literal

from pydantic import Field
from torch import nn

from milepost.core.checkpoint.module_copy import copy_of
from milepost.core.checkpoint.wrappers import unwrap
from milepost.core.errors import StateError, UsageError
from milepost.core.training.callbacks.models import as_method
from milepost.core.training.callbacks.roles import claim, release
from milepost.core.training.callbacks.weight_pairs import WeightPairs
from milepost.core.training.config import Count, Float, NonNegativeFloat, PositiveFloat, PositiveInt
from milepost.core.training.hooks.settings import ConfiguredCallback, checked


def power_beta(n: int, gamma: float) -> float:
    """The power profile of Karras et al. 2024."""
    if n <= 0:
        return 0.0
    return (1 - 1 / n) ** (gamma + 1)


def halflife_beta(n: int, batch: int, halflife_kimg: float, rampup_ratio: float | None) -> float:
    """A half-life in images, held to `rampup_ratio` of the images seen so far."""
    halflife = 1000 * halflife_kimg
    if rampup_ratio is not None:
        halflife = min(halflife, n * batch * rampup_ratio)
    if halflife <= 0:
        return 0.0
    return 0.5 ** (batch / halflife)


class EMACallback(ConfiguredCallback):
    """Keeps `model.<ema_name>`, a float32 average of `model.net`, and logs each β as `ema/<ema_name>_beta`.

    Parameters are averaged and buffers are copied. Below, n is the step plus `trainer.resume_iter`, and B is the global
    batch.

    Args:
        type: The schedule of β: "constant", "power" or "halflife".
        beta: The β of "constant".
        gamma: "power" has β = (1 − 1/n)^(`gamma` + 1).
        ema_halflife_kimg: "halflife" has β = 0.5^(B/h), where the half-life h is at most so many thousands of images.
        ema_rampup_ratio: Early on, h is only this share of the n·B images seen so far.
        start_iter: The n at which the average starts, as a copy of the net.
        ema_name: The attribute of the model that holds the average.
        batch_size: B. It is used only when the config gives none.
        fsdp: FastGen's argument. Sharded weights are recognised without it.
        only_on_net_update: Only the steps that update `net` move the average and count towards n.
    """

    @checked
    def __init__(
        self,
        type: Literal["constant", "power", "halflife"] = "constant",
        beta: Annotated[Float, Field(ge=0, le=1)] = 0.9999,
        gamma: NonNegativeFloat = 16.97,
        ema_halflife_kimg: PositiveFloat = 500,
        ema_rampup_ratio: PositiveFloat | None = 0.05,
        start_iter: Count = 0,
        ema_name: str = "ema",
        batch_size: PositiveInt = 1,
        fsdp: bool = False,
        only_on_net_update: bool = False,
    ) -> None:
        if not ema_name.isidentifier() or ema_name in ("net", "teacher"):
            raise UsageError(
                f"EMACallback: ema_name={ema_name!r} must be a free attribute name, such as 'ema_slow'",
                keys=["trainer.callbacks.*.ema_name"],
            )
        self.type = type
        self.beta = beta
        self.gamma = gamma
        self.ema_halflife_kimg = ema_halflife_kimg
        self.ema_rampup_ratio = ema_rampup_ratio
        self.start_iter = start_iter
        self.ema_name = ema_name
        self.batch_size = batch_size
        self.fsdp = fsdp
        self.only_on_net_update = only_on_net_update
        self._net_updates = 0
        self._pairs: WeightPairs | None = None

    def beta_at(self, n: int) -> float:
        """The β that the schedule gives to step n."""
        if self.type == "power":
            return power_beta(n, self.gamma)
        if self.type == "halflife":
            batch = self._settings.global_batch or self.batch_size
            return halflife_beta(n, batch, self.ema_halflife_kimg, self.ema_rampup_ratio)
        return self.beta

    def _count(self, model: Any, iteration: int) -> int:
        """The schedule's n at the end of this step."""
        steps = self._net_updates if self.only_on_net_update else iteration
        return steps + as_method(model).resume_iter

    def reset(self, model: Any) -> None:
        """Make the average an exact copy of the net."""
        self._pairs = None
        pairs = self._paired(model)
        if pairs is not None:
            pairs.update(0.0)
        self._pairs = None  # They would keep the whole parameters alive while FSDP replaces them.

    def on_model_init_end(self, model: Any) -> None:
        if not claim(self, f"average {self.ema_name}"):
            raise UsageError(
                f"two EMA callbacks have ema_name={self.ema_name!r}. Give each a name of its own.",
                keys=["trainer.callbacks.*.ema_name"],
            )
        if self.trainer is not None and not hasattr(model, self.ema_name):
            setattr(model, self.ema_name, copy_of(unwrap(model.net)))
        self.reset(model)

    def on_train_begin(self, model: Any, iteration: int = 0) -> None:
        self._pairs = None  # Set-up may have replaced or cast parameters since they were paired.

    def on_training_step_end(
        self, model: Any, data_batch: Any = None, output_batch: Any = None, loss_dict: Any = None, iteration: int = 0
    ) -> None:
        pairs = self._paired(model)
        if pairs is None:
            return
        if self.only_on_net_update:
            if not self._updates_net(model, iteration):
                return
            self._net_updates += 1
        n = self._count(model, iteration)
        if n < self.start_iter:
            return
        starts_now = n > 0 and n == self.start_iter  # As a copy. The one for step 0 is made at set-up.
        beta = 0.0 if starts_now else self.beta_at(n)
        pairs.update(beta)
        self.log(f"ema/{self.ema_name}_beta", beta)

    def on_app_end(self, model: Any, iteration: int = 0) -> None:
        release(self)

    def state_dict(self) -> dict[str, Any]:
        if self.only_on_net_update:
            return {"net_updates": self._net_updates}
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.only_on_net_update and "net_updates" not in state_dict:
            raise StateError(f"{self.ema_name!r} was saved without only_on_net_update, so its step count is unknown")
        self._net_updates = int(state_dict.get("net_updates", 0))
        self._pairs = None

    def _updates_net(self, model: Any, iteration: int) -> bool:
        if self.trainer is not None:
            return "net" in self.trainer.updated_modules
        return "net" in as_method(model).updated_modules(iteration)

    def _paired(self, model: Any) -> WeightPairs | None:
        ema = getattr(model, self.ema_name, None)
        if ema is None:
            return None
        method = as_method(model)
        masters = method.master_weights.get("net")
        if self._pairs is None or not self._pairs.made_from(ema, model.net, masters):
            trained = method.optimizer_configs()
            if not isinstance(ema, nn.Module) or unwrap(ema) is unwrap(model.net) or self.ema_name in trained:
                raise UsageError(
                    f"model.{self.ema_name} is in use for something else. Choose another ema_name.",
                    keys=["trainer.callbacks.*.ema_name"],
                )
            # In half precision, (1 − β)·(net − ema) is rounded away and the average never moves.
            for parameter in ema.float().eval().parameters():
                parameter.requires_grad = False  # A lazy one refuses `requires_grad_`.
            self._pairs = WeightPairs(self.ema_name, ema, model.net, masters)
        return self._pairs
