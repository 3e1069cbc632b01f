"""Sending a journal's points at full resolution."""

from pymongo import DeleteMany

from milepost.core.store.blocks import Block
from milepost.core.store.journal_reader import JournalReader
from milepost.observers.mongo.connection import Document, Store
from milepost.observers.mongo.schema import CHUNKS, FORMAT, JOURNALS, encode_points, insert_missing

# After this many small chunks the open block is sent whole, so that a slow run reads as fast as a quick one.
MAX_PIECES = 64


class ChunkWriter:
    """Continues one journal from where `stored`, its document in the database, says that it has got."""

    def __init__(self, database: Store, key: Document, stored: Document | None) -> None:
        self._chunks, self._journals, self._key = database[CHUNKS], database[JOURNALS], key
        # What was damaged may have been restored since.
        self._block = stored["block"] if stored and not stored["damaged"] else 0
        self._names: set[str] = set(stored["names"] if stored else ())
        self._announced = (stored["block"], stored["damaged"]) if stored else None
        self._sent: dict[str, int] = {}
        self._pieces = 0

    def send(self, reader: JournalReader) -> None:
        for block in reader.blocks(self._block):
            whole = block.sealed or block.number != self._block or not self._sent or self._pieces >= MAX_PIECES
            chunks = self._new_chunks(block, {} if whole else self._sent)
            insert_missing(self._chunks, chunks)
            replaces = whole and bool(chunks)
            self._announce(block, bool(reader.damage), replaces)
            if replaces:
                self._remove_covered(block)
            self._block = block.number + block.sealed
            self._sent = {} if block.sealed else {name: len(points.steps) for name, points in block.points()}
            self._pieces = 0 if whole else self._pieces + bool(chunks)

    def _new_chunks(self, block: Block, sent: dict[str, int]) -> list[Document]:
        place = {"format": FORMAT, **self._key, "block": block.number, "sealed": block.sealed}
        return [
            {**place, "name": name, "start": start, "stop": stop, **encode_points(points.take(slice(start, None)))}
            for name, points in block.points()
            if (start := sent.get(name, 0)) < (stop := len(points.steps))
        ]

    def _announce(self, block: Block, damaged: bool, replaces: bool) -> None:
        """Readers look at `revision` before and after, and so notice chunks that were replaced under them."""
        names = [name for name, _ in block.points() if name not in self._names]
        state = (block.number + block.sealed, damaged)
        if names or replaces or state != self._announced:
            change = {
                "$set": {"format": FORMAT, "damaged": damaged},
                "$max": {"block": state[0]},
                "$addToSet": {"names": {"$each": names}},
                "$inc": {"revision": 1},
            }
            self._journals.update_one(self._key, change, upsert=True)
            self._names.update(names)
            self._announced = state

    def _remove_covered(self, block: Block) -> None:
        removals = []
        for group in block.groups:
            covered = {**self._key, "name": {"$in": group.names}, "block": block.number, "sealed": False}
            if not block.sealed:
                size = len(group.steps)
                covered["$or"] = [{"stop": {"$lt": size}}, {"stop": size, "start": {"$gt": 0}}]
            removals.append(DeleteMany(covered))
        self._chunks.bulk_write(removals, ordered=False)
