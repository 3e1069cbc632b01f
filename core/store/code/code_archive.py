"""An attempt's source files as a zip. The attempt's record has the checksum of each."""

import io
import zipfile
from collections.abc import Iterable, Mapping
from functools import lru_cache

from milepost.core.errors import DamageError
from milepost.core.store.files import md5_of
from milepost.core.store.records import AttemptRecord

MAX_SOURCE_BYTES = 2**20  # Before credentials are replaced, which can make a file longer.
OWN = "milepost/"  # What the names of Milepost's own files start with.


def zip_code(contents: Mapping[str, bytes]) -> bytes:
    """The same files give the same bytes."""
    own = tuple(item for item in contents.items() if item[0].startswith(OWN))
    return _with_files(_own_archive(own), [item for item in contents.items() if not item[0].startswith(OWN)])


@lru_cache(maxsize=1)  # They are most of the work, and the same for all the runs that one process opens.
def _own_archive(files: tuple[tuple[str, bytes], ...]) -> bytes:
    return _with_files(b"", files)


def _with_files(archive: bytes, files: Iterable[tuple[str, bytes]]) -> bytes:
    buffer = io.BytesIO(archive)
    with zipfile.ZipFile(buffer, "a") as opened:
        for name, content in files:
            opened.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)  # Without a date.
    return buffer.getvalue()


def unzip_code(data: bytes, attempt: AttemptRecord, where: object) -> dict[str, bytes]:
    """The files that the attempt's record lists, each verified."""
    contents = {}
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for name, digest in attempt.code.get("sources", ()):
                with archive.open(name) as file:
                    contents[name] = file.read(2 * MAX_SOURCE_BYTES)
                if md5_of(contents[name]) != digest:
                    raise ValueError(f"{name} fails its checksum")
    except MemoryError:
        raise
    except Exception as error:  # zipfile lets through whatever its four decompressors raise.
        raise DamageError(f"{where} is damaged: {error!s:.200}") from None
    return contents
