import re
import shlex
import signal

import milepost
from tests.support.compare import assert_same_run
from tests.support.meddlers import Signal, callback
from tests.support.processes import PROJECT


def test_the_manuals_script_learns_and_resumes_exactly(launch, tmp_path):
    page, script = (PROJECT / "docs/how-to/experiments/own-model.md").read_text(), tmp_path / "sine.py"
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


def test_keys_that_the_code_gains_later_are_no_change_at_their_defaults(launch, tmp_path):
    page, script = (PROJECT / "docs/how-to/experiments/own-model.md").read_text(), tmp_path / "sine.py"
    code = "\n\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)).replace("steers = False", "steers = True")
    script.write_text(code)
    launch(script, "with", "name=a", "trainer.max_iter=50").expect()
    for old, new in [
        ("width: int = 32", "width: int = 32\n    depth: int = 1"),
        ("def __init__(self):", "def __init__(self, margin: float = 0.0):"),
        ("ex.add_config(", "ex.add_config(\n    noise=0.5,"),
    ]:
        assert code.count(old) == 1
        code = code.replace(old, new)
    script.write_text(code)
    changes = ["model.depth=2", "trainer.callbacks.record_lows.margin=0.1", "noise=0.25"]
    refusal = launch(script, "with", "resume=a", *changes).expect(2).output
    assert all(change.replace("=", "=(not set), not ") in refusal for change in changes)
    launch(script, "with", "resume=a").expect()
    run = milepost.open(tmp_path / "runs")["a"]
    assert len(run.attempts) == 1  # It is still finished.
    launch(script, "with", "resume=a", "trainer.max_iter=51").expect()
    assert (run.step, run.config["noise"], run.config["model"]["depth"]) == (51, 0.5, 1)
