"""Sending a run's records, journals and artifacts. A damaged file never replaces what the bucket has."""

import io
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from milepost.core.errors import DamageError
from milepost.core.store.artifacts import INDEX_NAME, absent_from, encode_index, joined, newest_versions
from milepost.core.store.folder import ATTEMPT_NAME, LABELS_NAME
from milepost.core.store.journal.frames import HEAD_BYTES, FramedRows, decode_head
from milepost.core.store.journal.journal_reader import OPEN_NAME, SEALED_NAME, JournalReader
from milepost.core.store.records import Artifact, JournalId
from milepost.core.store.upkeep.verification import journal_damage
from milepost.observers.outlets.bucket.client import Bucket
from milepost.observers.outlets.bucket.index import Changes, Entry, Index, Piece, is_mirrored, relative
from milepost.observers.outlets.bucket.labels import fetch_labels, send_labels
from milepost.observers.outlets.bucket.local_files import LOG_NAMES, pins_taken_off, progress_of, small_files
from milepost.observers.outlets.bucket.remote_copy import fetch_artifact_list
from milepost.observers.outlets.bucket.vetting import Vetting
from milepost.observers.outlets.followed import FollowedFolder

PIECE_BYTES = 8 * 2**20
# A shorter last piece is sent again with what follows it, so that a growing file does not end up in crumbs.
TAIL_BYTES = 64 * 2**10
# And so many pieces of less than a megabyte are sent again as one, since every commit lists them all.
_MAX_SHORT_PIECES = 32
_SHORT_BYTES = 2**20
_SENT_FIRST = (ATTEMPT_NAME, INDEX_NAME, OPEN_NAME, SEALED_NAME)


class _Listing:
    """Follows an attempt's index of artifacts as it grows."""

    def __init__(self) -> None:
        self.added: list[Artifact] = []  # The newest versions that the last call of `follow` has brought.
        self.replaced: set[str] = set()  # The files of all other versions.
        self._listed: list[Artifact] = []
        self._newest: dict[object, Artifact] = {}  # By slot.

    def follow(self, listed: list[Artifact]) -> None:
        if listed[: len(self._listed)] != self._listed:
            self.replaced = set()
            self._listed = []
            self._newest = {}
        new = listed[len(self._listed) :]
        for artifact in new:
            if artifact.slot in self._newest:
                self.replaced.add(self._newest[artifact.slot].file)
            self.replaced.discard(artifact.file)
            self._newest[artifact.slot] = artifact
        self.added = newest_versions(new)
        self._listed = listed


class _OpenBlock:
    """Checks the bytes of an open block as it grows, and decodes each frame once."""

    def __init__(self) -> None:
        self._checked = b""
        self._rows = FramedRows({})

    def still_holds(self, data: bytes, reader: JournalReader) -> bool:
        """Whether these bytes have all rows that the reader took from the file, which looks at each only once."""
        head = decode_head(data)
        if head is None:
            return False
        if not self._checked or not data.startswith(self._checked):
            self._checked = data[:HEAD_BYTES]
            self._rows = FramedRows({})
        end = self._rows.add_frames(data[len(self._checked) :])
        self._checked = data[: len(self._checked) + end]
        is_sealed_since = head != reader.head
        return not self._rows.gaps and (is_sealed_since or len(self._rows) >= reader.open_rows)


class SmallFiles:
    """Reads only the files that have changed since it sent them. Make a new one unless all that it sent counts."""

    def __init__(self, path: Path, bucket: Bucket) -> None:
        self.damage: dict[str, list[str]] = {}  # By file.
        self._folder = FollowedFolder(path)
        self._bucket = bucket
        self._stamps: dict[str, tuple[int, int, int]] = {}
        self._unchecked_block: dict[JournalId, int] = {}
        self._open_block = _OpenBlock()
        self._listings: dict[int, _Listing] = defaultdict(_Listing)

    def send(self, index: Index) -> Changes:
        """What refers to a file is read before it: an attempt's record, its index, and then all that they count."""
        folder = self._folder
        # Whatever is damaged may have been restored, so then all is looked at, as it is at the attempt's end.
        has_only_trained = folder.has_only_trained() and not any(self.damage.values())
        newest = folder.attempts()[-1].number
        changes: Changes = {}
        self._listings[newest].added = []
        numbers = [newest] if has_only_trained else folder.attempt_numbers()
        for number in numbers:
            changes.update(self._send_file(index, relative(folder, folder.record_path(number)), Vetting(folder)))
            changes.update(self._send_index(index, number))
        journals = [JournalId(newest)] if has_only_trained else folder.journals()
        for journal in journals:
            changes.update(self._send_journal(index, journal))
        if has_only_trained:
            artifacts = self._listings[newest].added
            paths = [*small_files(folder, only=newest), *(one.file for one in artifacts if not one.is_medium)]
            vetting = Vetting(folder, artifacts)
        else:
            artifacts = newest_versions(folder.all_artifacts())
            paths = list(small_files(folder))
            vetting = Vetting(folder)
        for path in sorted(filter(is_mirrored, paths)):
            is_sent = path.startswith("attempts/") and path.rpartition("/")[2] in _SENT_FIRST
            if not is_sent and path != LABELS_NAME:
                changes.update(self._send_file(index, path, vetting))
        changes.update(self._exchange_labels(index))
        files = index.files()
        changes.update(self._send_media(index, artifacts))
        changes.update(dict.fromkeys(pins_taken_off(folder).keys() - paths))
        return {path: entry for path, entry in changes.items() if entry != files.get(path)}

    def _exchange_labels(self, index: Index) -> Changes:
        stamp = self._stamp(LABELS_NAME)
        if stamp == self._stamps.get(LABELS_NAME):
            return {}
        self._stamps[LABELS_NAME] = stamp
        theirs = fetch_labels(self._bucket, index)
        if theirs is None and not (self._folder.path / LABELS_NAME).exists():
            return {}
        if theirs is None:
            both = self._folder.label_log()
        else:
            both = self._folder.join_labels(theirs)
        if both == theirs:
            return {}
        return send_labels(self._bucket, index, both)

    def _send_file(self, index: Index, path: str, vetting: Vetting) -> Changes:
        stored = index.entry(path)
        with suppress(FileNotFoundError):
            stamp = self._stamp(path)
            if stamp == self._stamps.get(path):
                return {}
            progress = progress_of(self._folder.path / path)
            if progress < stored.progress:
                return {}
            with open(self._folder.path / path, "rb") as file:
                size = os.fstat(file.fileno()).st_size
                # A log has no checksum, but it only grows. So where the two differ, the bucket's is right.
                kept = stored.pieces
                if Path(path).name not in LOG_NAMES:
                    kept = _still_valid(file, kept)
                is_there = bool(kept) and kept == stored.pieces and _size(kept) == size
                damage = [] if is_there else vetting.damage(path)
                if damage is None:
                    return {}
                self._stamps[path] = stamp
                self.damage[path] = damage
                if not damage:
                    return {path: Entry(send_pieces(self._bucket, index, path, file, size, kept), progress)}
        return {}

    def _send_media(self, index: Index, artifacts: Sequence[Artifact]) -> Changes:
        """There may be thousands, and none ever changes. So they go many at a time, and are not looked at again."""
        changes: Changes = {}

        def objects() -> Iterator[tuple[str, bytes]]:
            for medium in artifacts:
                path = medium.file
                if not medium.is_medium or path in index.files() or not is_mirrored(path):
                    continue
                try:
                    content = self._folder.read_artifact(medium)
                except DamageError as error:
                    self.damage[path] = [str(error)]
                    continue
                self.damage.pop(path, None)
                pieces: list[Piece] = []
                yield from _cut(index, path, io.BytesIO(content), len(content), pieces)
                changes[path] = Entry(tuple(pieces))

        self._bucket.write_many(objects())
        return changes

    def _send_index(self, index: Index, number: int) -> Changes:
        folder = self._folder
        path = relative(folder, folder.index_path(number))
        stamp = self._stamp(path)
        if stamp == self._stamps.get(path):
            return {}
        attempt = folder.read_attempt(number)
        if attempt is None:
            return {}
        self._stamps[path] = stamp
        listed, damage = folder.artifact_index(attempt)
        self.damage[path] = damage
        stored = index.entry(path)
        if damage or not listed:
            data = encode_index(listed)
        else:
            data = folder.index_path(number).read_bytes()
            data = data[: data.rfind(b"\n") + 1]  # A torn line may yet be written over.
        kept = _still_valid(io.BytesIO(data), stored.pieces)
        if kept != stored.pieces:
            given = fetch_artifact_list(self._bucket, index, path, attempt)
            # One whose file is not here either was added on another machine, as by a replay.
            lost = [one for one in absent_from(listed, given) if (folder.path / one.file).exists()]
            is_only_behind = not attempt.stopped and not absent_from(given, listed)
            if lost and not damage and not is_only_behind:
                damage.append(f"{folder.index_path(number)} is damaged: it has lost {len(lost)} of its artifacts")
            listed = joined(given, listed)
            data = encode_index(listed)
            kept = _still_valid(io.BytesIO(data), stored.pieces)
        listing = self._listings[number]
        listing.follow(listed)
        if not data:
            return {}
        pieces = send_pieces(self._bucket, index, path, io.BytesIO(data), len(data), kept)
        return {path: Entry(pieces, len(data)), **dict.fromkeys(listing.replaced)}

    def _send_journal(self, index: Index, journal: JournalId) -> Changes:
        place = relative(self._folder, self._folder.journal_path(journal))
        open_path = f"{place}/{OPEN_NAME}"
        sealed_path = f"{place}/{SEALED_NAME}"
        stamp = self._stamp(open_path)
        before = self._stamps.get(open_path)
        if stamp == before:
            return {}
        self._folder.read_attempt(journal.attempt)  # It says how many rows there must be.
        reader = self._folder.reader(journal)
        damage = journal_damage(reader, self._unchecked_block.get(journal, 0))
        self.damage[open_path] = damage
        stored = index.entry(open_path)
        # Where the bucket has no point of it, a damaged journal is better than none. Its checksums go with it.
        if reader.rows < stored.progress or (damage and stored.progress):
            return {}
        with suppress(FileNotFoundError), open(reader.sealed_path, "rb") as sealed:
            rows = reader.open_path.read_bytes()
            head = decode_head(rows)
            if not damage and not self._open_block.still_holds(rows, reader):
                self.damage[open_path] = [f"{reader.open_path} is damaged: it has lost rows that it had before"]
                return {}
            # What lies beyond the head's count is not committed, and may be written over.
            size = os.fstat(sealed.fileno()).st_size
            if head is not None:
                size = min(size, head.sealed_bytes)
            # Blocks that were checked and sent are not read again, so damage that comes to them later stays here.
            kept = index.entry(sealed_path).pieces
            if before is None:
                kept = _still_valid(sealed, [piece for piece in kept if piece.offset + piece.size <= size])
            blocks = send_pieces(self._bucket, index, sealed_path, sealed, size, kept)
            file = io.BytesIO(rows)
            frames = send_pieces(self._bucket, index, open_path, file, len(rows), _still_valid(file, stored.pieces))
            self._stamps[open_path] = stamp
            self._unchecked_block[journal] = reader.open_number
            return {sealed_path: Entry(blocks, reader.rows), open_path: Entry(frames, reader.rows)}
        return {}

    def _stamp(self, path: str) -> tuple[int, int, int]:
        try:
            status = os.stat(f"{self._folder.path}/{path}")
        except FileNotFoundError:
            return 0, 0, 0
        return status.st_ino, status.st_size, status.st_mtime_ns


def send_pieces(
    bucket: Bucket,
    index: Index,
    path: str,
    file: BinaryIO,
    size: int,
    kept: Sequence[Piece] = (),
    before_each: Callable[[], None] = lambda: None,
) -> tuple[Piece, ...]:
    """Send what follows `kept`, up to `size`."""
    pieces = list(kept)
    if pieces and _size(pieces) < size:
        again = pieces[-_MAX_SHORT_PIECES:]
        if len(again) < _MAX_SHORT_PIECES or any(piece.size >= _SHORT_BYTES for piece in again):
            again = [piece for piece in pieces[-1:] if piece.size < TAIL_BYTES]
        if len(_still_valid(file, again)) == len(again):
            del pieces[len(pieces) - len(again) :]
    bucket.write_many(_cut(index, path, file, size, pieces, before_each))
    return tuple(pieces)


def _cut(
    index: Index,
    path: str,
    file: BinaryIO,
    size: int,
    pieces: list[Piece],
    before_each: Callable[[], None] = lambda: None,
) -> Iterator[tuple[str, bytes]]:
    """The key and content of each piece that follows `pieces`, to which it is added."""
    start = file.seek(_size(pieces))
    for offset in range(start, size, PIECE_BYTES):
        before_each()
        data = file.read(min(PIECE_BYTES, size - offset))
        pieces.append(Piece.of(offset, data))
        yield index.key(path, pieces[-1]), data


def _size(pieces: Sequence[Piece]) -> int:
    return sum(piece.size for piece in pieces)


def _still_valid(file: BinaryIO, pieces: Sequence[Piece]) -> tuple[Piece, ...]:
    """The leading pieces that the file still has."""
    for number, piece in enumerate(pieces):
        file.seek(piece.offset)
        if not piece.matches(file.read(piece.size)):
            return tuple(pieces[:number])
    return tuple(pieces)
