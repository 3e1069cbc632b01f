"""Gradient clipping, and skipping the updates whose gradients are not finite."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from milepost.core.errors import MilepostError, UsageError, suggest
from milepost.core.training.callbacks.models import as_method, modules_of
from milepost.core.training.callbacks.roles import claim, release
from milepost.core.training.config import PositiveFloat, PositiveInt
from milepost.core.training.hooks.callback import Callback
from milepost.core.training.hooks.settings import checked
from milepost.core.training.optimization.sparse import total_norm
from milepost.core.transfer import Transfer


class GradClipCallback(Callback):
    """Clips gradients, sparse ones too, and logs `grad_norm/<module>`.

    A step with a non-finite gradient in any module updates nothing, and is counted in `grad_clip/skipped_steps`. Called
    by hand, it drops non-finite gradients, so that the caller's optimizer passes over the module.

    Args:
        grad_norm: The greatest 2-norm. None only measures.
        model_key: The name of the module to clip.
        max_skips: When so many updates of one module are skipped in a row, the run fails; on a GPU a little later.
    """

    @checked
    def __init__(
        self, grad_norm: PositiveFloat | None = 10.0, model_key: str = "net", max_skips: PositiveInt = 25
    ) -> None:
        self.grad_norm = grad_norm
        self.model_key = model_key
        self.max_skips = max_skips
        # On an accelerator the counts are tensors, since reading one would make the step wait for the device.
        self._skipped: int | Tensor = 0
        self._streaks: dict[str, int | Tensor] = {}
        self._sent: Transfer | None = None  # The streaks at the last check, on their way to the host.

    def on_optimizer_init_end(self, model: Any) -> None:
        self.on_train_begin(model)  # A wrong setting is then refused before the run is recorded.

    def on_train_begin(self, model: Any, iteration: int = 0) -> None:
        self._parameters(model)
        if self.grad_norm is not None and not claim(self, f"clip {self.model_key}"):
            raise UsageError(
                f"two GradClipCallbacks clip model_key={self.model_key!r}. Change or remove one.",
                keys=["trainer.callbacks.*.model_key"],
            )

    def on_optimizer_step_begin(self, model: Any, iteration: int = 0) -> None:
        if self.trainer is None:
            self._step_alone(model, iteration)
            return
        norms = self.trainer.grad_norms()
        if all(norm.is_cpu for norm in norms.values()):
            if not self._step_on_host(model, norms, iteration):
                self.trainer.skip_update(torch.tensor(True))
        else:
            self.trainer.skip_update(self._step_on_device(model, norms, iteration))
        if claim(self, "log skipped steps"):
            self.log("grad_clip/skipped_steps", self._skipped)

    def on_train_end(self, model: Any, iteration: int = 0) -> None:
        self._check_streaks(self._streaks.values(), iteration)

    def on_app_end(self, model: Any, iteration: int = 0) -> None:
        release(self)

    def state_dict(self) -> dict[str, Any]:
        streaks = {name: int(streak) for name, streak in sorted(self._streaks.items())}
        return {"skipped_steps": int(self._skipped), "streaks": streaks}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._skipped = int(state_dict.get("skipped_steps", 0))
        self._streaks = dict(state_dict.get("streaks", {}))
        self._sent = None

    def _step_alone(self, model: Any, iteration: int) -> None:
        parameters = self._parameters(model)
        grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if not grads:
            return
        norm = total_norm(grads)
        if not math.isfinite(norm):
            for parameter in parameters:
                parameter.grad = None
        self._step_on_host(model, {self.model_key: norm}, iteration)

    def _step_on_host(self, model: Any, norms: Mapping[str, Tensor], iteration: int) -> bool:
        """Count and clip; return whether the update may go ahead."""
        values = {name: norm.item() for name, norm in norms.items()}
        if not all(map(math.isfinite, values.values())):
            self._skipped = self._skipped + 1
            self._streaks.update({name: self._streaks.get(name, 0) + 1 for name in norms})
            self._check_streaks(self._streaks.values(), iteration)
            return False
        self._streaks.update(dict.fromkeys(norms, 0))
        # Well under the limit, however torch rounds, it would multiply every gradient by exactly 1.
        if self.grad_norm is not None and values.get(self.model_key, 0.0) + 1e-6 > 0.95 * self.grad_norm:
            self._clip(model, norms)
        return True

    def _step_on_device(self, model: Any, norms: Mapping[str, Tensor], iteration: int) -> Tensor:
        """Count and clip without reading a value; return the flag that skips the update."""
        skip = ~torch.stack(list(norms.values())).isfinite().all()
        self._skipped = self._skipped + skip.long()
        for name in norms:
            streak = self._streaks.get(name, 0)
            # A streak that reached the limit is not reset, so the next check still finds it.
            self._streaks[name] = (streak + 1) * (skip | (streak >= self.max_skips)).long()
        if iteration % self.max_skips == 0:
            if self._sent is not None:
                self._check_streaks(self._sent.wait(), iteration)
            self._sent = Transfer(list(self._streaks.values()))
        self._clip(model, norms)
        return skip

    def _clip(self, model: Any, norms: Mapping[str, Tensor]) -> None:
        if self.grad_norm is not None and self.model_key in norms:
            nn.utils.clip_grads_with_norm_(self._parameters(model), self.grad_norm, norms[self.model_key])

    def _check_streaks(self, streaks: Iterable[float | Tensor], iteration: int) -> None:
        """`streaks` may be older than `_streaks`, and so lack its last modules."""
        stuck = [name for name, streak in zip(self._streaks, streaks, strict=False) if streak >= self.max_skips]
        if stuck:
            raise MilepostError(
                f"by step {iteration}, {self.max_skips} updates of {' and '.join(map(repr, stuck))} in a row were "
                "skipped because gradients were not finite. Check the data, or fork from an earlier checkpoint "
                "with a lower learning rate."
            )

    def _parameters(self, model: Any) -> list[Tensor]:
        if self.trainer is not None and as_method(model).optimizer_dict:
            optimizers = model.optimizer_dict
            # With master weights, the tensors that step are not the module's own.
            if self.model_key in optimizers:
                return [tensor for group in optimizers[self.model_key].param_groups for tensor in group["params"]]
            known = list(optimizers)
        else:
            module = getattr(model, self.model_key, None)
            if isinstance(module, nn.Module):
                return list(module.parameters())
            known = list(modules_of(model))
        raise UsageError(
            f"GradClipCallback: model_key={self.model_key!r} is not a module that is trained."
            + suggest(self.model_key, known),
            keys=["trainer.callbacks.*.model_key"],
        )
