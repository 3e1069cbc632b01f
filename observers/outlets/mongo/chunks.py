"""Sending a journal's points at full resolution. A damaged block never replaces what the database has."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from pymongo import DeleteMany

from milepost.core.store.journal.blocks import Block, Points
from milepost.core.store.journal.journal_reader import JournalReader
from milepost.core.store.journal.mending import mend
from milepost.observers.outlets.mongo.connection import Document, Store
from milepost.observers.outlets.mongo.schema import (
    CHUNKS,
    FORMAT,
    JOURNALS,
    assemble,
    assemble_blocks,
    encode_points,
    insert_missing,
)

# After this many small chunks the open block is sent whole, so that a slow run reads as fast as a quick one.
MAX_PIECES = 64


class ChunkWriter:
    """Continues one journal from where `stored`, its document in the database, says that it has got."""

    def __init__(self, database: Store, key: Document, stored: Document | None) -> None:
        self._chunks = database[CHUNKS]
        self._journals = database[JOURNALS]
        self._key = key
        self._block = 0
        self.names: set[str] = set()
        self._announced: tuple[int, bool] | None = None
        if stored:
            self.names = set(stored["names"])
            self._announced = stored["block"], stored["damaged"]
            if not stored["damaged"]:  # Else all is looked at again, since it may have been restored.
                self._block = stored["block"]
        self._rows = 0  # Of that block, while it is open, those that have been sent.
        self._sent: Counter[str] = Counter()  # Their points, by name.
        self._in_pieces: set[str] = set()  # The names whose points there are in several chunks.
        self._pieces = 0
        self._lacks_points = bool(stored and stored["damaged"])
        self._judged_damage = -1

    def send(self, reader: JournalReader) -> None:
        goes_on = self._block == reader.open_number and self._pieces < MAX_PIECES and not reader.damage
        seen_rows = self._rows if goes_on else 0
        for block in reader.blocks(self._block, seen_rows):
            if seen_rows:
                self._send_piece(block)
            elif block.whole:
                self._send_block(block)
            elif block.groups and not self._chunks.find_one({**self._key, "block": block.number}, {"_id": True}):
                # Better than nothing; and not as sealed, so that the block can take its place once it is restored.
                self._lacks_points = True
                insert_missing(self._chunks, self._chunks_of(block, Counter()))
                self._announce(dict(block.points()), block.number, replaces=False)
        if len(reader.damage) != self._judged_damage:
            self._lacks_points = bool(reader.damage) and not self._has_all_of(reader)
            self._judged_damage = len(reader.damage)
            self._announce(reader.names, reader.open_number, replaces=False)

    def points(self, name: str) -> Points:
        """What the database has, for a journal that has lost some."""
        return assemble(self._chunks.find({**self._key, "name": name}))

    def _has_all_of(self, reader: JournalReader) -> bool:
        stored = [block for block in assemble_blocks(self._chunks.find(self._key)) if block.whole]
        mended = mend(reader, stored)
        return mended is not None and _count(stored) >= _count(mended)

    def _send_piece(self, piece: Block) -> None:
        """The new rows of the open block."""
        chunks = self._chunks_of(piece, self._sent)
        insert_missing(self._chunks, chunks)
        self._announce([chunk["name"] for chunk in chunks], piece.number, replaces=False)
        for chunk in chunks:
            self._sent[chunk["name"]] = chunk["stop"]
            if chunk["start"]:
                self._in_pieces.add(chunk["name"])
        self._rows += piece.rows
        self._pieces += bool(chunks)

    def _send_block(self, block: Block) -> None:
        """One chunk for each name, in the place of all before."""
        chunks = self._chunks_of(block, Counter())
        sizes = Counter({chunk["name"]: chunk["stop"] for chunk in chunks})
        if block.number == self._block and not block.sealed:
            chunks = [one for one in chunks if one["name"] in self._in_pieces or one["stop"] > self._sent[one["name"]]]
        insert_missing(self._chunks, chunks)
        self._announce(sizes, block.number + block.sealed, replaces=bool(chunks))
        if chunks:
            self._remove_covered(block, chunks)
        self._block = block.number + block.sealed
        if block.sealed:
            self._rows = 0
            self._sent = Counter()
        else:
            self._rows = block.rows
            self._sent = sizes
        self._in_pieces = set()
        self._pieces = 0

    def _chunks_of(self, block: Block, starts: Counter[str]) -> list[Document]:
        place = {"format": FORMAT, **self._key, "block": block.number, "sealed": block.sealed and block.whole}
        if not block.whole:
            place["whole"] = False
        chunks = []
        for name, points in block.points():
            start = starts[name]
            if len(points.steps):
                stop = start + len(points.steps)
                chunks.append({**place, "name": name, "start": start, "stop": stop, **encode_points(points)})
        return chunks

    def _announce(self, metrics: Iterable[str], open_block: int, replaces: bool) -> None:
        """Readers look at `revision` before and after, and so notice chunks that were replaced under them."""
        names = [name for name in metrics if name not in self.names]
        state = (open_block, self._lacks_points)
        if names or replaces or state != self._announced:
            change = {
                "$set": {"format": FORMAT, "damaged": self._lacks_points},
                "$max": {"block": open_block},
                # Two writers may both add a name. `$addToSet` would compare each new one with all the others.
                "$push": {"names": {"$each": names}},
                "$inc": {"revision": 1},
            }
            self._journals.update_one(self._key, change, upsert=True)
            self.names.update(names)
            self._announced = state

    def _remove_covered(self, block: Block, chunks: list[Document]) -> None:
        names_by_size = defaultdict(list)
        for chunk in chunks:
            names_by_size[chunk["stop"]].append(chunk["name"])
        removals = []
        for size, names in names_by_size.items():
            covered = {**self._key, "name": {"$in": names}, "block": block.number, "sealed": False}
            if not block.sealed:
                covered["$or"] = [{"stop": {"$lt": size}}, {"stop": size, "start": {"$gt": 0}}]
            removals.append(DeleteMany(covered))
        self._chunks.bulk_write(removals, ordered=False)


def _count(blocks: list[Block]) -> int:
    return sum(group.columns.size for block in blocks for group in block.groups)
