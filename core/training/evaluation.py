"""Validation and test passes, which leave no trace in what is trained."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from itertools import islice
from typing import Any, Literal, cast

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Subset

from milepost.core.errors import UsageError
from milepost.core.ranks.group import place
from milepost.core.rng import derive_seed, private_rng
from milepost.core.run.batches.batches import Batches
from milepost.core.run.recording.values import Scalar
from milepost.core.training.devices import size_of, to_device
from milepost.core.training.epochs import share_of
from milepost.core.training.hooks.callback import CutShort
from milepost.core.training.method import Method, step_result
from milepost.core.training.metrics.levels import EVALUATION
from milepost.core.training.metrics.metric_log import MetricLog
from milepost.core.training.strategies.precision import Precision

Stage = Literal["validation", "test"]
_PREFIXES = {"validation": "val", "test": "test"}
_EVALUATION_STREAM = 2


class _Share(Subset[Any]):
    """One rank's samples. Unlike DistributedSampler, it repeats none to even the ranks out."""

    def __init__(self, dataset: Any) -> None:
        rank, size = place()
        super().__init__(dataset, range(rank, len(dataset), size))


def as_loaders(data: Any, batch_size: int, *, split: bool = False) -> list[Iterable[Any]]:
    """A list of loaders, from None, a data set, an iterable of batches, or a list of data sets and loaders.

    With `split`, each rank takes its share of a data set.
    """
    if data is None:
        return []
    several = isinstance(data, list | tuple) and any(isinstance(one, DataLoader) or _is_dataset(one) for one in data)
    if not several:
        data = [data]
    loaders = [_as_loader(one, batch_size, split) for one in data]
    for loader in loaders:
        if isinstance(loader, Batches | Iterator | Mapping | str | torch.Tensor) or not isinstance(loader, Iterable):
            raise UsageError(
                "evaluation needs a loader that ends and can start again, such as a data set or a DataLoader, "
                f"or a list of those, not a {type(loader).__name__}"
            )
    return loaders


def _as_loader(data: Any, batch_size: int, split: bool) -> Any:
    if not _is_dataset(data):
        return data
    if split and not isinstance(data, IterableDataset):
        data = _Share(data)
    return DataLoader(data, batch_size)


class _FirstBatches:
    def __init__(self, loader: Iterable[Any], count: int) -> None:
        self.loader = loader
        self._count = count

    def __iter__(self) -> Iterator[Any]:
        return islice(self.loader, self._count)


def limited(loader: Iterable[Any], limit: int | float | None, key: str) -> Iterable[Any]:
    """The loader's first batches: a count, a fraction, or all. `key` is where the limit is from."""
    if limit is None:
        return loader
    if isinstance(limit, int):
        return _FirstBatches(loader, limit)
    try:
        length = len(cast(Sized, loader))
    except TypeError:  # Also from a DataLoader, if its data set has none.
        raise UsageError(
            f"{key}={limit} is a fraction, but the loader has no length. Give a number of batches", keys=[key]
        ) from None
    return _FirstBatches(loader, share_of(length, limit))


def _is_dataset(data: Any) -> bool:
    indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    # Hugging Face's data sets can be iterated too, but by samples. Their `__getitems__` is there for a DataLoader.
    of_samples = hasattr(data, "__getitems__") or not isinstance(data, Iterable)
    return isinstance(data, Dataset) or (indexed and of_samples)


def _is_split(loader: Any) -> bool:
    if isinstance(loader, _FirstBatches):
        return _is_split(loader.loader)
    if isinstance(getattr(loader, "dataset", None), _Share):
        return True
    return isinstance(getattr(loader, "sampler", None), DistributedSampler)


def _renaming(stage: Stage, model: Method) -> Callable[[str], str] | None:
    """If the method has no step for `stage`, another runs in its place. What that logs gets names of this stage."""

    def defines(step: str) -> bool:
        return getattr(getattr(model, step), "__func__", None) is not getattr(Method, step)

    if defines(f"{stage}_step"):
        return None
    if defines("validation_step"):
        return lambda name: re.sub(r"^val(?=[/_])", "test", name)
    return lambda name: f"{_PREFIXES[stage]}/{name.removeprefix('train/')}"


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """No gradients, and every module in eval mode. Afterwards each has the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:  # Parents come first.
            if module.training != training:
                module.train(training)  # An override may have more to undo than the flag, as a merged LoRA layer has.
                module.training = training


def enter_training_mode(module: nn.Module) -> None:
    """As `module.train()`, but a norm that is frozen and in eval mode stays so, and keeps its running statistics."""
    norms = [layer for layer in module.modules() if getattr(layer, "track_running_stats", False)]
    frozen = [norm for norm in norms if not norm.training and _is_frozen(norm)]
    module.train()
    for norm in frozen:
        norm.eval()


def _is_frozen(layer: nn.Module) -> bool:
    parameters = list(layer.parameters())
    return bool(parameters) and not any(parameter.requires_grad for parameter in parameters)


class Evaluator:
    def __init__(
        self, call: Callable[..., None], log: MetricLog, device: torch.device, precision: Precision, seed: int
    ) -> None:
        self._call = call  # Of the callbacks' hooks.
        self._log = log
        self._device = device
        self._precision = precision
        self._seed = seed

    def run(
        self, stage: Stage, model: Method, loaders: Sequence[Iterable[Any]], step: int, give_up: Callable[[], bool]
    ) -> list[dict[str, Scalar]] | None:
        """Each loader's metrics, or None if `give_up` or the last hook said so. With no loader, hooks fire once."""
        results = []
        for idx, loader in enumerate(loaders or [()]):
            # The same random numbers every time, so that two steps' scores differ by their weights alone.
            is_split = _is_split(loader)
            if is_split:
                rank, _ = place()
                seed = derive_seed(self._seed, idx, _EVALUATION_STREAM, rank)
            else:
                seed = derive_seed(self._seed, idx, _EVALUATION_STREAM)
            suffix = f"/dataloader_idx_{idx}" if len(loaders) > 1 else ""
            with private_rng(seed), eval_mode(model), self._log.evaluation(suffix, repeated=not is_split):
                self._call(f"on_{stage}_begin", model, iteration=step, idx=idx)
                for index, batch in enumerate(loader):
                    if give_up():
                        return None
                    self._batch(stage, model, batch, {"step": index, "iteration": step, "idx": idx})
                self._log.show_evaluation()
                try:
                    self._call(f"on_{stage}_end", model, iteration=step, idx=idx)
                except CutShort:
                    return None
                results.append(self._log.close_evaluation())
        return results

    def _batch(self, stage: Stage, model: Method, batch: Any, where: dict[str, int]) -> None:
        log = self._log
        batch = self._precision.cast(model, to_device(batch, self._device))
        log.batch_size = size_of(batch)
        self._call(f"on_{stage}_step_begin", model, batch, **where)
        with log.within(f"{stage}_step", EVALUATION), self._precision.forward_pass():
            log.rename = _renaming(stage, model)
            try:
                result = getattr(model, f"{stage}_step")(batch, where["iteration"])
            finally:
                log.rename = None
            losses, output = step_result(result, training=False)
            for key, loss in losses.items():
                log.log(f"{_PREFIXES[stage]}/{key}", loss)
        self._call(f"on_{stage}_step_end", model, batch, output, losses, **where)
        log.close_step()
