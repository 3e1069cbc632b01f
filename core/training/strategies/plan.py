"""Applying the config's strategies to a model, always in the same order."""

from collections.abc import Collection

from milepost.core.errors import UsageError, listed, suggest
from milepost.core.notices import logger
from milepost.core.training.config import StrategyConfig
from milepost.core.training.method import Method
from milepost.core.training.strategies.precision import Precision
from milepost.core.training.strategies.qat import apply_qat, unquantised
from milepost.core.training.strategies.recompute import apply_recompute, matching_blocks


def apply_strategies(
    model: Method, config: StrategyConfig, precision: Precision, averages: Collection[str]
) -> list[str]:
    """Quantisation, recompute, precision, and then the layer-wise optimizers. Returns what was really applied."""
    applied = []
    optimizers = model.optimizer_configs()
    if config.qat:
        _quantise(model, averages)
        applied.append("qat")
    if config.recompute:
        _recompute(model, config.recompute)
        applied.append("recompute")
    if config.precision != "fp32":
        precision.prepare(model, averages)
        applied.append(config.precision)
    return applied + sorted({one.type for one in optimizers.values()} & {"lars", "lamb"})


def _quantise(model: Method, averages: Collection[str]) -> None:
    """Only what is shipped: the net and its averages, not its critics or its teacher."""
    if not apply_qat(model.net):
        raise UsageError("strategy.qat=True, but the net has no layer that can be quantised", keys=["strategy.qat"])
    rest = unquantised(model.net)
    if rest:
        logger.info(f"strategy.qat leaves these layers as they are: {listed(rest)}")
    for name in model.model_dict.keys() & set(averages):
        apply_qat(model.model_dict[name])


def _recompute(model: Method, blocks: bool | list[str]) -> None:
    modules = [module for name, module in model.model_dict.items() if name in model.optimizer_configs()]
    inner = [(name, one) for module in modules for name, one in module.named_modules() if name]
    known = {name for name, _ in inner} | {type(one).__name__ for _, one in inner}
    if isinstance(blocks, list):
        for pattern in blocks:
            if not any(matching_blocks(module, [pattern]) for module in modules):
                hint = suggest(pattern, known)
                raise UsageError(
                    f"strategy.recompute: {pattern!r} matches no block of a trained module.{hint}",
                    keys=["strategy.recompute"],
                )
    elif not any(matching_blocks(module, blocks) for module in modules):
        hint = suggest("*", known)
        raise UsageError(
            f"strategy.recompute=True finds no default blocks. Name some in a list.{hint}", keys=["strategy.recompute"]
        )
    for module in modules:
        apply_recompute(module, blocks)
