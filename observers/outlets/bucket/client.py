"""The requests to an S3 server, and its failures in words that hold no credential."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

from milepost.core.children import delaying_children
from milepost.core.errors import MilepostError, UnreachableError, UsageError, require_extra

_URL = re.compile(r"s3://([A-Za-z0-9][\w.-]*(?:/(?!\.\.?(?:/|$))[^/\\@?#\x00-\x1f]+)*)/*")
_PAUSES = (0.2, 0.6)
_REQUEST_SECONDS = 600
_MAX_BATCH = 8
_HINTS = {
    "NoSuchBucket": "Check its name, or create it",
    "NoCredentialsError": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
}


class BucketError(UnreachableError):
    """The server cannot be reached, or refuses."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class OvertakenError(MilepostError):
    """The run changed under an update, which must begin again."""


class Bucket:
    """A bucket and a prefix in it. Keys are relative to the prefix."""

    swaps = 0  # In this whole process, so that a reader here sees at once what has been written here.

    def __init__(self, url: str) -> None:
        match = _URL.fullmatch(url) if isinstance(url, str) else None
        if match is None:
            raise UsageError(  # The text is not repeated, since it may hold a key.
                "a bucket is given as s3://BUCKET or s3://BUCKET/PREFIX, without credentials or options. "
                "Those come from AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL, or from ~/.aws"
            )
        require_extra("s3fs", extra="s3", purpose="Object storage")
        self._base = match[1]
        self._asked_at: float | None = None
        self._batch = 1

    def __str__(self) -> str:
        return f"s3://{self._base}"

    @property
    def silence(self) -> float:
        """For how many seconds the request in flight has had no answer."""
        asked_at = self._asked_at
        return 0.0 if asked_at is None else time.monotonic() - asked_at

    def read(self, key: str) -> bytes | None:
        """None only if the server says that the bucket has no such object."""
        return self._read([key])[0]

    def read_many(self, keys: Sequence[str]) -> Iterator[bytes | None]:
        for start in range(0, len(keys), _MAX_BATCH):
            yield from self._read(keys[start : start + _MAX_BATCH])

    def tag_of(self, key: str) -> str | None:
        """A word that changes when the object does. None if there is no such object."""
        try:
            return str(self._call("head_object", key)["ETag"])
        except BucketError as error:
            if error.code not in ("404", "NoSuchKey"):
                raise
        return None

    def write_many(self, objects: Iterable[tuple[str, bytes]]) -> None:
        """As many at a time as take a few seconds, so that a slow link does not look like a dead one."""
        rest = iter(objects)
        while batch := {self._path(key): data for key, data in islice(rest, self._batch)}:
            started = time.monotonic()
            self._ask(lambda: self._files.pipe(batch, timeout=_REQUEST_SECONDS))
            if time.monotonic() - started < 4:
                self._batch = min(2 * len(batch), _MAX_BATCH)
            else:
                self._batch = max(len(batch) // 2, 1)

    def swap(self, key: str, old: bytes | None, new: bytes) -> None:
        """Replace an object, provided that it still is `old`."""
        if old is None:
            condition = {"IfNoneMatch": "*"}
        else:
            condition = {"IfMatch": self._call("head_object", key)["ETag"]}
        try:
            if self.read(key) == old:
                self._call("put_object", key, Body=new, **condition)
                Bucket.swaps += 1
                return
        except BucketError as error:
            if error.code not in ("PreconditionFailed", "ConditionalRequestConflict"):
                raise
        raise OvertakenError(f"another process is writing {self}/{key}")

    def folders(self) -> list[str]:
        """The names right under the prefix, without listing what is in them."""
        bucket, _, prefix = f"{self._base}/".partition("/")
        asked = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/", "timeout": _REQUEST_SECONDS}
        names: list[str] = []
        while True:
            page = self._ask(lambda: self._files.call_s3("list_objects_v2", **asked))
            names += [one["Prefix"].removeprefix(prefix).rstrip("/") for one in page.get("CommonPrefixes", ())]
            if not page.get("IsTruncated"):
                return sorted(names)
            asked["ContinuationToken"] = page["NextContinuationToken"]

    def keys_under(self, folder: str) -> set[str]:
        return set(self.sizes_under(folder))

    def sizes_under(self, folder: str) -> dict[str, int]:
        found = self._ask(lambda: self._files.find(self._path(folder), detail=True, timeout=_REQUEST_SECONDS))
        found.pop(self._path(folder).rstrip("/"), None)  # Where a server keeps empty folders, s3fs lists this one.
        return {path.removeprefix(f"{self._base}/"): details["size"] for path, details in found.items()}

    def remove(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._call("delete_object", key)

    def remove_unless_changed(self, key: str, old: bytes | None) -> None:
        """Few servers can make a removal depend on the content, so a change in the very same moment goes unseen."""
        if self.read(key) != old:
            raise OvertakenError(f"another process is writing {self}/{key}")
        self.remove([key])
        Bucket.swaps += 1

    def copy(self, key: str, new: str) -> None:
        """Within the server. An object that it has lost is passed over."""
        bucket, _, source = self._path(key).partition("/")
        try:
            self._call("copy_object", new, CopySource={"Bucket": bucket, "Key": source})
        except BucketError:
            if self.tag_of(key) is not None:  # Servers differ in how they say that it is missing.
                raise

    @cached_property
    @delaying_children()
    def _files(self) -> Any:
        import fsspec

        # botocore's own retries draw their pauses from `random`, and would change the run that they interrupt.
        config = {**fsspec.config.conf.get("s3", {}).get("config_kwargs", {}), "retries": {"total_max_attempts": 1}}
        files = fsspec.filesystem(
            "s3", config_kwargs=config, max_concurrency=1, use_listings_cache=False, skip_instance_cache=True
        )
        files.retries = 1
        return files

    def _path(self, key: str) -> str:
        if "?versionId=" in key:  # s3fs would cut the key off there.
            raise UsageError(f"{self} cannot hold a run with `?versionId=` in its name")
        return f"{self._base}/{key}"

    def _read(self, keys: Sequence[str]) -> list[bytes | None]:
        def fetch() -> list[bytes | None]:
            answers = self._files.cat_ranges([self._path(key) for key in keys], None, None, timeout=_REQUEST_SECONDS)
            for answer in answers:
                if isinstance(answer, Exception) and _diagnose(answer)[0] != "NoSuchKey":
                    raise answer
            return [None if isinstance(answer, Exception) else answer for answer in answers]

        return self._ask(fetch)

    def _call(self, method: str, key: str, **arguments: Any) -> Any:
        bucket, _, key = self._path(key).partition("/")
        arguments.update(Bucket=bucket, Key=key, timeout=_REQUEST_SECONDS)
        return self._ask(lambda: self._files.call_s3(method, **arguments))

    def _ask(self, request: Callable[[], Any]) -> Any:
        pauses = list(_PAUSES)
        self._asked_at = time.monotonic()
        try:
            while True:
                try:
                    return request()
                except (MilepostError, MemoryError):
                    raise
                except Exception as error:
                    code, refused = _diagnose(error)
                if refused or not pauses:
                    usual = "Check the keys" if refused else "Check the network and AWS_ENDPOINT_URL"
                    hint = _HINTS.get(code, usual)
                    raise BucketError(f"cannot use {self} ({code}). {hint}", code)
                time.sleep(pauses.pop(0))
        finally:
            self._asked_at = None


def _diagnose(error: BaseException) -> tuple[str, bool]:
    """A failure's name, and whether asking again is in vain. Its text may quote a key, so that is never used."""
    for one in (error, error.__cause__):
        response = getattr(one, "response", None)
        if isinstance(response, dict) and "Error" in response:
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            return str(response["Error"].get("Code")), status < 500 and status not in (408, 429)
    return type(error).__name__, False
