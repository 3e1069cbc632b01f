"""The commands that resume a run, and that fork, replay or export a step of it; or what to do where there is none."""

import shlex
import sys
from itertools import pairwise
from pathlib import Path, PurePath
from typing import NamedTuple

from milepost.analysis.reading.run import Run
from milepost.core.store import lineage
from milepost.core.store.files import url_scheme
from milepost.core.store.records import DEAD, FAILED, INTERRUPTED, AttemptRecord, Checkpoint

_BUILT_IN = ("classify", "consistency", "dmd2", "edm")
_PROBE = "trainer.callbacks.layer_norms._target_=milepost.LayerNormsProbe"
_FETCHED = Path("runs")
_CONTEXT = 5  # Steps on either side, to show what is usual.


class Advice(NamedTuple):
    command: str = ""
    note: str = ""


def resume_advice(run: Run) -> Advice | None:
    """None unless the run has stopped early, and has a checkpoint to continue from."""
    attempt, _ = run._source.newest_attempt()
    if attempt.status not in (DEAD, INTERRUPTED, FAILED):
        return None
    checkpoints = run.checkpoints
    if not checkpoints:
        return None
    folder = _folder_of(checkpoints[-1])
    if _is_experiment(attempt):
        return _experiment_advice(run, attempt, [f"resume={folder}"])
    if not attempt.code.get("mainfile") or not attempt.command:
        return Advice(note=f"No script launched this run. Run the same code again, with the name {folder.name!r}.")
    variables = {}
    notes = []
    if "root" in attempt.invocation:
        variables["MILEPOST_ROOT"] = str(folder.parent)
    if not attempt.invocation.get("names_run"):
        variables["MILEPOST_RUN"] = folder.name
    elif folder.name != run._source.manifest().name:
        notes.append(f"The run has been renamed, so the script must now call it {folder.name!r}.")
    return _launch(attempt, variables, attempt.command[1:], [*notes, *_fetch_note(run)])


def fork_advice(run: Run, checkpoint: Checkpoint) -> Advice:
    attempt = _attempt_of(run, checkpoint.attempt)
    reference = _reference(run, checkpoint)
    name = f"{run.name}-from-{checkpoint.step}"
    if _is_experiment(attempt):
        return _experiment_advice(run, attempt, [f"fork={reference}", f"name={name}"])
    note = "Put this name and fork= into your script's call of start, attach or Trainer, and change what you like."
    return Advice(f"milepost.start({name!r}, fork={reference!r}, ...)", " ".join([note, *_fetch_note(run)]))


def export_advice(run: Run, checkpoint: Checkpoint) -> Advice:
    words = ["milepost", "export", _reference(run, checkpoint), f"./{run.name}-{checkpoint.step}.h5"]
    note = "One file, with the state and the curves. End it in .safetensors for the weights."
    return Advice(shlex.join(words), " ".join([note, *_fetch_note(run)]))


def replay_from_advice(run: Run, checkpoint: Checkpoint) -> Advice:
    """For the steps from a checkpoint to the next one."""
    checkpoints = run.checkpoints
    if checkpoint not in checkpoints:
        return Advice(note="Only the branch can be replayed, and this checkpoint lies in an abandoned tail.")
    last = min([_last_replayable(run), *(one.step for one in checkpoints if one.step > checkpoint.step)])
    if last <= checkpoint.step:
        return Advice(note="No step has followed this checkpoint.")
    return _replay(run, checkpoint, checkpoint.step + 1, last, [], [])


def replay_advice(run: Run, step: int) -> Advice:
    """For the steps around one, under a probe."""
    if not 1 <= step <= run.step:
        return Advice(note=f"Only steps from 1 to {run.step:,} can be executed again.")
    reached = _last_replayable(run)
    notes = []
    if reached < run.step and step + _CONTEXT > reached:
        notes.append(f"It stops before step {reached + 1:,}, in which the run failed.")
    step = min(step, reached)
    earlier = [checkpoint for checkpoint in run.checkpoints if checkpoint.step < step]
    parent = run.parent
    if not earlier and parent and step <= parent.step:
        return Advice(note=f"This step belongs to the parent, {parent.name}, whose report says how to revisit it.")
    if not earlier:
        return Advice(note="No checkpoint comes before this step, so it cannot be executed again.")
    first = max(step - _CONTEXT, earlier[-1].step + 1)
    return _replay(run, earlier[-1], first, min(step + _CONTEXT, reached), [_PROBE], notes)


def _last_replayable(run: Run) -> int:
    if run.status == FAILED and run.step > 1:  # A replay that fails attaches nothing.
        return run.step - 1
    return run.step


def _replay(run: Run, start: Checkpoint, first: int, last: int, words: list[str], notes: list[str]) -> Advice:
    attempt = _attempt_of(run, lineage.position_of(run._source.branch(), first).attempt)
    if _is_experiment(attempt):
        return _experiment_advice(run, attempt, [f"replay={_folder_of(start)}@{first}..{last}", *words], notes)
    if run._source.manifest().method is not None:
        return Advice(note=f"Only an experiment script can replay. The nearest state before is in {start.path}")
    return Advice(
        note="A loop of your own has no replay. Add the logging you need and go through these steps again in a "
        f"fork: milepost.start(NEW_NAME, fork={_reference(run, start)!r}, …), or the same with `attach`"
    )


def _experiment_advice(run: Run, attempt: AttemptRecord, words: list[str], notes: list[str] | None = None) -> Advice:
    program = _program(run._source.manifest().method, attempt)
    if not program:
        return Advice(note=f"No script launched this run. Give its experiment these words: with {shlex.join(words)}")
    return _launch(attempt, {}, [*program, "with", *words], [*(notes or []), *_fetch_note(run)])


def _launch(attempt: AttemptRecord, variables: dict[str, str], arguments: list[str], notes: list[str]) -> Advice:
    """A shell's line that gives Python these arguments, in the folder and on the ranks that the attempt had."""
    invocation = attempt.invocation
    threads = attempt.host.get("arithmetic", {}).get("thread count")  # The bits of a step depend on it.
    if isinstance(threads, int):
        variables = {**variables, "OMP_NUM_THREADS": str(threads)}
    if "local_ranks" in invocation:
        script = arguments[1:] if arguments[:1] == ["-u"] else arguments  # torchrun adds that itself.
        arguments = ["-m", "torch.distributed.run", f"--nproc-per-node={invocation['local_ranks']}", *script]
        if invocation.get("ranks") != invocation["local_ranks"]:
            notes = [*notes, "It ran on several machines: add the options by which they meet, or submit the job again."]
    settings = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    command = " ".join([*settings, shlex.join([invocation.get("python", sys.executable), *arguments])])
    if "directory" in invocation:
        command = f"cd {shlex.quote(invocation['directory'])} && {command}"
    else:
        notes = [*notes, "Run it in the folder from which the run was launched."]
    if "***" in command:
        notes = [*notes, "Put the secret back in place of ***."]
    return Advice(command, " ".join(notes))


def _reference(run: Run, checkpoint: Checkpoint) -> str:
    if checkpoint in run.checkpoints:
        return f"{_folder_of(checkpoint)}@{checkpoint.step}"
    # A step would mean the branch's checkpoint.
    return str(_folder_of(checkpoint) / "checkpoints" / checkpoint.path.name)


def _folder_of(checkpoint: Checkpoint) -> Path:
    folder = checkpoint.path.parent.parent
    return _FETCHED.absolute() / folder.name if url_scheme(folder) else folder


def _fetch_note(run: Run) -> list[str]:
    """Commands need a folder, so a run in a bucket must be fetched first."""
    checkpoints = run.checkpoints
    if not checkpoints or not url_scheme(checkpoints[-1].path):
        return []
    _, *place = checkpoints[-1].path.parents[2].parts
    words = ["milepost", "sync", f"s3://{'/'.join(place)}", "--fetch", run.name, "--root", str(_FETCHED.absolute())]
    return [f"First get the run from the bucket: {shlex.join(words)}"]


def _attempt_of(run: Run, number: int) -> AttemptRecord:
    return next(one for one in run.attempts if one.number == number)


def _is_experiment(attempt: AttemptRecord) -> bool:
    return "named_configs" in attempt.meta  # Which only an experiment's launcher records.


def _program(method: str | None, attempt: AttemptRecord) -> list[str]:
    """The words between `python` and `with`. A teacher's record names the script of its student, not its own."""
    main = str(attempt.code.get("mainfile") or "")
    if "UPDATE" in attempt.meta.get("options", {}) and main and not main.startswith("milepost/"):
        for before, word in pairwise(attempt.command):
            if before == "-m":
                return [before, word]
            if PurePath(word).suffix == ".py":
                return [word]
    return ["-m", f"milepost.experiments.{method}"] if method in _BUILT_IN else []
