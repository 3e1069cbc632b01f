"""A digest that tells whether two checkpoints hold the same state."""

import hashlib
import json
from typing import Any

from milepost.core.store.checkpoints.checkpoint_file import MAPPING_TAGS, CheckpointFile, open_checkpoint
from milepost.core.store.files import StrPath


def checkpoint_digest(path: StrPath) -> str:
    """A hex digest of the state's content: not of `meta`, strides, ties or the order of a plain dict's keys."""
    with open_checkpoint(path) as file:
        trees = [_canonical(one, one.trees["state"]) for one in file.all_ranks()]
        return hashlib.sha256("".join(map(json.dumps, trees)).encode()).hexdigest()


def _canonical(file: CheckpointFile, node: Any) -> Any:
    if isinstance(node, dict):  # The only JSON objects in a tree refer to arrays.
        number = node["array"]
        record = file.arrays[number]
        # Runs have stored the digests of their teachers, so `same_as` must count as it did in format 1.
        pieces = file.pieces_of(number) if "held_by" in record else [(file, number)]
        return [record["dtype"], record["shape"], *(holder.index[its].checksum for holder, its in pieces)]
    if not isinstance(node, list):
        return node
    parts = [_canonical(file, part) for part in node]
    if parts and parts[0] in MAPPING_TAGS and parts[0] != "OrderedDict":
        parts[1].sort(key=lambda item: json.dumps(item[1]))
    return parts
