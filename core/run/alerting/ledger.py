"""Which alerts are news: not a repeat by a resume or by another rank, and not part of a flood."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from milepost.core.store.records import Alert

FLOOD_SECONDS = 3600
# Within that time, and for each kind apart, so that a script's flood cannot hide a failure.
MAX_ALIKE = 10
MAX_OF_A_KIND = 30
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")

_Wording = tuple[str, str]


class Ledger:
    """The alerts that a run has raised, beginning with those of `earlier` attempts."""

    def __init__(self, earlier: Iterable[Alert] = ()) -> None:
        self._texts: dict[tuple[int, _Wording], list[str]] = defaultdict(list)
        self._earlier_texts: set[str] = set()
        self._asked: Counter[tuple[int, int, _Wording]] = Counter()
        self._recent: list[tuple[float, _Wording]] = []
        for alert in earlier:
            self._earlier_texts.add(str(alert))
            if alert.step:  # Set-up belongs to step 0 in every attempt, and may have something new to say.
                self._texts[alert.step, _wording(alert)].append(str(alert))
            self.count_as_sent(alert)

    def count_as_sent(self, alert: Alert) -> None:
        self._recent.append((alert.time, _wording(alert)))

    def is_flood(self, alert: Alert) -> bool:
        self._recent = [(when, wording) for when, wording in self._recent if when > alert.time - FLOOD_SECONDS]
        of_its_kind = [wording for _, wording in self._recent if wording[0] == alert.kind]
        return len(of_its_kind) >= MAX_OF_A_KIND or of_its_kind.count(_wording(alert)) >= MAX_ALIKE

    def enter(self, alert: Alert, rank: int, *, is_set_up: bool) -> bool:
        """Returns whether it is new. `is_set_up` is for code that every attempt runs before its first step.

        Another rank or attempt may put other numbers into the same sentence: its own loss, or a time.
        So the n-th such sentence of a step repeats the n-th that was entered for that step.
        """
        if is_set_up and str(alert) in self._earlier_texts:
            return False
        wording = _wording(alert)
        texts = self._texts[alert.step, wording]
        self._asked[rank, alert.step, wording] += 1
        if str(alert) in texts or self._asked[rank, alert.step, wording] <= len(texts):
            return False
        texts.append(str(alert))
        return True


def _wording(alert: Alert) -> _Wording:
    return alert.kind, _NUMBER.sub("0", str(alert))
