"""Taking readings of the machine by the clock, on a thread of its own."""

import threading
from collections.abc import Callable, Mapping

from milepost.core.notices import logger

SAMPLE_SECONDS = 10.0
_FIRST_SECONDS = 0.2
_EXIT_SECONDS = 1.0

Readings = Mapping[str, float]


class Sampler:
    """Reads soon after the start, then at intervals, and once more at the end, so that a short run has points too.

    `open_gauges` gives the function that reads. `record` returns whether the run could take the readings just then.
    """

    def __init__(self, open_gauges: Callable[[], Callable[[], Readings]], record: Callable[[Readings], bool]) -> None:
        self._open_gauges = open_gauges
        self._record = record
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._sample, name="milepost-sampler", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_EXIT_SECONDS)  # A GPU's driver may be stuck.

    def _sample(self) -> None:
        try:
            read = self._open_gauges()
            pause = _FIRST_SECONDS
            is_last = False
            while not is_last:
                is_last = self._closing.wait(pause)
                if self._record(read()):
                    pause = SAMPLE_SECONDS
                else:
                    pause = min(2 * pause, SAMPLE_SECONDS)
        except Exception as error:  # Watching must not fail the training.
            logger.warning(f"system metrics are no longer logged, since reading them has failed: {error!r}")
