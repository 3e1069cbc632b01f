"""Making MongoDB equal to a run folder: the one code path of the live mirror and of `milepost sync`.

Writers take no lock, so a killed one holds nobody up. Points and files are immutable and uniquely keyed. All else
follows from the folder, and each writer looks at the folder again when it is done, so the last one leaves the truth.
"""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pymongo.errors import DuplicateKeyError

from milepost.core.errors import DamageError, MilepostError
from milepost.core.store.checkpoints.holding import holding_run
from milepost.core.store.folder import LABELS_NAME, RunFolder
from milepost.core.store.record_files import decode_record
from milepost.core.store.records import RUNNING, AttemptRecord, Checkpoint, JournalId, Manifest
from milepost.core.store.root import own_run_names
from milepost.core.store.upkeep.known_mirrors import note_mirror
from milepost.core.store.upkeep.verification import altered_records, records_without_checksum, refusal, refuse_altered
from milepost.observers.outlets.mongo import display, labels, schema
from milepost.observers.outlets.mongo.address import Address
from milepost.observers.outlets.mongo.artifacts import ArtifactSender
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
_POINTS_PER_REST = 1000
_POINTS_PER_CURVE = 50  # A document costs as much as so many of its points.
_MAX_REST = 14
_LIVE_FIELDS = ["milepost.uid", "milepost.incidents", *labels.FIELDS]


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
                problem = refusal(run.damage, name) if run.damage else None
                results.append(Synced(name, run_id, problem))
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
        self._rest = 0
        self._labels_seen: object = None

    def sync(self) -> int:
        """Returns the run's id. A damaged record is an error; other damage is left out, and listed in `damage`."""
        # A run that is still training needs no fingerprint. It has later passes to come, which mend what is stale.
        if self.id is not None and self._follow_training(self.id):
            return self.id
        fingerprint = self._folder.fingerprint()
        for _ in range(_MAX_PASSES):
            self.id = self._pass(fingerprint)
            if self._folder.is_still_training():
                break
            before = fingerprint
            fingerprint = self._folder.fingerprint()
            if fingerprint == before:
                break
        assert self.id is not None
        return self.id

    def _follow_training(self, run_id: int) -> bool:
        """The usual pass of a live run. False if the run has ended, or anyone else has written since the last pass."""
        writer = self._writer
        if writer is None or not self._folder.is_still_training():
            return False
        found = self._database.runs.find_one({"_id": run_id, "milepost.writer": writer.token}, _LIVE_FIELDS)
        if found is None:
            return False
        self._writer = None
        is_training = self._folder.refresh()
        self._send(writer, found, None, fresh=False, may_rest=is_training)
        return is_training

    def _pass(self, fingerprint: str) -> int:
        folder = self._folder
        uid, found = find_document(self._database, folder)
        stored = found["milepost"] if found else {}
        if found is None:
            schema.create_indexes(self._database)
        elif stored.get("fingerprint") == fingerprint and not folder.lock.is_held():
            self._exchange_labels(found)
            return int(found["_id"])
        # What a writer remembers holds only while it finishes every pass, and nobody else writes.
        writer = self._writer
        self._writer = None
        fresh = writer is None or writer.token != stored.get("writer")
        if writer is None or fresh:
            writer = _Writer(self._database, folder, uid)
        folder.refresh()
        if fresh:
            writer.check_may_replace(stored)
        return self._send(writer, found, fingerprint, fresh=fresh, may_rest=False)

    def _send(
        self, writer: "_Writer", found: Document | None, fingerprint: str | None, *, fresh: bool, may_rest: bool
    ) -> int:
        folder = self._folder
        fields = writer.send()
        if found is None:
            run_id = self._create(writer.uid, fields)
        else:
            run_id = found["_id"]
            self._exchange_labels(found)  # Before the comment is replaced, which in format 1 stands for the notes.
        if fields["milepost.incidents"] and not (found and found["milepost"].get("incidents")):
            self._offer_column("incidents")
        if fresh:
            self._offer_column("verdict")
            note_name(self._database, writer.uid, fields["milepost.name"], fields["milepost.folder"])

        if may_rest and self._rest > 0:
            self._rest -= 1
        else:
            self._draw(writer, run_id, verify=fresh)
        fields["info"]["metrics"] = writer.listed
        journals = [message for reader in folder.readers.values() for message in reader.damage]
        self.damage = [*journals, *(folder.index_damage or writer.artifacts.lost), *writer.files.damage]
        if self.damage:  # The next sync must look again.
            fingerprint = None
        writer.update_run(run_id, {**fields, "milepost.fingerprint": fingerprint})
        if writer.metrics.remove_others(run_id) and folder.is_still_training():
            # One of them may have been new, from a writer with a later view, which has to look again.
            self._database.runs.update_one({"_id": run_id}, {"$unset": {"milepost.writer": True}})
        self._writer = writer
        return int(run_id)

    def _draw(self, writer: "_Writer", run_id: int, *, verify: bool) -> None:
        self._overview.update(self._folder.branch(), self._folder.readers, writer.chunks)
        curves = self._overview.curves()
        weight = sum(_POINTS_PER_CURVE + len(curve.steps) for curve in curves.values())
        self._rest = min(weight // _POINTS_PER_REST, _MAX_REST)
        writer.listed = writer.metrics.send(run_id, curves, verify=verify)

    def _create(self, uid: str, fields: Document) -> int:
        runs = self._database.runs
        if not runs.find_one({"milepost.uid": {"$exists": True}}, {"_id": True}):
            self._add_columns(_FIRST_COLUMNS)
        document: Document = {"milepost": {"uid": uid}, "experiment": {}, "omniboard": {}}
        log = RunFolder(self._folder.path).label_log()
        for path, value in {**fields, **labels.label_fields(log, fields)}.items():
            parent, _, key = path.rpartition(".")
            if value is None:
                continue
            if parent:
                document[parent][key] = value
            else:
                document[key] = value
        while not (found := runs.find_one({"milepost.uid": uid}, {"_id": True})):
            # As stock Sacred does, so that both can share a database; but an id that is text does not stop us.
            last = runs.find_one({"_id": {"$type": "number"}}, {"_id": True}, sort=[("_id", -1)])
            run_id = 1
            if last:
                run_id = max(int(last["_id"]), 0) + 1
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
        try:
            stored = (self._folder.path / LABELS_NAME).read_bytes()
        except FileNotFoundError:
            stored = None
        implying = [(attempt.config, attempt.meta) for attempt in self._folder.attempts()[-1:]]
        seen = labels.fields_in(document), stored, implying
        if seen == self._labels_seen:
            return
        folder = RunFolder(self._folder.path)
        ours = folder.label_log()
        both = labels.change_labels(self._database, document, lambda log: log.joined(ours))
        folder.join_labels(both)
        # Only a state that needed no change is passed over: one that was changed may come back, and need it again.
        self._labels_seen = None
        if both == ours and labels.shows(document, both):
            self._labels_seen = seen


class _Writer:
    """Sends what the database lacks, and remembers what it has."""

    def __init__(self, database: Store, folder: FolderView, uid: str) -> None:
        self.uid = uid
        self.token = secrets.token_hex(8)
        self._database = database
        self._folder = folder
        self._records = RecordWriter(database, uid)
        self.files = FileWriter(database, folder, uid)
        self.artifacts = ArtifactSender(folder, self.files, self._records)
        self.metrics = MetricWriter(database, uid)
        self.listed: list[Document] = []  # The curves that are drawn.
        self.chunks: dict[JournalId, ChunkWriter] = {}
        self._attempts: list[AttemptRecord] | None = None
        self._checkpoints: list[Checkpoint] | None = None
        self._output = display.OutputTail()
        self._summaries = display.AttemptSummaries()
        self._described: Document = {}
        self._info: Document = {}
        self._written: Document = {}

    def check_may_replace(self, stored: Document) -> None:
        """Refuse a folder that would put something older, or altered, in the place of what is `stored`."""
        folder = self._folder
        records = self._records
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
        self._send_points()
        self._described.update(self.artifacts.send())
        attempts = folder.attempts()
        if attempts is not self._attempts:
            self._send_attempts(attempts)
        if folder.all_checkpoints() is not self._checkpoints:
            self._checkpoints = folder.all_checkpoints()
            saved = [{"attempt": one.attempt, "step": one.step} for one in self._checkpoints]
            self._described["milepost.checkpoints"] = saved
        name = display.text(folder.name)
        step = folder.step()
        alive_at = time.time() if attempts[-1].status == RUNNING else folder.last_sign_of_life()
        return {
            **self._described,
            "heartbeat": display.date(alive_at),
            "captured_out": self._output.of(folder.logs),
            "info": {"run_name": name, "step": step, **self._info, "metrics": []},
            "milepost.format": schema.FORMAT,
            "milepost.name": name,
            "milepost.step": step,
            "milepost.folder": display.text(str(folder.path)),
            "milepost.pins": [position._asdict() for position in sorted(folder.pinned())],
        }

    def _send_points(self) -> None:
        readers = self._folder.readers
        new = []
        if len(self.chunks) < len(readers):
            new = [journal for journal in readers if journal not in self.chunks]
            found = self._database[schema.JOURNALS].find({"run": self.uid, "attempt": {"$in": [n for n, _ in new]}})
            stored = {JournalId(one["attempt"], one["side"]): one for one in found}
            for journal in new:
                key = schema.journal_key(self.uid, journal)
                self.chunks[journal] = ChunkWriter(self._database, key, stored.get(journal))
        for journal in dict.fromkeys([*new, *self._folder.refreshed]):
            self.chunks[journal].send(readers[journal])

    def _send_attempts(self, attempts: list[AttemptRecord]) -> None:
        # Runs share sources, and it is these records that keep them from going with another run.
        for attempt in self._records.send_attempts(attempts):
            self.files.send_sources(attempt)
        self._described["experiment.sources"] = self.files.send_sources(attempts[-1])
        self._described.update(display.describe_attempts(self._folder.manifest(), attempts))
        self._described["milepost.attempts"] = self._summaries.of(attempts)
        self._info = display.describe_info(attempts[-1])
        self._attempts = attempts

    def update_run(self, run_id: int, fields: Document) -> None:
        """Send what has changed; or all, if another writer has come between."""
        changed: Document = {}
        for key, value in fields.items():
            changed.update(_differences(key, self._written.get(key, ...), value))
        where = {"_id": run_id, "milepost.uid": self.uid}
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


def _differences(path: str, old: object, new: object) -> Document:
    """What to set at and under `path`. So a new step or checkpoint does not have thousands of others sent again."""
    if old is new or old == new:
        return {}
    if path == "info" and isinstance(old, dict) and isinstance(new, dict) and list(old) == list(new) and "" not in new:
        return {f"info.{key}": item for key, item in new.items() if item is not old[key] and item != old[key]}
    if isinstance(old, list) and isinstance(new, list) and len(old) <= len(new):
        places = [index for index, item in enumerate(old) if item != new[index]]
        places += range(len(old), len(new))
        if len(places) < len(new) / 4:
            return {f"{path}.{index}": new[index] for index in places}
    return {path: new}
