"""What a view shows of the catalogue: the rows of the table, the lines of the charts, the media, lineage and sweep."""

import re
import shlex
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

import msgspec

from milepost.analysis.pages import advice
from milepost.analysis.pages.gallery import media_order
from milepost.analysis.pages.history import History, family
from milepost.analysis.pages.live.catalogue import Catalogue
from milepost.analysis.pages.live.series import SEEDS, series_of
from milepost.analysis.pages.live.sweep_tree import SweepTree
from milepost.analysis.pages.live.view import View
from milepost.analysis.pages.table import Table, differing_settings, metric_names, table_of
from milepost.analysis.reading.axes import LOGGED, axis_choices
from milepost.analysis.reading.media import MediaItem
from milepost.analysis.reading.metrics import by_interest
from milepost.analysis.reading.selection import Selection, parse_conditions
from milepost.analysis.reading.summary import CONFIG_PREFIX, DAMAGE, Summary, damage_reason
from milepost.analysis.reading.tables import in_order
from milepost.core.errors import UsageError
from milepost.core.store.records import Checkpoint
from milepost.core.store.sweeps import Sweep

PAGE_ROWS = 50
MAX_DRAWN = 100
MAX_CHARTS = 300
MAX_TRIALS = 300
MAX_MEDIA = 120  # Images, histograms and texts on one screen.
_SAMPLED_RUNS = 100


class Card(NamedTuple):
    run: str
    item: MediaItem | None  # None if the run has none up to the chosen step.
    unshown: int  # Of the run's items at that step.


class Screen:
    """Each part is worked out when it is first asked for, so a tab costs only what it shows."""

    def __init__(self, catalogue: Catalogue, view: View) -> None:
        self.view = view
        self.catalogue = catalogue
        self.problem = ""  # Why the filter does not apply. The rest of the screen stays usable.
        everything = [entry.summary for entry in catalogue.entries.values()]
        self.sweep_name = view.sweep
        if view.tab == "sweeps":  # It has no table of runs, whose choices would act unseen.
            self.sweep_name = view.sweep or next(iter(self.sweep_names), "")
            view = msgspec.structs.replace(view, select="all", flip=self.off_scale, group="")
        self.runs = everything
        if self.sweep_name or view.tab == "sweeps":
            self.runs = self._trials()
        if view.tab != "sweeps":
            self._filter_and_sort()
        self.pages = max(1, -(-len(self.runs) // PAGE_ROWS))
        self.page = min(view.page, self.pages)
        self.rows = self.runs[(self.page - 1) * PAGE_ROWS : self.page * PAGE_ROWS]
        self.selected = [run for run in self.runs if view.selects(run.name) and not run.error]
        self.drawn = [catalogue.entries[run.name] for run in self.selected[:MAX_DRAWN]]
        if view.tab == "lineage" and not view.run and len(self.drawn) == 1:
            self.view = msgspec.structs.replace(view, run=self.selected[0].name)
        self.opened = catalogue.entries.get(self.view.run)
        ages = {run.name: age for age, run in enumerate(in_order(everything, []))}
        self.series = series_of(self.drawn, view, ages)
        self.colours = {entry.summary.name: series.colour for series in self.series for entry in series.entries}

    @property
    def shown_names(self) -> list[str]:
        return [*(run.name for run in self.rows), *self.colours, self.view.run]

    def _filter_and_sort(self) -> None:
        self.runs = in_order(self.runs, ["-created"])
        try:
            self.runs = _filtered(self.runs, self.view.filter)
        except UsageError as error:
            self.problem = str(error)
        with suppress(UsageError):  # None of the runs that are left has this column.
            self.runs = in_order(self.runs, [self.view.sort])

    # The sweep.

    @cached_property
    def sweep_names(self) -> dict[str, str]:
        """Each value of `View.sweep`, the newest first."""
        created = dict.fromkeys(self.catalogue.sweeps, 0.0)
        created.update({name: one.created for name, one in self.catalogue.sweeps.items() if isinstance(one, Sweep)})
        return {name: name for name in sorted(created, key=created.__getitem__, reverse=True)}

    @cached_property
    def tree(self) -> SweepTree | None:
        sweep = self.catalogue.sweeps.get(self.sweep_name)
        if not isinstance(sweep, Sweep):
            return None
        return SweepTree(sweep, self.catalogue.entries)

    @cached_property
    def off_scale(self) -> tuple[str, ...]:
        """The trials that the sweep's curves leave out."""
        if self.tree is None or self.view.log is not None:
            return ()
        return tuple(self.tree.off_scale())

    @property
    def sweep_problem(self) -> str:
        """Why there is no tree."""
        if self.sweep_name in self.catalogue.sweeps:
            return f"Cannot read the sweep {self.sweep_name}: {self.catalogue.sweeps[self.sweep_name]}"
        named = f" {self.sweep_name}" if self.sweep_name else ""
        return f"There is no sweep{named} here. `milepost sweep` keeps its record in the folder of its runs."

    @property
    def rungs(self) -> dict[int | str, str]:
        """Each value of `View.rung`, with what it is called."""
        steps = self.tree.rungs if self.tree else []
        return {"": "each trial's last", **{rung: f"at step {step:,}" for rung, step in enumerate(steps, 1)}}

    @cached_property
    def scores_version(self) -> str:
        branches = self.tree.branches if self.tree else []
        return f"{hash(repr((branches, self.colours, self.view.rung, self.view.scale))):x}"

    def _trials(self) -> list[Summary]:
        """The best first."""
        if self.tree is None:
            return []
        entries = (self.catalogue.entries.get(branch.trial.name) for branch in self.tree.branches)
        return [entry.summary for entry in entries if entry is not None]

    # The table.

    @cached_property
    def settings(self) -> list[str]:
        """The config keys that differ. Among thousands of runs, those of this page and a sample of the rest."""
        sample = self.runs[:: max(1, len(self.runs) // _SAMPLED_RUNS)]
        return differing_settings(list(dict.fromkeys([*self.rows, *sample])))

    @cached_property
    def table(self) -> Table:
        return table_of(self.rows, self.view.column, self.settings)

    @cached_property
    def table_metrics(self) -> list[str]:
        return metric_names(self.rows)

    @property
    def groupings(self) -> dict[str, str]:
        """Each value of `View.group`, with what it is called."""
        fields = [name for name in ("project", "group", "experiment") if name in self.table.fields]
        keys = {CONFIG_PREFIX + key: key for key in self.settings}
        return {"": "nothing", SEEDS: "all but the seed", **keys, **{name: name for name in [*fields, "status"]}}

    # The charts.

    @property
    def axes(self) -> dict[str, str]:
        """Each value of `View.x`, with what it is called."""
        default = "auto" if self._asked_axes else "step"
        return {"": default} | {axis: axis for axis in axis_choices(self.metrics) if axis != default}

    @cached_property
    def metrics(self) -> list[str]:
        return metric_names([entry.summary for entry in self.drawn])

    @cached_property
    def charted(self) -> list[str]:
        return by_interest(name for name in self.metrics if _matches(name, self.view.metric))

    @cached_property
    def sections(self) -> dict[str, list[str]]:
        """The metrics by their prefix, in the order of the most interesting of each."""
        sections = defaultdict(list)
        for name in self.charted[:MAX_CHARTS]:
            prefix, slash, _ = name.partition("/")
            if not slash:
                prefix = ""
            sections[prefix].append(name)
        return sections

    @property
    def legend(self) -> dict[str, tuple[str, int]]:
        """Each group's colour, and its number of runs."""
        sizes = Counter(series.group for series in self.series for _ in series.entries)
        return {series.group: (series.colour, sizes[series.group]) for series in self.series}

    def axis_of(self, metric: str) -> str:
        if self.view.x:
            return self.view.x
        asked = self._asked_axes
        globs = [one for one in asked if one.endswith("*") and metric.startswith(one[:-1])]
        curve = asked.get(metric) or asked.get(max(globs, key=len, default=""))
        if curve is None or curve == metric or metric in self._logged_without[curve]:
            return "step"
        return LOGGED + curve

    @cached_property
    def _logged_without(self) -> dict[str, set[str]]:
        """For each axis that is asked for, the metrics of the runs that lack it, and that it would leave out."""
        logged = [entry.summary.metrics for entry in self.drawn]
        curves = set(self._asked_axes.values())
        return {curve: {name for names in logged if curve not in names for name in names} for curve in curves}

    @cached_property
    def _asked_axes(self) -> dict[str, str]:
        """As from `define_metric`."""
        asked: dict[str, str] = {}
        for entry in self.drawn:
            if entry.summary.newest is None:
                continue
            axes = entry.summary.newest.meta.get("axes")
            if isinstance(axes, dict):
                asked = {pattern: curve for pattern, curve in axes.items() if curve in self.metrics} | asked
        return asked

    @cached_property
    def chart_version(self) -> str:
        """It changes whenever a chart might."""
        view = self.view
        zoom = repr((view.zoomed, view.start, view.stop))
        lines = tuple((one.label, one.colour, *(entry.revision for entry in one.entries)) for one in self.series)
        return f"{hash((lines, view.x, view.smooth, view.scale, view.tails, zoom)):x}"

    # The media.

    @cached_property
    def media_names(self) -> list[str]:
        found = {name: items for entry in self.drawn for name, items in entry.media.items()}
        names = (name for name in found if _matches(name, self.view.metric))
        return sorted(names, key=lambda name: media_order(name, found[name]))

    @cached_property
    def cards(self) -> dict[str, list[Card]]:
        """For each name, what each run logged last up to the chosen step."""
        cards: dict[str, list[Card]] = {}
        for name in self.media_names:
            having = [entry for entry in self.drawn if name in entry.media]
            more = []
            for entry in having:
                items = _items_at(entry.media[name], self.view.step)
                shown = items[: max(1, MAX_MEDIA // len(having))]
                more += [Card(entry.summary.name, item, len(items) - len(shown)) for item in shown]
                if not shown:
                    more.append(Card(entry.summary.name, None, 0))
            if cards and sum(map(len, cards.values())) + len(more) > MAX_MEDIA:
                break
            cards[name] = more
        return cards

    @cached_property
    def media_steps(self) -> list[int]:
        return sorted({item.step for entry in self.drawn for name in self.cards for item in entry.media.get(name, ())})

    # The lineage.

    @cached_property
    def family(self) -> list[tuple[int, History]]:
        entries = dict.fromkeys(filter(None, [*self.drawn, self.opened]))
        oldest_first = sorted(entries, key=lambda entry: entry.summary.created or 0)
        return family([entry.history for entry in oldest_first if entry.history])

    @property
    def checkpoints(self) -> dict[str, str]:
        """Each value of `View.checkpoint` for the opened run, with what it is called."""
        assert self.opened is not None and self.opened.history is not None
        history = self.opened.history
        kept = {_key(one): f"step {one.step:,}" for one in reversed(history.checkpoints)}
        abandoned = {_key(one): f"step {one.step:,}, abandoned by attempt {one.attempt}" for one in history.abandoned}
        return {"": "choose one…"} | kept | abandoned

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        if self.opened is None or self.opened.history is None:
            return None
        history = self.opened.history
        for one in [*history.checkpoints, *history.abandoned]:
            if _key(one) == self.view.checkpoint:
                return one
        return None

    @cached_property
    def commands(self) -> dict[str, advice.Advice]:
        """For the opened run, and for its chosen checkpoint."""
        assert self.opened is not None
        run = self.opened.summary.run
        commands = {}
        try:
            if self.checkpoint is not None:
                commands["Fork"] = advice.fork_advice(run, self.checkpoint, self.catalogue.entries)
                commands["Replay"] = advice.replay_from_advice(run, self.checkpoint)
                commands["Export"] = advice.export_advice(run, self.checkpoint)
            resume = advice.resume_advice(run)
            if resume is not None:
                commands["Resume"] = resume
        except DAMAGE as error:
            commands["Damage"] = advice.Advice(note=damage_reason(error))
        return commands


def _filtered(runs: list[Summary], text: str) -> list[Summary]:
    """Conditions are as for `ls --where`. Any other word must be found in the name, or be a tag."""
    try:
        words = shlex.split(re.sub(r"\s*(!=|[<>=]=?)\s*", r"\1", text))
    except ValueError:
        raise UsageError("the filter lacks a closing quote") from None
    conditions = [word for word in words if re.search("[<>=]", word)]
    selection = Selection(conditions=parse_conditions(conditions))
    selection.check_keys(runs)
    for word in set(words) - set(conditions):
        runs = [run for run in runs if word in run.tags or _matches(run.name, word)]
    if not conditions:
        return runs
    return list(filter(selection.takes, runs))


def _matches(name: str, typed: str) -> bool:
    """A glob must match all of the name, and other text any part of it. Case does not matter."""
    typed = typed.strip().lower()
    return typed in name.lower() or fnmatchcase(name.lower(), typed)


def _key(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.step}-{checkpoint.attempt}"


def _items_at(items: list[MediaItem], step: int | None) -> list[MediaItem]:
    """Those of the last step that has any, up to this one."""
    end = len(items)
    if step is not None:
        end = bisect_right(items, step, key=lambda item: item.step)
    if not end:
        return []
    return items[bisect_left(items, items[end - 1].step, key=lambda item: item.step) : end]
