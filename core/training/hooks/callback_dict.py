"""The callbacks of a run, called in order."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import partialmethod
from typing import TYPE_CHECKING, Any

from milepost.core.errors import MilepostError, StateError, UsageError
from milepost.core.notices import EVERY_RANK, logger
from milepost.core.ranks.group import place
from milepost.core.rng import private_rng
from milepost.core.training.hooks.callback import HOOK_LEVELS, Callback
from milepost.core.training.hooks.callback_specs import check_hooks, parse_spec

if TYPE_CHECKING:
    from milepost.core.training.trainer import Trainer


class CallbackDict(Mapping[str, Callback]):
    """Builds the callbacks of `config.trainer.callbacks`, and has each hook as a method that calls them all."""

    def __init__(self, config: Any, trainer: "Trainer | None" = None) -> None:
        self._config, self._trainer = config, trainer
        self._metric_log = getattr(trainer, "_metric_log", None)
        self._callbacks: dict[str, Callback] = {}
        self._hooks: dict[str, list[Callable[..., None]]] = {hook: [] for hook in HOOK_LEVELS}
        self._failed: set[str] = set()
        self._tolerant = self._metric_log is not None  # Whether training outlives a watching callback's exception.
        entries = _member(_member(config, "trainer"), "callbacks") or {}
        if isinstance(entries, list | tuple):
            entries = {f"callback_{index}": entry for index, entry in enumerate(entries)}
        for name, entry in (entries if isinstance(entries, Mapping) else vars(entries)).items():
            if entry is not None:
                self.add(name, entry if isinstance(entry, Callback) else _build(name, entry))

    def __getitem__(self, name: str) -> Callback:
        return self._callbacks[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._callbacks)

    def __len__(self) -> int:
        return len(self._callbacks)

    @property
    def _watchers(self) -> list[str]:
        """The names of those that do not steer, and so may come and go on resume."""
        return [name for name, callback in self.items() if not callback.steers]

    def add(self, name: str, callback: Callback) -> None:
        if not isinstance(callback, Callback):
            raise UsageError(f"the callback {name!r} is a {type(callback).__name__}, not a milepost.Callback")
        if name in self._callbacks:
            raise UsageError(f"two callbacks are called {name!r}")
        check_hooks(type(callback))
        callback.config, callback.trainer, callback._metric_log = self._config, self._trainer, self._metric_log
        self._callbacks[name] = callback
        if callback._first_rank_only and place()[0]:
            return
        for hook, methods in self._hooks.items():
            method = getattr(callback, hook)
            if getattr(method, "__func__", None) is not getattr(Callback, hook):
                methods.append(method if callback.steers else self._harmless(name, method))

    def call(self, hook: str, /, *arguments: Any, **keywords: Any) -> None:
        if methods := self._hooks[hook]:
            if (log := self._metric_log) is None:
                for method in methods:
                    method(*arguments, **keywords)
                return
            outer = log.place, log.level
            log.place, log.level = hook, HOOK_LEVELS[hook]
            try:
                for method in methods:
                    method(*arguments, **keywords)
            finally:
                log.place, log.level = outer

    def state_dict(self) -> dict[str, Any]:
        return {name: callback.state_dict() for name, callback in self.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if missing := [name for name, callback in self.items() if callback.steers and name not in state_dict]:
            raise StateError(f"the saved state has nothing for the callback {', '.join(map(repr, missing))}")
        for name in {**state_dict, **self}:
            if name not in self:
                logger.info(f"the callback {name!r} has been removed")
            elif name not in state_dict:
                logger.info(f"the callback {name!r} has been added")
            else:
                self[name].load_state_dict(state_dict[name])

    def _harmless(self, name: str, method: Callable[..., None]) -> Callable[..., None]:
        """A watching callback's hook, kept from moving the random generators and from ending the run."""
        # Guarding the generators takes about 0.1 ms, which our own callbacks need not cost.
        ours = str(getattr(method, "__module__", "")).startswith("milepost.")

        def call(*arguments: Any, **keywords: Any) -> None:
            if name in self._failed:
                return
            try:
                if ours:
                    return method(*arguments, **keywords)
                with private_rng():
                    return method(*arguments, **keywords)
            except Exception as error:
                if isinstance(error, MilepostError | Warning) or not self._tolerant:
                    raise
                self._failed.add(name)
                logger.warning(
                    f"the callback {name!r} failed. It only watches, so training goes on without it.\n"
                    + traceback.format_exc().rstrip(),
                    extra=EVERY_RANK,
                )

        return call


for _hook in HOOK_LEVELS:
    setattr(CallbackDict, _hook, partialmethod(CallbackDict.call, _hook))


def _member(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)


def _build(name: str, entry: Any) -> Callback:
    cls, arguments = parse_spec(name, entry)
    try:
        return cls(**arguments)
    except ValueError as error:
        key = f"trainer.callbacks.{name}"
        arguments_at_fault = error.keys if isinstance(error, UsageError) else ()
        raise UsageError(f"{key}: {error}", keys=arguments_at_fault or [key]) from error
