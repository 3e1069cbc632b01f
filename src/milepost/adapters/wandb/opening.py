"""Which run `wandb.init` means. A name is only a label, and an id is what a run is found by."""

import dataclasses
import os
import re
import secrets
import string
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Self

from milepost._options import Options
from milepost.core.errors import MilepostError, NotFoundError, UsageError
from milepost.core.run.attempt import Attempt
from milepost.core.run.launch import Launch
from milepost.core.run.opening.held_run import RunIsLiveError
from milepost.core.run.opening.naming import new_name
from milepost.core.run.opening.resuming import NameTakenError
from milepost.core.store.folder import RunFolder
from milepost.core.store.names import is_plain
from milepost.core.store.records import COMPLETED, RUNNING, AttemptRecord
from milepost.core.store.root import own_run_names, resolve_root
from milepost.observers.outlets.mirrors import choose_mirrors

METHOD = "wandb"
_MAX_NAME_BYTES = 90  # So that a name and an id fit a folder's.
# By argument of `init`: its name in `wandb.Settings`, and its variable.
_SOURCES = {
    "entity": ("entity", "WANDB_ENTITY"),
    "project": ("project", "WANDB_PROJECT"),
    "dir": ("root_dir", "WANDB_DIR"),
    "id": ("run_id", "WANDB_RUN_ID"),
    "name": ("run_name", "WANDB_NAME"),
    "notes": ("run_notes", "WANDB_NOTES"),
    "tags": ("run_tags", "WANDB_TAGS"),
    "group": ("run_group", "WANDB_RUN_GROUP"),
    "job_type": ("run_job_type", "WANDB_JOB_TYPE"),
    "mode": ("mode", "WANDB_MODE"),
    "reinit": ("reinit", "WANDB_REINIT"),
    "resume": ("resume", "WANDB_RESUME"),
}


@dataclasses.dataclass(frozen=True)
class Request:
    """What `init` was asked for, in its arguments, or else its settings, or else the environment."""

    entity: str | None
    project: str | None
    dir: Any
    id: str | None
    name: str | None
    notes: str | None
    tags: Any
    group: str | None
    job_type: str | None
    mode: str | None
    reinit: Any
    resume: str | None

    @classmethod
    def gather(cls, arguments: Mapping[str, Any], settings: Mapping[str, Any]) -> Self:
        found: dict[str, Any] = {}
        for key, (setting, variable) in _SOURCES.items():
            choices = arguments[key], settings.get(setting), os.environ.get(variable) or None
            found[key] = next((one for one in choices if one is not None), None)
        if isinstance(found["tags"], str):
            found["tags"] = [tag for tag in found["tags"].split(",") if tag.strip()]
        if os.environ.get("WANDB_DISABLED", "").lower() in ("true", "1"):
            found["mode"] = "disabled"
        if isinstance(found["resume"], bool):
            found["resume"] = "auto" if found["resume"] else None
        for key in ("id", "name"):
            found[key] = None if found[key] in (None, "") else str(found[key])
        _require_choice("resume", found["resume"], ("allow", "must", "never", "auto"))
        _require_choice("mode", found["mode"], ("online", "offline", "disabled", "shared", "dryrun", "run"))
        return cls(**found)

    @property
    def options(self) -> Options:
        # Scripts call `init` on the first rank alone, so no other can be asked for anything.
        return Options(alone=True, tags=self.tags, notes=self.notes, group=self.group, project=self.project)


def _require_choice(argument: str, given: Any, choices: tuple[str, ...]) -> None:
    if given is not None and given not in choices:
        raise UsageError(f"{argument} is one of {', '.join(choices)}, not {given!r:.80}")


def generate_id(length: int = 8) -> str:
    """It draws from no generator that a script may have seeded."""
    return "".join(secrets.choice(string.ascii_lowercase + string.digits) for _ in range(length))


def find_earlier(request: Request) -> RunFolder | None:
    """The run to resume, if there is one."""
    if request.mode == "disabled":
        return None
    found = None
    if request.id is not None:
        found = find_by_id(request.id, request.project) or _fetch(request, request.id)
        if found is not None and request.resume == "never":
            raise UsageError(f"resume='never', but run {found.name!r} has the id {request.id!r} already")
    elif request.resume in ("auto", "must"):
        found = _newest_unfinished(request)
    if found is None and request.resume == "must":
        if request.id is None:
            raise NotFoundError("resume='must', but no id is given")
        raise NotFoundError(f"resume='must', but no run in {resolve_root()} has the id {request.id!r}")
    return found


def find_by_id(run_id: str, project: str | None) -> RunFolder | None:
    """As in W&B, two projects may use the same id."""
    for folder, record in _earlier_runs(project):
        if record.meta[METHOD]["id"] == run_id:
            return folder
    return None


def _newest_unfinished(request: Request) -> RunFolder | None:
    """W&B notes the id of a run that has `resume="auto"`, and forgets it when that run ends well."""
    started = {}
    for folder, record in _earlier_runs(request.project):
        noted = record.meta[METHOD]
        is_meant = noted["resume"] == "auto" and request.name in (None, noted["name"])
        if is_meant and record.status not in (COMPLETED, RUNNING):
            started[folder] = record.started
    return max(started, key=started.__getitem__, default=None)


def _earlier_runs(project: str | None) -> Iterator[tuple[RunFolder, AttemptRecord]]:
    root = resolve_root()
    for name in own_run_names(root):
        folder = RunFolder(root / name, warn=False)
        with suppress(MilepostError, OSError):  # Another run's damage is no matter here.
            if folder.manifest().method == METHOD:
                record, _ = folder.newest_attempt()
                if project is None or record.meta[METHOD]["project"] in (None, project):
                    yield folder, record


def _fetch(request: Request, run_id: str) -> RunFolder | None:
    """A requeued job may be on another machine, which has the run only in the bucket."""
    mirrors = choose_mirrors()
    if mirrors.restorer is None:
        return None
    with request.options.ranks():
        for name in _folder_names(request, run_id, ""):
            mirrors.restorer.run(resolve_root(), name)
    return find_by_id(run_id, request.project)


def open_attempt(request: Request, earlier: RunFolder | None, config: dict[str, Any], after: int | None) -> Attempt:
    """`after` is the step that `resume_from` names."""
    options = request.options
    noted = {key: getattr(request, key) for key in ("id", "name", "project", "entity", "job_type", "resume")}
    launch = dataclasses.replace(
        options.launch(None, config),
        method=METHOD,
        recorded=request.mode != "disabled",
        has_state=False,
        has_own_loop=False,
        may_count=True,
    )
    if earlier is not None:
        meta = earlier.newest_attempt()[0].meta
        noted = meta[METHOD] | {key: value for key, value in noted.items() if value is not None}
        launch = dataclasses.replace(launch, name=earlier.name, meta={**meta, METHOD: noted}, goes_on_after=after)
        return options.open_attempt({}, launch)

    noted["id"] = request.id or generate_id()
    *preferred, unique = _folder_names(request, noted["id"], launch.experiment)
    for name in preferred:
        # Under the run's lock, so that of many processes that start at once, one gets the name.
        with suppress(NameTakenError, RunIsLiveError):
            return options.open_attempt({}, _new(launch, name, noted))
    return options.open_attempt({}, _new(launch, unique, noted))


def _new(launch: Launch, name: str, noted: dict[str, Any]) -> Launch:
    meta = {METHOD: {**noted, "name": noted["name"] or name}}
    return dataclasses.replace(launch, name=name, meta=meta, must_be_new=True)


def rename(folder: RunFolder, request: Request, run_id: str) -> RunFolder:
    """Give a closed run, and its mirrors, the name that `init` would have."""
    from milepost.analysis.housekeeping import Housekeeper  # Few scripts need it.

    paths = [folder.path.with_name(name) for name in _folder_names(request, run_id, folder.name)]
    path = next(one for one in paths if one == folder.path or not os.path.lexists(one))
    if path != folder.path:
        with closing(Housekeeper(str(path.parent))) as housekeeper:
            housekeeper.rename(folder.name, path.name)
    return RunFolder(path, warn=False)


def _folder_names(request: Request, run_id: str, experiment: str) -> list[str]:
    """The names to try, in order. The last is random, so that no run has it."""
    label = os.environ.get("MILEPOST_RUN") if request.name is None else _as_folder_name(request.name)
    if label:
        names = [label, f"{label}-{_as_folder_name(run_id)}"]
    elif request.id is not None:
        names = [_as_folder_name(run_id)]
    else:
        return [new_name(experiment)]
    return [*names, f"{names[0]}-{generate_id()}"]


def _as_folder_name(label: str) -> str:
    name = label.translate({ord(one): " " for one in label if not is_plain(one)})
    name = re.sub(r"[/\\@]", "-", name).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    return re.sub(r"^[-.\s]+", "", name).rstrip() or "run"


def files_folder(request: Request, attempt: Attempt) -> Path:
    """What `run.dir` names. `dir` is often a larger disk, so a script's own checkpoints go there."""
    if request.dir is None:
        return Path(os.path.abspath(attempt.launch.root / attempt.name / "files"))
    return Path(os.path.abspath(request.dir), "wandb", attempt.name, "files")
