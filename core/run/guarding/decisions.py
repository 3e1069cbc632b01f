"""Carrying out what has been decided about a step, wherever it is executed: also in a resume, or in a replay."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from milepost.core.checkpoint.digest import state_digest
from milepost.core.checkpoint.extras import parameters_of
from milepost.core.checkpoint.generators import generator_state, is_generator, reseed
from milepost.core.checkpoint.reach import within
from milepost.core.checkpoint.shards import local
from milepost.core.checkpoint.state import objects_in
from milepost.core.rng import branched_rng, capture_rng, derive_seed, restore_rng
from milepost.core.run.batches.batches import Batches
from milepost.core.store.records import Incident


class Decisions:
    """`saved` is an earlier `to_store`."""

    def __init__(self, incidents: Sequence[Incident], objects: Mapping[Any, Any], saved: Sequence[int] | None) -> None:
        self._skipped = {one.step for one in incidents if one.decision == "skip"}
        # The other data may be as bad, and is then passed over in its turn.
        self._other_data = Counter(one.step for one in incidents if one.decision == "other data")
        self.steps = frozenset({*self._skipped, *self._other_data})
        self._objects = objects
        self._passed_over = Counter(saved or ())
        self._undo: _Undo | None = None

    def to_store(self) -> list[int]:
        """If an epoch's last batch is passed over, a checkpoint may lie between that and its step."""
        return list(self._passed_over.elements())

    def passes_over(self, step: int) -> bool:
        """Whether the data that has come up for this step is to be left out. It then counts as left out."""
        if self._passed_over[step] >= self._other_data[step]:
            return False
        self._passed_over[step] += 1
        return True

    def begin_step(self, step: int) -> None:
        if step in self._other_data:
            self._draw_other_numbers(self._other_data[step])
            for _, one in objects_in(self._objects):
                if isinstance(one, Batches):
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
        self._states = [{key: _shallow(value) for key, value in one.state.items()} for one in self._optimizers]
        self._buffers = [
            (layer, dict(layer._buffers)) for one in _all_of(nn.Module, objects) for layer in one.modules()
        ]
        parameters = parameters_in(objects)
        others = [one for _, buffers in self._buffers for one in buffers.values()]
        others += [one for states in self._states for state in states.values() for _, one in within(state)]
        tensors = {id(one): one for one in (*parameters, *others) if isinstance(one, Tensor)}
        self._copies = [(one, _copy(one)) for one in tensors.values() if not nn.parameter.is_lazy(one)]
        self._gradients = [(one, None if one.grad is None else one.grad.clone()) for one in parameters]
        self._has_updated = False
        self._hook = register_optimizer_step_post_hook(self._after_update)

    def _after_update(self, optimizer: Optimizer, *unused: Any) -> None:
        """At once, since an average or a validation may follow within the step."""
        if not torch.compiler.is_compiling() and optimizer in self._optimizers:
            self._has_updated = True
            self._put_back()

    def finish(self) -> None:
        self._hook.remove()
        if self._has_updated:
            return
        self._put_back()
        for parameter, gradient in self._gradients:  # They are being accumulated, and this step's share must go.
            if parameter.grad is not None:
                parameter.grad = gradient

    def _put_back(self) -> None:
        for tensor, copy in self._copies:
            local(tensor).data.copy_(copy)  # Not seen by autograd, which may have a second backward pass to come.
        for layer, buffers in self._buffers:
            layer._buffers.update(buffers)
        for optimizer, states in zip(self._optimizers, self._states, strict=True):
            optimizer.state.clear()
            optimizer.state.update({key: _shallow(value) for key, value in states.items()})


def parameters_in(objects: Mapping[Any, Any]) -> list[Tensor]:
    """Those of the state's modules and optimizers, each once."""
    found: list[Tensor] = [one for module in _all_of(nn.Module, objects) for one in module.parameters()]
    found += [one for optimizer in _all_of(Optimizer, objects) for one in parameters_of(optimizer)]
    return list({id(one): one for one in found if not nn.parameter.is_lazy(one)}.values())


def _all_of(kind: type, objects: Mapping[Any, Any]) -> Iterator[Any]:
    found = {id(one): one for _, target in objects_in(objects) for _, one in within(target) if isinstance(one, kind)}
    return iter(found.values())


def _copy(tensor: Tensor) -> Tensor:
    return local(tensor).detach().to("cpu", copy=True)


def _shallow(state: Any) -> Any:
    return dict(state) if isinstance(state, dict) else state
