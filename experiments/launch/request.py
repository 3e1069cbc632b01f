"""What a command line asks for: a new run, a resume, a rewind, a fork or a replay, and the config it starts from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from milepost.core.errors import UsageError, concerning
from milepost.core.run.launch import Replay
from milepost.core.store import lineage
from milepost.core.store.checkpoints.checkpoint_file import is_checkpoint_path
from milepost.core.store.folder import RunFolder
from milepost.core.store.history.inheritance import Forkable, fork_config
from milepost.core.store.names import check_run_name
from milepost.core.store.orders import ReplayOrder, current_order
from milepost.core.store.plain_data.plain import flatten
from milepost.core.store.records import Position
from milepost.core.store.references import (
    LATEST,
    find_fork_point,
    find_position,
    parse_reference,
    parse_step,
    split_range,
    steps_of_range,
)
from milepost.core.store.root import find_run
from milepost.experiments.launch.config_files import REQUESTS
from milepost.experiments.launch.config_layers import merge
from milepost.observers.outlets.bucket.restore import Restorer


@dataclass(frozen=True)
class Request:
    root: Path
    stored: dict[str, Any] | None = None  # The config that it starts from, unless the run is new.
    source: Forkable | None = None  # Where that config is from.
    fork: str | None = None
    rewind: str | None = None
    replay: Replay | None = None


def stored_config(folder: RunFolder, position: Position) -> dict[str, Any]:
    """The config that a step was trained with, but with the place that its data has moved to since."""
    attempts = folder.attempts()
    attempt = next(attempt for attempt in attempts if attempt.number == position.attempt)
    if attempt.inherited_from or "dataloader_train" not in attempt.config:
        return attempt.config
    return merge(attempt.config, {"dataloader_train": {"path": attempts[-1].config["dataloader_train"]["path"]}})


def restore_request(restorer: Restorer, root: Path, given: dict[str, Any]) -> None:
    """Get the runs that `given` names from the bucket. One that exists needs nothing that it started from."""
    if isinstance(current_order(), ReplayOrder):  # `milepost replay` has fetched all that it needs.
        return
    values = {key: str(value) for key, value in flatten(given).items() if value is not None}
    if "resume" in values:
        restorer.reference(root, values["resume"])
    elif "replay" in values:
        run, span = split_range(values["replay"])
        first = parse_step(span.partition("..")[0] or "1")
        restorer.reference(root, run, selector=str(max(first - 1, 0)))
    elif "name" not in values or not restorer.run(root, values["name"]):
        for key in ("fork", "model.teacher", "trainer.warm_start"):
            if key in values:
                restorer.reference(root, values[key], snapshots=key == "fork")


def parse_request(root: Path, given: dict[str, Any]) -> Request:
    """`given` are the top-level values that the user set."""
    asked = {key: str(given[key]) for key in REQUESTS if given.get(key) is not None}
    name = None
    if given.get("name") is not None:
        with concerning("name"):
            name = check_run_name(str(given["name"]))
    if len(asked) > 1:
        raise UsageError(f"{' and '.join(f'{key}=' for key in asked)} exclude each other")
    if "resume" in asked:
        return _resume(root, asked["resume"], name)
    if "replay" in asked:
        return _replay(root, asked["replay"])
    if name is not None and RunFolder(root / name).exists():
        folder = RunFolder(root / name)
        return Request(root, folder.newest_attempt()[0].config, folder, fork=asked.get("fork"))
    if "fork" in asked:
        parent, position = find_fork_point(root, asked["fork"])
        config = {**fork_config(parent, position), "name": None}
        if "notes" in parent.attempts()[-1].free_keys:  # Else it is the script's own key.
            config["notes"] = None
        return Request(root, config, parent, fork=asked["fork"])
    return Request(root)


def _resume(root: Path, text: str, name: str | None) -> Request:
    if is_checkpoint_path(text):
        folder, position = find_position(root, text)
        if not lineage.on_branch(folder.branch(), *position):
            raise UsageError(f"{text} lies on an abandoned tail. Fork from it: fork={text} name=…")
        selector = str(position.step)
    else:
        run, selector = parse_reference(text)
        folder = find_run(root, run)
    if name not in (None, folder.name):
        raise UsageError(
            f"resume={text} keeps the name {folder.name!r}. For a new run: fork={text} name={name}",
            keys=["resume", "name"],
        )
    config = {**folder.newest_attempt()[0].config, "name": folder.name}
    rewind = None if selector == LATEST else selector
    return Request(folder.path.parent, config, folder, rewind=rewind)


def _replay(root: Path, text: str) -> Request:
    run, span = split_range(text)
    folder = find_run(root, run)
    first, last = steps_of_range(folder, span)
    end = lineage.position_of(folder.branch(), last)
    return Request(root, stored_config(folder, end), folder, replay=Replay(folder, first, end))
