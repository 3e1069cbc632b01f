"""The table of runs: which columns tell these runs apart."""

from collections.abc import Sequence
from dataclasses import dataclass

from milepost.analysis.reading.metrics import interesting
from milepost.analysis.reading.seeds import differences_among
from milepost.analysis.reading.summary import Summary, split_statistic
from milepost.core.store.names import OWN_LOSSES

MAX_SETTINGS = 30
_FEW_SETTINGS = 12
_DEFAULT_METRICS = 3
_OPTIONAL_FIELDS = ("verdict", "result", "project", "group", "tags", "notes")


@dataclass(frozen=True)
class Table:
    rows: Sequence[Summary]
    metrics: list[str]  # Each as `METRIC:STATISTIC`.
    settings: list[str]  # Dotted config keys.
    fields: list[str]


def table_of(rows: Sequence[Summary], metrics: Sequence[str] | None, settings: Sequence[str]) -> Table:
    """Without `metrics`, it takes the most interesting few. A field that no row has gets no column."""
    if metrics is None:
        metrics = interesting(metric_names(rows))
        own = sum(name in OWN_LOSSES for name in metrics)  # They must leave room for the loss of the other runs.
        metrics = metrics[: max(_DEFAULT_METRICS, own + 1)]
    columns = dict.fromkeys(":".join(split_statistic(metric)) for metric in metrics)
    fields = [name for name in _OPTIONAL_FIELDS if any(getattr(row, name) not in (None, ()) for row in rows)]
    if any(row.incidents for row in rows):
        fields.insert(0, "incidents")
    if len({row.experiment for row in rows if not row.error}) > 1:
        fields.append("experiment")
    return Table(rows, list(columns), list(settings[:MAX_SETTINGS]), [*fields, "created"])


def metric_names(runs: Sequence[Summary]) -> list[str]:
    return sorted({name for run in runs for name in run.metrics})


def differing_settings(runs: Sequence[Summary]) -> list[str]:
    """The config keys whose values differ, then the seeds, and last the keys that some runs merely lack.

    Runs of two methods have dozens of keys that the other lacks, which would bury the values that differ.
    A lone run differs from none, and shows all of a short config.
    """
    configs = {run.name: run.leaves for run in runs if not run.error}
    if len(runs) == 1 and len(runs[0].settings) <= _FEW_SETTINGS:
        return list(runs[0].settings)
    settings, seeds = differences_among(configs)

    def is_only_lacking(key: str) -> bool:
        return len({repr(config[key]) for config in configs.values() if key in config}) == 1

    return sorted([*settings, *seeds], key=is_only_lacking)
