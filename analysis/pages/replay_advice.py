"""The command that replays a step of a run under a probe, or what to do where there is none."""

import shlex
import sys
from itertools import pairwise
from pathlib import PurePath
from typing import NamedTuple

from milepost.analysis.reading.run import Run
from milepost.core.store import lineage
from milepost.core.store.records import FAILED, AttemptRecord

_BUILT_IN = ("classify", "consistency", "dmd2", "edm")
_PROBE = "trainer.callbacks.layer_norms._target_=milepost.LayerNormsProbe"
_CONTEXT = 5  # Steps on either side, to show what is usual.


class Advice(NamedTuple):
    command: str = ""
    note: str = ""


def replay_advice(run: Run, step: int) -> Advice:
    reached, parent = run.step, run.parent
    if not 1 <= step <= reached:
        return Advice(note=f"Only steps from 1 to {reached:,} can be executed again.")
    notes = []
    if run.status == FAILED and reached > 1:  # A replay that fails attaches nothing.
        if step + _CONTEXT >= reached:
            notes.append(f"It stops before step {reached:,}, in which the run failed.")
        reached -= 1
        step = min(step, reached)
    earlier = [checkpoint for checkpoint in run.checkpoints if checkpoint.step < step]
    if not earlier and parent and step <= parent.step:
        return Advice(note=f"This step belongs to the parent, {parent.name}, whose report says how to revisit it.")
    if not earlier:
        return Advice(note="No checkpoint comes before this step, so it cannot be executed again.")
    start = earlier[-1]
    folder = start.path.parent.parent
    number, last = lineage.position_of(run._source.branch(), step).attempt, min(step + _CONTEXT, reached)
    attempt = next(one for one in run.attempts if one.number == number)
    if "named_configs" not in attempt.meta:  # Which only an experiment's launcher records.
        return Advice(
            note="A loop of your own has no replay. Add the logging you need and go through this step again in a "
            f"fork: milepost.start(NEW_NAME, fork={f'{folder}@{start.step}'!r}, …), or the same with `attach`"
            if run._source.manifest().method is None
            else f"Only an experiment script can replay. The nearest state before this step is in {start.path}"
        )
    words = ["with", f"replay={folder}@{max(step - _CONTEXT, start.step + 1)}..{last}", _PROBE]
    if not (program := _program(run._source.manifest().method, attempt)):
        return Advice(note=f"No script launched this run. Give its experiment these words: {shlex.join(words)}")
    threads = attempt.host.get("arithmetic", {}).get("thread count")  # The bits of a step depend on it.
    setting = f"OMP_NUM_THREADS={threads} " if isinstance(threads, int) else ""
    if not (program[-1].startswith("milepost.") or PurePath(program[-1]).is_absolute()):
        notes.append("Run it in the folder from which the run was launched.")
    return Advice(setting + shlex.join([sys.executable, *program, *words]), " ".join(notes))


def _program(method: str | None, attempt: AttemptRecord) -> list[str]:
    """The words between `python` and `with`. A teacher's record names the script of its student, not its own."""
    main = str(attempt.code.get("mainfile") or "")
    if "UPDATE" in attempt.meta.get("options", {}) and main and not main.startswith("milepost/"):
        for before, word in pairwise(attempt.command):
            if before == "-m":
                return [before, word]
            if word.endswith(".py"):
                return [word]
    return ["-m", f"milepost.experiments.{method}"] if method in _BUILT_IN else []
