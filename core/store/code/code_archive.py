"""An attempt's source files as a zip. The attempt's record has the checksum of each."""

import io
import zipfile
from collections.abc import Mapping
from functools import lru_cache

from milepost.core.errors import DamageError
from milepost.core.store.files import md5_of
from milepost.core.store.records import AttemptRecord

MAX_SOURCE_BYTES = 2**20  # Before credentials are replaced, which can make a file longer.


def zip_code(contents: Mapping[str, bytes]) -> bytes:
    return _zip(tuple(contents.items()))


@lru_cache(maxsize=1)  # The runs that one process opens mostly have the same code.
def _zip(files: tuple[tuple[str, bytes], ...]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in files:
            archive.writestr(name, content)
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
