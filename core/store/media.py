"""Media as they are stored: artifacts of three kinds, of which a branch keeps those of every step."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypedDict

import numpy as np

from milepost.core.errors import DamageError
from milepost.core.store.lineage import Segment, artifacts_on
from milepost.core.store.records import MEDIA_FILES, Artifact
from milepost.core.store.validation import Count, parse_record

_PICTURE_FILE = re.compile(r"(.*)\.(?:png|jpe?g)", re.IGNORECASE | re.DOTALL)
_COUNTER = re.compile(r"[_-]?\d+")


class Bins(NamedTuple):
    """Bin i holds the values from `edges[i]` up to `edges[i + 1]`. NaN and infinities lie in none."""

    counts: np.ndarray
    edges: np.ndarray
    non_finite: int = 0


class _StoredBins(TypedDict):
    counts: list[int | float]
    edges: list[float]
    non_finite: Count


def encode_bins(bins: Bins) -> bytes:
    stored = {"counts": bins.counts.tolist(), "edges": bins.edges.astype(float).tolist(), "non_finite": bins.non_finite}
    return json.dumps(stored, separators=(",", ":")).encode()


def decode_bins(content: bytes, where: object) -> Bins:
    try:
        stored = parse_record(json.loads(content), _StoredBins, where)
    except (ValueError, RecursionError) as error:
        raise DamageError(f"{where} is damaged: {error}") from None
    if len(stored["edges"]) != len(stored["counts"]) + 1:
        raise DamageError(f"{where} is damaged: its counts do not fit its edges")
    return Bins(np.array(stored["counts"]), np.array(stored["edges"]), stored["non_finite"])


def branch_media(segments: Sequence[Segment], artifacts: Iterable[Artifact]) -> list[Artifact]:
    """The branch's media, by step. Those of one name in one step are numbered, and keep that order.

    Where two attempts share a step, the later one's first number replaces that one and all higher ones.
    """
    logged: dict[tuple[int, int, str], list[Artifact]] = {}
    for artifact in artifacts_on(segments, artifacts):
        if artifact.is_medium:
            others = logged.setdefault((artifact.step, artifact.drawn_at, artifact.name), [])
            while others and others[-1].number >= artifact.number:
                others.pop()
            others.append(artifact)
    return sorted((one for in_step in logged.values() for one in in_step), key=lambda one: one.step)


def media_by_name(segments: Sequence[Segment], artifacts: Sequence[Artifact]) -> dict[str, list[Artifact]]:
    """The branch's media, and the pictures among its plain artifacts. Names are sorted, and so is each list."""
    series: dict[str, list[Artifact]] = {}
    for medium in branch_media(segments, artifacts):
        series.setdefault(medium.name, []).append(medium)
    files = {(one.step, one.name): one for one in artifacts_on(segments, artifacts) if one.kind == "artifact"}
    for file in files.values():
        match = _PICTURE_FILE.fullmatch(file.name)
        if match is not None:  # `samples_00000002.png` is one of the series `samples`.
            series.setdefault(_COUNTER.sub("", match[1]).strip("/_-") or "images", []).append(file)
    return {name: sorted(series[name], key=lambda one: one.drawn_at) for name in sorted(series)}


def newest_as_files(media: Iterable[Artifact]) -> list[Artifact]:
    """The last of each name, called as a file would be, for tools that know only plain artifacts."""
    newest = {one.name: one for one in media}
    return [replace(one, name=f"{one.name}_{one.drawn_at:08d}{MEDIA_FILES[one.kind][0]}") for one in newest.values()]
