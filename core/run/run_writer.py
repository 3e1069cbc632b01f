"""The writer that records an attempt in its run folder."""

import dataclasses
import io
import os
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self

from milepost.core.checkpoint.snapshot import Snapshot
from milepost.core.errors import DamageError, NotFoundError, UsageError
from milepost.core.notices import logger
from milepost.core.ranks.group import current_ranks
from milepost.core.run.capture import OutputCapture
from milepost.core.run.exactness import describe_machine, inexact_reasons
from milepost.core.run.opening.claim import Claim
from milepost.core.run.opening.launch import Launch, this_command
from milepost.core.run.recording.points import Row
from milepost.core.run.recording.values import Scalar, scalar, start_transfer
from milepost.core.run.saving.disk_space import DiskWatch
from milepost.core.run.saving.origin import Origin, Start
from milepost.core.run.saving.pruner import Pruner
from milepost.core.run.saving_writer import SavingWriter
from milepost.core.run.signals import Stopped
from milepost.core.store import lineage
from milepost.core.store.artifacts import ArtifactWriter
from milepost.core.store.code_archive import zip_code
from milepost.core.store.files import sync_folder, writing
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal.journal_writer import JournalWriter
from milepost.core.store.plain_data.plain import to_plain
from milepost.core.store.plain_data.redaction import redact_text
from milepost.core.store.provenance import gather_code
from milepost.core.store.records import COMPLETED, FAILED, INTERRUPTED, AttemptRecord, Position
from milepost.core.store.side_journals import attach_new


class Outlet(Protocol):
    """Something that follows the run folder from a thread of its own, such as the mirror."""

    def start(self, folder: RunFolder) -> None: ...
    def close(self) -> None: ...


class RunWriter(SavingWriter):
    """Holds the run from construction on. Nothing is recorded until `begin` has restored the state."""

    interruptions: tuple[type[BaseException], ...] = (Stopped, KeyboardInterrupt)

    def __init__(
        self, launch: Launch, outlets: Sequence[Outlet] = (), clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__(launch, clock)
        self._outlets = outlets
        self.attempt: AttemptRecord | None = None
        self._journal, self._output = JournalWriter(), OutputCapture()
        self._artifacts: ArtifactWriter | None = None
        self._early_artifacts: list[Callable[[], None]] = []
        self._last_at: dict[str, int] = {}
        self._updating = threading.Lock()
        self._pruner = Pruner(self.path, launch.retention)
        self._disk = DiskWatch(self.folder, launch)

    def __enter__(self) -> Self:
        if self.attempt is None:
            self._output.start()
            super().__enter__()
        return self

    def update(self, **changes: Any) -> None:
        """Change fields of the attempt's record, from any thread."""
        with self._updating:
            if self.attempt is not None and any(getattr(self.attempt, key) != value for key, value in changes.items()):
                self.attempt = dataclasses.replace(self.attempt, **changes)
                with writing(self.path):
                    self.folder.write_attempt(self.attempt)

    def log_at(self, name: str, value: Any, at: int | None) -> tuple[float, int]:
        """Record a point that is drawn at `at`, by default one past the metric's last. Returns the value and place."""
        if self._journal.error is not None:
            raise self._journal.error
        number = float(scalar(name, value))
        if self._log_step < self._first_step:
            return number, at or 0
        if at is None:
            if name not in self._last_at and self.resumed:
                earlier = RunFolder(self.path).curve(name)
                self._last_at[name] = int(earlier.drawn_at[earlier.steps < self._log_step].max(initial=-1))
            at = self._last_at.get(name, -1) + 1
        self._last_at[name] = at
        self._journal.append_at(self._log_step, name, number, at)
        return number, at

    def flush(self) -> None:
        if self.attempt is not None:
            self._journal.flush()

    def attach(self, values: Mapping[str, Any], checkpoint: Path | None = None) -> None:
        if self.attempt is None:
            return
        if not self.closed:
            self.flush()
        folder, scores = RunFolder(self.path), {name: float(one) for name, one in values.items()}
        if checkpoint is None:
            attach_new(folder, lineage.position_of(folder.branch(), self.step), scores)
        elif own := [one for one in folder.checkpoints() if one.path.resolve() == checkpoint.resolve()]:
            attach_new(folder, own[0].position, scores)

    def add_artifact(self, name: str, content: bytes | str | os.PathLike[str], **details: Any) -> None:
        self._require_open()
        source = content if isinstance(content, bytes) else Path(content)
        if isinstance(source, Path) and not source.is_file():
            raise NotFoundError(f"cannot add the artifact {name!r}: there is no file {source}")
        if self._artifacts is None:
            held = source if isinstance(source, bytes) or details.get("kind") == "resource" else source.read_bytes()
            self._early_artifacts.append(partial(self.add_artifact, name, held, **details))
        elif self._log_step >= self._first_step:
            with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
                self._artifacts.add(self._log_step, name, file, **details)

    def wait(self) -> None:
        super().wait()
        self._sync_points()

    def _take_run(self) -> None:
        launch, reach = self._launch, self._launch.reach

        def reach_together(source: RunFolder, position: Position, target: Path) -> None:
            assert reach is not None
            self.ranks.once(lambda: (source.path, position, target))
            reach(source, position, target)

        def claim() -> None:
            self._claim = Claim(dataclasses.replace(launch, reach=reach and reach_together))

        self.ranks.once(claim)

    def _find_start(self) -> Start | None:
        return self._claim.start()

    def _begin_attempt(self, origin: Origin | None, arithmetic: Mapping[str, Any], strategies: Sequence[str]) -> int:
        host = describe_machine(arithmetic)
        code, sources = gather_code()
        inexact: list[str] = []
        if origin is not None:
            self._claim.check_journal(origin.position)
            before = next(attempt for attempt in self._claim.attempts if attempt.number == origin.position.attempt)
            self._journal = JournalWriter()  # The set-up values logged so far are in the run already.
            self._early_artifacts.clear()
            self.result = before.result if before.step == self.step else None
            logger.info(f"run {self.name!r} continues from step {self.step}")
            if inexact := inexact_reasons(before, host, code):
                logger.warning(f"this attempt is not exact, and may not match an unbroken run: {'; '.join(inexact)}")
        launch = self._launch
        attempt = AttemptRecord(
            number=max(self.folder.attempt_numbers(), default=0) + 1,
            started=time.time(),
            base=self._durable,
            config=launch.config,
            command=this_command(),
            host=host,
            code=code,
            free_keys=list(launch.free_keys),
            retention=dataclasses.asdict(launch.retention),
            strategies=list(strategies),
            inexact=inexact,
            rewind=self._claim.rewind,
            meta=launch.meta,
        )
        self._record_attempt(attempt, sources)
        return attempt.number

    def _record_attempt(self, attempt: AttemptRecord, sources: Mapping[str, bytes]) -> None:
        path = self.folder.attempt_path(attempt.number)
        with writing(self.path):
            path.mkdir(parents=True)
            try:
                self.folder.sources_archive(attempt)
            except DamageError:  # No earlier attempt ran this code, or its copy is spoilt.
                self.folder.write_sources(attempt, zip_code(sources))
            self._journal.start(path)
            self.folder.write_attempt(attempt)
            sync_folder(path.parent)
            self._claim.publish()
        self.attempt = attempt
        self._artifacts = ArtifactWriter(path, attempt.number)
        self._output.write_to(self.folder.output_path(attempt.number))
        for add in self._early_artifacts:
            add()
        for outlet in self._outlets:
            outlet.start(self.folder)

    def _mark_inexact(self, reason: str) -> None:
        super()._mark_inexact(reason)
        if self.attempt is not None:
            self.update(inexact=[*self.attempt.inexact, reason])

    def _record(self, names: Sequence[str], values: Sequence[Scalar], plain: bool) -> None:
        journal = self._journal
        if journal.error is not None:
            raise journal.error
        if plain:
            journal.append(self._log_step, names, values)  # type: ignore[arg-type]
        else:
            journal.append_later(self._log_step, tuple(names), start_transfer(values))
        if self._durable is not None and self._durable.step == self._log_step:
            journal.flush(durable=True)  # This step's checkpoint is on disk, so no resume would log the point again.

    def _record_row(self, row: Row) -> None:
        self._journal.append_dated(row.step, row.time, {name: float(one.value) for name, one in row.values.items()})
        if self._durable is not None and self._durable.step == row.step:
            self._sync_points()

    def _between_steps(self, last: int, overdue: bool) -> None:
        if self._journal.error is not None:
            raise self._journal.error
        self._disk.expect(self._first_step, last)
        super()._between_steps(last, overdue)

    def describe(self, position: Position) -> dict[str, Any]:
        parent = self._durable and self._durable._asdict()
        return {**super().describe(position), "parent": parent, "journal_rows": self._journal.rows}

    def _sync_points(self) -> None:
        if self.attempt is not None:
            self._journal.flush(durable=True)

    def _prepare_commit(self, position: Position) -> None:
        assert self.attempt is not None
        self._sync_points()
        # The saver is busy, so no newer copy has been taken. A step may be saved again, and then on request.
        autosaves = [step for step in self.attempt.autosaves if step != position.step]
        if self._is_autosave:
            autosaves.append(position.step)
        self.update(autosaves=autosaves, **self._durable_counts())

    def _durable_counts(self) -> dict[str, int]:
        assert self._artifacts is not None
        return {"journal_rows": self._journal.durable_rows, "artifact_count": self._artifacts.count}

    def _commit(self, position: Position, meta: dict[str, Any], parameters: list[Any], snapshot: Snapshot) -> None:
        super()._commit(position, meta, parameters, snapshot)
        self.update(saved=True)
        assert self.attempt is not None
        with writing(self.path / "checkpoints"):
            self._pruner.prune(self.attempt)
        if not self._is_autosave:
            self._disk.after_save(position)

    def _close(self, error: BaseException | None) -> None:
        with ExitStack() as finally_:
            finally_.callback(self._claim.release)
            finally_.callback(self._output.stop)
            if self.attempt is None:
                return
            for outlet in self._outlets:
                finally_.callback(outlet.close)
            try:
                self._settle(error)
            except BaseException as failure:
                if error is None or isinstance(error, Stopped):
                    self._finish(failure)
                    raise
                if failure is not error:
                    logger.warning(f"while closing the run: {failure}")
            self._finish(error)

    def _settle(self, error: BaseException | None) -> None:
        try:
            super()._settle(error)
        finally:
            self._journal.close()

    def _finish(self, error: BaseException | None) -> None:
        left_cleanly = isinstance(error, SystemExit) and not error.code
        if error is None or (left_cleanly and not self._in_step):
            status = COMPLETED
        else:
            status = INTERRUPTED if left_cleanly or isinstance(error, self.interruptions) else FAILED
        trace = [redact_text(line) for line in traceback.format_exception(error)] if status == FAILED else []
        result = _storable(self.result) if status == COMPLETED else None
        ending = {"status": status, "stopped": time.time(), "step": self.step, "result": result, "fail_trace": trace}
        try:
            self.update(**ending, **self._durable_counts())
        except OSError:
            if error is None:
                raise
        if status == INTERRUPTED and self._launch.resume_command:
            cause = f" by {error.signal_name}" if isinstance(error, Stopped) else ""
            saved = f"saved at step {self._durable.step}" if self._durable else "not saved yet"
            logger.info(
                f"run {self.name!r} was stopped{cause}, and is {saved}. To resume it:\n  {self._launch.resume_command}"
            )


def _storable(result: Any) -> Any:
    try:
        return to_plain(result, "the result")
    except UsageError as error:
        logger.warning(f"{error}, so it is not stored")
        return None


def open_writer(launch: Launch, outlets: Sequence[Outlet] = ()) -> SavingWriter:
    """This rank's writer. Only the first one records the attempt and feeds the outlets."""
    return RunWriter(launch, outlets) if current_ranks().first else SavingWriter(launch)
