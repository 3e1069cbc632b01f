"""Watching a script's optimizers, to know whether a step has left gradients that still wait for their update."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from milepost.core.checkpoint.optimizers import optimizers_within
from milepost.core.checkpoint.reach import within
from milepost.core.checkpoint.state import capture_object, objects_in

_open: "weakref.WeakSet[Updates]" = weakref.WeakSet()


class Updates:
    """Hears of every optimizer's step in the process, from `listen` to `close`."""

    def __init__(self, objects: Mapping[Any, Any]) -> None:
        self._objects = objects
        self._own: list[Optimizer] = []
        self._used: dict[Optimizer, tuple[weakref.ref[torch.Tensor], int, int]] = {}  # A gradient, its version, a step.
        self._strangers: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()  # Whether it is new.
        self._named: set[str] = set()
        self._has_looked_for_schedulers = False
        self._has_compiled_update = False
        self._is_compiled = False
        self._has_heard = False
        self._hook: Any = None
        self.last_step = 0  # That of the last update.
        self._intervals: dict[Optimizer, int] = {}  # The steps between its last two updates.

    def listen(self, step: Callable[[], int | None], wake: Callable[[], None]) -> None:
        """`step` gives the step in progress, if there is one. `wake` is called when there is a stranger to ask for."""

        def after_update(optimizer: Optimizer, *arguments: Any) -> None:
            if torch.compiler.is_compiling():
                self._has_compiled_update = True  # A constant, which a compiled step repeats without a guard.
                return
            now = step()
            if optimizer in self._own:
                self._note(optimizer, now or 0)
            elif now is not None and optimizer not in self._strangers:
                self._strangers[optimizer] = True
                wake()

        self._own = list(_saved_optimizers(self._objects))
        self._hook = register_optimizer_step_post_hook(after_update)
        _open.add(self)

    def start_over(self) -> None:
        """The guard has gone back. What is missing from the state is named again, as a cause for the next verdict."""
        self._used.clear()
        self._strangers.clear()
        self._named.clear()
        self._has_looked_for_schedulers = False

    def close(self) -> None:
        _open.discard(self)
        if self._hook is not None:
            self._hook.remove()

    @property
    def needs_each_step(self) -> bool:
        """Whether `end_step` must be called at every step, since the updates may be compiled."""
        return self._is_compiled or (bool(self._own) and not self._has_heard)

    @property
    def awaits_first(self) -> bool:
        """Whether the state has optimizers, and none of them has stepped yet."""
        return bool(self._own) and not self._has_heard and not self._is_compiled

    @property
    def steps_per_update(self) -> int:
        """Of the optimizer that updates most seldom."""
        return max(self._intervals.values(), default=1)

    def end_step(self, step: int) -> None:
        if self._has_compiled_update:
            self._has_compiled_update = False
            self._is_compiled = True
            for optimizer in self._own:
                self._note(optimizer, step)

    def accumulating(self, step: int) -> list[Optimizer]:
        """The optimizers that have made no update in this step, and whose gradients have changed since their last."""
        found = []
        for optimizer in self._own:
            used, version, updated_at = self._used.get(optimizer, (lambda: None, 0, -1))
            if updated_at == step:
                continue
            gradient = _first_gradient(optimizer)
            if gradient is not None and (used() is not gradient or gradient._version != version):
                found.append(optimizer)
        return found

    def are_pending(self, step: int) -> bool:
        return self.last_step != step and bool(self.accumulating(step))

    def new_omissions(self, step: int) -> list[str]:
        """In words, the optimizers that have stepped and outlived the step but are in no state, and the like."""
        found = []
        new = [optimizer for optimizer, is_new in self._strangers.items() if is_new]
        if new:
            self._own = list(_saved_optimizers(self._objects))  # The script may have put one into its dict since.
        for optimizer in new:
            self._strangers[optimizer] = False
            if optimizer in self._own:
                self._note(optimizer, step)
            elif not any(optimizer in other._own for other in _open):
                found.append(f"an optimizer ({type(optimizer).__name__}) has stepped that is not in `state`")
        if not self._has_looked_for_schedulers:
            self._has_looked_for_schedulers = True
            found += [f"the scheduler of the {type(one).__name__} is not in `state`" for one in self._unscheduled()]
        found = [text for text in dict.fromkeys(found) if text not in self._named]
        self._named.update(found)
        return found

    def _unscheduled(self) -> list[Optimizer]:
        """The optimizers whose scheduler is not in the state. torch marks every optimizer that has one.

        A scheduler that steps once an epoch would not show in the first steps of a resume.
        """
        scheduled = [
            one.optimizer
            for _, target in objects_in(self._objects)
            for _, one in within(target)
            if isinstance(one, LRScheduler)
        ]
        covered = [inner for one in scheduled for inner in optimizers_within(one).values()]
        return [one for one in self._own if hasattr(one.step, "_wrapped_by_lr_sched") and one not in covered]

    def _note(self, optimizer: Optimizer, step: int) -> None:
        before = self._used[optimizer][2] if optimizer in self._used else self.last_step
        if step > before:
            self._intervals[optimizer] = step - before
        self.last_step = step
        self._has_heard = True
        gradient = _first_gradient(optimizer)
        if gradient is not None:
            self._used[optimizer] = weakref.ref(gradient), gradient._version, step


def _first_gradient(optimizer: Optimizer) -> torch.Tensor | None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                return parameter.grad
    return None


def _saved_optimizers(objects: Mapping[Any, Any]) -> Iterator[Optimizer]:
    for _, target in objects_in(objects):
        held = optimizers_within(target).values()
        # A scheduler holds an optimizer too, and saves nothing of it.
        if held and (isinstance(target, Optimizer) or _has_groups(capture_object(target))):
            yield from held


def _has_groups(state: Any) -> bool:
    if isinstance(state, Mapping):
        return "param_groups" in state or any(map(_has_groups, state.values()))
    return isinstance(state, list | tuple) and any(map(_has_groups, state))
