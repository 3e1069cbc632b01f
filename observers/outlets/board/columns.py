"""The metrics that Omniboard starts with: as columns of its table, and as the curves of a run that is opened."""

from collections.abc import Callable, Sequence

from milepost.core.store.names import OWN_LOSSES, spaced
from milepost.observers.outlets.mongo import schema
from milepost.observers.outlets.mongo.connection import Store
from milepost.observers.outlets.mongo.overview import NON_FINITE

Ranking = Callable[[Sequence[str]], list[str]]  # The metrics that are worth a look, the best first.

_ORDER_SETTING = "milepost.metrics"  # page.js reads it.
_LEADING = 3
_MAX_OFFERED = 8  # The leading metrics change as runs arrive, and each column slows the table.
# Name: the metric, and which of its values. Omniboard uses the name as a field's, so it has no dot.
_COLUMNS = {
    "loss": ("loss/total_loss", "last"),
    "fd_best": ("eval/fd", "min"),
    "fd_last": ("eval/fd", "last"),
    "class_accuracy": ("eval/class_accuracy", "last"),
}
_HAS_ONE_LOSS = {"info.metrics.name": {"$eq": "loss/total_loss", "$nin": list(OWN_LOSSES)}}


def seed_metrics(database: Store, ranking: Ranking) -> None:
    logged = [name for name in database.runs.distinct("info.metrics.name") if isinstance(name, str)]
    ranked = ranking([name for name in logged if not name.endswith(NON_FINITE)])
    setting = {"name": _ORDER_SETTING, "value": ranked}
    database["omniboard.settings"].update_one(
        {"_id": schema.derived_id(_ORDER_SETTING)}, {"$set": setting}, upsert=True
    )
    wanted = _wanted_columns(ranked)
    # A total that alternates between a student's loss and its critics' is worth no column.
    if "loss" in wanted and not database.runs.find_one(_HAS_ONE_LOSS, {"_id": True}):
        del wanted["loss"]
    _seed_columns(database, wanted)


def _wanted_columns(ranked: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Those of the built-in methods, and the last value of the metrics that lead."""
    wanted = {name: shown for name, shown in _COLUMNS.items() if shown[0] in ranked}
    for metric in ranked[:_LEADING]:
        # Omniboard cannot look up a metric with these signs. The suffix keeps a column from hiding a field of the run.
        if not {".", "$"} & set(metric) and all(metric != shown for shown, _ in wanted.values()):
            wanted.setdefault("_".join([*spaced(metric).split(), "last"]), (metric, "last"))
    return wanted


def _seed_columns(database: Store, wanted: dict[str, tuple[str, str]]) -> None:
    """Add each column only once: what users edit or delete stays so."""
    columns = database["omniboard.metric.columns"]
    offered = database[schema.OFFERED_COLUMNS]
    done = set(offered.distinct("_id"))
    for name, (metric, extrema) in wanted.items():
        if name in done or (name not in _COLUMNS and len(done) >= _MAX_OFFERED):
            continue
        shown = {"metric_name": metric, "extrema": extrema}
        taken = database["omniboard.custom.columns"].find_one({"name": name})
        if not taken and not columns.find_one({"$or": [{"name": name}, shown]}):
            schema.insert_missing(columns, [{"_id": schema.derived_id(name), "name": name, **shown, "lastn": 1}])
        schema.insert_missing(offered, [{"_id": name}])
        done.add(name)
