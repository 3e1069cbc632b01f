"""Finding and loading the checkpoint that an attempt starts from."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from milepost.core.checkpoint.decode import StoredState
from milepost.core.checkpoint.encode import KeyPath
from milepost.core.checkpoint.once import mend_from
from milepost.core.checkpoint.state import RESERVED, capture, copied_paths, objects_in, sharded_places
from milepost.core.errors import DamageError
from milepost.core.notices import logger
from milepost.core.ranks.group import Ranks
from milepost.core.store.checkpoints.checkpoint_file import read_meta
from milepost.core.store.records import Checkpoint, Position


class Origin(NamedTuple):
    position: Position
    path: Path
    meta: dict[str, Any]
    state: dict[Any, Any]  # On the CPU.
    devices: dict[KeyPath, str]  # Of the tensors that lay elsewhere.


class Start(NamedTuple):
    """The checkpoints that an attempt may start from, oldest first. One that was `chosen` has no substitute."""

    checkpoints: Sequence[Checkpoint]
    chosen: bool = False
    inherited: Collection[int] = ()  # The attempts that a fork has from its parent.


def load_start(
    run: str, start: Start, state: Mapping[Any, Any], ranks: Ranks, closing: ExitStack, *, only_these: bool = False
) -> Origin:
    """This rank's share of the newest checkpoint that is intact and has finite parameters. Others are named.

    All of it is verified now, but weights stay in the file until they are restored. `closing` ends the loaded state.
    With `only_these`, the entries that `state` lacks are not read.
    """
    places = sharded_places(state)  # This may be collective, so it comes before all that can fail on one rank alone.
    for checkpoint in reversed(start.checkpoints):
        try:
            if start.chosen or ranks.once(partial(read_meta, checkpoint.path)).get("finite"):
                load = partial(_load, checkpoint, state, places, ranks.rank, closing, only_these)
                try:
                    return ranks.each(load)
                except DamageError:
                    # All checkpoints may need the one file that is lost, so passing over this one would not help.
                    is_mended = ranks.each(partial(mend_from, capture(state), checkpoint.path))
                    if not any(ranks.gather(is_mended)):
                        raise
                return ranks.each(load)
            logger.warning(f"passing over {checkpoint.path}: its parameters are not finite")
        except DamageError as error:
            if start.chosen:
                raise
            logger.warning(f"passing over a damaged checkpoint: {error}")
    raise DamageError(
        f"run {run!r} has no good checkpoint left to continue from. "
        "Restore one from a backup, or start afresh under another name."
    )


def _load(
    checkpoint: Checkpoint,
    state: Mapping[Any, Any],
    places: Mapping[KeyPath, Tensor],
    rank: int,
    closing: ExitStack,
    only_these: bool,
) -> Origin:
    position = checkpoint.position
    path = checkpoint.path
    meta = read_meta(path)
    if meta.get("attempt") != position.attempt or meta.get("step") != position.step:
        raise DamageError(f"{path} holds step {meta.get('step')} of attempt {meta.get('attempt')}, against its name")
    stored = StoredState(path, closing, rank)
    deferred = copied_paths(state)
    if places:  # What a fork leaves out has no live tensor to be cut by, and would be read whole.
        held = {(RESERVED,), *(place for place, _ in objects_in(state))}
        for one in stored.tensor_paths():
            if not any(one[:depth] in held for depth in range(len(one) + 1)):
                deferred.add(one)
    load = partial(stored.load, places=places, deferred=deferred)
    if only_these:
        saved = {name: load((name,)) for name in (*state, RESERVED)}
    else:
        saved = load()
    closing.callback(saved.clear)
    return Origin(position, path, meta, saved, stored.devices())
