"""Making MongoDB equal to a run folder: the one code path of the live mirror and of `milepost sync`.

Writers take no lock, so a killed one holds nobody up. Points and files are immutable and uniquely keyed. All else
follows from the folder, and each writer looks at the folder again when it is done, so the last one leaves the truth.
"""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bson import ObjectId
from pymongo.errors import DuplicateKeyError

from milepost.core.errors import DamageError, MilepostError
from milepost.core.store import lineage
from milepost.core.store.artifacts import absent_from, joined
from milepost.core.store.checkpoints.holding import holding_run
from milepost.core.store.folder import RunFolder, own_run_names
from milepost.core.store.media import branch_media, newest_as_files
from milepost.core.store.record_files import decode_record
from milepost.core.store.records import RUNNING, Artifact, AttemptRecord, JournalId, Manifest
from milepost.core.store.upkeep.known_mirrors import note_mirror
from milepost.core.store.upkeep.verification import altered_records, records_without_checksum, refusal, refuse_altered
from milepost.observers.outlets.mongo import display, labels, schema
from milepost.observers.outlets.mongo.address import Address
from milepost.observers.outlets.mongo.chunks import ChunkWriter
from milepost.observers.outlets.mongo.connection import Document, Store, connect, explained
from milepost.observers.outlets.mongo.files import FileWriter
from milepost.observers.outlets.mongo.folder_view import FolderView
from milepost.observers.outlets.mongo.identity import check_may_take_over, find_document, note_name
from milepost.observers.outlets.mongo.metrics import MetricWriter
from milepost.observers.outlets.mongo.overview import Overview
from milepost.observers.outlets.mongo.records import RecordWriter

_FIRST_COLUMNS = {"run_name": "info.run_name", "step": "info.step"}
_MAX_PASSES = 3
# The server rewrites a whole `metrics` document to add one point, which costs more than all else in a pass.
# So while a run trains, a redraw is followed by passes without one: the more there is to draw, the more of them.
_POINTS_PER_REST = 2000
_MAX_REST = 14


@dataclass(frozen=True)
class Synced:
    """What became of one run. A damaged run may have both an id, for its intact part, and an error."""

    name: str
    id: int | None
    error: str | None = None


def sync_root(root: Path, address: Address, names: Sequence[str] | None = None) -> list[Synced]:
    """Mirror these runs, or all. Raises only if the database fails; a run's own trouble is in its result."""
    database = connect(address)
    results = []
    with database.client, explained(address):
        database.runs.find_one({}, {"_id": True})  # A wrong address is an error even for an empty root.
        for name in names or own_run_names(root):
            run = RunSync(root / name, database)
            try:
                with holding_run(root / name, may_lease=False):
                    run_id = run.sync()
                note_mirror(root / name, str(address))
                results.append(Synced(name, run_id, refusal(run.damage, name) if run.damage else None))
            except DamageError as error:
                results.append(Synced(name, run.id, refusal([str(error)], name)))
            except (MilepostError, OSError) as error:
                results.append(Synced(name, run.id, str(error)))
            except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
                results.append(Synced(name, run.id, f"{root / name} has a malformed record: {error!r}"))
    return results


class RunSync:
    """Mirrors one run. Keep it between calls to `sync`, and each call sends only what is new."""

    def __init__(self, path: Path, database: Store) -> None:
        self.id: int | None = None
        self.damage: list[str] = []
        self._database = database
        self._folder = FolderView(path)
        self._overview = Overview()
        self._writer: _Writer | None = None
        self._metrics: MetricWriter | None = None
        self._rest = 0

    def sync(self) -> int:
        """Returns the run's id. A damaged record is an error; other damage is left out, and listed in `damage`."""
        fingerprint = self._folder.fingerprint()
        for _ in range(_MAX_PASSES):
            self.id = self._pass(fingerprint)
            # A run that is still training has later passes to come, which mend whatever this one left stale.
            if self._folder.is_still_training() or fingerprint == (fingerprint := self._folder.fingerprint()):
                break
        assert self.id is not None
        return self.id

    def _pass(self, fingerprint: str) -> int:
        folder, runs = self._folder, self._database.runs
        uid, found = find_document(self._database, folder)
        stored = found["milepost"] if found else {}
        if found is None:
            schema.create_indexes(self._database)
        elif stored.get("fingerprint") == fingerprint and not folder.lock.is_held():
            self._exchange_labels(found)
            return int(found["_id"])
        # What a writer remembers holds only while it finishes every pass, and nobody else writes.
        writer, self._writer = self._writer, None
        fresh = writer is None or writer.token != stored.get("writer")
        if writer is None or fresh:
            writer = _Writer(self._database, folder, uid)
            self._metrics = None
        folder.refresh()
        if fresh:
            writer.check_may_replace(stored)
        fields = writer.send()
        if found is None:
            run_id = self._create(uid, fields)
        else:
            run_id = found["_id"]
            self._exchange_labels(found)  # Before the comment is replaced, which in format 1 stands for the notes.
        if fields["milepost.incidents"] and not stored.get("incidents"):
            self._offer_column("incidents")
        if fresh:
            self._offer_column("verdict")
            note_name(self._database, uid, fields["milepost.name"], fields["milepost.folder"])

        self._metrics = self._metrics or MetricWriter(self._database, uid)
        resting = not fresh and self._rest > 0 and folder.is_still_training()
        self._rest -= resting
        listed = writer.listed if resting else self._draw(self._metrics, writer, run_id, verify=fresh)
        fields["info"]["metrics"] = listed
        journals = [message for reader in folder.readers.values() for message in reader.damage]
        self.damage = [*journals, *(folder.index_damage or writer.lost), *writer.files.damage]
        complete = not (resting or self.damage)
        writer.update_run(run_id, {**fields, "milepost.fingerprint": fingerprint if complete else None})
        if listed != writer.listed and self._metrics.remove_others(run_id) and folder.is_still_training():
            # One of them may have been new, from a writer with a later view, which has to look again.
            runs.update_one({"_id": run_id}, {"$unset": {"milepost.writer": True}})
        writer.listed, self._writer = listed, writer
        return int(run_id)

    def _draw(self, metrics: MetricWriter, writer: "_Writer", run_id: int, *, verify: bool) -> list[Document]:
        self._overview.update(self._folder.branch(), self._folder.readers, writer.chunks)
        curves = self._overview.curves()
        self._rest = min(sum(len(curve.steps) for curve in curves.values()) // _POINTS_PER_REST, _MAX_REST)
        return metrics.send(run_id, curves, verify=verify)

    def _create(self, uid: str, fields: Document) -> int:
        runs = self._database.runs
        if not runs.find_one({"milepost.uid": {"$exists": True}}, {"_id": True}):
            self._add_columns(_FIRST_COLUMNS)
        document: Document = {"milepost": {"uid": uid}, "experiment": {}, "omniboard": {}}
        log = RunFolder(self._folder.path).label_log()
        for path, value in {**fields, **labels.label_fields(log, fields)}.items():
            parent, _, key = path.rpartition(".")
            if value is not None:
                (document[parent] if parent else document)[key] = value
        while not (found := runs.find_one({"milepost.uid": uid}, {"_id": True})):
            # As stock Sacred does, so that both can share a database; but an id that is text does not stop us.
            last = runs.find_one({"_id": {"$type": "number"}}, {"_id": True}, sort=[("_id", -1)])
            run_id = max(int(last["_id"]), 0) + 1 if last else 1
            try:
                runs.insert_one({"_id": run_id, **document})
            except DuplicateKeyError as error:
                if not {"_id", "milepost.uid"} >= set((error.details or {}).get("keyPattern", ())):
                    raise
        return int(found["_id"])

    def _offer_column(self, name: str) -> None:
        """Once per database, even one whose runs are older than the field. If it is deleted, it stays so."""
        offered = self._database[schema.OFFERED_COLUMNS]
        if not offered.find_one({"_id": name}):
            self._add_columns({name: f"milepost.{name}"})
            schema.insert_missing(offered, [{"_id": name}])

    def _add_columns(self, paths: dict[str, str]) -> None:
        columns = self._database["omniboard.custom.columns"]
        present = set(columns.distinct("name"))
        new = {name: path for name, path in paths.items() if name not in present}
        schema.insert_missing(
            columns, [{"_id": schema.derived_id(name), "name": name, "config_path": new[name]} for name in new]
        )

    def _exchange_labels(self, document: Document) -> None:
        """The database goes first, so that the folder never gets a note that was typed on from meanwhile."""
        folder = RunFolder(self._folder.path)
        ours = folder.label_log()
        both = labels.change_labels(self._database, document, lambda log: log.joined(ours))
        folder.join_labels(both)


class _Writer:
    """Sends what the database lacks, and remembers what it has."""

    def __init__(self, database: Store, folder: FolderView, uid: str) -> None:
        self.token = secrets.token_hex(8)
        self.files = FileWriter(database, folder, uid)
        self.listed: list[Document] | None = None
        self._database, self._folder, self._uid = database, folder, uid
        self._records = RecordWriter(database, uid)
        self.chunks: dict[JournalId, ChunkWriter] = {}
        self._attempts: list[AttemptRecord] | None = None
        self._artifacts: list[Artifact] | None = None
        self.lost: list[str] = []
        self._all_artifacts = self._records.artifacts  # With those that only the database still knows of.
        self._file_ids: dict[str, ObjectId] = {}
        self._described: Document = {}
        self._info: Document = {}
        self._written: Document = {}

    def check_may_replace(self, stored: Document) -> None:
        """Refuse a folder that would put something older, or altered, in the place of what is `stored`."""
        folder, records = self._folder, self._records
        records.check_same_history(folder.attempts())
        if not stored:
            return
        check_may_take_over(stored, folder)
        if records_without_checksum(folder):
            manifest = Manifest.from_record(decode_record(stored["manifest"], "MongoDB"), "MongoDB")
            refuse_altered(altered_records(folder, manifest, records.attempts, records.artifacts), "the database")

    def send(self) -> Document:
        """Send points, artifacts, records and sources, in that order. Returns the fields of the `runs` document."""
        folder = self._folder
        attempts, artifacts = folder.attempts(), folder.all_artifacts()
        for journal, reader in folder.readers.items():
            if journal not in self.chunks:
                key = schema.journal_key(self._uid, journal)
                self.chunks[journal] = ChunkWriter(self._database, key, self._database[schema.JOURNALS].find_one(key))
            self.chunks[journal].send(reader)
        if artifacts is not self._artifacts:
            lost = absent_from(artifacts, self._all_artifacts)
            self.lost = [f"{folder.index_path(number)} has lost artifacts" for number in {one.attempt for one in lost}]
            self._all_artifacts = joined(self._all_artifacts, artifacts)
            self._file_ids = self.files.send_artifacts(self._all_artifacts)
            self._records.send_artifacts(self._all_artifacts, self._file_ids)
        if artifacts is not self._artifacts or attempts is not self._attempts:
            shown = newest_as_files(branch_media(folder.branch(), self._all_artifacts))
            shown += lineage.branch_artifacts(folder.branch(), self._all_artifacts)
            self._described.update(display.describe_artifacts(shown, self._file_ids))
        if attempts is not self._attempts:
            # Runs share sources, and it is these records that keep them from going with another run.
            self._records.send_attempts(attempts)
            self._described["experiment.sources"] = list(map(self.files.send_sources, attempts))[-1]
            self._described.update(display.describe_attempts(folder.manifest(), attempts))
            self._info = display.describe_info(attempts[-1])
        self._attempts, self._artifacts = attempts, artifacts
        name, step = display.text(folder.name), folder.step()
        return {
            **self._described,
            "heartbeat": display.date(time.time() if attempts[-1].status == RUNNING else folder.last_sign_of_life()),
            "captured_out": display.output_tail([folder.output_path(one.attempt) for one in folder.branch()]),
            "info": {"run_name": name, "step": step, **self._info, "metrics": []},
            "milepost.format": schema.FORMAT,
            "milepost.name": name,
            "milepost.step": step,
            "milepost.folder": display.text(str(folder.path)),
            "milepost.checkpoints": [{"attempt": one.attempt, "step": one.step} for one in folder.all_checkpoints()],
            "milepost.pins": [position._asdict() for position in sorted(folder.pinned())],
        }

    def update_run(self, run_id: int, fields: Document) -> None:
        """Send the fields that changed; or all, if another writer has come between."""
        changed = {key: value for key, value in fields.items() if self._written.get(key, ...) != value}
        where = {"_id": run_id, "milepost.uid": self._uid}
        if not self._written or not self._update({**where, "milepost.writer": self.token}, changed):
            self._update(where, fields)
        self._written = fields

    def _update(self, where: Document, fields: Document) -> bool:
        # A new token each time: a server that crashes may forget its last writes, and then has an older one.
        self.token = secrets.token_hex(8)
        change: Document = {"$set": {**fields, "milepost.writer": self.token}}
        if fields.get("stop_time", ...) is None:  # Sacred's tools expect a date or no such field.
            change["$unset"] = {"stop_time": change["$set"].pop("stop_time")}
        return bool(self._database.runs.update_one(where, change).matched_count)
