"""The processes that train one run together, and the ways in which they agree."""

import atexit
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from milepost.core.errors import MilepostError
from milepost.core.notices import EVERY_RANK, logger, set_rank

_Value = TypeVar("_Value")
_PATIENCE_SECONDS = 60


class Ranks:
    """Every method is collective: all ranks call it, in the same order. With one process, none touches torch.

    The values travel between hosts through gloo, so that agreeing never waits for a GPU.
    """

    def __init__(self, group: Any = None, background_group: Any = None) -> None:
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        self.first = self.rank == 0
        self._group = group
        self._background_group = background_group

    @property
    def in_background(self) -> "Ranks":
        """The same ranks for the thread that writes checkpoints, whose calls must not mix with the loop's."""
        return Ranks(self._background_group)

    def gather(self, value: _Value) -> list[_Value]:
        """Each rank's value."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def highest(self, *numbers: int) -> list[int]:
        """The maximum of each number over the ranks."""
        if self.size == 1:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return tensor.tolist()

    def each(self, action: Callable[[], _Value]) -> _Value:
        """This rank's result of `action`. If it fails on any rank, it fails on all."""
        if self.size == 1:
            return action()
        try:
            result = action()
        except Exception as error:
            with suppress(RuntimeError):  # The others may have met the same failure earlier, and be gone.
                self.gather(_portable(error))
            raise
        for failure in self.gather(None):
            if failure is not None:
                raise failure
        return result

    def once(self, action: Callable[[], _Value]) -> _Value:
        """The result or the failure of `action`, which only the first rank runs."""
        result: Any = self.each(action if self.first else lambda: None)
        return self.gather(result)[0]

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
                store = self._group.get_group_store()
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
_joined: tuple[Any, Ranks] | None = None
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
        hint = "waiting for the other ranks. Each must start the run; for a run of this rank's own, pass alone=True"
        with reminding(hint):
            if not dist.is_initialized():
                _init_process_group()
            ranks = Ranks(dist.new_group(backend="gloo"), dist.new_group(backend="gloo"))
        _joined = dist.group.WORLD, ranks
        set_rank(ranks.rank)
    return _joined[1]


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


def _init_process_group() -> None:
    cuda = torch.cuda.is_available()
    if cuda:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun keeps its store over restarts, and with it the addresses of ranks that are dead.
    store = dist.PrefixStore(f"milepost-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    dist.init_process_group("cpu:gloo,cuda:nccl" if cuda else "gloo", store=store, rank=rank, world_size=size)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return MilepostError(str(error))
