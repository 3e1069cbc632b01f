"""Checking Sacred's command-line options, for which Sacred itself has only tracebacks."""

import logging
import os
import re
import threading
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from sacred import Experiment
from sacred.experiment import gather_command_line_options
from sacred.observers import FileStorageObserver, SqlObserver
from sacred.run import Run

from milepost.core.errors import UsageError, suggest
from milepost.core.notices import logger
from milepost.core.store.files import refuse_url
from milepost.core.store.plain_data.redaction import redact

_CAPTURE_MODES = ("no", "sys", "fd")
# The options that add an observer, with the packages that it needs.
_OBSERVERS = {"--tiny_db": "tinydb tinydb-serialization hashfs", "--sql": "sqlalchemy", "--s3": "boto3"}


def checked_options(experiment: Experiment, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy of `options` that Sacred can apply."""
    checked = dict(options or {})
    given = {flag: value for flag, value in checked.items() if value}
    if "--loglevel" in given:
        checked["--loglevel"] = _log_level(given["--loglevel"])
    if "--beat-interval" in given and _number("--beat-interval", given) > threading.TIMEOUT_MAX:
        raise UsageError(f"--beat-interval {given['--beat-interval']!s:.80} is more seconds than a timer can wait")
    if "--priority" in given:
        _number("--priority", given)
    if given.get("--capture", "no") not in _CAPTURE_MODES:
        raise UsageError(f"--capture takes one of {', '.join(_CAPTURE_MODES)}, not {given['--capture']!r:.80}")
    if "--enforce_clean" in given:
        _check_clean(experiment.get_experiment_info()["repositories"])
    for flag in given.keys() & {"--file_storage", "--tiny_db"}:
        refuse_url(given[flag], flag)
    for flag in _OBSERVERS.keys() & given.keys():
        _try_observer(flag, given[flag])
    if "--file_storage" in given and "--unobserved" not in given:
        _check_file_storage(Path(given["--file_storage"]), given.get("--id"))
    return checked


def check_queue(run: Run) -> None:
    """`--queue` only hands the run to Sacred's own observers."""
    if not run.queue_only or run.unobserved:
        return
    if not run.observers:
        logger.warning("--queue records nothing here: a run folder and its mirrors hold only runs that have started")
    copies_sources = any(isinstance(one, FileStorageObserver) and one.copy_sources for one in run.observers)
    if copies_sources and not all(os.path.isfile(name) for name, _ in run.experiment_info["sources"]):
        raise UsageError(
            "--queue with --file_storage works only in the script's folder, where Sacred looks for its sources. "
            f"Launch from {run.experiment_info['base_dir']}, or leave out -q"
        )


def _check_clean(repositories: list[dict[str, Any]]) -> None:
    if not repositories:
        raise UsageError("--enforce_clean needs the script to be in a git repository that has a commit")
    if any(repository["dirty"] for repository in repositories):
        raise UsageError("--enforce_clean: the script's git repository has uncommitted changes. Commit or stash them")


def _try_observer(flag: str, value: Any) -> None:
    option = next(one for one in gather_command_line_options() if one.get_flag() == flag)
    trial = SimpleNamespace(observers=[])
    try:
        option.apply(value, trial)
        if isinstance(trial.observers[0], SqlObserver):
            trial.observers[0].engine.connect().close()
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{flag} needs {error.name}, which is not installed. To use it: pip install {_OBSERVERS[flag]}"
        ) from None
    except Exception as error:  # Each database's client has errors of its own.
        cause = redact(str(error)).partition("\n")[0]
        raise UsageError(f"{flag} cannot be used: {cause:.300}") from None


def _log_level(level: Any) -> Any:
    names = logging.getLevelNamesMapping()
    if isinstance(level, int) or level in names or re.fullmatch(r"[-+]?[0-9]{1,9}", level):
        return level
    if level.upper() in names:
        return level.upper()
    raise UsageError(f"--loglevel takes a number or a level's name, not {level!r:.80}.{suggest(level, names)}")


def _number(flag: str, given: Mapping[str, Any]) -> float:
    try:
        return float(given[flag])
    except ValueError:
        raise UsageError(f"{flag} takes a number, not {given[flag]!r:.80}") from None


def _check_file_storage(folder: Path, run_id: Any) -> None:
    """The observer would fail only once the run has started."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--file_storage cannot use {folder} as a folder: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise UsageError(f"--file_storage cannot write to {folder}")
    if run_id is not None and (os.path.lexists(folder / str(run_id)) or not (folder / str(run_id)).parent.is_dir()):
        raise UsageError(f"--id {run_id!r:.80} must be a name for a new folder in {folder}")
