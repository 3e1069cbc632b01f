"""The two Transformers, by their number of parameters."""

from typing import NamedTuple


class Size(NamedTuple):
    width: int
    batch_size: int
    batches: int  # In an epoch.


SIZES = {"3M": Size(width=256, batch_size=4, batches=100), "31M": Size(width=800, batch_size=1, batches=50)}
