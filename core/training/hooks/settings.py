"""A callback's settings: its checked arguments, and what it reads from a config that may be partial or absent."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from pydantic import ValidationError, validate_call

from milepost.core.errors import UsageError
from milepost.core.training.config import Config
from milepost.core.training.hooks.callback import Callback

_Init = TypeVar("_Init", bound=Callable[..., None])


def checked(init: _Init) -> _Init:
    """Make a constructor refuse what its annotations rule out, so that each limit is written once."""
    signature = inspect.signature(init)
    validated = validate_call(init)

    @functools.wraps(init)
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        # By name, since pydantic would report a positional argument by its index.
        _, *named = signature.bind(self, *args, **kwargs).arguments.items()
        try:
            validated(self, **dict(named))
        except ValidationError as error:
            faults = "; ".join(f"{fault['loc'][0]}={fault['input']!r}: {fault['msg']}" for fault in error.errors())
            raise UsageError(f"{type(self).__name__}: {faults}") from None

    return cast(_Init, construct)


class Settings(NamedTuple):
    """What the built-in callbacks read from a config. None stands for a value that the config lacks."""

    max_iter: int | None = None
    logging_iter: int | None = None
    validation_iter: int | None = None
    global_batch: int | None = None  # The number of samples behind one step.


def read_settings(config: Any) -> Settings:
    """`config` is the trainer's or, for a callback that is called by hand, any object with some of its attributes."""
    trainer = getattr(config, "trainer", None)
    loader = getattr(config, "dataloader_train", None)
    global_batch = getattr(config, "global_batch", None) or getattr(trainer, "batch_size_global", None)
    micro_batch = getattr(loader, "batch_size", None)
    if not global_batch and micro_batch:
        rounds = getattr(trainer, "grad_accum_rounds", None) or 1
        global_batch = micro_batch * rounds
    if global_batch:
        global_batch = int(global_batch)
    return Settings(
        max_iter=getattr(trainer, "max_iter", None),
        logging_iter=getattr(trainer, "logging_iter", None),
        validation_iter=getattr(trainer, "validation_iter", None),
        global_batch=global_batch or None,
    )


class ConfiguredCallback(Callback):
    """A callback that reads its config through `_settings`."""

    _known_config: Config | None = None
    _known_settings = Settings()

    @property
    def _settings(self) -> Settings:
        if self.config is self._known_config:
            return self._known_settings
        settings = read_settings(self.config)
        if isinstance(self.config, Config):  # Ours is frozen. Any other may be changed between two hooks.
            self._known_config = self.config
            self._known_settings = settings
        return settings
