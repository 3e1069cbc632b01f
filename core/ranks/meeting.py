"""How the ranks of one launch find each other, in a store that may have served earlier ones.

torchrun keeps its store over restarts, and with it the addresses of ranks that are dead. Its count of restarts cannot
tell them from the living: each agent counts alone, and a rank may wait here while others die and come back. So every
arrival begins a new *generation*, which all who are waiting then join. The dead join nothing.
"""

import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

import torch.distributed as dist

from milepost.core.errors import MilepostError

MEETING_SECONDS = 1800  # As long as torch waits.
_Value = TypeVar("_Value")


def meet(store: "dist.Store", rank: int, size: int, connect: Callable[[str], _Value]) -> _Value:
    """Wait for all ranks, and call `connect` with a prefix for keys that only they have ever had.

    `connect` must wait on another connection than `store`, since one that is waiting for a key answers nothing else.
    """
    deadline = time.monotonic() + MEETING_SECONDS
    lobby = dist.PrefixStore("milepost", store)
    generation = _await_full_generation(lobby, rank, size, deadline)

    # Nothing interrupts torch while it waits for the address of a rank, which may have died just now.
    connected: Future[_Value] = Future()

    def try_to_connect() -> None:
        try:
            connected.set_result(connect(f"milepost/{generation}"))
        except Exception as error:
            connected.set_exception(error)

    threading.Thread(target=try_to_connect, name="milepost-connect", daemon=True).start()
    while wait([connected], timeout=1).not_done:
        if lobby.add("generation", 0) != generation or time.monotonic() > deadline:
            raise MilepostError(f"rank {rank} has lost another rank while they were connecting. Launch it again")
    return connected.result()


def _await_full_generation(lobby: "dist.Store", rank: int, size: int, deadline: float) -> int:
    own = uuid.uuid4().hex
    lobby.set(f"seat/{rank}", own)  # First, so that a former holder of this rank sees it before it could join.
    generation = lobby.add("generation", 1)
    joined = None
    while True:
        is_new = generation != joined
        if is_new and lobby.get(f"seat/{rank}").decode() != own:
            raise MilepostError(f"another process has come as rank {rank}, so this one gives way")
        present = lobby.add(f"present/{generation}/{size}", int(is_new))
        joined = generation
        if present < size:
            if time.monotonic() > deadline:
                raise MilepostError(
                    f"only {present} of {size} ranks have come in {MEETING_SECONDS} s. See the output of the others"
                )
            time.sleep(min(0.002 * size, 0.5))  # One server answers them all.
        generation = lobby.add("generation", 0)
        if present == size and generation == joined:
            return generation
