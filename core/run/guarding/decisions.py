"""Carrying out what has been decided about a step, wherever it is executed: also in a resume, or in a replay."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves, tree_map

from milepost.core.checkpoint.digest import state_digest
from milepost.core.checkpoint.extras import parameters_of
from milepost.core.checkpoint.generators import generator_state, is_generator, reseed
from milepost.core.checkpoint.reach import within
from milepost.core.checkpoint.shards import local
from milepost.core.checkpoint.state import objects_in
from milepost.core.rng import branched_rng, capture_rng, derive_seed, restore_rng
from milepost.core.run.batches.batches import Batches
from milepost.core.store.records import Incident

_under_way: "WeakSet[_Undo]" = WeakSet()


class Decisions:
    """`saved` is an earlier `to_store`."""

    def __init__(self, incidents: Sequence[Incident], objects: Mapping[Any, Any], saved: Sequence[int] | None) -> None:
        self._skipped = {one.step for one in incidents if one.decision == "skip"}
        # The other data may be as bad, and is then passed over in its turn.
        self._other_data = Counter(one.step for one in incidents if one.decision == "other data")
        self.steps = frozenset({*self._skipped, *self._other_data})
        self._objects = objects
        self._passed_over = Counter(saved or ())
        self._source: Any = None  # Of the last batch that was passed over.
        self._undo: _Undo | None = None

    def to_store(self) -> list[int]:
        """If an epoch's last batch is passed over, a checkpoint may lie between that and its step."""
        return list(self._passed_over.elements())

    def passes_over(self, step: int, source: Any = None) -> bool:
        """Whether the data that has come up for this step is to be left out. It then counts as left out."""
        if self._passed_over[step] >= self._other_data[step]:
            return False
        self._passed_over[step] += 1
        self._source = source
        return True

    def begin_step(self, step: int) -> None:
        if step in self._other_data:
            self._draw_other_numbers(self._other_data[step])
            for _, one in objects_in(self._objects):
                if isinstance(one, Batches) and one is not self._source:
                    one.pass_over(self._other_data[step])
        if step in self._skipped:
            self._undo = _Undo(self._objects)

    def end_step(self) -> None:
        undo = self._undo
        self._undo = None
        if undo is not None:
            undo.finish()

    def _draw_other_numbers(self, branch: int) -> None:
        restore_rng(branched_rng(capture_rng(), branch))
        for _, one in objects_in(self._objects):
            if is_generator(one):
                reseed(one, derive_seed(state_digest(generator_state(one)) % 2**32, branch))


class _Undo:
    """Takes back all that a step does to the modules and optimizers of the state.

    Withholding the gradients would not do: a closure makes them within the update, and a batch norm needs none.
    """

    def __init__(self, objects: Mapping[Any, Any]) -> None:
        self._optimizers = list(_all_of(Optimizer, objects))
        self._states = [_containers_of(dict(one.state)) for one in self._optimizers]
        self._buffers = [
            (layer, dict(layer._buffers)) for one in _all_of(nn.Module, objects) for layer in one.modules()
        ]
        parameters = parameters_in(objects)
        others = tree_leaves([self._states, [buffers for _, buffers in self._buffers]])
        others += [one for states in self._states for state in states.values() for _, one in within(state)]
        tensors = {id(one): one for one in (*parameters, *others) if isinstance(one, Tensor)}
        self._copies = [(one, _copy(one)) for one in tensors.values() if not nn.parameter.is_lazy(one)]
        self._gradients: dict[Tensor, Tensor | None] = dict.fromkeys(parameters)
        for parameter in parameters:
            if parameter.grad is not None:
                self._gradients[parameter] = parameter.grad.clone()
        self._groups: dict[Optimizer, list[dict[str, Any]]] = {}  # As they were just before the update.
        _hear_of_updates()
        _under_way.add(self)

    def before_update(self, optimizer: Optimizer) -> None:
        """Some keep their estimates in their groups. What a scheduler sets there, though, is to stand."""
        if optimizer in self._optimizers:
            self._groups[optimizer] = [dict(group) for group in optimizer.param_groups]

    def after_update(self, optimizer: Optimizer) -> None:
        """At once, since an average or a validation may follow within the step."""
        if optimizer not in self._optimizers:
            return
        self._put_back()
        for group, before in zip(optimizer.param_groups, self._groups.get(optimizer, ()), strict=False):
            group.clear()
            group.update(before)
        for parameter in parameters_of(optimizer):
            self._gradients.pop(parameter, None)

    def finish(self) -> None:
        _under_way.discard(self)
        self._put_back()
        for parameter, gradient in self._gradients.items():  # They are being accumulated, and this step's share goes.
            if parameter.grad is not None:
                parameter.grad = gradient

    def _put_back(self) -> None:
        for tensor, copy in self._copies:
            local(tensor).data.copy_(copy)  # Not seen by autograd, which may have a second backward pass to come.
        for layer, buffers in self._buffers:
            layer._buffers.update(buffers)
        for optimizer, states in zip(self._optimizers, self._states, strict=True):
            optimizer.state.clear()
            optimizer.state.update(_containers_of(states))


@cache
def _hear_of_updates() -> None:
    """Once and for good, since torch compiles an optimizer's step anew for each new hook, and only a few times."""

    def before(optimizer: Optimizer, *unused: Any) -> None:
        if not torch.compiler.is_compiling():
            for undo in _under_way:
                undo.before_update(optimizer)

    def after(optimizer: Optimizer, *unused: Any) -> None:
        if not torch.compiler.is_compiling():
            for undo in _under_way:
                undo.after_update(optimizer)

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)


def parameters_in(objects: Mapping[Any, Any]) -> list[Tensor]:
    """Those of the state's modules and optimizers, each once."""
    found: list[Tensor] = [one for module in _all_of(nn.Module, objects) for one in module.parameters()]
    found += [one for optimizer in _all_of(Optimizer, objects) for one in parameters_of(optimizer)]
    return list({id(one): one for one in found if not nn.parameter.is_lazy(one)}.values())


def moments_in(objects: Mapping[Any, Any]) -> list[Tensor]:
    """The state of torch's own optimizers. Another may give NaN a meaning."""
    states = [dict(one.state) for one in _all_of(Optimizer, objects) if type(one).__module__.startswith("torch.optim")]
    return [one for one in tree_leaves(states) if isinstance(one, Tensor)]


def _all_of(kind: type, objects: Mapping[Any, Any]) -> Iterator[Any]:
    found = {id(one): one for _, target in objects_in(objects) for _, one in within(target) if isinstance(one, kind)}
    return iter(found.values())


def _copy(tensor: Tensor) -> Tensor:
    return local(tensor).detach().to("cpu", copy=True)


def _containers_of(state: Any) -> Any:
    """A copy of its dicts and lists, around the same tensors. LBFGS appends to its lists."""
    return tree_map(lambda leaf: leaf, state)
