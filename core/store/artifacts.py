"""Storing an attempt's artifacts and resources."""

import json
import mimetypes
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from milepost.core.errors import UsageError
from milepost.core.store.files import md5_of, replacing, writing
from milepost.core.store.folder import RunFolder
from milepost.core.store.names import artifact_file_name
from milepost.core.store.plain import to_plain
from milepost.core.store.records import Artifact, Position


def store_artifact(
    folder: RunFolder,
    position: Position,
    name: str,
    content: bytes | Path,
    *,
    kind: str = "artifact",
    content_type: str | None = None,
    metadata: dict[str, Any] | None = None,
) -> Artifact:
    """Copy `content` into the run. Each step has a file of its own, so a rewind finds the version it left."""
    if (
        not isinstance(name, str)
        or not isinstance(content_type, str | None)
        or not isinstance(metadata, Mapping | None)
    ):
        raise UsageError(f"artifact {name!r:.80} needs text as its name and content type, and a dict as its metadata")
    attempt = folder.attempt_path(position.attempt)
    path = attempt / f"{kind}s" / f"{position.step:08d}-{artifact_file_name(name)}"
    artifact = Artifact(
        name,
        *position,
        file=path.relative_to(folder.path).as_posix(),
        digest=md5_of(content),
        kind=kind,
        content_type=content_type or mimetypes.guess_type(name)[0],
        metadata=to_plain(metadata, "an artifact's metadata"),
    )
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as temporary:
            if isinstance(content, bytes):
                temporary.write_bytes(content)
            else:
                shutil.copyfile(content, temporary)
        with open(attempt / "artifacts.jsonl", "a", encoding="ascii") as index:
            index.write(json.dumps(vars(artifact)) + "\n")
            index.flush()
            os.fsync(index.fileno())
    return artifact
