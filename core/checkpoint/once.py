"""`store_once`: which tensors go into files of their own, and which need not even be copied.

Two kinds of decision are made here. What is *worth* storing apart or checking is a guess, from `requires_grad`,
version counters and earlier saves; a wrong one costs time or space. That a tensor *is* in a file is only ever
concluded from a hash of all its bytes.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from milepost.core.checkpoint.digest import host_bytes, wide_digests
from milepost.core.checkpoint.encode import KeyPath, Leaf, encode
from milepost.core.checkpoint.snapshot import Copy, Snapshot
from milepost.core.checkpoint.state import RESERVED
from milepost.core.notices import EVERY_RANK, logger
from milepost.core.store.checkpoints.checkpoint_file import checksum_in
from milepost.core.store.checkpoints.tensor_files import TensorFiles, needed_by, tensor_name
from milepost.core.store.files import sync_folder, writing

MIN_BYTES = 4096  # A file takes a block of the disk, however small it is.


class _Look(NamedTuple):
    """An array as it was when the state was copied."""

    version: int | None
    is_frozen: bool
    digest: str | None = None  # Taken where it lies, if it was worth checking.


class _Saved(NamedTuple):
    """An array as it was in the last save."""

    look: _Look
    file: str  # The name that its bytes have, whether or not there is such a file.
    is_steady: bool  # Whether it is likely to be the same in the next.


class StoreOnce:
    """Serves one rank of one attempt. `sift` and `store` take turns, as a save's copy and its write do."""

    def __init__(self, checkpoints: Path, step: int | None) -> None:
        self._files = TensorFiles(checkpoints)
        self._step = step  # That of the run's last checkpoint.
        self._looks: dict[int, _Look] = {}
        self._saved: dict[str, _Saved] = {}
        # The files that this attempt has written or read whole, each with its stamp of that time. Only those of the
        # newest checkpoint are here, which nothing prunes.
        self._trusted: dict[str, object] = {}

    def sift(self, leaves: Sequence[Leaf], frozen: Collection[KeyPath]) -> list[Leaf]:
        """The same leaves. Those that are proved to be in a file refer to it, and have nothing left to copy."""
        self._looks = {}
        checked: dict[int, torch.Tensor] = {}
        for number, leaf in enumerate(leaves):
            value = leaf.value
            # A tensor file is mended from the script's own tensors, and the reserved part is not among those.
            if value.nbytes < MIN_BYTES or leaf.paths[0][0] == RESERVED:
                continue
            look = _Look(_version_of(value), leaf.paths[0] in frozen)
            self._looks[number] = look
            if isinstance(value, torch.Tensor) and _is_worth_checking(look, self._saved.get(leaf.record["name"])):
                checked[number] = value

        sifted = list(leaves)
        for (number, tensor), digest in zip(checked.items(), wide_digests(list(checked.values())), strict=True):
            leaf = leaves[number]
            look = self._looks[number]._replace(digest=digest)
            self._looks[number] = look
            before = self._saved.get(leaf.record["name"])
            file = _file_of(tensor, digest, before)
            if file is not None and self._is_trusted(file):
                sifted[number] = Leaf(tensor.new_empty(0), {**leaf.record, "once": (file, tensor.nbytes)}, leaf.paths)
            elif before is None:  # Frozen from the start. Any other has a buffer, until its copy is skipped.
                sifted[number] = replace(leaf, is_passing=True)
        return sifted

    def store(self, snapshot: Snapshot, step: int, *, is_finite: bool) -> Snapshot:
        """Write the files that the sifted snapshot's checkpoint is to refer to. Returns what is left for itself."""
        snapshot.wait()
        copies = list(snapshot.copies)
        files = {}
        for number in self._looks:
            record = copies[number].record
            if "held_by" in record:  # Another rank has taken it over since.
                continue
            if "once" in record:
                files[number] = record["once"][0]
            else:
                files[number] = tensor_name(copies[number].data.data)
        wanted = self._files.names() | self._choose(copies, files, step)

        trusted = {}
        for number, file in files.items():
            copy = copies[number]
            if "once" in copy.record:
                trusted[file] = self._trusted[file]
            elif file in wanted:
                if file not in trusted:
                    trusted[file] = self._provide(file, copy)
                record = {**copy.record, "once": (file, len(copy.data))}
                copies[number] = copy._replace(data=copy.data[:0], record=record)
            else:
                copies[number] = copy._replace(checksum=checksum_in(file))
        if trusted.keys() - self._trusted.keys():
            with writing(self._files.path):
                sync_folder(self._files.path)  # A launch that was killed may have left a name that is not durable.
        self._trusted = trusted if is_finite else {}  # What is not copied is not searched for NaN, either.
        return replace(snapshot, copies=copies)

    def _choose(self, copies: Sequence[Copy], files: Mapping[int, str], step: int) -> set[str]:
        """The files that are worth having. What training changes is not, or each save would make one per tensor."""
        chosen = set()
        saved = {}
        for number, file in files.items():
            name = copies[number].record["name"]
            look = self._looks[number]
            before = self._saved.get(name)
            was_steady = before is not None and before.is_steady
            # Between two saves of one step, nothing has had a chance to change.
            has_stayed = before is not None and before.file == file and (was_steady or step != self._step)
            is_steady = has_stayed or _is_newly_frozen(look, before)
            is_edited = was_steady and look.is_frozen  # And likely to stay as it is now.
            if is_steady or is_edited or self._step is None:  # A run's first save cannot tell yet what is trained.
                chosen.add(file)
            saved[name] = _Saved(look, file, is_steady)
        self._saved = saved
        self._step = step
        return chosen

    def _provide(self, file: str, copy: Copy) -> object:
        """Write the file unless it is intact, which also mends the checkpoints that need it. Returns its stamp."""
        if not (self._is_trusted(file) or self._files.is_intact(file)):
            self._files.write(file, copy.data.data)
        return self._stamp(file)

    def _is_trusted(self, file: str) -> bool:
        stamp = self._trusted.get(file)
        return stamp is not None and stamp == self._stamp(file)

    def _stamp(self, file: str) -> object:
        try:
            status = (self._files.path / file).stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _version_of(value: object) -> int | None:
    if isinstance(value, torch.Tensor) and not value.is_inference():
        return value._version
    return None


def _is_newly_frozen(look: _Look, before: _Saved | None) -> bool:
    """Only the change suggests that a tensor will stay as it is. An EMA is frozen too, and moves all the time."""
    return look.is_frozen and (before is None or not before.look.is_frozen)


def _is_worth_checking(look: _Look, before: _Saved | None) -> bool:
    if _is_newly_frozen(look, before):
        return True
    return before is not None and before.is_steady and before.look.version == look.version


def _file_of(tensor: torch.Tensor, digest: str, before: _Saved | None) -> str | None:
    """A device's digest is no file's name. It leads to one through the copy that was taken together with it."""
    if tensor.is_cpu:
        return digest
    if before is not None and before.look.digest == digest:
        return before.file
    return None


def mend_from(state: Mapping[Any, Any], checkpoint: Path) -> bool:
    """Write anew the lost files of a checkpoint whose bytes `state` has, as a script has those of its frozen model."""
    files = TensorFiles(checkpoint.resolve().parent)
    lost = {name for name in needed_by(checkpoint) if not files.is_intact(name)}
    if not lost:
        return False
    is_mended = False
    _, leaves = encode(state)
    for leaf in leaves:
        if leaf.value.nbytes >= MIN_BYTES:
            data = host_bytes(leaf.value)
            name = tensor_name(data)
            if name in lost:
                with suppress(OSError):  # A replay may be reading someone else's run.
                    files.write(name, data)
                    lost.remove(name)
                    is_mended = True
                    message = f"{files.path / name} was lost or damaged, and is back from {leaf.record['name']}"
                    logger.warning(message, extra=EVERY_RANK)
    return is_mended
