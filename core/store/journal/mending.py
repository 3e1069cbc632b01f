"""Making one whole journal out of a damaged one and a mirror's copy, which may be behind."""

from collections.abc import Iterable, Sequence

import numpy as np

from milepost.core.store.journal.blocks import Block, Group, Points, concatenate
from milepost.core.store.journal.journal_reader import JournalReader


def mend(reader: JournalReader, copies: Iterable[Block]) -> list[Block] | None:
    """The journal's blocks, under the numbers that they had. None if points would still be missing."""
    ours = {block.number: block for block in reader.blocks()}
    theirs = {block.number: block for block in copies if block.whole}
    mended = []
    for number in range(max(*ours, *theirs, 0) + 1):
        block = _mend_block(reader, ours.get(number), theirs.get(number))
        if block is None:
            return None
        mended.append(block)
    if sum(block.rows for block in mended) < reader.promised:
        return None
    return mended


def _mend_block(reader: JournalReader, own: Block | None, copy: Block | None) -> Block | None:
    if own is not None and own.sealed and own.whole:
        return own
    if own is not None and not own.sealed and not (copy is not None and copy.sealed):
        return _mend_open_block(reader, own, copy or Block(own.number, 0, (), sealed=False))
    if copy is None or not reader.names_in_block(copy.number) <= dict(copy.points()).keys():
        return None
    if copy.sealed or copy.number > reader.open_number:
        return copy
    # The mirror has the block as it was while open. That may have been all of it.
    if own is not None:
        is_complete = copy.rows >= own.rows
    else:
        is_last = copy.number + 1 == reader.open_number and not reader.open_rows
        is_complete = is_last and reader.promised > 0  # `mend` then counts the rows.
    return copy if is_complete else None


def _mend_open_block(reader: JournalReader, own: Block, copy: Block) -> Block | None:
    """The copy, and then the rows that it had not been sent yet."""
    moments = [(int(group.steps[-1]), float(group.times[-1])) for group in copy.groups]
    step, time = max(moments, default=(-1, 0.0))
    if reader.intact_from is not None and reader.intact_from > (step, time):
        return None
    columns = dict(copy.points())
    for name, points in own.points():
        later = points.take((points.steps > step) | ((points.steps == step) & (points.times > time)))
        columns[name] = concatenate([columns.get(name, concatenate([])), later])
    return block_of(own.number, {name: points for name, points in columns.items() if len(points.steps)}, sealed=False)


def block_of(number: int, columns: dict[str, Points], *, sealed: bool, whole: bool = True) -> Block:
    """A block from each metric's points. Those of one step and time were logged in one call, and make one row."""
    together: dict[tuple[bytes, ...], list[str]] = {}
    for name, points in columns.items():
        at = b"" if points.at is None else points.at.tobytes()
        together.setdefault((points.steps.tobytes(), points.times.tobytes(), at), []).append(name)
    groups = [_group(names, [columns[name] for name in names]) for names in together.values()]
    moments = {moment for group in groups for moment in zip(group.steps.tolist(), group.times.tolist(), strict=True)}
    rows = max([len(moments), *(len(group.steps) for group in groups)])
    return Block(number, rows, tuple(groups), sealed, whole)


def _group(names: Sequence[str], metrics: Sequence[Points]) -> Group:
    first = metrics[0]
    return Group(tuple(names), first.steps, first.times, first.at, np.stack([points.values for points in metrics]))
