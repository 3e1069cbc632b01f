"""`self.log` among several ranks."""

from collections.abc import Callable, Mapping
from typing import Any

from milepost.core.ranks.group import Ranks
from milepost.core.run.recording.reduction import Reduction, merged
from milepost.core.run.recording.values import Scalar
from milepost.core.training.metrics.metric_log import MetricLog, Record, Span


class SharedMetricLog(MetricLog):
    """A step's values are reduced later, with those of many steps, so `latest` has this rank's own.

    An epoch's and an evaluation's are reduced at once, so that callbacks on all ranks decide alike.
    """

    _short_cuts = False  # Every value needs its weight, to be reduced with those of the other ranks.

    def __init__(self, record: Record, share: Callable[[Mapping[str, Reduction]], None], ranks: Ranks) -> None:
        super().__init__(record)
        self._share = share
        self._ranks = ranks
        self._joined: set[str] = set()  # What the span that is ending holds for all ranks already.

    def show_epoch(self) -> None:
        super().show_epoch()
        self._join(self._epoch)

    def show_evaluation(self) -> None:
        super().show_evaluation()
        assert self._evaluation is not None
        self._join(self._evaluation)

    def state_dict(self) -> dict[str, Any]:
        """With the half-finished epoch of all ranks too, which a resume at another world size takes."""
        state = super().state_dict()
        parts = self._ranks.gather({name: Reduction(*fields) for name, fields in state["epoch"].items()})
        return {
            **state,
            "epoch_of_all": {name: (one.kind, one.value, one.weight) for name, one in merged(parts).items()},
        }

    def _publish(self, span: Span) -> dict[str, Scalar]:
        if span.kind != "step":
            self._join(span)
            self._joined.clear()
        return super()._publish(span)

    def _send(self, span: Span, values: dict[str, Scalar]) -> None:
        if span.kind == "step":
            self._share(dict(span.pending))
        else:
            super()._send(span, values)

    def _join(self, span: Span) -> None:
        own = {
            name: Reduction(one.kind, float(one.value), float(one.weight))
            for name, one in span.pending.items()
            if self._ranks.first or not (name in self._joined or span.repeated)
        }
        span.pending = merged(self._ranks.gather(own))
        self._joined = set(span.pending)
