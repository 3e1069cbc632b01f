"""Open files that a data set can take along into its workers."""

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Handle(Generic[T]):
    """Opens at first use in each process, since processes that share a file's position read each other's bytes.

    With `inherit`, a forked process keeps what its parent opened. That suits a memory map, which has no position.
    """

    def __init__(self, opener: Callable[[], T], *, inherit: bool = False) -> None:
        self._opener = opener
        self._inherit = inherit
        self._opened: tuple[int, T] | None = None

    def get(self) -> T:
        if self._opened is not None and self._opened[0] != os.getpid() and not self._inherit:
            self._opened = None  # Dropped first: HDF5 would hand out a file again that it still has open.
        if self._opened is None:
            self._opened = os.getpid(), self._opener()
        return self._opened[1]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None}
