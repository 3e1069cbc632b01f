"""Forced weight normalisation (Karras et al. 2024), which keeps the effective learning rate from decaying by itself."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from milepost.core.notices import logger
from milepost.core.training.callbacks.models import as_method
from milepost.core.training.hooks.callback import Callback
from milepost.core.training.strategies.precision import MasterWeights


class ForcedWeightNormCallback(Callback):
    """Before each micro-batch, calls `forced_weight_normalization()` of `net` and of every other trained module.

    A module without that method stands for the modules inside it that have it.
    """

    _warned = False

    def on_training_accum_step_begin(
        self, model: Any, data_batch: Any = None, iteration: int = 0, accum_iter: int = 0
    ) -> None:
        method = as_method(model)
        names = dict.fromkeys(["net", *method.optimizer_dict])
        found = {name: _normalisers(getattr(model, name, None)) for name in names}
        if not any(found.values()) and not self._warned:
            self._warned = True
            logger.warning("the net has no forced_weight_normalization(), so ForcedWeightNormCallback does nothing")
        for name, normalisers in found.items():
            if not normalisers:
                continue
            with _on_master_weights(model, name, method.master_weights.get(name, {})):
                for normalise in normalisers:
                    normalise()


def _normalisers(module: Any) -> list[Callable[[], None]]:
    if hasattr(module, "forced_weight_normalization"):
        return [module.forced_weight_normalization]
    if not isinstance(module, nn.Module):
        return []
    return [normalise for child in module.children() for normalise in _normalisers(child)]


@contextmanager
def _on_master_weights(model: Any, name: str, masters: Mapping[str, Tensor]) -> Iterator[None]:
    """With pure precision the optimizer steps float32 masters, which would overwrite a change to the halves."""
    slots = []
    for key, master in masters.items():
        path, _, leaf = key.rpartition(".")
        parameters = getattr(model, name).get_submodule(path)._parameters
        slots.append((parameters, leaf, parameters[leaf]))
        parameters[leaf] = master
    try:
        yield
    finally:
        for parameters, leaf, half in slots:
            parameters[leaf] = half
    if masters:
        MasterWeights(model, name).publish()
