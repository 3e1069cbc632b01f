"""Keeps a tokenizer or processor with a run, for its exports. As one artifact, it is stored whole or not at all."""

import io
import json
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from milepost.core.checkpoint.pretrained.settings import plain_settings
from milepost.core.errors import DamageError
from milepost.core.notices import logger
from milepost.core.store import lineage
from milepost.core.store.history.inheritance import leaving_out_damage, listed_artifacts, without_warnings
from milepost.core.store.plain_data.redaction import redact_text
from milepost.core.store.references import history_of

ARTIFACT_NAME = "processor.zip"


def store_processor(add_artifact: Callable[[str, bytes], None], processor: Any) -> None:
    """Store the files that `processor.save_pretrained` writes. None stores nothing."""
    if processor is None:
        return
    content = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        try:
            processor.save_pretrained(folder)
        except Exception as error:  # Training does not need these files.
            cause = redact_text(f"{error!r:.200}")
            logger.warning(f"exports will lack the {type(processor).__name__}, which could not be saved: {cause}")
            return
        for file in sorted(Path(folder).rglob("*")):
            if file.name.endswith("config.json"):  # It has whatever `from_pretrained` was given.
                file.write_text(json.dumps(plain_settings(json.loads(file.read_bytes())), indent=2))
            archive.write(file, file.relative_to(folder))
    add_artifact(ARTIFACT_NAME, content.getvalue())


def write_processor(checkpoint: Path, folder: Path) -> None:
    """Unpack the newest that was stored on the way to a checkpoint, if there is one."""
    history = history_of(checkpoint)
    if history is None:
        return
    run, position = history
    run = without_warnings(run)
    for artifact in listed_artifacts(run, lineage.branch(run.attempts(), position)):
        if (artifact.kind, artifact.name) == ("artifact", ARTIFACT_NAME):
            with leaving_out_damage():
                try:
                    archive = zipfile.ZipFile(io.BytesIO(run.read_artifact(artifact)))
                except zipfile.BadZipFile as error:
                    raise DamageError(f"{ARTIFACT_NAME} of run {run.name!r} is no zip file") from error
                archive.extractall(folder)  # It takes drives, roots and `..` out of the names, and makes no link.
