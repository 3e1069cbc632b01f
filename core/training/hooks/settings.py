"""A callback's settings: its checked arguments, and what it reads from a config that may be partial or absent."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from pydantic import ValidationError, validate_call

from milepost.core.errors import UsageError

_Init = TypeVar("_Init", bound=Callable[..., None])


def checked(init: _Init) -> _Init:
    """Make a constructor refuse what its annotations rule out, so that each limit is written once."""
    signature, validated = inspect.signature(init), validate_call(init)

    @functools.wraps(init)
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        _, *named = signature.bind(self, *args, **kwargs).arguments.items()
        try:
            validated(self, **dict(named))
        except ValidationError as error:
            faults = "; ".join(f"{fault['loc'][0]}={fault['input']!r}: {fault['msg']}" for fault in error.errors())
            raise UsageError(f"{type(self).__name__}: {faults}") from None

    return cast(_Init, construct)


def trainer_setting(config: Any, key: str) -> Any:
    """`config.trainer.<key>`, or None."""
    return getattr(getattr(config, "trainer", None), key, None)


def global_batch(config: Any, default: int) -> int:
    """The number of samples behind one step."""
    stated = getattr(config, "global_batch", None) or trainer_setting(config, "batch_size_global")
    if stated:
        return int(stated)
    micro = getattr(getattr(config, "dataloader_train", None), "batch_size", None)
    return int(micro * (trainer_setting(config, "grad_accum_rounds") or 1)) if micro else default
