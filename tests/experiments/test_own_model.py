import re
import shlex
import signal

import milepost
from tests.support.compare import assert_same_run
from tests.support.meddlers import Signal, callback
from tests.support.processes import PROJECT


def test_the_manuals_script_learns_and_resumes_exactly(launch, tmp_path):
    page, script = (PROJECT / "docs/own-model.md").read_text(), tmp_path / "sine.py"
    script.write_text("\n\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    for words in re.findall(r"^python sine\.py (.*)", page, re.MULTILINE):
        launch(script, *shlex.split(words)).expect()
    for code in (-signal.SIGKILL, 0):
        launch(script, "with", "name=killed", *callback("kill", Signal, steps=[120])).expect(code)
    runs = milepost.open(tmp_path / "runs")
    for name in "abc":
        assert runs[name].attempts[-1].result < 0.05  # Always answering 0 scores 0.5.
    assert {"worst_error_step", "worst_error_epoch", "record_lows"} <= set(runs["a"].metrics)
    assert_same_run(runs["killed"], runs["a"])
