"""Building an optimizer from its config."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

import torch

from milepost.core.errors import UsageError, suggest
from milepost.core.training.config import OptimizerConfig
from milepost.core.training.optimization.layerwise import LAMB, LARS


def build_optimizer(config: OptimizerConfig, parameters: Mapping[str, torch.Tensor]) -> torch.optim.Optimizer:
    tensors = list(parameters.values())
    if config.type == "sgd":
        return torch.optim.SGD(tensors, lr=config.lr, momentum=config.momentum, weight_decay=config.weight_decay)
    if config.type == "lars":
        excluded = _excluded(config.exclude, parameters)
        return LARS(tensors, config.lr, config.momentum, config.weight_decay, config.trust_coefficient, excluded)
    if config.type == "lamb":
        excluded = _excluded(config.exclude, parameters)
        return LAMB(tensors, config.lr, config.betas, config.eps, config.weight_decay, excluded)
    # Fused Adam is one call for all tensors, and can skip a step without the host knowing.
    fused = all(tensor.is_floating_point() and (tensor.is_cpu or tensor.is_cuda) for tensor in tensors)
    adam = torch.optim.Adam if config.type == "adam" else torch.optim.AdamW
    return adam(tensors, config.lr, config.betas, config.eps, config.weight_decay, fused=fused)


def _excluded(patterns: list[str] | None, parameters: Mapping[str, torch.Tensor]) -> list[int]:
    """The positions of the parameters that match. By default, of biases and of all vectors, such as a norm's gain."""
    if patterns is None:
        return [index for index, (name, one) in enumerate(parameters.items()) if one.ndim < 2 or name.endswith("bias")]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in parameters):
            raise UsageError(
                f"the optimizer's exclude={pattern!r} matches no parameter.{suggest(pattern, parameters)}",
                keys=["model.*.exclude"],
            )
    return [index for index, name in enumerate(parameters) if any(fnmatchcase(name, one) for one in patterns)]
