"""A probe for replays: which layer did a gradient or an update come from?"""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from milepost.core.checkpoint.shards import whole
from milepost.core.training.callbacks.models import as_method
from milepost.core.training.hooks.callback import Callback
from milepost.core.training.optimization.sparse import total_norm


class LayerNormsProbe(Callback):
    """Logs `layer_grad/<module>/<layer>`, before clipping, and `layer_update/<module>/<layer>`, the norm of its move.

    Args:
        layers: A pattern for `<module>/<layer>`, such as `net/*attn*`. A layer is a submodule that owns parameters.
    """

    steers = False
    _keeps_generators = True

    def __init__(self, layers: str = "*") -> None:
        self.layers = layers
        self._before: dict[str, list[tuple[Tensor, Tensor]]] = {}

    def on_optimizer_step_begin(self, model: Any, iteration: int = 0) -> None:
        master_weights = as_method(model).master_weights
        modules = self.trainer.updated_modules if self.trainer else ("net",)
        for module in modules:
            # With pure precision the masters are what has gradients and moves.
            stepped = master_weights.get(module) or dict(getattr(model, module).named_parameters())
            named = {key: tensor for key, tensor in stepped.items() if tensor.grad is not None}
            by_layer: dict[str, list[Tensor]] = {}
            for key, tensor in named.items():
                by_layer.setdefault(f"{module}/{key.rpartition('.')[0] or key}", []).append(tensor)
            unclipped = self._clip_factor(module, named.values())
            for layer, tensors in by_layer.items():
                if fnmatchcase(layer, self.layers):
                    self.log(f"layer_grad/{layer}", _grad_norm(tensors) * unclipped)
                    self._before[layer] = [(tensor, tensor.detach().clone()) for tensor in tensors]

    def on_training_step_end(
        self, model: Any, data_batch: Any = None, output_batch: Any = None, loss_dict: Any = None, iteration: int = 0
    ) -> None:
        for layer, pairs in self._before.items():
            self.log(f"layer_update/{layer}", whole(get_total_norm([now.detach() - before for now, before in pairs])))
        self._before = {}

    def _clip_factor(self, module: str, tensors: Iterable[Tensor]) -> Tensor | float:
        """What undoes the clipping of a callback that came earlier, which would hide the very spike."""
        if self.trainer is None:
            return 1.0
        return torch.nan_to_num(self.trainer.grad_norms()[module] / _grad_norm(tensors), 1.0, 1.0, 1.0)


def _grad_norm(tensors: Iterable[Tensor]) -> Tensor:
    return total_norm([tensor.grad for tensor in tensors if tensor.grad is not None])
