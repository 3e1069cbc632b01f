"""The metric columns that Omniboard's table starts with."""

from milepost.observers.outlets.mongo import schema
from milepost.observers.outlets.mongo.connection import Store

# Name: the metric, and which of its values. Omniboard uses the name as a field's, so it has no dot.
_COLUMNS = {
    "loss": ("loss/total_loss", "last"),
    "fd_best": ("eval/fd", "min"),
    "fd_last": ("eval/fd", "last"),
    "class_accuracy": ("eval/class_accuracy", "last"),
}


def seed_columns(database: Store) -> None:
    """Add each column once its metric has been logged, and only once: what users edit or delete stays so."""
    columns, offered = database["omniboard.metric.columns"], database[schema.OFFERED_COLUMNS]
    done = set(offered.distinct("_id"))
    logged = set(database.runs.distinct("info.metrics.name"))
    for name, (metric, extrema) in _COLUMNS.items():
        if name in done or metric not in logged:
            continue
        shown = {"metric_name": metric, "extrema": extrema}
        taken = database["omniboard.custom.columns"].find_one({"name": name})
        if not taken and not columns.find_one({"$or": [{"name": name}, shown]}):
            schema.insert_missing(columns, [{"_id": schema.derived_id(name), "name": name, **shown, "lastn": 1}])
        schema.insert_missing(offered, [{"_id": name}])
