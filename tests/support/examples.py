"""The scripts of `examples/`, as copies that can be edited and that stop themselves where `STOP` says."""

from tests.support.compare import curves, differing, final_state
from tests.support.processes import PROJECT

EXAMPLES = ("epochs", "language_model", "with_accelerate", "reinforcement")

_STOPPING = """
import os, signal
def stop_here(run):
    step, _, name = os.environ.get("STOP", "0").partition(" ")
    if run.step == int(step):
        run.wait()
        signal.raise_signal(signal.Signals[name])
"""


def copy_example(name, folder, *edits):
    """Each edit is a text that the script has, and its replacement."""
    text = (PROJECT / "examples" / f"{name}.py").read_text()
    for old, new in edits:
        assert old in text, old
        text = text.replace(old, new)
    head, logs, rest = text.partition('run.log({"loss": loss')
    text = head + logs + rest.replace("  # +\n", "; stop_here(run)\n", 1)
    path = folder / f"{name}.py"
    path.write_text(text.replace("import milepost  # +\n", f"import milepost\n{_STOPPING}"))
    return path


def assert_same_result(run, unbroken):
    """The examples seed only the generators that they draw from, and an environment's pickle has the time in it."""

    def result(one):
        state = final_state(one)
        left_out = [key for key in state if key.startswith("/_milepost") and key != "/_milepost/rng/torch"]
        return {key: state[key] for key in state.keys() - {*left_out, "/world/envs"}}

    assert "loss" in curves(unbroken)
    assert differing(curves(run), curves(unbroken)) == []
    assert differing(result(run), result(unbroken)) == []
