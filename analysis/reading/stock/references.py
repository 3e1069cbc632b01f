"""Finding what jsonpickle's `{"py/id": n}` stands for: the n-th list, dict or object that it wrote.

Two things about that count are not stored. `FileStorageObserver` sorts the keys of every dict afterwards. And the lists
in a view of a NumPy array count before jsonpickle 5, but not since. A reference is followed only if every count that
is possible leads to the same value, since any other would be a guess.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

_UNCOUNTED_LISTS = ("py/tuple", "py/set", "py/seq", "py/reduce", "py/iterator", "py/newargsex")
_UNCOUNTED = ("py/tuple", "py/set", "py/id", "py/type", "py/function", "py/b64", "py/b85", "py/bytea", "py/memoryview")
_MAX_COMPARED = 1_000_000  # References times nodes. Beyond it a sorted document's references are not followed.


def targets_in_order(document: Any) -> dict[int, Any]:
    """For a value in MongoDB, which keeps the order of keys."""
    if not _references(document) or _holds_csv(document):
        return {}
    return _agreed(pair for views in (False, True) for pair in _followed(_walk(document, views)))


def targets_in_sorted(document: Any, *, only_objects: bool = False) -> dict[int, Any]:
    """`only_objects` says that no list or dict is there twice."""
    wanted = _references(document)
    if not wanted or _holds_csv(document):
        return {}
    spans = [span for views in (False, True) for span in _spans(document, 0, 0, views)]
    if only_objects:
        spans = [span for span in spans if isinstance(span[0], dict) and span[0].keys() & {"py/object", "py/reduce"}]
    if len(wanted) * len(spans) > _MAX_COMPARED:
        return {}
    return _agreed(
        (number, node)
        for node, least, most in spans
        for number in wanted - _references(node)
        if least <= number <= most
    )


def targets_in_metrics(metrics: Mapping[str, Any], new: Collection[str]) -> dict[int, Any]:
    """For `metrics.json`, whose order can be told but for one thing: how many metrics the write before the last had.

    Those come first and are sorted, as they were read back. The others follow in the order of their first points.
    Those in `new` are known to be among the others.
    """
    if not _references(metrics):
        return {}
    names = sorted(metrics, key=lambda name: metrics[name]["timestamps"][:1])
    logged = {id(one) for metric in metrics.values() for one in (*metric["values"], *metric["steps"])}
    candidates = []
    for views in (False, True):
        as_read = {name: _walk(metrics[name], views) for name in names}
        as_new = {
            name: _walk({key: metrics[name][key] for key in ("values", "steps", "timestamps")}, views) for name in names
        }
        for known in range(len(names) + 1):
            if known and names[known - 1] in new:
                break
            written = [*(as_read[name] for name in sorted(names[:known])), *(as_new[name] for name in names[known:])]
            pairs = _followed([metrics, *(node for nodes in written for node in nodes)])
            if all(id(node) in logged or _is_numpy(node) for _, node in pairs):  # The latter may be a view's base.
                candidates += pairs
    return _agreed(candidates)


def _followed(written: Iterable[Any]) -> list[tuple[int, Any]]:
    """Each reference's number and target. Empty if one leads nowhere, which shows the count to be wrong."""
    table: list[Any] = []
    pairs = []
    for node in written:
        if not _is_reference(node):
            table.append(node)
        elif 0 <= node["py/id"] < len(table) and table[node["py/id"]] is not None:
            pairs.append((node["py/id"], table[node["py/id"]]))
        else:
            return []
    return pairs


def _agreed(candidates: Iterable[tuple[int, Any]]) -> dict[int, Any]:
    targets: dict[int, Any] = {}
    doubtful = set()
    for number, node in candidates:
        first = targets.setdefault(number, node)
        if first is not node and first != node:
            doubtful.add(number)
    return {number: node for number, node in targets.items() if number not in doubtful}


def _is_reference(node: Any) -> bool:
    return isinstance(node, dict) and isinstance(node.get("py/id"), int)


def _references(node: Any) -> set[int]:
    if _is_reference(node):
        return {node["py/id"]}
    return {number for part in _parts(node) for number in _references(part)}


def _holds_csv(node: Any) -> bool:
    """Before version 4, jsonpickle wrote a DataFrame as CSV, and counted objects that it did not write."""
    if isinstance(node, dict) and str(node.get("py/object")).endswith(".DataFrame"):
        return "dtypes_rle" not in str(node.get("meta"))
    return any(map(_holds_csv, _parts(node)))


def _walk(node: Any, views: bool) -> list[Any]:
    """The references and the nodes that have a number, in order. None stands for a list of an array's values."""
    nodes = [node] if _has_number(node) or _is_reference(node) else []
    for part in _parts(node):
        nodes += _walk(part, views)
    if _is_numpy(node) and (views or "base" not in node):
        nodes += [None] * _size(node.get("values"), views)
    return nodes


def _size(node: Any, views: bool) -> int:
    return sum(not _is_reference(one) for one in _walk(node, views))


def _spans(node: Any, least: int, most: int, views: bool) -> Iterator[tuple[Any, int, int]]:
    """Each node that has a number, with the least and the most that it can be under any order of keys."""
    if _has_number(node):
        yield node, least, most
        least += 1
        most += 1
    parts = _parts(node)
    sizes = [_size(part, views) for part in parts]
    total = sum(sizes)
    in_order = isinstance(node, list) or node.keys() <= set(_UNCOUNTED_LISTS)
    before = 0
    for part, size in zip(parts, sizes, strict=True):
        if in_order:
            yield from _spans(part, least + before, most + before, views)
        else:
            yield from _spans(part, least, most + total - size, views)
        before += size


def _has_number(node: Any) -> bool:
    if isinstance(node, dict):
        return not any(tag in node for tag in _UNCOUNTED)
    return isinstance(node, list)


def _is_numpy(node: Any) -> bool:
    return isinstance(node, dict) and str(node.get("py/object")).startswith("numpy.")


def _parts(node: Any) -> list[Any]:
    """The lists and dicts in a node that jsonpickle walked through, and not those that merely describe it."""
    parts = []
    if isinstance(node, list):
        parts = node
    elif _is_numpy(node):
        parts = [node.get("base"), node.get("value")]
    elif isinstance(node, dict):
        for key, item in node.items():
            if key.startswith("json://{"):
                parts.append(json.loads(key.removeprefix("json://")))
            if key == "__reduce__":
                parts += item[1]  # A date's state and its time zone.
            elif key in _UNCOUNTED_LISTS and isinstance(item, list):
                parts += item
            elif key != "meta" or not str(node.get("py/object")).startswith("pandas."):
                parts.append(item)
    return [part for part in parts if isinstance(part, list | dict)]
