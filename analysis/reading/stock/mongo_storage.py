"""Reading a run that Sacred's `MongoObserver` wrote."""

from collections.abc import Mapping
from typing import Any

from bson import ObjectId
from gridfs import GridFSBucket
from gridfs.errors import CorruptGridFile, NoFile

from milepost.analysis.reading.mongo_connection import MongoConnection
from milepost.analysis.reading.stock.references import targets_in_order
from milepost.analysis.reading.stock.stock_run import StockRun, well_formed, whole_steps
from milepost.analysis.reading.stock.values import Decoder
from milepost.core.errors import DamageError, NotFoundError
from milepost.core.store.labels import LabelLog
from milepost.core.store.records import Artifact, AttemptRecord, JournalId
from milepost.observers.outlets.mongo.connection import Document, explained
from milepost.observers.outlets.mongo.labels import with_typed


class StockMongoRun(StockRun):
    """Named `experiment#id`, since Sacred's runs have no names of their own."""

    def __init__(self, connection: MongoConnection, document: Document) -> None:
        super().__init__(f"run {document['_id']} in {connection.address}")
        self.id = document["_id"]
        self._connection = connection
        self._database = connection.database
        self._own = {"run_id": {"$eq": self.id}}
        experiment = document.get("experiment")
        if not isinstance(experiment, dict):
            experiment = {}
        self._name = f"{experiment.get('name', 'run')}#{self.id}"

    @property
    def name(self) -> str:
        return self._name

    def label_log(self, newest: AttemptRecord | None = None) -> LabelLog:
        """As Omniboard shows them: what was typed there, and else the config's tags and the comment."""
        with explained(self._connection.address):
            typed = self._database.runs.find_one({"_id": {"$eq": self.id}}, ["omniboard"])
        return with_typed(super().label_log(newest), typed or {})

    def all_artifacts(self) -> list[Artifact]:
        with well_formed(self.where):
            listed = self._entry().get("artifacts", ())
            return [Artifact(str(one["name"]), 1, 0, one["file_id"].binary.hex(), "") for one in listed]

    def read_artifact(self, artifact: Artifact) -> bytes:
        with explained(self._connection.address):
            try:
                with GridFSBucket(self._database).open_download_stream(ObjectId(artifact.file)) as file:
                    return file.read()
            except (NoFile, CorruptGridFile):
                raise DamageError(f"artifact {artifact.name!r} of {self.where} is missing or cut short") from None

    def names_in(self, journal: JournalId) -> list[str]:
        with explained(self._connection.address):
            return [name for name in self._database.metrics.distinct("name", self._own) if isinstance(name, str)]

    def step(self) -> int:
        numbers = {"$filter": {"input": "$steps", "cond": {"$isNumber": "$$this"}}}  # Any text would be the greatest.
        stages: list[Document] = [{"$match": self._own}, {"$project": {"last": {"$max": numbers}}}]
        with explained(self._connection.address), well_formed(self.where):
            lasts = [one["last"] or 0 for one in self._database.metrics.aggregate(stages)]
            return max(whole_steps(lasts), default=0)

    def _entry(self) -> dict[str, Any]:
        with explained(self._connection.address):
            found = self._database.runs.find_one({"_id": {"$eq": self.id}}, {"captured_out": False})
        if found is None:
            raise NotFoundError(f"{self.where} has been deleted")
        # Sacred encodes these one by one, so each counts its references from 0.
        for key in ("config", "info", "result", "host", "meta"):
            found[key] = Decoder(targets_in_order(found.get(key))).plain(found.get(key))
        return found

    def _metric(self, name: str) -> Mapping[str, Any] | None:
        with explained(self._connection.address):
            return self._database.metrics.find_one({**self._own, "name": {"$eq": name}})
