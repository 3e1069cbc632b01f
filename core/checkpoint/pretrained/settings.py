"""The libraries' configs as plain data without secrets."""

from collections.abc import Mapping
from enum import Enum
from os import PathLike, fspath
from typing import Any

from milepost.core.store.plain_data.redaction import HIDDEN, redact
from milepost.core.store.plain_data.secret_keys import Hide, is_secret, what_to_hide


def plain_settings(value: Any, hide: Hide = Hide.NOTHING) -> Any:
    """Milder than `redact_data`, since a model is built from the result: only text can be a secret here.

    A label may be called `password`, a layer `key`, and a vocabulary may have a `middle_token` of any spelling.
    """
    if isinstance(value, Enum):
        value = value.value
    elif isinstance(value, PathLike):
        value = fspath(value)
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {redact(str(key)): plain_settings(item, max(hide, _level(str(key)))) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple):
        return [plain_settings(item, hide) for item in value]
    if isinstance(value, str):
        return HIDDEN if is_secret(value, hide) else redact(value)
    if isinstance(value, int | float):
        return value
    return None  # The libraries could not write it either.


def _level(key: str) -> Hide:
    hide = what_to_hide(key)
    return Hide.RANDOM if hide is Hide.ALL_BUT_WORDS else hide
