"""The callbacks of a run, called in order."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partialmethod
from typing import Any

from milepost.core.errors import StateError, UsageError, WriteError
from milepost.core.notices import EVERY_RANK, logger
from milepost.core.ranks.group import place
from milepost.core.rng import private_rng
from milepost.core.run.recording.values import NotScalarError
from milepost.core.training.hooks.callback import HOOK_LEVELS, Callback, TrainerView
from milepost.core.training.hooks.callback_specs import check_hooks, parse_spec
from milepost.core.training.metrics.levels import SETUP
from milepost.core.training.metrics.metric_log import MetricLog
from milepost.core.training.targets import failure


class CallbackDict(Mapping[str, Callback]):
    """A mapping from names to callbacks, which has each hook as a method that calls them all.

    Args:
        config: It builds the callbacks that `config.trainer.callbacks` names.
        trainer: What the callbacks see as `self.trainer`.
    """

    def __init__(self, config: Any, trainer: TrainerView | None = None) -> None:
        self.outlives_watchers = False  # Whether training goes on after an exception in a callback that only watches.
        self._config = config
        self._trainer = trainer
        self._metric_log: MetricLog | None = None
        self._callbacks: dict[str, Callback] = {}
        self._hooks: dict[str, list[Callable[..., None]]] = {hook: [] for hook in HOOK_LEVELS}
        self._failed: dict[str, str] = {}
        for name, entry in _entries(config).items():
            if isinstance(entry, Callback):
                self.add(name, entry)
            elif entry is not None:
                self.add(name, _build(name, entry))

    def __getitem__(self, name: str) -> Callback:
        return self._callbacks[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._callbacks)

    def __len__(self) -> int:
        return len(self._callbacks)

    @property
    def watchers(self) -> list[str]:
        """The names of those that do not steer, and so may come and go on resume."""
        return [name for name, callback in self.items() if not callback.steers]

    @property
    def has_own_steering(self) -> bool:
        """Whether one that steers is not built in. Only such a one may decide differently on each rank."""
        return any(one.steers and not type(one).__module__.startswith("milepost.") for one in self.values())

    @property
    def failures(self) -> Mapping[str, str]:
        """The watchers that training has gone on without, and why."""
        return self._failed

    def log_to(self, metric_log: MetricLog) -> None:
        """For our own trainer. Under any other, `self.log` does nothing, and every exception is raised."""
        self._metric_log = metric_log
        self.outlives_watchers = True
        for callback in self.values():
            callback._metric_log = metric_log

    def add(self, name: str, callback: Callback) -> None:
        if not isinstance(callback, Callback):
            raise UsageError(f"the callback {name!r} is a {type(callback).__name__}, not a milepost.Callback")
        if name in self._callbacks:
            raise UsageError(f"two callbacks are called {name!r}")
        check_hooks(type(callback))
        callback.config = self._config
        callback.trainer = self._trainer
        callback._metric_log = self._metric_log
        self._callbacks[name] = callback
        if callback._first_rank_only and place()[0]:
            return
        for hook, methods in self._hooks.items():
            author = _author_of(callback, hook)
            if author is Callback:  # The base class's hooks are empty, and not worth a call.
                continue
            method = getattr(callback, hook)
            if hook == "on_exception":
                method = _reporting(name, method)
            if not callback.steers:
                method = self._harmless(name, hook, method, vars(author).get("_keeps_generators", False))
            methods.append(method)

    def listeners(self, hook: str) -> Sequence[Callable[..., None]]:
        """The methods that `call` would call. Callbacks that are added later show in the same list."""
        return self._hooks[hook]

    def steer_in(self, hook: str) -> bool:
        return any(one.steers and _author_of(one, hook) is not Callback for one in self.values())

    def call(self, hook: str, /, *arguments: Any, **keywords: Any) -> None:
        methods = self._hooks[hook]
        if not methods:
            return
        log = self._metric_log
        if log is None:
            for method in methods:
                method(*arguments, **keywords)
            return
        # As `log.within` would, without the object that every hook of every step would pay for.
        outer_place = log.place
        outer_level = log.level
        log.place = hook
        log.level = HOOK_LEVELS[hook]
        try:
            for method in methods:
                method(*arguments, **keywords)
        finally:
            log.place = outer_place
            log.level = outer_level

    def call_for_sanity(self, hook: str, /, *arguments: Any, **keywords: Any) -> None:
        """As `call`, but a watcher's mistake is raised too, since the sanity validation is there to show it."""
        assert self._metric_log is not None
        with self._metric_log.within(hook, HOOK_LEVELS[hook]):
            for name, callback in self.items():
                if callback._joins_sanity and name not in self._failed:
                    getattr(callback, hook)(*arguments, **keywords)

    def state_dict(self) -> dict[str, Any]:
        return {name: callback.state_dict() for name, callback in self.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        missing = [name for name, callback in self.items() if callback.steers and name not in state_dict]
        if missing:
            raise StateError(f"the saved state has nothing for the callback {', '.join(map(repr, missing))}")
        for name in {**state_dict, **self}:
            if name not in self:
                logger.info(f"the callback {name!r} has been removed")
            elif name not in state_dict:
                logger.info(f"the callback {name!r} has been added")
            else:
                self[name].load_state_dict(state_dict[name])

    def _harmless(
        self, name: str, hook: str, method: Callable[..., None], keeps_generators: bool
    ) -> Callable[..., None]:
        """A watching callback's hook, kept from moving the random generators and from ending the run."""

        def call(*arguments: Any, **keywords: Any) -> None:
            if name in self._failed:
                return
            try:
                if keeps_generators:
                    return method(*arguments, **keywords)
                with private_rng():
                    return method(*arguments, **keywords)
            except Exception as error:
                if not self.outlives_watchers or _ends_the_run(error, hook):
                    raise
                self._failed[name] = failure(error)
                logger.warning(
                    f"the callback {name!r} failed. It only watches, so training goes on without it.\n"
                    + traceback.format_exc().rstrip(),
                    extra=EVERY_RANK,
                )

        return call


for _hook in HOOK_LEVELS:
    setattr(CallbackDict, _hook, partialmethod(CallbackDict.call, _hook))


def _author_of(callback: Callback, hook: str) -> Any:
    """The class that defines this hook, or the callback itself if the hook was assigned to it."""
    return next(one for one in (callback, *type(callback).__mro__) if hook in vars(one))


def _reporting(name: str, method: Callable[..., None]) -> Callable[..., None]:
    """An error in `on_exception` must hide neither why the run ends, nor the hook from the other callbacks."""

    def call(*arguments: Any, **keywords: Any) -> None:
        try:
            method(*arguments, **keywords)
        except Exception:
            trace = traceback.format_exc(chain=False).rstrip()
            logger.warning(f"the callback {name!r} failed in on_exception.\n{trace}", extra=EVERY_RANK)

    return call


def _ends_the_run(error: Exception, hook: str) -> bool:
    """Which of a watcher's exceptions are more than its own trouble."""
    if isinstance(error, WriteError | Warning):  # The run folder has failed, or the user has made warnings errors.
        return True
    # A setting that is refused before the first step costs nothing, and would be missed for days otherwise.
    return HOOK_LEVELS[hook] is SETUP and isinstance(error, UsageError) and not isinstance(error, NotScalarError)


def _entries(config: Any) -> Mapping[str, Any]:
    """By name. Outside our trainer, the config may be dicts or namespaces, and may lack callbacks or list them."""
    entries = _member(_member(config, "trainer"), "callbacks") or {}
    if isinstance(entries, list | tuple):
        return {f"callback_{index}": entry for index, entry in enumerate(entries)}
    if isinstance(entries, Mapping):
        return entries
    return vars(entries)


def _member(holder: Any, name: str) -> Any:
    if isinstance(holder, Mapping):
        return holder.get(name)
    return getattr(holder, name, None)


def _build(name: str, entry: Any) -> Callback:
    cls, arguments = parse_spec(name, entry)
    try:
        return cls(**arguments)
    except ValueError as error:
        key = f"trainer.callbacks.{name}"
        arguments_at_fault = error.keys if isinstance(error, UsageError) else ()
        raise UsageError(f"{key}: {error}", keys=arguments_at_fault or [key]) from error
