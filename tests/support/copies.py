"""Watching how much a script's saves copy."""

from milepost.core.checkpoint.snapshot import Snapshotter


def count_copied_bytes():
    """A list that gets a number for each snapshot, for the rest of the process."""
    copied = []
    take = Snapshotter.take

    def counting_take(*arguments):
        snapshot = take(*arguments)
        copied.append(sum(buffer.nbytes for _, buffer in snapshot.buffers))
        return snapshot

    Snapshotter.take = counting_take
    return copied
