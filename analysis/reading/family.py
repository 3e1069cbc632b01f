"""A run's lineage across runs: those it was forked from, and those forked from it."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from milepost.analysis.reading.run import Run
from milepost.analysis.reading.summary import passing_over_damage
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import Manifest
from milepost.core.store.skimming import skim_manifest


def family_tree(run: Run, others: Mapping[str, Run]) -> list[dict[str, Any]]:
    """The ancestors, oldest first, the run, and its forks depth first. `step` is where each left its parent.

    Runs are matched by uid, so one that was renamed is found, and one that took over a name is not mistaken for it.
    """
    own = run._source.manifest()
    known: dict[str, tuple[str, Manifest]] = {}
    for name, other in others.items():
        with passing_over_damage(name):
            manifest = _manifest_of(other)
            known[manifest.uid] = name, manifest
    known.pop(own.uid, None)

    line = [_node(run.name, own, "self")]
    parent = own.parent
    while parent is not None and parent.uid in known:
        name, manifest = known.pop(parent.uid)
        line.insert(0, _node(name, manifest, "ancestor"))
        parent = manifest.parent
    if parent is not None:
        line.insert(0, {"name": parent.name, "step": None, "relation": "missing"})
    tree = [{**node, "depth": depth} for depth, node in enumerate(line)]

    forks = defaultdict(list)
    for name, manifest in sorted(known.values(), key=lambda one: one[1].created, reverse=True):
        if manifest.parent is not None:
            forks[manifest.parent.uid].append((name, manifest))
    waiting = [(len(line), fork) for fork in forks[own.uid]]
    while waiting:
        depth, (name, manifest) = waiting.pop()
        tree.append({**_node(name, manifest, "fork"), "depth": depth})
        waiting += [(depth + 1, fork) for fork in forks[manifest.uid]]
    return tree


def _manifest_of(run: Run) -> Manifest:
    if isinstance(run._source, RunFolder):
        return skim_manifest(run._source) or run._source.manifest()
    return run._source.manifest()


def _node(name: str, manifest: Manifest, relation: str) -> dict[str, Any]:
    step = manifest.parent.step if manifest.parent else None
    return {"name": name, "step": step, "relation": relation}
