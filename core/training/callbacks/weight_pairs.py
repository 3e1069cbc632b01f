"""The tensors of an average, each paired with the one of the network that it follows."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from milepost.core.checkpoint.shards import is_sharded, local, spread_like, whole
from milepost.core.checkpoint.wrappers import unwrap, without_wrappers
from milepost.core.errors import UsageError

_Value = TypeVar("_Value")


@torch.no_grad()
def _make_like(target: Any, source: Tensor) -> None:
    """A lazy tensor of the average starts as a copy, once the net has made its own."""
    if target is not None and source is not None and is_lazy(target) and not is_lazy(source):
        target.materialize(source.shape)
        target.copy_(source)


def _by_plain_name(named: Iterable[tuple[str, _Value]]) -> dict[str, _Value]:
    return {without_wrappers(name): value for name, value in named}


def _buffer_slots(root: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    # A module may assign a new tensor to a buffer in any forward pass, so the place is kept and not the tensor.
    return _by_plain_name(
        (f"{path}.{name}".lstrip("."), (module, name))
        for path, module in root.named_modules()
        for name in module._buffers
    )


class WeightPairs:
    """Matches the tensors once, so that an update is one fused call. `masters` stand in for the net's parameters."""

    def __init__(self, name: str, ema: nn.Module, net: nn.Module, masters: Mapping[str, Tensor] | None) -> None:
        self._origin = (ema, net, masters)
        ema = unwrap(ema)
        net = unwrap(net)
        targets: dict[str, Tensor] = _by_plain_name(ema.named_parameters())
        sources: dict[str, Tensor] = _by_plain_name(net.named_parameters())
        target_slots = _buffer_slots(ema)
        source_slots = _buffer_slots(net)
        differing = (targets.keys() ^ sources.keys()) | (target_slots.keys() ^ source_slots.keys())
        self._unmade = [one for one in sources.values() if is_lazy(one)]
        for key in targets.keys() - differing:
            _make_like(targets[key], sources[key])
            if is_lazy(sources[key]):
                del targets[key]
        if not differing:
            differing = {key for key in targets if targets[key].shape != sources[key].shape}
        if differing:
            names = ", ".join(sorted(differing)[:8])
            raise UsageError(f"model.{name} cannot average model.net: they differ in {names}")
        sources |= _by_plain_name((masters or {}).items())

        averaged = [key for key, target in targets.items() if target.is_floating_point() or target.is_complex()]
        self._targets = [targets[key] for key in averaged]
        self._sources = [sources[key] for key in averaged]
        self._converts = any(
            (source.dtype, source.device) != (target.dtype, target.device)
            for target, source in zip(self._targets, self._sources, strict=True)
        )
        self._sharded = any(map(is_sharded, (*self._targets, *self._sources)))
        self._integers = [(targets[key], sources[key]) for key in targets.keys() - averaged]
        self._buffers = [(*target_slots[key], source_slots[key][0]) for key in target_slots]

    def made_from(self, *origin: object) -> bool:
        if self._unmade and not all(map(is_lazy, self._unmade)):
            return False
        return all(now is then for now, then in zip(origin, self._origin, strict=True))

    @torch.no_grad()
    def update(self, beta: float) -> None:
        """ema ← lerp(ema, net, 1 − β), and buffers are copied."""
        if self._sharded:  # One at a time, so that an unsharded average never holds a second whole net.
            for target, source in zip(self._targets, self._sources, strict=True):
                self._move([local(target)], [_lined_up(target, source)], beta)
        elif self._targets:
            self._move(self._targets, self._sources, beta)
        for target, source in self._integers:
            local(target).copy_(_lined_up(target, source))
        for follower, name, leader in self._buffers:
            old = follower._buffers[name]
            new = leader._buffers[name]
            if new is None:
                follower._buffers[name] = None
            elif type(old) is nn.UninitializedBuffer:
                _make_like(old, new)
            elif old is not None and old.shape == new.shape:
                old.copy_(new)
            else:
                dtype = torch.float32 if new.is_floating_point() else new.dtype
                follower._buffers[name] = new.to(dtype, copy=True)

    def _move(self, targets: list[Tensor], sources: list[Tensor], beta: float) -> None:
        if beta == 0:
            torch._foreach_copy_(targets, sources)  # Unlike lerp, this also replaces a NaN.
            return
        if self._converts:
            sources = [source.to(target) for target, source in zip(targets, sources, strict=True)]
        torch._foreach_lerp_(targets, sources, 1 - beta)


def _lined_up(target: Any, source: Any) -> Tensor:
    """What `source` has for this rank's part of `target`. Tensors that are sharded alike need no communication."""
    if is_sharded(target) and is_sharded(source) and target.placements == source.placements:
        return local(source)
    return local(spread_like(target, whole(source)))
