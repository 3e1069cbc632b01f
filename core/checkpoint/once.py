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
from milepost.core.notices import EVERY_RANK, logger
from milepost.core.store.checkpoints.checkpoint_file import checksum_in
from milepost.core.store.checkpoints.tensor_files import TensorFiles, needed_by, tensor_name
from milepost.core.store.files import sync_folder, writing

MIN_BYTES = 16 << 10  # A smaller array is not worth a file.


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

    def __init__(self, checkpoints: Path, *, is_new_run: bool) -> None:
        self._files = TensorFiles(checkpoints)
        self._is_first_save = is_new_run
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
            if value.nbytes < MIN_BYTES:
                continue
            has_version = isinstance(value, torch.Tensor) and not value.is_inference()
            look = _Look(getattr(value, "_version") if has_version else None, leaf.paths[0] in frozen)  # noqa: B009
            self._looks[number] = look
            if isinstance(value, torch.Tensor) and _is_worth_checking(look, self._saved.get(leaf.record["name"])):
                checked[number] = value

        sifted = list(leaves)
        for (number, tensor), digest in zip(checked.items(), wide_digests(list(checked.values())), strict=True):
            leaf = leaves[number]
            look = self._looks[number]._replace(digest=digest)
            self._looks[number] = look
            file = _file_of(tensor, digest, self._saved.get(leaf.record["name"]))
            if file is not None and self._is_trusted(file):
                sifted[number] = Leaf(tensor.new_empty(0), {**leaf.record, "once": (file, tensor.nbytes)}, leaf.paths)
            elif look.is_frozen:
                sifted[number] = replace(leaf, is_passing=True)
        return sifted

    def store(self, snapshot: Snapshot, *, is_finite: bool) -> Snapshot:
        """Write the files that the sifted snapshot's checkpoint is to refer to. Returns what is left for itself."""
        snapshot.wait()
        copies = list(snapshot.copies)
        wanted = self._files.names()
        saved: dict[str, _Saved] = {}
        files: dict[int, str] = {}
        for number, look in self._looks.items():
            copy = copies[number]
            if "held_by" in copy.record:  # Another rank has taken it over since.
                continue
            file = copy.record["once"][0] if "once" in copy.record else tensor_name(copy.data.data)
            before = self._saved.get(copy.record["name"])
            is_steady = _is_newly_frozen(look, before) or (before is not None and before.file == file)
            # What training changes stays in the checkpoint, or each save would make a file for every tensor.
            if is_steady or self._is_first_save or (look.is_frozen and before is not None and before.is_steady):
                wanted.add(file)
            saved[copy.record["name"]] = _Saved(look, file, is_steady)
            files[number] = file

        trusted = {}
        for number, file in files.items():
            copy = copies[number]
            if "once" in copy.record:
                trusted[file] = self._trusted[file]
            elif file in wanted:
                if file not in trusted:
                    trusted[file] = self._provide(file, copy)
                copies[number] = copy._replace(
                    data=copy.data[:0], record={**copy.record, "once": (file, len(copy.data))}
                )
            else:
                copies[number] = copy._replace(checksum=checksum_in(file))
        if trusted.keys() - self._trusted.keys():
            with writing(self._files.path):
                sync_folder(self._files.path)  # A launch that was killed may have left a name that is not durable.
        self._is_first_save = False
        self._saved = saved
        self._trusted = trusted if is_finite else {}  # What is not copied is not searched for NaN, either.
        return replace(snapshot, copies=copies)

    def _provide(self, file: str, copy: Copy) -> object:
        """See to it that the file is there and intact, which also mends the checkpoints that need it. Its stamp."""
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


def _is_newly_frozen(look: _Look, before: _Saved | None) -> bool:
    """Being frozen says no more than this, since an EMA is too."""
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
    is_mended = False
    for leaf in encode(state)[1] if lost else ():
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
