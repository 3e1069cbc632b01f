"""What the tests of both adapters ask of a script's output and of its run."""

import json
import re

import pytest


def printed(process, what="summary"):
    return json.loads(re.findall(rf"^{what} (.*)", process.expect().output, re.MULTILINE)[-1])


def verdicts(run):
    return [attempt.verdict for attempt in run.attempts[1:]]


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)
