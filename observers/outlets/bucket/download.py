"""Getting a run from a bucket, or what the local copy lacks of it."""

import math
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from milepost.core.errors import DamageError, UsageError
from milepost.core.notices import logger
from milepost.core.store import lineage
from milepost.core.store.artifacts import INDEX_NAME, encode_index, joined
from milepost.core.store.checkpoints.checkpoint_file import read_meta
from milepost.core.store.files import remove_path, sweep, sync_folder, write_file, writing
from milepost.core.store.folder import ATTEMPT_NAME, CREATING_NAME, LABELS_NAME, MANIFEST_NAME, RunFolder
from milepost.core.store.journal.journal_reader import OPEN_NAME, SEALED_NAME, JournalReader
from milepost.core.store.journal.journal_writer import write_journal
from milepost.core.store.journal.mending import mend
from milepost.core.store.lock import RunLock
from milepost.core.store.records import Checkpoint, JournalId, Retention
from milepost.core.store.references import BEST, LATEST
from milepost.core.store.retention import ranked, scores_of
from milepost.core.store.upkeep.known_mirrors import note_mirror
from milepost.core.store.upkeep.verification import journal_damage
from milepost.observers.outlets.bucket.client import Bucket, OvertakenError
from milepost.observers.outlets.bucket.index import Index, checkpoints_in, history_of, read_index, relative
from milepost.observers.outlets.bucket.labels import fetch_labels
from milepost.observers.outlets.bucket.local_files import (
    CHECKPOINTS,
    MEDIA_FOLDERS,
    SNAPSHOTS,
    is_intact,
    journal_at,
    pins_taken_off,
    progress_of,
    save_number,
)
from milepost.observers.outlets.bucket.remote_copy import BucketCopy, fetch_checkpoint
from milepost.observers.outlets.bucket.vetting import Vetting

EVERYTHING = "everything"
RECORDS = "records"  # No checkpoint at all.
# Each is of use only with those before it.
_LAST_NAMES = (INDEX_NAME, SEALED_NAME, OPEN_NAME, ATTEMPT_NAME, MANIFEST_NAME)


def download(bucket: Bucket, index: Index, root: Path, selector: str = LATEST, *, snapshots: bool = False) -> None:
    """Get the records, the newest and the best checkpoint, and what a step as `selector` needs; or as it says."""
    folder = RunFolder(root / index.name)
    while True:
        try:
            with writing(folder.path), _target(folder) as target:
                fetch = _Fetch(bucket, index, target)
                fetch.run(selector, snapshots)
            break
        except (DamageError, OvertakenError):
            newer = read_index(bucket, index.name, index)
            if newer is None or newer is index:
                raise
            index = newer  # The run is live elsewhere, and has replaced a piece.
    note_mirror(folder.path, str(bucket))
    if fetch.count:
        there = {*checkpoints_in(folder, fetch.files), *checkpoints_in(folder, fetch.files, SNAPSHOTS)}
        command = shlex.join(["milepost", "sync", str(bucket), "--root", str(root), "--fetch", index.name])
        notice = f"fetched run {index.name!r} from {bucket}"
        if selector != EVERYTHING and any(not one.path.exists() for one in there):
            notice += f". For its other checkpoints and snapshots: {command}"
        logger.info(notice)


@contextmanager
def _target(folder: RunFolder) -> Iterator[RunFolder]:
    """The run's folder if there is one. Otherwise a hidden one, which takes its place once it is complete."""
    scratch = folder.path.with_name(f".{folder.name}.fetching")
    hidden = RunFolder(scratch / "run")
    with ExitStack() as stack:
        if not folder.exists():
            stack.callback(sweep, scratch.parent)  # Last, when the lock's file is closed.
            lock = RunLock(scratch / "lock")
            lock.acquire(patience=math.inf)  # Another launch may be fetching the same teacher.
            stack.callback(lock.release)
            stack.callback(remove_path, scratch)
        if folder.exists():
            yield folder
            return
        names = folder.contents()
        if folder.lock.is_held() or (names and CREATING_NAME not in names):
            raise UsageError(f"{folder.path} is in use but holds no run. Move it away, so that the run can be fetched")
        remove_path(hidden.path)
        hidden.path.mkdir()
        yield hidden
        remove_path(folder.path)
        hidden.path.rename(folder.path)
        sync_folder(folder.path.parent)


class _Fetch:
    def __init__(self, bucket: Bucket, index: Index, folder: RunFolder) -> None:
        self.count = 0
        self.files = index.files()
        self._bucket = bucket
        self._index = index
        self._folder = folder
        self._held = ExitStack()
        self._intact: set[str] = set()  # The tensor files that have been verified here.
        self._new = not folder.exists()
        self._locked = self._new

    def run(self, selector: str, snapshots: bool) -> None:
        folder = self._folder
        behind = self._new or self._index.is_ahead_of(folder, history_of(folder.attempts()), self._bucket)
        # Nothing is newer than a run whose writer is here, but the bucket may have older checkpoints.
        live = not self._new and folder.lock.is_held()
        if live and selector in (LATEST, BEST, RECORDS) and not snapshots:
            return
        with self._held:
            self._get_labels()  # First, since a newer record would imply others to a folder that has none stored.
            if behind or not live:
                self._get_records()
            if selector != RECORDS:
                self._get_checkpoints(selector, newest=not live)
            if snapshots or selector == EVERYTHING:
                for snapshot in checkpoints_in(folder, self.files, SNAPSHOTS):
                    if not snapshot.path.exists():
                        self._get_whole(snapshot)

    def _get_records(self) -> None:
        paths = [path for path in self.files if path.split("/")[0] not in (CHECKPOINTS, SNAPSHOTS, LABELS_NAME)]
        taken_off = pins_taken_off(self._folder)
        wanted = [path for path in paths if path not in taken_off and self._is_newer(path)]
        if not wanted:
            return
        self._lock()
        # All is checked in a scratch folder before any of it replaces a file here.
        scratch = self._folder.path / ".fetched"
        remove_path(scratch)
        self._held.callback(remove_path, scratch)
        copy = BucketCopy(self._bucket, self._index, scratch)
        copy.manifest()
        copy.attempts()
        copy.fetch_together([path for path in wanted if Path(path).parent.name in MEDIA_FOLDERS])
        vetting = Vetting(copy)
        taken = [path for path in wanted if journal_at(path) is None and self._takes_file(copy, vetting, path)]
        for journal in dict.fromkeys(filter(None, map(journal_at, wanted))):
            if self._takes_journal(copy, journal):
                taken += [relative(copy, copy.journal_path(journal) / name) for name in (SEALED_NAME, OPEN_NAME)]
        self._keep_unsent_artifacts(copy, taken)
        order = {name: number for number, name in enumerate(_LAST_NAMES, 1)}
        for path in sorted(taken, key=lambda path: (order.get(Path(path).name, 0), path)):
            target = self._folder.inside(path)
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(copy.inside(path), target)
            sync_folder(target.parent)
            self.count += 1

    def _keep_unsent_artifacts(self, copy: BucketCopy, taken: Sequence[str]) -> None:
        """A replay on another machine may have added media, so the longer index need not have all of the shorter."""
        for attempt in copy.attempts():
            path = copy.index_path(attempt.number)
            if relative(copy, path) in taken:
                theirs = copy.artifact_index(attempt).artifacts
                both = joined(theirs, self._folder.artifact_index(attempt).artifacts)
                if len(both) > len(theirs):
                    write_file(path, encode_index(both))

    def _get_labels(self) -> None:
        theirs = fetch_labels(self._bucket, self._index)
        if theirs is None:
            return
        if self._new:  # It has no labels of its own, whatever its records imply.
            self._folder.write_labels(theirs)
        else:
            self._folder.join_labels(theirs)

    def _takes_file(self, copy: BucketCopy, vetting: Vetting, path: str) -> bool:
        try:
            copy.fetch(path)
            damage = vetting.damage(path) or []
        except DamageError as error:
            if read_index(self._bucket, self._index.name, self._index) != self._index:
                raise
            damage = [str(error)]
        # The intact lines of an index are better than none.
        is_needed = Path(path).name == INDEX_NAME and not self._folder.inside(path).exists()
        self._name_damage(copy, damage)
        return is_needed or not damage

    def _takes_journal(self, copy: BucketCopy, journal: JournalId) -> bool:
        """Only if that costs no point which is intact here."""
        blocks = copy.blocks(journal)
        theirs = copy.reader(journal)
        self._name_damage(copy, journal_damage(theirs))
        ours = JournalReader(self._folder.journal_path(journal), warn=False)
        if not ours.sealed_path.exists() and not ours.open_path.exists():
            return True
        if not journal_damage(ours):
            return ours.last_step is None or theirs.lost_from > ours.last_step
        mended = mend(ours, blocks)
        if mended is None:
            return False
        if not theirs.damage and sum(block.rows for block in mended) <= theirs.rows:
            return True
        write_journal(self._folder.journal_path(journal), mended)
        return False

    def _name_damage(self, copy: BucketCopy, damage: Sequence[str]) -> None:
        for message in damage:
            logger.warning(f"going on without what the bucket has lost: {copy.explain(message)}")

    def _is_newer(self, path: str) -> bool:
        local = self._folder.inside(path)
        try:
            return not local.exists() or progress_of(local) < self.files[path].progress
        except DamageError:
            return True

    def _get_checkpoints(self, selector: str, *, newest: bool) -> None:
        folder = self._folder
        remote = checkpoints_in(folder, self.files)
        here = folder.all_checkpoints()
        branch = lineage.branch_checkpoints(folder.branch(), {*remote, *here})
        # A step may have been saved again since it was fetched, but only while it was its attempt's last.
        last_of = {one.attempt: one for one in sorted(here, key=lambda one: one.step)}
        for checkpoint in last_of.values():
            if checkpoint in remote and 0 < save_number(checkpoint.path) < remote[checkpoint].progress:
                self._get_whole(checkpoint)
        if newest and not self._get_newest_good(branch) and branch and self._new:
            raise DamageError(f"run {self._index.name!r} has no good checkpoint left in {self._bucket}")
        if selector.isdigit():
            self._get_newest_good([one for one in branch if one.step <= int(selector)])
        last = folder.attempts()[-1]
        if newest and last.goes_back_to is not None:  # The guard has ended it, and doubts its newest checkpoints.
            self._get_newest_good([one for one in branch if one.step <= last.goes_back_to])
        policy = Retention(**last.retention)
        best = ranked(branch, scores_of(folder, policy.best_metric, branch), policy.best_mode)[:1]
        wanted = remote if selector == EVERYTHING else best  # Without the best, RUN@best would be wrong.
        for checkpoint in wanted:
            if not checkpoint.path.exists():
                self._get_whole(checkpoint)

    def _get_newest_good(self, checkpoints: Sequence[Checkpoint]) -> bool:
        for checkpoint in reversed(checkpoints):
            if (is_intact(checkpoint) or self._get_whole(checkpoint)) and read_meta(checkpoint.path).get("finite"):
                return True
        return False

    def _get_whole(self, checkpoint: Checkpoint) -> bool:
        is_here = fetch_checkpoint(self._bucket, self._index, checkpoint, self._intact)
        self.count += is_here
        return is_here

    def _lock(self) -> None:
        """Only before a record changes, since a run that is locked looks live to other launches."""
        if not self._locked:
            lock = self._folder.lock
            if not lock.acquire():
                raise UsageError(f"run {self._index.name!r} is live, and a run has one writer at a time")
            self._held.callback(lock.release)
            self._locked = True
