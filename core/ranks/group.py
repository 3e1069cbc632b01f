"""The processes that train one run together, and the ways in which they agree."""

import atexit
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from milepost.core.errors import MilepostError
from milepost.core.notices import EVERY_RANK, logger, set_rank
from milepost.core.ranks.agent import stop_with_agent
from milepost.core.ranks.mailbox import Mailbox
from milepost.core.ranks.meeting import meet
from milepost.core.ranks.pulse import Pulse

_Value = TypeVar("_Value")
_PATIENCE_SECONDS = 60
_NO_TIMEOUT = timedelta(days=20)  # About the most milliseconds that fit the 32 bits of a system call.


@dataclass(frozen=True)
class _Links:
    """Milepost's own connections between the ranks. The script's group lends them neither backend nor timeout."""

    group: Any
    background_group: Any
    store: Any
    pulse: Pulse


class Ranks:
    """Every method is collective: all ranks call it, in the same order. With one process, none touches torch.

    The values travel between hosts through gloo, so that agreeing never waits for a GPU. A rank waits for the others
    for as long as they live.
    """

    def __init__(self, links: _Links | None = None, *, in_background: bool = False) -> None:
        self._links: Any = links
        self._group: Any = None
        self.rank = 0
        self.size = 1
        if links is not None:
            self._group = links.background_group if in_background else links.group
            self.rank = self._group.rank()
            self.size = self._group.size()
        self.first = self.rank == 0

    @property
    def in_background(self) -> "Ranks":
        """The same ranks for the thread that writes checkpoints, whose calls must not mix with the loop's."""
        return Ranks(self._links, in_background=True)

    def gather(self, value: _Value) -> list[_Value]:
        """Each rank's value."""
        if self.size == 1:
            return [value]
        pickled = pickle.dumps(value)
        [longest] = self.highest(len(pickled))
        own = torch.frombuffer(bytearray(pickled.ljust(longest)), dtype=torch.uint8)  # pickle ignores the padding.
        parts = [torch.empty_like(own) for _ in range(self.size)]
        self._links.pulse.wait(self._group.allgather([parts], [own]), self._group)
        return [pickle.loads(part.numpy().data) for part in parts]

    def highest(self, *numbers: int) -> list[int]:
        """The maximum of each number over the ranks."""
        if self.size == 1:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        self._links.pulse.wait(self._group.allreduce([tensor], dist.ReduceOp.MAX), self._group)
        return tensor.tolist()

    def leave_together(self) -> None:
        """Wait for the others, unless one of them is gone."""
        with suppress(RuntimeError, MilepostError):
            self.highest(0)

    def each(self, action: Callable[[], _Value]) -> _Value:
        """This rank's result of `action`. If it fails on any rank, it fails on all."""
        if self.size == 1:
            return action()
        try:
            result = action()
        except Exception as error:
            with suppress(RuntimeError, MilepostError):  # The others may have failed earlier, and be gone.
                self.gather(_portable(error))
            raise
        for failure in self.gather(None):
            if failure is not None:
                raise failure
        return result

    def once(self, action: Callable[[], _Value]) -> _Value:
        """The result or the failure of `action`, which only the first rank runs."""
        if self.first:
            result: Any = self.each(action)
        else:
            result = self.each(lambda: None)
        return self.gather(result)[0]

    def mailbox(self, key: str, receive: Callable[[Any], object]) -> Mailbox:
        """One for letters to the first rank, which calls `receive` with each. Nothing about it is collective."""
        if self.size == 1:
            return Mailbox(None, key, receive)
        if self.first:
            return Mailbox(self._links.store, key, receive)
        return Mailbox(self._links.store, key, None)

    def hand_in(self, key: str, make: Callable[[], _Value], seconds: float) -> list[_Value] | None:
        """On the first rank, each rank's result of `make`, if all come within `seconds`. It never takes longer.

        This is for ranks that are failing. The values go through torch's store, where they outlive their senders,
        and which no collective that was left half done can block.
        """
        keys = [f"{key}/{rank}" for rank in range(1, self.size)]
        deadline = time.monotonic() + seconds
        values: list[list[_Value]] = []

        def send() -> None:
            with suppress(RuntimeError):  # The store may have gone with its host.
                store = self._links.store
                own = make()
                if not self.first:
                    store.set(keys[self.rank - 1], pickle.dumps(own))
                    store.check(keys)  # `set` alone does not wait for the store.
                    return
                while not store.check(keys):
                    if time.monotonic() > deadline:
                        return
                    time.sleep(0.01)
                values.append([own, *(pickle.loads(store.get(one)) for one in keys)])

        sender = threading.Thread(target=send, name="milepost-hand-in", daemon=True)  # A GPU or a host may be stuck.
        sender.start()
        sender.join(seconds + 1)
        return values[0] if values else None


ALONE = Ranks()
_joined: tuple[Any, Ranks] | None = None  # With torch's default group of that time.
_own_world: Any = None  # The default group, if Milepost has set it up.
_working_alone = False


def place() -> tuple[int, int]:
    """This process's rank and the world size, without talking to the others."""
    if _working_alone or not dist.is_available():
        return 0, 1
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def current_ranks() -> Ranks:
    """The ranks of this launch. The first call joins them, and sets up torch.distributed unless that is done."""
    global _joined
    if place()[1] == 1:
        return ALONE
    if _joined is None or _joined[0] is not dist.group.WORLD:
        if _joined is not None:
            _joined[1]._links.pulse.stop()
        hint = "waiting for the other ranks. Each must start the run; for a run of this rank's own, pass alone=True"
        with reminding(hint):
            ranks = Ranks(_join())
        _joined = dist.group.WORLD, ranks
        set_rank(ranks.rank)
    return _joined[1]


def script_has_set_up_group() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.group.WORLD is not _own_world


@contextmanager
def reminding(hint: str) -> Iterator[None]:
    """Say `hint` if the block lasts long, as it would if the other ranks were never to come."""
    reminder = threading.Timer(_PATIENCE_SECONDS, logger.info, [hint], {"extra": EVERY_RANK})
    reminder.daemon = True
    reminder.start()
    try:
        yield
    finally:
        reminder.cancel()


@contextmanager
def alone() -> Iterator[None]:
    """Within this block the process counts as the only one."""
    global _working_alone
    outer = _working_alone
    _working_alone = True
    rank = set_rank(0)
    try:
        yield
    finally:
        _working_alone = outer
        set_rank(rank)


def _join() -> _Links:
    stop_with_agent()
    store: Any
    if dist.group.WORLD is not None:
        store = dist.group.WORLD.get_group_store()
        rank, size = place()
    else:
        store, rank, size = next(dist.rendezvous("env://"))
    spare = store.clone()  # torch waits on the first connection, which then answers nothing else.

    def connect(prefix: str) -> _Links:
        if not dist.is_initialized():
            _init_process_group(dist.PrefixStore(prefix, store), rank, size)
        # Not by `new_group`, which would look for addresses where the script's earlier launches have left theirs.
        group, background_group = (
            dist.ProcessGroupGloo(dist.PrefixStore(f"{prefix}/{name}", store), rank, size, _NO_TIMEOUT)
            for name in ("loop", "background")
        )
        own_store = dist.PrefixStore(prefix, spare)
        return _Links(group, background_group, own_store, Pulse(own_store, rank, size))

    return meet(spare, rank, size, connect)


def _init_process_group(store: Any, rank: int, size: int) -> None:
    global _own_world
    # NCCL touches no GPU until a collective is given a tensor that lies on one.
    backend = "gloo"
    if torch.cuda.is_available() and dist.is_nccl_available():
        backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    _own_world = dist.group.WORLD
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return MilepostError(str(error))
