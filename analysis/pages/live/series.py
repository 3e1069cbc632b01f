"""Which runs share a line or a colour."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from milepost.analysis.pages.live.catalogue import Entry
from milepost.analysis.pages.live.view import View
from milepost.analysis.pages.rendering import shown
from milepost.analysis.reading.seeds import differences_among, seed_groups
from milepost.analysis.reading.summary import CONFIG_PREFIX, FIELDS
from milepost.core.store.names import natural_order
from milepost.core.store.plain_data.plain import ABSENT

SEEDS = "seeds"  # As `View.group`: runs that differ only in their seed.
_PALETTE = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf"),
    *("#393b79", "#637939", "#bd9e39", "#ad494a", "#7b4173", "#6baed6", "#fd8d3c", "#74c476", "#ce6dbd", "#00766c"),
)


class Series(NamedTuple):
    """A line in each chart: that of one run, or the mean and range of several."""

    label: str
    colour: str
    entries: tuple[Entry, ...]
    group: str = ""


def series_of(entries: Sequence[Entry], view: View, ages: Mapping[str, int]) -> list[Series]:
    """`ages` numbers all runs from the oldest, so that a run keeps its colour while others come and go."""
    if not view.group:
        oldest_first = sorted(entries, key=lambda entry: ages[entry.summary.name])
        colours = _colours([ages[entry.summary.name] for entry in oldest_first])
        return [Series(one.summary.name, colour, (one,)) for one, colour in zip(oldest_first, colours, strict=True)]
    if view.group == SEEDS:
        groups = _by_seed(entries)
    else:
        groups = _by_key(entries, view.group)
    series = []
    for (title, members), colour in zip(groups.items(), _colours(range(len(groups))), strict=True):
        if view.bands:
            series.append(Series(title, colour, tuple(members), title))
        else:
            series += [Series(one.summary.name, colour, (one,), title) for one in members]
    return series


def _colours(numbers: Sequence[int]) -> list[str]:
    """Each number's own colour, or the next one if that is taken while others are free."""
    colours: list[str] = []
    for number in numbers:
        choices = [_PALETTE[(number + offset) % len(_PALETTE)] for offset in range(len(_PALETTE))]
        colours.append(next((colour for colour in choices if colour not in colours), choices[0]))
    return colours


def _rank(value: object) -> tuple[bool, object]:
    if isinstance(value, int | float):
        return False, value
    return True, natural_order(shown(value))


def _by_key(entries: Sequence[Entry], key: str) -> dict[str, list[Entry]]:
    name = key.removeprefix(CONFIG_PREFIX)

    def value_of(entry: Entry) -> object:
        if key in FIELDS:
            return entry.summary.field_value(key)
        return entry.summary.leaves.get(name, ABSENT)

    groups = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: _rank(value_of(entry))):
        groups[f"{name}={shown(value_of(entry))}"].append(entry)
    return groups


def _by_seed(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    by_name = {entry.summary.name: entry for entry in entries}
    configs = {name: by_name[name].summary.leaves for name in sorted(by_name, key=natural_order)}
    settings = differences_among(configs).settings
    groups: dict[str, list[Entry]] = {}

    def ranks(names: list[str]) -> list[tuple[bool, object]]:
        return [_rank(configs[names[0]].get(key, ABSENT)) for key in settings]

    for names in sorted(seed_groups(configs), key=ranks):
        title = " ".join(f"{key}={shown(configs[names[0]].get(key, ABSENT))}" for key in settings)
        if not 0 < len(settings) <= 3 or title in groups:
            title = names[0]
            if len(names) > 1:
                title += ", …"
        groups[title] = [by_name[name] for name in names]
    return groups
