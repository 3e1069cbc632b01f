"""Writing files so that a kill or a power cut leaves the old content or the new."""

import errno
import hashlib
import os
import re
import secrets
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import BinaryIO, NamedTuple

from milepost.core.errors import UsageError, WriteError

_ASIDE = ".old"
_NAME_KEPT = 48  # Characters, in a temporary name.
# What is on its way out has such a name. NFS gives one of its own to a file that is removed while it is open.
_REMAINS = re.compile(r"\..*\.[0-9a-f]{12}\.gone|\.nfs[0-9a-f]+")
# Another process has a file open, or is removing it too. Some servers say EEXIST of a folder that is not empty.
_IN_USE = (errno.EBUSY, errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT, errno.ESTALE)
# With one slash too, since `Path` drops the other. A single letter is a drive.
_URL = re.compile(r"\s*([A-Za-z][\w+.:-]+):[/\\]")

_seeking = threading.Lock()

StrPath = str | os.PathLike[str]


def url_scheme(path: StrPath) -> str | None:
    match = _URL.match(os.fspath(path))
    return None if match is None else match[1].lower()


def refuse_url(path: StrPath, what: str, advice: str = "") -> None:
    """For a path that a user gave as `what`. Taken for one, s3://lab/x would lie in a folder named `s3:`."""
    scheme = url_scheme(path)
    if scheme is not None:  # The rest is not repeated, since it may hold a key.
        raise UsageError(f"{what} must be a path on this machine, not a URL ({scheme}://…){advice}")


def local_path(path: StrPath, what: str, advice: str = "") -> Path:
    refuse_url(path, what, advice)
    return Path(path).expanduser()


def sync_folder(folder: Path) -> None:
    """Make the creation, renaming or removal of a folder's entries durable."""
    if os.name != "posix":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path to fill. It durably takes the place of `path` if the block succeeds."""
    path = Path(path)
    temporary = _temporary(path)
    try:
        with writing(path):
            yield temporary
            with open(temporary, "rb+") as file:
                os.fsync(file.fileno())
            os.replace(temporary, path)
            sync_folder(path.parent)
    finally:
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def filling_folder(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder to fill. If the block succeeds, `folder`, which is new or empty, gets its content."""
    temporary = _temporary(next(one for one in (folder, *folder.parents) if one.exists()) / folder.name)
    try:
        with writing(folder):
            temporary.mkdir()
            yield temporary
            for path in (*temporary.rglob("*"), temporary):
                if path.is_dir():
                    sync_folder(path)
                else:
                    path.chmod(temporary.stat().st_mode & 0o666)  # safetensors makes files that only their owner reads.
                    with open(path, "rb+") as file:
                        os.fsync(file.fileno())
            if temporary.parent == folder:  # It must stay: it may be a mount point, or where a shell is.
                for path in list(temporary.iterdir()):
                    os.rename(path, folder / path.name)
            else:
                folder.parent.mkdir(parents=True, exist_ok=True)
                os.rename(temporary, folder)
            sync_folder(temporary.parent)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def write_file(path: Path, data: bytes | memoryview) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def write_output(path: Path, data: bytes) -> None:
    """As `write_file`, for a path that a user chose, whose folder may not exist yet."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, data)


def read_at(descriptor: int, into: memoryview, position: int) -> int:
    """Returns how many bytes it has read."""
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [into], position)
    with _seeking, open(descriptor, "rb", buffering=0, closefd=False) as file:  # Threads share the file's position.
        file.seek(position)
        return file.readinto(into)


def md5_of(content: bytes | BinaryIO) -> str:
    """The digest that Sacred's tools show for sources, artifacts and resources."""
    digest = hashlib.md5(usedforsecurity=False)
    if isinstance(content, bytes):
        digest.update(content)
    else:
        hashlib.file_digest(content, lambda: digest)  # type: ignore[call-overload]
    return digest.hexdigest()


def names_in(folder: StrPath) -> list[str]:
    """In no order, and with the hidden ones. A folder that is not there has none."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def visible_names(folder: StrPath) -> list[str]:
    """Sorted, and without the hidden ones."""
    return sorted(name for name in names_in(folder) if not name.startswith("."))


def size_of(path: Path) -> int:
    """The bytes of a file, or of a folder of files."""
    size = 0
    files = path.glob("*") if path.is_dir() else [path]
    for file in files:
        with suppress(FileNotFoundError):
            size += file.stat().st_size
    return size


def copy_file(source: Path, target: Path) -> None:
    with replacing(target) as temporary:
        shutil.copyfile(source, temporary)


def copy_path(source: Path, target: Path) -> None:
    """Copy a file or a folder of files. It appears whole or not at all."""
    if not source.is_dir():
        return copy_file(source, target)
    temporary = _temporary(target)
    with writing(target):
        temporary.mkdir()
        for file in source.iterdir():
            copy_file(file, temporary / file.name)
        os.rename(temporary, target)
        sync_folder(target.parent)


def replace_folder(source: Path, target: Path) -> None:
    """Durably rename a folder. No portable call replaces one, so an old one steps aside until the new is there."""
    aside = target.with_name(f".{target.name}{_ASIDE}")
    try:
        with suppress(FileNotFoundError):
            os.rename(target, aside)
        os.rename(source, target)
        sync_folder(target.parent)
    finally:
        _settle(aside)


def remove_leftovers(folder: Path) -> None:
    """Clear up after a writer that was killed. What it was about to replace gets its name back."""
    for aside in list(folder.glob(f".*{_ASIDE}")):
        _settle(aside)
    for leftover in list(folder.glob(".*.tmp")):
        remove_path(leftover)
    sweep(folder)


def _settle(aside: Path) -> None:
    target = aside.with_name(aside.name[1:].removesuffix(_ASIDE))
    if target.exists():
        remove_path(aside)
    elif aside.exists():
        os.rename(aside, target)


def remove_path(path: Path) -> None:
    """Remove a file or a folder, if it is there. A folder first loses its name, so no reader sees half of it.

    On NFS, a folder cannot go while a file in it is open. Its remains are then left to `sweep`, as after a kill.
    """
    with _unless_in_use():
        if path.is_symlink() or not path.is_dir():
            path.unlink()
            return
        if not is_remains(path.name):
            path = path.rename(_temporary(path, ".gone"))
        for entry in list(path.iterdir()):
            remove_path(entry)
        path.rmdir()


def is_remains(name: str) -> bool:
    return _REMAINS.fullmatch(name) is not None


def remains_in(folder: Path) -> list[Path]:
    """What removals have had to leave. NFS's own files are not among them, since it removes those itself."""
    try:
        return sorted(folder / name for name in names_in(folder) if name.endswith(".gone") and is_remains(name))
    except PermissionError:
        return []


def remains_of(path: Path) -> list[Path]:
    """Those of a folder, whose name may be a glob."""
    found = []
    for remains in remains_in(path.parent):
        name = remains.name[1:].rsplit(".", 2)[0]
        if name == path.name[:_NAME_KEPT] or fnmatchcase(name, path.name):
            found.append(remains)
    return found


def sweep(folder: Path) -> None:
    """Try to finish the removals in a folder. That needs no lock, and never fails."""
    with suppress(OSError):
        for path in remains_in(folder):
            with suppress(OSError):
                remove_path(path)


@contextmanager
def _unless_in_use() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _IN_USE:
            raise


def _temporary(path: Path, suffix: str = ".tmp") -> Path:
    return path.with_name(f".{path.name[:_NAME_KEPT]}.{secrets.token_hex(6)}{suffix}")


@contextmanager
def writing(what: object) -> Iterator[None]:
    """Report an OSError as a failure to write `what`, with its cause."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        raise WriteError(error.errno, error.strerror or str(error), str(what)) from error


class Stamp(NamedTuple):
    """It changes when its file does."""

    modified: int  # In nanoseconds since the epoch.
    size: int
    inode: int


def stamp_of(path: StrPath) -> Stamp | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Stamp(status.st_mtime_ns, status.st_size, status.st_ino)
