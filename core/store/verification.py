"""Checking every stored byte of a run."""

from collections.abc import Iterator

from milepost.core.errors import DamageError
from milepost.core.store.checkpoint_file import read_meta, verify_checkpoint
from milepost.core.store.ema_snapshots import ema_snapshot_damage
from milepost.core.store.files import md5_of
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal_reader import JournalReader
from milepost.core.store.records import JournalId


def find_damage(folder: RunFolder) -> Iterator[str]:
    """One message per damaged file, each of which names it. The run may be live."""
    inherited = set()
    try:
        folder.manifest()
        folder.branch()
        inherited = {attempt.number for attempt in folder.attempts() if attempt.inherited_from}
    except (DamageError, OSError) as error:
        yield str(error)
    needed: dict[int, int] = {}  # The rows that each attempt's checkpoints saw synced.
    for checkpoint in folder.all_checkpoints():
        try:
            verify_checkpoint(checkpoint.path)
            meta = read_meta(checkpoint.path)
        except Exception as error:
            if not checkpoint.path.exists():
                continue  # Pruned just now.
            if not isinstance(error, DamageError | OSError):
                raise
            yield str(error)
            continue
        if (meta.get("attempt"), meta.get("step")) != checkpoint.position:
            yield f"{checkpoint.path} holds step {meta.get('step')} of attempt {meta.get('attempt')}, against its name"
        elif type(meta.get("journal_rows")) is not int:
            yield f"{checkpoint.path} is not a run's checkpoint: it does not say how many points it covers"
        elif checkpoint.attempt not in inherited:
            needed[checkpoint.attempt] = max(needed.get(checkpoint.attempt, 0), meta["journal_rows"])
    for journal in folder.journals():
        yield from _journal_damage(folder, journal, 0 if journal.side else needed.get(journal.attempt, 0))
    yield from _artifact_damage(folder)
    yield from ema_snapshot_damage(folder)


def _journal_damage(folder: RunFolder, journal: JournalId, needed: int) -> list[str]:
    reader = JournalReader(folder.journal_path(journal), warn=False)
    for _ in reader.blocks():
        pass
    if not reader.damage and reader.rows < needed:
        return [f"{reader.open_path} is damaged: the journal has {reader.rows} rows, but a checkpoint covers {needed}"]
    return reader.damage


def _artifact_damage(folder: RunFolder) -> Iterator[str]:
    try:
        for artifact in {artifact.file: artifact for artifact in folder.all_artifacts()}.values():
            path = folder.inside(artifact.file)
            if not path.is_file():
                yield f"{path} is missing"
            elif md5_of(path) != artifact.digest:
                yield f"{path} is damaged: it fails its checksum"
    except DamageError as error:
        yield str(error)
