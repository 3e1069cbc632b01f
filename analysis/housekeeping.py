"""Labelling, renaming and removing runs in their folders and their mirrors, for `tag`, `note`, `mv` and `rm`.

A folder changes only after all its mirrors have. So whatever is cut short, the same command finds the run again.
"""

import os
import platform
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from milepost.analysis.reading.lookup import expand, texts_meeting
from milepost.core.errors import DamageError, MilepostError, NotFoundError, UsageError, suggest
from milepost.core.store.checkpoints.holding import excluding_readers
from milepost.core.store.files import local_path, remains_in, remains_of, remove_path, sweep, sync_folder, writing
from milepost.core.store.folder import MANIFEST_NAME, RunFolder, is_stock_folder
from milepost.core.store.labels import LabelLog, Labels
from milepost.core.store.names import check_run_name, is_glob
from milepost.core.store.records import DEAD_AFTER_SECONDS, AttemptRecord
from milepost.core.store.root import own_run_names, resolve_root
from milepost.core.store.upkeep.known_mirrors import is_same_place, known_mirrors, note_moved, tell_board_of_removal
from milepost.observers.outlets.bucket.client import Bucket
from milepost.observers.outlets.copies import Copy, Keeper
from milepost.observers.outlets.mirrors import mirror_at, urls_in_environment
from milepost.observers.outlets.mongo.address import is_mongo_url


class MirrorError(MilepostError):
    """A mirror could not do its part."""


@dataclass(frozen=True)
class Target:
    """A run, and each mirror that may have it, with the copies that it does have."""

    name: str
    folder: RunFolder | None
    copies: dict[Keeper, list[Copy]]
    failures: list[MirrorError]  # Of the mirrors that could not be asked.

    def all_copies(self) -> list[Copy]:
        return [copy for copies in self.copies.values() for copy in copies]


class Housekeeper:
    """Works on the runs of a folder and their mirrors, or with a URL as `root` on that mirror alone.

    The mirrors in `without` are not asked.
    """

    def __init__(self, root: str | None, without: Sequence[str] = ()) -> None:
        given = root or os.environ.get("MILEPOST_ROOT", "")
        self._given = given
        self._without = set(without)
        for url in without:
            with suppress(UsageError):  # One that cannot be used here can be left out all the more.
                self._without.add(str(mirror_at(url)))
        self._keepers: dict[str, Keeper] = {}
        self._failures: dict[str, MirrorError] = {}  # A mirror that is out of reach is not asked again for each run.
        self._removed_from: set[Path] = set()
        self._has_remains = cache(remains_in)  # A shell's glob names thousands of runs in one folder.
        self._root: Path | None = None
        self._only: str | None = None  # The run whose own folder was given as the root.
        urls = [given]
        if not is_mongo_url(given) and not given.lower().startswith("s3:"):
            self._root = resolve_root(root)
            if self._root.is_file():
                raise UsageError(f"{self._root} is a file, which cannot be changed. Give the folder of the runs")
            if RunFolder(self._root).exists():
                self._only = RunFolder(self._root).name
                self._root = RunFolder(self._root).path.parent
            urls = [url for url in urls_in_environment() if str(mirror_at(url)) not in self._without]
        self._named = [self._keeper(url) for url in urls]

    def close(self) -> None:
        for root in self._removed_from:  # Once for all runs, since it lists the root.
            sweep(root)  # On NFS, the files that were open as locks have kept their folder.
        for keeper in self._keepers.values():
            keeper.close()

    def expand(self, text: str) -> list[str]:
        """With a folder as the root, a glob matches only the runs in it."""
        if not is_glob(text):
            return [text]
        if self._only is not None:
            return expand([text], [self._only], self._given)
        if self._root is not None:
            return expand([text], own_run_names(self._root), self._root)
        mirror = self._named[0]
        return [name for name in expand([text], mirror.names(), mirror) if name == text or mirror.named(name)]

    def meeting(self, texts: list[str], where: Sequence[str] | None) -> list[str]:
        """Those whose runs meet the conditions. One that cannot be read meets none."""
        if not where or not texts:
            return texts
        return texts_meeting(self._root or self._given, texts, where)

    def find(self, text: str) -> Target:
        folder = self._folder_named(text)
        copies: dict[Keeper, list[Copy]] = {}
        failures = []
        urls = [*map(str, self._named), *(known_mirrors(folder.path) if folder else ())]
        uid = None
        # A bucket has one run of a name, which says who is meant in a database. So it is asked first, and changed last.
        for url in sorted(set(urls) - self._without, key=lambda url: (not url.startswith("s3:"), url)):
            try:
                with self._asking(url):
                    keeper = self._keeper(url)
                    found = keeper.named(text, self._root, uid) if folder is None else keeper.copies_of(folder)
                copies = {keeper: found, **copies}
                uid = found[0].uid if found else uid
            except MirrorError as error:
                failures.append(error)
        target = Target(text if folder is None else folder.name, folder, copies, failures)
        if folder is None and not target.all_copies():
            raise failures[0] if failures else self._unknown(text)
        return target

    def label(self, target: Target, change: Callable[[LabelLog], LabelLog], *, on_all: bool) -> Labels:
        """Raises once all else is done, if a mirror has failed.

        With `on_all` the change also sees what was typed in a mirror since the last sync. Without, that is kept.
        """
        failures = list(target.failures)
        folder = target.folder
        copies = [(str(keeper), copy) for keeper, its in target.copies.items() for copy in its if copy.is_whole]
        if folder is None and not copies:
            raise self._unknown(target.name)

        def exchange(log: LabelLog) -> LabelLog:
            for url, copy in copies:
                try:
                    with self._asking(url):
                        log = copy.change_labels(log.joined)
                except MirrorError as error:
                    failures.append(error)
            return log

        if folder is None:
            log = exchange(change(exchange(LabelLog())))
        else:
            if on_all:
                folder.join_labels(exchange(folder.label_log()))
            log = folder.join_labels(exchange(folder.change_labels(change)))
        log = exchange(log)  # The first mirror has not seen what the last one had.
        if failures:
            done = "" if folder is None else f"The labels of run {target.name!r} are changed in its folder. "
            raise MirrorError(f"{failures[0]}. {done}To reach the mirror, repeat this command")
        return log.labels

    def rename(self, text: str, new: str) -> None:
        with self._holding(text) as target:
            folder = target.folder
            if folder is not None and os.sep in new and is_same_place(Path(new).parent / folder.name, folder.path):
                new = Path(new).name  # As in `mv runs/a runs/b`.
            check_run_name(new)
            if new == target.name:
                raise UsageError(f"run {new!r} has that name already")
            for copy in target.all_copies():
                if copy.follows is not None:  # Its next sync would bring the old name back.
                    raise UsageError(f"{copy.place} mirrors the folder {copy.follows}. Rename that, which renames both")
            if self._root is not None:
                _check_free(self._root / new if folder is None else folder.path.with_name(new), folder)
            for keeper in target.copies:
                with self._changing(keeper, target):
                    keeper.check_free(new, target.name, min(_identities(target)), folder)
            for keeper, copies in target.copies.items():
                with self._changing(keeper, target):
                    for copy in copies:
                        copy.rename(new)
            if folder is not None:
                with writing(folder.path):
                    os.rename(folder.path, folder.path.with_name(new))
                    sync_folder(folder.path.parent)
                note_moved(folder.path, folder.path.with_name(new))

    def check_removable(self, target: Target) -> None:
        """Before the user is asked. `remove` looks again."""
        _check_idle(target)
        if target.folder is None:
            return
        path = target.folder.path
        if target.folder.lock.is_held():
            raise _is_live(target.name)
        if not path.is_symlink():
            for inner in (*path.glob(f"*/{MANIFEST_NAME}"), *path.glob(f"*/*/{MANIFEST_NAME}")):
                if (inner.parent / "attempts").is_dir():
                    raise UsageError(f"{path} holds another run, {inner.parent}. Move that away first")

    def remove(self, text: str, listed: Target) -> None:
        """Only what was `listed`: a new run may have taken the name while the user was asked."""
        with self._holding(text) as target:
            if not _identities(target) <= _identities(listed):
                raise UsageError(f"run {target.name!r} is no longer the one that was listed, and is left alone")
            for keeper, copies in target.copies.items():
                with self._changing(keeper, target):
                    for copy in copies:
                        copy.remove()
            if target.folder is not None:
                with writing(target.folder.path):
                    tell_board_of_removal(target.folder)
                    remove_path(target.folder.path)
                    sync_folder(target.folder.path.parent)
        if target.folder is not None:
            self._removed_from.add(target.folder.path.parent)

    def finish_removal(self, text: str) -> bool:
        """Delete the folders of this name or glob that a killed `rm` had half removed. Says whether there was one."""
        if self._root is None:
            return False
        path = local_path(text, "a run") if os.sep in text else self._root / text
        remains = remains_of(path) if self._has_remains(path.parent) else []
        for folder in remains:
            remove_path(folder)
        return bool(remains)

    def _folder_named(self, text: str) -> RunFolder | None:
        """A link to a run folder stands for itself, and not for where it leads."""
        if self._root is None:
            return None
        if os.path.basename(text.rstrip(os.sep)) in ("", ".", ".."):
            raise UsageError(f"{text!r} is no run's name. Give the name, or a path that ends in it")
        path = self._root / text
        if os.sep in text:
            given = local_path(text, "a run")
            path = given if os.path.lexists(given) else path
            path = Path(os.path.realpath(path.parent), path.name)  # `link/..` is not where it seems to be.
        if not os.path.lexists(path):
            return None
        folder = RunFolder(path, warn=False)
        if is_stock_folder(path):
            raise UsageError(f"{path} was written by Sacred's FileStorageObserver, and can only be read")
        if not folder.exists() or not folder.attempt_numbers():
            raise UsageError(f"{path} is no run, and is left alone")
        try:
            folder.manifest()
            folder.attempts()
        except DamageError as error:
            if self._mirrors_matter(folder):
                raise DamageError(
                    f"{error}, so its copies in mirrors cannot be told from others. "
                    f"First: milepost verify {shlex.quote(text)} --repair. Or leave them out with --without URL"
                ) from None
        return folder

    def _mirrors_matter(self, folder: RunFolder) -> bool:
        return bool(self._named or set(known_mirrors(folder.path)) - self._without)

    @contextmanager
    def _holding(self, text: str) -> Iterator[Target]:
        """The run as it is once nothing here can write or read it."""
        folder = self._folder_named(text)
        with ExitStack() as held:
            if folder is not None:
                lock = folder.lock
                held.enter_context(excluding_readers(folder.path))
                with writing(folder.path):
                    if not lock.acquire():
                        raise _is_live(folder.name)
                held.callback(lock.release)
            target = self.find(text)
            _check_idle(target)
            yield target

    def _keeper(self, url: str) -> Keeper:
        """The first URL of a mirror counts, since those that a run knows have no credentials."""
        mirror = mirror_at(url)
        if str(mirror) not in self._keepers:
            if isinstance(mirror, Bucket):
                from milepost.observers.outlets.bucket.keeper import BucketKeeper

                self._keepers[str(mirror)] = BucketKeeper(mirror)
            else:
                from milepost.observers.outlets.mongo.keeper import DatabaseKeeper

                self._keepers[str(mirror)] = DatabaseKeeper(mirror)
        return self._keepers[str(mirror)]

    @contextmanager
    def _asking(self, url: str) -> Iterator[None]:
        if url in self._failures:
            raise self._failures[url]
        try:
            yield
        except UsageError:
            raise
        except MilepostError as error:
            way_out = ""
            if is_mongo_url(url) and url not in map(str, self._named):
                way_out = ". If it needs a password, set MILEPOST_MONGO_URL"
            if self._root is not None:
                way_out += f". To do without it for good, add --without {shlex.quote(url)}"
            failure = MirrorError(f"{str(error).rstrip('.')}{way_out}")
            if not isinstance(error, DamageError):  # That is one run's trouble.
                self._failures[url] = failure
            raise failure from None

    @contextmanager
    def _changing(self, keeper: Keeper, target: Target) -> Iterator[None]:
        try:
            with self._asking(str(keeper)):
                yield
        except MirrorError as error:
            kept = "" if target.folder is None else f"The folder of run {target.name!r} is as it was. "
            raise MirrorError(f"{error}. {kept}To finish the job, repeat this command") from None

    def _unknown(self, text: str) -> NotFoundError:
        if self._root is None:
            return NotFoundError(
                f"there is no run {text!r} in {self._named[0]}.{suggest(text, self._named[0].names())}"
            )
        return NotFoundError(f"there is no run {text!r} in {self._root}.{suggest(text, own_run_names(self._root))}")


def _check_free(path: Path, folder: RunFolder | None) -> None:
    """Where `A` and `a` are one name, a run may still change its spelling."""
    if os.path.lexists(path) and not (folder and os.path.samestat(os.lstat(path), os.lstat(folder.path))):
        raise UsageError(f"{path} exists already. Choose another name, or remove that first")


def _check_idle(target: Target) -> None:
    """That every mirror answers, and that none hears from the run."""
    if target.failures:
        raise MirrorError(
            f"{target.failures[0]}. Run {target.name!r} is as it was. Repeat this once the mirror is back"
        )
    for copy in target.all_copies():
        attempt = copy.running_attempt()
        if attempt is not None and not _has_ended(attempt, target.folder):
            raise UsageError(
                f"run {target.name!r} is live (process {attempt.host.get('pid')} on {attempt.host.get('hostname')}), "
                f"says {copy.place}. Stop it first. One that was killed counts as live for {DEAD_AFTER_SECONDS} s"
            )


def _has_ended(attempt: AttemptRecord, folder: RunFolder | None) -> bool:
    """Whether this machine knows better than a mirror. A folder's lock cannot tell, since it may be a fetched copy."""
    if folder is not None:
        newest = folder.attempts()[-1]
        if newest.number > attempt.number or (newest.number == attempt.number and newest.stopped):
            return True
    if attempt.host.get("hostname") != platform.node():
        return False
    try:
        process = psutil.Process(attempt.host.get("pid"))
        # One that began later has only been given its number. The kernel's times are coarse.
        return process.status() == psutil.STATUS_ZOMBIE or process.create_time() > attempt.started + 2
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def _is_live(name: str) -> UsageError:
    return UsageError(f"run {name!r} is live. Stop it first")


def _identities(target: Target) -> set[str]:
    uids = {copy.uid for copy in target.all_copies()}
    if target.folder is not None:
        with suppress(DamageError):
            uids.add(target.folder.manifest().uid)
    return uids
