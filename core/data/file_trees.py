"""The files in a folder or a zip, under the same names on every system."""

import os
import unicodedata
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

import xxhash

from milepost.core.data.arrays import reading
from milepost.core.data.handles import Handle
from milepost.core.data.images import spread

_MAX_MEMBER_BYTES = 1 << 29
_HASHED_FILES = 1024
_HASHED_BYTES = 1 << 16
_UTF8_NAME = 0x800


def plain_name(name: str) -> str:
    """Windows writes backslashes, and macOS takes accented letters apart."""
    return unicodedata.normalize("NFC", name.replace("\\", "/").removeprefix("./"))


def is_hidden(name: str) -> bool:
    return any(part.startswith(".") or part in ("__MACOSX", "@eaDir") for part in plain_name(name).split("/"))


class FileTree(ABC):
    """`names` are those of the files that are not hidden, sorted and with `/` between their parts."""

    path: Path
    names: list[str]

    @abstractmethod
    def open(self, name: str) -> IO[bytes]: ...

    @abstractmethod
    def hash_into(self, digest: xxhash.xxh3_64, names: list[str]) -> None:
        """Add what is quick to learn about the contents of these files."""

    def files(self, names: list[str]) -> Iterable[Path]:
        """What holds these on the disk."""
        return [self.path]


class FolderTree(FileTree):
    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            self._files = {plain_name(name): name for name in _walk(path, "", frozenset())}
        self.names = sorted(self._files)

    def open(self, name: str) -> IO[bytes]:
        path = self.path / self._files[name]
        size = path.stat().st_size
        if size > _MAX_MEMBER_BYTES:
            raise ValueError(f"it has {size:,} bytes, and the limit is {_MAX_MEMBER_BYTES:,}")
        return path.open("rb")

    def files(self, names: list[str]) -> Iterable[Path]:
        return (self.path / self._files[name] for name in names)

    def hash_into(self, digest: xxhash.xxh3_64, names: list[str]) -> None:
        with reading(self.path):
            for name in names:
                digest.update(b"%d," % os.path.getsize(os.path.join(self.path, self._files[name])))
            for index in spread(len(names), _HASHED_FILES):
                with self.open(names[index]) as file:
                    digest.update(file.read(_HASHED_BYTES))


class ZipTree(FileTree):
    def __init__(self, path: Path) -> None:
        self.path = path
        self._archive = Handle(partial(zipfile.ZipFile, path))
        with reading(path):
            members = {_member_name(member): member for member in self._archive.get().infolist()}
        self._members = {name: one for name, one in members.items() if not name.endswith("/") and not is_hidden(name)}
        self.names = sorted(self._members)

    def open(self, name: str) -> IO[bytes]:
        member = self._members[name]
        if member.file_size > _MAX_MEMBER_BYTES:
            raise ValueError(f"it unpacks to {member.file_size:,} bytes, and the limit is {_MAX_MEMBER_BYTES:,}")
        return self._archive.get().open(member)

    def hash_into(self, digest: xxhash.xxh3_64, names: list[str]) -> None:
        for name in names:
            digest.update(b"%d %d," % (self._members[name].file_size, self._members[name].CRC))


def _walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
    """Links are followed, except in a circle. A broken one is listed, so that it is named and not just missing."""
    real = folder.resolve()
    if real in above:
        return
    for entry in list(os.scandir(folder)):
        if is_hidden(entry.name):
            continue
        if entry.is_dir():
            yield from _walk(folder / entry.name, f"{prefix}{entry.name}/", above | {real})
        elif entry.is_file() or not os.path.exists(entry):
            yield prefix + entry.name


def _member_name(member: zipfile.ZipInfo) -> str:
    if not member.flag_bits & _UTF8_NAME:
        with suppress(UnicodeError):  # Many programs write UTF-8 without saying so.
            return plain_name(member.filename.encode("cp437").decode())
    return plain_name(member.filename)
