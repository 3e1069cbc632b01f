"""What `wandb.init` returns."""

import dataclasses
import enum
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace, TracebackType
from typing import Any, Self, TextIO

from torch.compiler import is_dynamo_compiling

from milepost.adapters.wandb.board_sync import BoardSync
from milepost.adapters.wandb.config import Config, stored_config
from milepost.adapters.wandb.files import Artifact, SavedFiles, files_at, restore_file
from milepost.adapters.wandb.opening import METHOD, Request, files_folder, find_by_id, open_attempt, rename
from milepost.adapters.wandb.rows import Rows, keep_calling
from milepost.adapters.wandb.summary import Summaries, Summary
from milepost.adapters.wandb.unsupported import Module, omissions, stand_in
from milepost.adapters.wandb.values import row_of
from milepost.adapters.wandb.watching import Watcher
from milepost.core.errors import NotFoundError, UsageError
from milepost.core.media.medium import split_media
from milepost.core.run.attempt import Attempt
from milepost.core.run.counting.step_counter import StepCounter
from milepost.core.run.exits import ExitHook
from milepost.core.run.launch import Launch
from milepost.core.run.recording.values import checked_step, uncompiled
from milepost.core.store.folder import RunFolder
from milepost.core.store.labels import LabelLog, wanted_labels
from milepost.core.store.records import COMPLETED

_WRITE_SECONDS = 0.5


class AlertLevel(enum.Enum):
    INFO = "INFO"
    WARN = "WARN"
    ERROR = "ERROR"


def in_notebook() -> bool:
    return "ipykernel" in sys.modules


class Run:
    """What `init` returns: a run without checkpoints, whose steps the script counts. It works in a `with` block.

    The module has the current run as `wandb.run`, and also has its `config`, its `summary` and the methods below.

    Attributes:
        id: The run's id.
        name: The run's name. If you set it, the folder is renamed when the run completes.
        project: The run's project.
        tags: The run's tags, which you may set.
        notes: The run's notes, which you may set.
        config: The settings. Changing a value takes `allow_val_change=True`.
        summary: What you set here is the run's `result` within a second.
        step: The step of the next row.
        resumed: Whether `init` resumed the run.
        dir: A folder for the script's own files.
        url: The address of the run's folder.
    """

    def __init__(
        self, request: Request, earlier: RunFolder | None, config: dict[str, Any], after: int | None, may_change: bool
    ) -> None:
        summary = {}
        if earlier is not None:
            before, _ = earlier.newest_attempt()
            config = before.config | config
            summary = dict(before.result or {})
        attempt = open_attempt(request, earlier, stored_config(config), after)
        self._request = request
        self._counter = StepCounter(attempt, self._open_again, may_start_over=True)
        attempt.counted.mark(loopless=True)
        self._folder: RunFolder | None = None
        if attempt.files is not None:
            attempt.files.create()  # Also for a finished run, to which a script may add no more than a setting.
            self._folder = RunFolder(attempt.files.folder.path, warn=False)
        self._noted = dict(attempt.launch.meta[METHOD])
        self._sweep = {key: value for key, value in attempt.launch.meta.items() if key == "sweep"}
        self._axes: dict[str, str] = dict(attempt.launch.meta.get("axes", {}))
        self._unstored_labels = LabelLog().edited(attempt.launch.labels)
        self._summaries = Summaries(summary, self._read)
        self._rows = Rows(self._counter, self._take_up_history(), self._summaries, self._axes)
        self._dir = files_folder(request, attempt)
        if self._folder is None:
            self._dir = Path(tempfile.gettempdir(), f"milepost-{attempt.name}")
        self._files = SavedFiles(self._dir, lambda name, path: self._attempt.add_artifact(name, path))
        self._watcher = Watcher(partial(self.log, commit=False))
        self._boards = BoardSync(self._log_event)
        self._has_new_name = False
        self._alerted_at: dict[str, float] = {}
        self._finished = threading.Event()

        self.id: str = self._noted["id"]
        self.entity: str = self._noted["entity"] or ""
        self.job_type: str = self._noted["job_type"] or ""
        self.resumed = earlier is not None
        self.disabled = request.mode == "disabled"
        self.offline = request.mode in ("offline", "dryrun")
        self.starting_step = self._rows.step
        self.start_time = time.time()
        self.sweep_id = None
        self.url = None if self._folder is None else self._folder.path.absolute().as_uri()
        self.project_url = self.url
        self.settings = Module(**vars(request), run_id=self.id, run_name=self.name)
        self._settings = self.settings  # Private in W&B too, and used all the same.
        self.config = Config(config, self._store_description, may_change=may_change or in_notebook())
        self.summary = Summary(self._summaries, self._progress)
        self._write_behind()  # A kill must not lose the summary that it has taken over.
        keep_calling(self._write_behind, _WRITE_SECONDS, self._finished)
        self._at_exit = ExitHook(self._finish_at_exit)

    def _take_up_history(self) -> int:
        """Returns the step of the first row."""
        end = self._attempt.counted_to
        if end is None or self._folder is None:
            return 0
        for name in self._folder.metric_names():
            for value in self._folder.curve(name).values[-1:].tolist():
                self._summaries.last[name] = value
        has_rows = end.step or self._summaries.last or self._folder.media()
        return end.step + 1 if has_rows else 0

    def _open_again(self, launch: Launch) -> Attempt:
        self._summaries.is_stored = False
        launch = dataclasses.replace(launch, must_be_new=False, **self._description())
        return self._request.options.open_attempt({}, launch)

    def __repr__(self) -> str:
        return f"Run({self._attempt.name!r}, step={self.step})"

    def __getattr__(self, name: str) -> Any:
        return stand_in("wandb.run", name)

    def __deepcopy__(self, memo: Any) -> Self:
        """Models and arguments often hold their run, and are copied or saved with it."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return stand_in, ("wandb", "Run in a pickle")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._finish(error)

    @property
    def _attempt(self) -> Attempt:
        return self._counter.attempt

    @property
    def is_finished(self) -> bool:
        return self._finished.is_set()

    @property
    def is_ours(self) -> bool:
        """Whether it is open, and this is no forked child of the process that has it."""
        return self._attempt.is_open

    # What describes the run.

    @property
    def step(self) -> int:
        """That of the next row."""
        return self._rows.step

    @property
    def dir(self) -> str:
        """A folder for the script's own files."""
        self._dir.mkdir(parents=True, exist_ok=True)
        return str(self._dir)

    @property
    def path(self) -> str:
        return "/".join(filter(None, (self.entity, self.project, self.id)))

    @property
    def name(self) -> str:
        return str(self._noted["name"])

    @name.setter
    def name(self, name: str) -> None:
        self._noted["name"] = str(name)
        self._store_description()
        self._has_new_name = True

    @property
    def project(self) -> str:
        return self._label_log().labels.project or ""

    @property
    def group(self) -> str:
        return self._label_log().labels.group or ""

    @property
    def tags(self) -> tuple[str, ...]:
        return self._label_log().labels.tags

    @tags.setter
    def tags(self, tags: Any) -> None:
        self._relabel(tags=tags or ())

    @property
    def notes(self) -> str | None:
        return self._label_log().labels.notes

    @notes.setter
    def notes(self, notes: str | None) -> None:
        self._relabel(notes=notes or "")

    def get_url(self) -> str | None:
        return self.url

    def _progress(self) -> dict[str, float]:
        now = time.time()
        return {"_step": self._rows.last_step, "_runtime": now - self.start_time, "_timestamp": now}

    def _label_log(self) -> LabelLog:
        return self._unstored_labels if self._folder is None else self._folder.label_log()

    def _relabel(self, **given: Any) -> None:
        wanted = wanted_labels(**given)
        self._unstored_labels = self._unstored_labels.edited(wanted)
        if self._folder is not None:
            self._folder.change_labels(lambda log: log.edited(wanted))

    def _description(self) -> dict[str, Any]:
        meta = omissions.entries({METHOD: self._noted, "axes": self._axes}, "the run's description")
        return {"config": stored_config(self.config), "meta": meta | self._sweep}

    def _store_description(self) -> None:
        attempt = self._attempt
        if attempt.files is not None and attempt.is_open:
            attempt.files.update(**self._description())

    # Logging.

    def log(
        self, data: Mapping[str, Any], step: int | None = None, commit: bool | None = None, sync: Any = None
    ) -> None:
        """Add the dict `data` to the row of `step`, by default the open one.

        A call without `step` also commits that row, unless `commit` is False. A string becomes a text, an array a
        histogram and a figure an image. `sync` has no effect.
        """
        if is_dynamo_compiling():
            return uncompiled(self.log, data, step, commit)
        if not isinstance(data, Mapping) or not all(isinstance(key, str) for key in data):
            raise TypeError("wandb.log takes a dict whose keys are text")
        if not self._may_record("log"):
            return
        row = row_of(data, self._summaries.last.keys())
        if step is not None:
            step = checked_step(step)
        self._rows.add(row, step, commit)

    def sync_tensorboard(self) -> None:
        """From now on, log all that a `SummaryWriter` is given, with its step as the curve `global_step`."""
        self._boards.start()

    def _log_event(self, name: str, value: Any, global_step: int) -> None:
        if not self.is_ours:
            return
        with self._rows.lock:
            if name not in self._axes:
                self.define_metric(name, "global_step")
            self._rows.add_event(row_of({name: value}, self._summaries.last.keys()), "global_step", global_step)

    def define_metric(
        self,
        name: str,
        step_metric: Any = None,
        step_sync: bool | None = None,
        hidden: bool | None = None,
        summary: str | None = None,
        goal: str | None = None,
        overwrite: bool | None = None,
    ) -> SimpleNamespace:
        """Say how the curves of `name`, which may end in `*`, are drawn and summed up.

        Args:
            step_metric: The curve that is their x axis.
            step_sync: With False, a row that lacks `step_metric` does not get its last value.
            hidden: It has no effect.
            summary: Aggregates such as "min", which join the summary at the run's end.
            goal: It has no effect.
            overwrite: Without a `step_metric`, forget the one that was defined before.
        """
        if not isinstance(name, str) or not name or "*" in name[:-1]:
            raise UsageError(f"define_metric takes a name, which may end in *, not {name!r:.80}")
        step_metric = getattr(step_metric, "name", step_metric)
        with self._rows.lock:
            if summary:
                self._summaries.define(name, summary)
            if step_metric:
                self._axes[name] = str(step_metric)
            elif overwrite:
                self._axes.pop(name, None)
            if step_sync is False:
                self._rows.unsynced.add(name)
        self._store_description()
        return SimpleNamespace(name=name, step_metric=step_metric, step_sync=step_sync, hidden=hidden, summary=summary)

    def alert(self, title: str, text: str, level: Any = None, wait_duration: float | timedelta | None = None) -> None:
        """Raise an alert with a `title`, a `text` and a `level`.

        Another with the same title is dropped for `wait_duration`, by default a minute.
        """
        if isinstance(wait_duration, timedelta):
            seconds = wait_duration.total_seconds()
        else:
            seconds = wait_duration or 60
        now = time.monotonic()
        if not self.disabled and now >= self._alerted_at.get(title, now - seconds) + seconds:
            self._alerted_at[title] = now
            self._attempt.alert(text, title, level or "info")

    def watch(
        self,
        models: Any,
        criterion: Any = None,
        log: str | None = "gradients",
        log_freq: int = 1000,
        idx: int | None = None,
        log_graph: bool = False,
    ) -> None:
        """Log histograms at every `log_freq`-th pass through the `models`.

        `log` is "gradients", "parameters" or "all", and `idx` numbers the model in their names. `criterion` and
        `log_graph` have no effect.
        """
        if self.disabled:
            log = None
        self._watcher.watch(models, log, log_freq, idx)

    def unwatch(self, models: Any = None) -> None:
        """Stop watching these `models`, or all."""
        self._watcher.unwatch(models)

    def save(self, glob_str: Any = None, base_path: Any = None, policy: str = "live", glob: bool = True) -> list[str]:
        """Store the files that match `glob_str` as artifacts, named by their paths from `base_path`.

        By default a file is stored at the call, and at the end if it has changed. A `policy` of "now" or "end" chooses
        one of the two. With `glob` False, the path is no pattern. Older scripts call it with
        nothing, to send a new name.
        """
        if glob_str is None or not self._may_record("save"):
            return []
        self._rows.write_open()  # So that the files belong to its step.
        return self._files.save(glob_str, base_path, policy, is_glob=glob)

    def log_artifact(self, artifact_or_path: Any, name: str | None = None, *unused: Any, **options: Any) -> Artifact:
        """Store the files of `artifact_or_path` with the run, as `NAME/FILE`. A file or a folder may be given a `name`.

        Other arguments (`unused` and `options`), such as aliases, have no effect.
        """
        if isinstance(artifact_or_path, Artifact):
            artifact = artifact_or_path
            files = artifact.files_by_name
        else:
            artifact = Artifact(name or Path(artifact_or_path).name)
            files = files_at(artifact_or_path)
        if self._may_record("log_artifact"):
            self._rows.write_open()  # So that the files belong to its step.
            for inner, path in files.items():
                self._attempt.add_artifact(f"{artifact.name}/{inner}", path)
        return artifact

    def log_model(self, path: Any, name: str | None = None, aliases: Any = None) -> None:
        """Store the file or folder at `path` under `name`, as `log_artifact` does. `aliases` has no effect."""
        self.log_artifact(path, name)

    def restore(self, name: str, run_path: str | None = None, replace: bool = False, root: Any = None) -> TextIO | None:
        """Copy the saved file `name` into the folder `root`, and open it.

        It comes from this run, or from the one whose id ends `run_path`. With `replace` it overwrites a file there.
        """
        if self._folder is None:
            return None
        return restore_from(run_path, name, root or self.dir, replace, self._folder)

    def _may_record(self, what: str) -> bool:
        if self.is_finished:
            raise UsageError(f"run {self._attempt.name!r} is finished, so {what} cannot be called")
        if not self.is_ours:
            omissions.warn("a forked process", f"wandb.{what} does nothing here: {self._attempt.loop.refusal}")
        return self.is_ours

    def _read(self) -> RunFolder | None:
        files = self._attempt.files
        if files is not None and self.is_ours:
            self._rows.write_open()
            files.flush()
        return self._folder

    def _write_behind(self) -> None:
        with self._rows.lock:
            if self.is_finished:
                return
            self._rows.write_if_old()
            if not self._summaries.is_stored:
                self._summaries.is_stored = True
                self._attempt.store_result(self._summaries.to_store(with_aggregates=False))

    # Finishing.

    def finish(self, exit_code: int | None = None, quiet: bool | None = None) -> None:
        """End the run. An `exit_code` other than 0 marks it as failed. `quiet` has no effect."""
        error = SystemExit(exit_code) if exit_code else None
        self._finish(error)

    def _finish_at_exit(self, ending: BaseException | None) -> None:
        self._finish(self._counter.ending_at_exit(ending))

    def _finish(self, error: BaseException | None) -> None:
        if not self.is_ours:
            return
        self._at_exit.cancel()
        with self._rows.lock:
            self._finished.set()
            self._watcher.unwatch()
            self._boards.stop()
            with omissions.storing("the end of the run"):
                self._rows.add(split_media(self._summaries.given)[1], None, commit=True)
                self._files.store_changed()
                self._store_description()
                self._attempt.store_result(self._summaries.to_store(with_aggregates=True))
        self._counter.close(error)
        if self._has_new_name and self._folder is not None and self._folder.newest_attempt()[0].status == COMPLETED:
            self._folder = self._renamed(self._folder)

    def _renamed(self, folder: RunFolder) -> RunFolder:
        """A live run cannot move. Nor can one whose script knows a path within it."""
        try:
            if self._sweep:
                raise UsageError("its sweep knows it by that name")
            if self._dir.exists() and self._request.dir is None:
                raise UsageError("the script may still use run.dir")
            return rename(folder, dataclasses.replace(self._request, name=self.name), self.id)
        except Exception as error:
            omissions.warn("a new name", f"run {folder.name!r} keeps its folder: {error}. `milepost mv` renames it")
            return folder


def restore_from(run_path: str | None, name: str, root: Any, replace: bool, own: RunFolder | None = None) -> TextIO:
    folder = own
    if run_path is not None:
        *owners, run_id = run_path.split("/")
        project = owners[-1] if owners else None
        folder = find_by_id(run_id, project)
    if folder is None:
        raise NotFoundError(f"cannot restore {name!r}: there is no run with the path {run_path!r}")
    return restore_file(folder, name, Path(root), replace=replace)
