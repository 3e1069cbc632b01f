"""Keeping the code that an exported run names from being imported, unless the user has named it too.

Anyone can have written an exported file. A fork copies its attempts, configs included, so the fork's own attempts note
how many those are. Later forks and replays of the copied steps are then held to the same rule.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from milepost.core.errors import UsageError
from milepost.core.store.callback_names import BUILT_IN_CALLBACKS
from milepost.core.store.files import url_scheme
from milepost.core.store.history.inheritance import Forkable
from milepost.core.store.history.packed_run import PackedRun
from milepost.core.training.targets import TARGET, spelling

EXPORTED_ATTEMPTS = "exported_attempts"  # A key of an attempt's `meta`.


def exported_attempts(source: Forkable | None) -> int:
    """The number of the last attempt that came out of an exported file, or 0."""
    if source is None:
        return 0
    attempts = source.attempts()
    if isinstance(source, PackedRun):
        return max(attempt.number for attempt in attempts)
    noted = attempts[-1].meta.get(EXPORTED_ATTEMPTS, 0)
    # A fork of an early step has inherited fewer attempts than its parent had.
    inherited = max((attempt.number for attempt in attempts if attempt.inherited_from is not None), default=0)
    return int(min(noted, inherited))


def check_targets(config: Mapping[str, Any], source: Forkable, named: Collection[Mapping[str, Any]]) -> None:
    """Refuse a `_target_` that only an export vouches for. `named` are the values from the script and the command."""
    last = exported_attempts(source)
    if not last:
        return
    own = [attempt.config for attempt in source.attempts() if attempt.number > last]
    allowed = {spelling(target) for values in (*named, *own) for _, target in _targets(values)}
    # Told by comparing names. Following one would reach whatever a module of ours has imported.
    allowed.update(BUILT_IN_CALLBACKS)
    refused = [
        f"{key:.200}={target!r:.200}"
        for key, target in _targets(config)
        if target is not None and spelling(target) not in allowed
    ]
    if refused:
        raise UsageError(
            f"the config of run {source.name!r:.200} comes from an exported file, and names a bucket, or code that is "
            f"not built in: {', '.join(refused[:8])}. Nothing of it was used. If you trust it, name it yourself: "
            "give the same key and value after `with`, in a config file or in the script. "
            "To do without a callback, give trainer.callbacks.NAME=None"
        )


def _targets(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each `_target_` with its dotted key. A script's own groups count, since it may hand them to Hydra.

    A bucket for TensorBoard counts as one, since the fork's curves and pictures would be sent there.
    """
    last = key.rpartition(".")[2]
    if last == TARGET or (last == "log_dir" and isinstance(value, str) and url_scheme(value) is not None):
        yield repr(key)[1:-1], value  # A stranger's key must not reach the terminal raw.
    elif isinstance(value, Mapping | list | tuple):
        entries = value.items() if isinstance(value, Mapping) else enumerate(value)
        prefix = f"{key}." if key else ""
        for name, item in entries:
            yield from _targets(item, f"{prefix}{name}")
