"""Replaying a run through the user's own command, and attaching what that logs anew."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from milepost.analysis.driving.driver import Driver, Ended, Job, LaunchError
from milepost.analysis.driving.stretches import Stretch, divide
from milepost.core.errors import MilepostError
from milepost.core.notices import logger
from milepost.core.store import lineage
from milepost.core.store.additions import Attached, attach_additions
from milepost.core.store.checkpoints.holding import holding, holding_run
from milepost.core.store.folder import RunFolder
from milepost.core.store.names import check_run_name
from milepost.core.store.orders import Reached, ReplayOrder
from milepost.core.store.records import AttemptRecord, Checkpoint
from milepost.core.store.references import LATEST, no_checkpoint_before, split_range, steps_of_range
from milepost.core.store.retention import is_finite
from milepost.core.store.root import find_run, resolve_root
from milepost.core.store.scratch import Scratch
from milepost.core.store.upkeep.known_mirrors import known_mirrors, original_of
from milepost.observers.outlets.bucket.client import Bucket, BucketError
from milepost.observers.outlets.bucket.download import RECORDS, download
from milepost.observers.outlets.bucket.index import Index, checkpoints_in, read_index
from milepost.observers.outlets.bucket.remote_copy import fetch_checkpoint
from milepost.observers.outlets.mirrors import choose_mirrors


class Replayed(NamedTuple):
    run: str
    first: int
    last: int
    attached: Attached


class _Remote(NamedTuple):
    bucket: Bucket
    listing: Index


def replay(
    root: Path, text: str, command: Sequence[str], jobs: int, on_match: Callable[[ReplayOrder, Reached], None]
) -> Replayed:
    """`text` is `RUN@FIRST..LAST`. Nothing is attached unless every stretch has matched, which `on_match` hears of."""
    name, span = split_range(text)
    folder, remote = _find(root, name)
    with ExitStack() as held:
        held.enter_context(holding_run(folder.path))
        scratch = held.enter_context(Scratch())
        starts = _Starts(folder, remote, scratch, held)
        first, last = steps_of_range(folder, span)
        if not first:
            first = min(starts.steps[0] + 1 if starts.steps else 1, last)
        launches = {}
        for number, stretch in enumerate(divide(folder, starts.steps, first, last, jobs), 1):
            order = _order(folder, stretch, starts.before(stretch.first), scratch / str(number))
            log = order.scratch / "output.log" if jobs > 1 else None
            launches[Job(command, log, order, _variables(folder, order, root), until=order.report_path)] = order
        is_vouched_for = False
        with Driver(jobs, patience=0) as driver:
            for ended in driver.run(launches):
                order = launches[ended.job]
                reached = _judge(folder, order, ended)
                is_vouched_for |= reached.last_matched >= order.first
                on_match(order, reached)
        if not is_vouched_for:
            raise MilepostError(
                f"nothing vouches for steps {first} to {last}, since the script has logged no point there that run "
                f"{folder.name!r} has on record. Nothing was attached. Keep the old `log` calls, and choose steps "
                "that have points"
            )
        orders = list(launches.values())
        attached = attach_additions(folder, orders[-1].end, [order.additions_path for order in orders])
        for outlet in choose_mirrors(bucket="" if remote is None else str(remote.bucket)).outlets():
            outlet.start(folder)
            outlet.close()
    return Replayed(folder.name, first, last, attached)


def _find(root: Path, name: str) -> tuple[RunFolder, _Remote | None]:
    """The run, as new as its bucket has it."""
    folder = RunFolder(root / name)
    with suppress(MilepostError):
        folder = find_run(root, name)
    url = os.environ.get("MILEPOST_BUCKET_URL")
    if url is None and folder.exists():  # The script may have named it.
        known = (one for one in known_mirrors(folder.path) if one.startswith("s3:"))
        url = next((one for one in known if original_of(folder, one) is None), None)
    if not url or not name:
        return find_run(root, name), None
    bucket = Bucket(url)
    try:
        index = read_index(bucket, check_run_name(folder.name))
    except BucketError as error:
        if not folder.exists():
            raise
        logger.warning(f"{error}. The replay has only this machine's copy of run {folder.name!r}")
        return folder, None
    if index is None:
        return find_run(root, name), None
    # A folder that has any checkpoint must have the newest, or that one would pass for the run's last.
    download(bucket, index, folder.path.parent, LATEST if folder.all_checkpoints() else RECORDS)
    return RunFolder(folder.path), _Remote(bucket, read_index(bucket, folder.name, index) or index)


class _Starts:
    """The checkpoints of the branch, here or in the bucket. Those that it gives stay until `held` is closed."""

    def __init__(self, folder: RunFolder, remote: _Remote | None, scratch: Path, held: ExitStack) -> None:
        self._folder = folder
        self._remote = remote
        self._fetched = RunFolder(scratch / folder.name)
        self._held = held
        self._intact: set[str] = set()
        stored = set(folder.all_checkpoints())
        if remote is not None:
            stored.update(checkpoints_in(folder, remote.listing.files()))
        self._checkpoints = lineage.branch_checkpoints(folder.branch(), stored)
        self.steps = [checkpoint.step for checkpoint in self._checkpoints]

    def before(self, step: int) -> Checkpoint:
        for checkpoint in reversed(self._checkpoints):
            if checkpoint.step < step:
                found = self._get(checkpoint)
                if found is not None:
                    return found
        raise no_checkpoint_before(self._folder, step, self.steps)

    def _get(self, checkpoint: Checkpoint) -> Checkpoint | None:
        self._held.enter_context(holding(lambda: checkpoint.path))  # A live run would prune it.
        if checkpoint.path.exists() and is_finite(checkpoint):
            return checkpoint
        if self._remote is None:
            return None
        copy = Checkpoint(*checkpoint.position, self._fetched.checkpoint_path(checkpoint.position))
        if not copy.path.exists() and fetch_checkpoint(*self._remote, copy, self._intact):
            logger.info(f"fetched the checkpoint of step {copy.step} from {self._remote.bucket}")
        return copy if copy.path.exists() and is_finite(copy) else None


def _order(folder: RunFolder, stretch: Stretch, start: Checkpoint, scratch: Path) -> ReplayOrder:
    scratch.mkdir()
    return ReplayOrder(
        folder=str(scratch),
        run=str(folder.path),
        runs_before=_attempt_at(folder, stretch.first).invocation.get("runs_before", 0),
        start=start.position,
        start_path=str(start.path),
        first=stretch.first,
        last=stretch.last,
        end=stretch.end,
    )


def _variables(folder: RunFolder, order: ReplayOrder, root: Path) -> dict[str, str]:
    variables = {}
    if root != resolve_root():
        variables["MILEPOST_ROOT"] = os.path.abspath(root)
    threads = _attempt_at(folder, order.first).host.get("arithmetic", {}).get("thread count")
    if isinstance(threads, int):  # The bits of a step depend on it.
        variables["OMP_NUM_THREADS"] = str(threads)
    return variables


def _judge(folder: RunFolder, order: ReplayOrder, ended: Ended) -> Reached:
    """Raises unless the launch has got through its stretch without a difference from the record."""

    def failure(message: str) -> LaunchError:
        return LaunchError(f"{message}. Nothing was attached", ended.last_lines())

    reached = order.reached()
    if reached is None and ended.code:
        raise failure(f"the command has failed with exit code {ended.code}")
    if reached is None:
        raise failure(f"the command has ended without opening run {folder.name!r}. Give the one that trained it")
    if reached.divergence:
        raise LaunchError(reached.divergence, [])
    if reached.failure and not _has_failed_alike(_attempt_at(folder, reached.step), reached):
        where = "before its first step" if reached.step == order.start.step else f"at step {reached.step}"
        raise failure(f"the command has failed {where} with {reached.failure}")
    if reached.step < order.last:
        raise failure(
            f"the script's loop has ended before step {reached.step + 1}, and the replay goes to step {order.last}. "
            "Give the script the length that the run had"
        )
    return reached


def _has_failed_alike(attempt: AttemptRecord, reached: Reached) -> bool:
    """The step in which a run has failed is the one most worth replaying, up to where it fails again."""
    classes = [line.partition(":")[0].strip().rpartition(".")[2] for line in attempt.fail_trace]
    return attempt.step == reached.step and reached.failure in classes


def _attempt_at(folder: RunFolder, step: int) -> AttemptRecord:
    number = lineage.position_of(folder.branch(), step).attempt
    return next(attempt for attempt in folder.attempts() if attempt.number == number)
