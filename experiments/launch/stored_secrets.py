"""Putting real values where a stored config has `***`, before an experiment runs with it."""

from collections.abc import Mapping
from typing import Any

from milepost.core.errors import UsageError, listed
from milepost.core.store.plain_data.plain import flatten, to_plain
from milepost.core.store.plain_data.redaction import HIDDEN
from milepost.experiments.launch.config_files import nested
from milepost.experiments.launch.config_layers import merge


def with_secrets(stored: Mapping[str, Any], known: Mapping[str, Any]) -> dict[str, Any]:
    """`stored`, with each hidden value that `known` has a real one for."""
    as_stored = flatten(to_plain(known, "the config"))
    real = flatten(known)
    secrets = {key: real[key] for key, value in _hidden(stored).items() if key in real and as_stored.get(key) == value}
    return merge(stored, nested(secrets, "the config"))


def require_secrets(values: Mapping[str, Any], given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Refuse to hand `***` to a script. Text that the user or the script wrote with three stars in it is fine."""
    written = flatten(merge(defaults, given))
    missing = [key for key, value in _hidden(values).items() if value == HIDDEN or written.get(key) != value]
    if missing:
        raise UsageError(
            f"secrets are not stored, so the stored config lacks {listed(missing)}. Give the value again, as in "
            f"{missing[0]}=…, or {missing[0]}=None if this launch needs none. "
            "The script's config can also read it from the environment."
        )


def _hidden(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flatten(values).items() if HIDDEN in str(value)}
