"""Building an optimizer from its config."""

import inspect
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch

from milepost.core.checkpoint.shards import is_sharded
from milepost.core.errors import UsageError, suggest
from milepost.core.notices import logger
from milepost.core.training.config import OPTIMIZER_SETTINGS, OptimizerConfig
from milepost.core.training.config_checks import Origins
from milepost.core.training.optimization.layerwise import LAMB, LARS
from milepost.core.training.targets import TARGET, checked_arguments, resolve_class


class OptimizerSpec(NamedTuple):
    cls: type[torch.optim.Optimizer]
    arguments: dict[str, Any]
    left_out: list[str]  # Settings of the built-in types that were given, and that this class does not take.


def parse_optimizer(config: OptimizerConfig, key: str, origin: Origins = lambda key: "") -> OptimizerSpec:
    """Import the `_target_` of the group `key`, and check its arguments."""
    target_key = f"{key}.{TARGET}"
    cls = resolve_class(config.target, target_key)
    if not (isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)):
        raise UsageError(
            f"{target_key}={config.target!r} is not a subclass of torch.optim.Optimizer", keys=[target_key]
        )
    closure = inspect.signature(cls.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise UsageError(
            f"{target_key}: {cls.__name__} needs a closure that computes the loss again, and the trainer computes it "
            "once a step. Choose another optimizer, or write your own loop with milepost.start",
            keys=[target_key],
        )
    given = config.arguments
    taken = _keywords(cls)
    left_out = [name for name in OPTIMIZER_SETTINGS if name in given and name not in taken]
    given = {name: value for name, value in given.items() if name not in left_out}
    if "lr" in taken and taken["lr"].default is inspect.Parameter.empty:
        given.setdefault("lr", config.lr)
    checked = checked_arguments(cls, given, f"{key}.", origin, supplied=1)
    return OptimizerSpec(cls, {name: checked[name] for name in given}, left_out)


def _keywords(cls: type) -> dict[str, inspect.Parameter]:
    """What the constructor takes. Its `**kwargs` are taken to go to the constructor of its base class."""
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__:
        if "__init__" in vars(base):
            parameters = inspect.signature(vars(base)["__init__"]).parameters
            found = {**parameters, **found}
            if not any(one.kind == one.VAR_KEYWORD for one in parameters.values()):
                break
    return found


def _build_target(config: OptimizerConfig, tensors: list[torch.Tensor], key: str) -> torch.optim.Optimizer:
    cls, arguments, left_out = parse_optimizer(config, key)
    if left_out:
        logger.info(f"{key}: {cls.__name__} takes no {' and no '.join(left_out)}, and is built without")
    if issubclass(cls, torch.optim.Adafactor) and any(map(is_sharded, tensors)):
        raise UsageError(
            f"{key}: torch's Adafactor cannot update sharded weights. Use trainer.ddp, or another optimizer",
            keys=[key, "trainer.fsdp"],
        )
    try:
        optimizer = cls(tensors, **arguments)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{key}: {cls.__name__} cannot be built: {error}", keys=[key]) from error
    if any(group.get("lr") is None for group in optimizer.param_groups):
        raise UsageError(f"{key}: {cls.__name__} has no `lr` in its groups for the schedule to set", keys=[key])
    return optimizer


def build_optimizer(
    config: OptimizerConfig, parameters: Mapping[str, torch.Tensor], key: str = "the optimizer"
) -> torch.optim.Optimizer:
    """`key` is the group's name in messages."""
    tensors = list(parameters.values())
    if config.target is not None:
        return _build_target(config, tensors, key)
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
