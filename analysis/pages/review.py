"""Reading all that a report says about one run, so that its damage stays its own."""

import io
import re
import warnings
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from milepost.analysis.pages import findings
from milepost.analysis.pages.findings import Finding
from milepost.analysis.pages.replay_advice import Advice, replay_advice
from milepost.analysis.reading.run import Run
from milepost.analysis.reading.summary import DAMAGE, UNREADABLE, Summary, damage_reason, last_step, summarize
from milepost.core.errors import DamageWarning, MilepostError
from milepost.core.store.records import Artifact, AttemptRecord, Parent
from milepost.core.store.verdicts import grounds, resume_verdicts
from milepost.core.store.volatile import is_volatile, volatile_patterns

MAX_FINDINGS = 12
_MAX_SERIES, _MAX_PICTURES = 3, 5
_PICTURE_PIXELS = 720


class Picture(NamedTuple):
    """`png` is empty if the artifact cannot be read as an image."""

    name: str
    step: int
    png: bytes


class Span(NamedTuple):
    attempt: AttemptRecord
    first: int
    last: int
    verdict: str | None  # None if it resumed nothing.
    grounds: str


@dataclass(frozen=True)
class Review:
    """An UNREADABLE run has only its summary."""

    summary: Summary
    parent: Parent | None = None
    uid: str = ""
    inputs: dict[str, str] = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)
    findings: list[tuple[Finding, Advice]] = field(default_factory=list)


def review(name: str, run: Run) -> Review:
    """Never fails on account of the run's files."""
    summary = summarize(name, run)
    if summary.error is not None:
        return Review(summary)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", DamageWarning)
            spans = _spans(run)
            found = _findings(run, spans)
        damage = dict.fromkeys(str(one.message) for one in caught if issubclass(one.category, DamageWarning))
        found += [Finding("damage", text, grave=True) for text in list(damage)[: findings.MAX_OF_A_KIND]]
        found.sort(key=lambda finding: not finding.grave)
        if more := found[MAX_FINDINGS:]:
            found[MAX_FINDINGS:] = [Finding("more", f"{len(more)} more findings are left out.")]
        advised = [(one, Advice() if one.step is None else replay_advice(run, one.step)) for one in found]
        manifest = run._source.manifest()
        inputs = {role: one["source"] for role, one in manifest.inputs.items()}
        return Review(summary, manifest.parent, manifest.uid, inputs, spans, advised)
    except DAMAGE as error:
        return Review(replace(summary, status=UNREADABLE, error=damage_reason(error)))


def pictures(run: Run) -> list[list[Picture]]:
    """Evenly spaced pictures of each series. A series is the images whose names differ only in their digits."""
    series: dict[str, list[Artifact]] = {}
    for artifact in sorted(run._source.artifacts(), key=lambda one: one.step):
        if artifact.kind == "artifact" and artifact.name.lower().endswith((".png", ".jpg", ".jpeg")):
            series.setdefault(re.sub(r"\d+", "", artifact.name), []).append(artifact)
    return [
        [
            _picture(run, one[index])
            for index in np.unique(np.linspace(0, len(one) - 1, _MAX_PICTURES).round().astype(int))
        ]
        for one in sorted(series.values(), key=len, reverse=True)[:_MAX_SERIES]
    ]


def _picture(run: Run, artifact: Artifact) -> Picture:
    png = io.BytesIO()
    try:
        with Image.open(io.BytesIO(run._source.read_artifact(artifact)), formats=("PNG", "JPEG")) as image:
            image.thumbnail((_PICTURE_PIXELS, _PICTURE_PIXELS))
            image.convert("RGBA" if image.has_transparency_data else "RGB").save(png, "PNG")
    except (MilepostError, OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return Picture(artifact.name, artifact.step, b"")
    return Picture(artifact.name, artifact.step, png.getvalue())


def _spans(run: Run) -> list[Span]:
    attempts = run.attempts
    reached = [*(last_step(run, one) for one in attempts[:-1]), run.step]
    verdicts = resume_verdicts(attempts)
    spans = []
    for attempt, last in zip(attempts, reached, strict=True):
        first = attempt.base.step if attempt.base else 0
        words = grounds(attempt.evidence, attempt.inexact)
        spans.append(Span(attempt, first, last, verdicts.get(attempt.number), words))
    return spans


def _findings(run: Run, spans: list[Span]) -> list[Finding]:
    names = run.metrics
    attempts = [span.attempt for span in spans]
    numbers = {segment.attempt for segment in run._source.branch()}
    on_branch = [attempt for attempt in attempts if attempt.number in numbers]
    patterns = volatile_patterns(attempts)
    norms = [name for name in names if name.startswith("grad_norm") and not is_volatile(name, patterns)]
    # Every curve is read, one at a time, so damage shows here and not when all runs are drawn together.
    curves = (curve for curve in map(run.curve, names) if not is_volatile(curve.name, patterns))
    skips = {name: run.curve(name) for name in names if name in ("amp/skipped", "grad_clip/skipped_steps")}
    return [
        *findings.diverged_attempts(on_branch),
        *findings.bad_end(attempts[-1], spans[-1].last),
        *findings.non_finite(curves),
        *findings.skipped_steps(skips),
        *findings.lost_work(attempts, {span.attempt.number: span.last for span in spans}),
        *findings.inexact_attempts(on_branch),
        *(spike for name in norms for spike in findings.spikes(run.curve(name))),
    ]
