"""Runs whose attempts have the verdicts that a test asks for."""

from dataclasses import replace

import milepost
from milepost.core.store.folder import RunFolder

EVIDENCE = {
    "verified": "steps 5 to 6 match the record in 2 points and 2 fingerprints",
    "unchecked": "",
    "close": "step 5 differs by rounding in the curve 'loss' (0.5, now 0.5000001)",
    "diverged": "step 5 differs in the curve 'loss' (0.5, now 0.7). Likely cause: the code changed",
}


def amend(path, number, **fields):
    folder = RunFolder(path)
    folder.write_attempt(replace(folder.read_attempt(number), **fields))


def resumed(root, name, *verdicts, **options):
    """Each attempt takes four steps. The first resumes nothing, and each verdict adds one more."""
    for verdict in (None, *verdicts):
        with milepost.start(name, root=root, save_every=2, **options) as run:
            for step in run.steps(run.step + 4):
                run.log({"loss": 1 / step})
        if verdict is not None:
            evidence = EVIDENCE[verdict]
            reasons = {"close": [f"it is close: {evidence}"], "diverged": ["the code changed", f"it left: {evidence}"]}
            number = RunFolder(run.path).attempt_numbers()[-1]
            amend(run.path, number, verdict=verdict, evidence=evidence, inexact=reasons.get(verdict, []))
    return milepost.open(root)[name]
