"""Finds the arrays that several ranks have alike, and shares out their bytes, so that each is stored once.

Nothing declares what is replicated, and ranks' BatchNorms, say, may differ. So every save compares the bytes anew.
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from milepost.core.checkpoint.decode import as_bits
from milepost.core.checkpoint.digest import array_digests
from milepost.core.checkpoint.encode import Leaf
from milepost.core.ranks.group import Ranks

_GRAIN_BYTES = 64 << 10  # Arrays are cut only at multiples of this, and no rank is troubled for less.
_MAX_WRITERS = 256  # A rank that resumes opens the file of each, and a process may usually open 1,024.


class Share(NamedTuple):
    """The elements of an array, in logical order, that this rank stores. `held_by` is as in the array's record."""

    start: int
    stop: int
    held_by: list[tuple[int, int]]


def share_out(
    records: Sequence[Mapping[str, Any]],
    sizes: Sequence[int],
    digests: Callable[[list[int]], list[int]],
    ranks: Ranks,
    *,
    may_cut: bool,
) -> dict[int, Share]:
    """Collective. By their numbers, the arrays that this rank need not store whole. `digests` takes such numbers.

    Where a cut falls depends on the rest of the state and on the number of ranks, so `store_once` wants none.
    """
    outlines = {number: _outline(record) for number, record in enumerate(records) if sizes[number]}
    # A digest reads the array, and on a GPU waits for it. What only one rank has, as under FSDP, is spared that.
    counts = Counter(chain.from_iterable(ranks.gather(list(outlines.values()))))
    compared = [number for number, outline in outlines.items() if counts[outline] > 1]
    own = {(outlines[number], digest): number for number, digest in zip(compared, digests(compared), strict=True)}
    numbers_by_rank = ranks.gather(own)

    groups = defaultdict(list)
    for key in own:
        groups[tuple(rank for rank, numbers in enumerate(numbers_by_rank) if key in numbers)].append(key)
    shares = {}
    for owners, keys in groups.items():
        keys.sort(key=numbers_by_rank[owners[0]].__getitem__)  # Each owner may have them in an order of its own.
        arrays = [(sizes[own[key]], math.prod(records[own[key]]["shape"])) for key in keys]
        for key, (_, count), pieces in zip(keys, arrays, _cut_evenly(arrays, owners), strict=True):
            if not may_cut:
                pieces = {max(pieces, key=lambda rank: pieces[rank][1] - pieces[rank][0]): (0, count)}
            if list(pieces) != [ranks.rank]:
                held_by = [(rank, numbers_by_rank[rank][key]) for rank in pieces]
                shares[own[key]] = Share(*pieces.get(ranks.rank, (0, 0)), held_by)
    return shares


def _outline(record: Mapping[str, Any]) -> int:
    text = json.dumps([record["name"], record["dtype"], record["shape"], record.get("shard")])
    return xxhash.xxh3_64_intdigest(text.encode())


def _cut_evenly(arrays: Sequence[tuple[int, int]], owners: Sequence[int]) -> Iterator[dict[int, tuple[int, int]]]:
    """Lay arrays of these (bytes, elements) end to end, and give each rank a stretch of about the same length.

    For each array, this yields the range of its elements that each rank gets. Only one that spans a border is cut.
    """
    total = sum(size for size, _ in arrays)
    writers = max(1, min(len(owners), _MAX_WRITERS, total // _GRAIN_BYTES))
    stretch = math.ceil(total / writers)
    position = 0
    for size, count in arrays:
        itemsize = size // count
        grain = max(1, _GRAIN_BYTES // itemsize)
        pieces = {}
        start = 0
        while start < count:
            writer = (position + start * itemsize) // stretch
            grains = math.ceil(((writer + 1) * stretch - position) / (grain * itemsize))
            stop = min(count, grains * grain)
            pieces[owners[writer * len(owners) // writers]] = (start, stop)
            start = stop
        yield pieces
        position += size


def own_share(leaves: Sequence[Leaf], ranks: Ranks, *, may_cut: bool) -> list[Leaf]:
    """Collective. The same leaves, each cut down to what this rank has to copy."""
    shares = share_out(
        [leaf.record for leaf in leaves],
        [leaf.value.nbytes for leaf in leaves],
        lambda numbers: array_digests([leaves[number].value for number in numbers]),
        ranks,
        may_cut=may_cut,
    )
    kept = list(leaves)
    for number, share in shares.items():
        leaf = leaves[number]
        kept[number] = Leaf(_piece(leaf.value, share), {**leaf.record, "held_by": share.held_by}, leaf.paths)
    return kept


def _piece(value: torch.Tensor | np.ndarray, share: Share) -> torch.Tensor | np.ndarray:
    if isinstance(value, np.ndarray):
        return value.flat[share.start : share.stop]
    if share.start == share.stop:  # Flattening may copy.
        return value.new_empty(0)
    bits = as_bits(value.resolve_conj().resolve_neg())
    return bits.reshape(-1)[share.start : share.stop].view(value.dtype)
