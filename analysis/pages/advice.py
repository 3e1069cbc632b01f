"""The commands that resume a run, and that fork, replay or export a step of it; or what to do where there is none."""

import shlex
import sys
from collections.abc import Container, Sequence
from itertools import chain, count, pairwise
from pathlib import Path, PurePath
from typing import NamedTuple

from milepost.analysis.reading.run import Run
from milepost.analysis.sweeping.settings import escaped
from milepost.core.store import lineage
from milepost.core.store.folder import RunFolder
from milepost.core.store.history.packed_run import PackedRun
from milepost.core.store.records import DEAD, FAILED, INTERRUPTED, AttemptRecord, Checkpoint

_BUILT_IN = ("classify", "consistency", "dmd2", "edm", "fdistill", "flow", "meanflow", "scm")
_PROBE = "trainer.callbacks.layer_norms._target_=milepost.LayerNormsProbe"
_CONTEXT = 5  # Steps on either side, to show what is usual.
_WANDB_NOTE = (
    "It continues the curves, unless the script gives `init` another id. The script must load its own weights."
)


class Advice(NamedTuple):
    command: str = ""
    note: str = ""


def resume_advice(run: Run) -> Advice | None:
    """None unless the run has stopped early."""
    attempt, _ = run._source.newest_attempt()
    if attempt.status not in (DEAD, INTERRUPTED, FAILED):
        return None
    if isinstance(run._source, PackedRun):
        return Advice(note="An exported file cannot be resumed. Fork it, or resume the run that it came from.")
    noted = attempt.meta.get("wandb")
    if not run.checkpoints and noted is None:
        return Advice(note="It has no checkpoint to continue from.")
    if _is_experiment(attempt):
        return _experiment_advice(run, attempt, [f"resume={_folder_of(run, run.checkpoints[-1])}"])
    if not attempt.code.get("mainfile") or not attempt.command:
        wanted = f"the name {run.name!r}"
        if noted:
            wanted = f"the id {noted['id']!r}"
        return Advice(note=f"No script launched this run. Run the same code again, with {wanted}.")
    variables = _root_variable(run, attempt) | _bucket_variable(run)
    arguments = attempt.command[1:]
    if noted:
        variables |= {"WANDB_RUN_ID": noted["id"], "WANDB_RESUME": "must"}
        return _launch(attempt, variables, arguments, [_WANDB_NOTE])
    sweep = attempt.meta.get("sweep")
    if isinstance(sweep, dict) and run.name == run._source.manifest().name:  # Alone, the script opens another run.
        through = ["milepost", "sweep", str(sweep.get("name")), "--continue", run.name, "--"]
        return _launch(attempt, variables, escaped(arguments), [], through)
    if not attempt.invocation.get("names_run"):
        return _launch(attempt, variables | {"MILEPOST_RUN": run.name}, arguments, [])
    renamed = _renamed(arguments, run._source.manifest().name, run.name)
    if renamed is None:  # Pasted as it is, the command would start a new run of the old name.
        command, note = _launch(attempt, variables, arguments, [])
        return Advice(
            note=f"The run has been renamed. Have the script call it {run.name!r}, and run `{command}`. {note}"
        )
    return _launch(attempt, variables, renamed, [])


def _renamed(arguments: list[str], old: str, new: str) -> list[str] | None:
    """The arguments that give a script the run's present name, if it is plain which of them names the run."""
    values = [word.rpartition("=")[2] for word in arguments]
    if old == new or new in values:
        return arguments
    if values.count(old) != 1:
        return None
    place = values.index(old)
    return [*arguments[:place], arguments[place].removesuffix(old) + new, *arguments[place + 1 :]]


def fork_advice(run: Run, checkpoint: Checkpoint, taken: Container[str]) -> Advice:
    """`taken` has the names of the other runs. To launch one of those would resume it."""
    attempt = _attempt_of(run, checkpoint.attempt)
    reference = _reference(run, checkpoint)
    first = f"{run.name}-from-{checkpoint.step}"
    name = next(one for one in chain([first], (f"{first}-{number}" for number in count(2))) if one not in taken)
    if _is_experiment(attempt):
        return _experiment_advice(run, attempt, [f"fork={reference}", f"name={name}"], **_root_variable(run, attempt))
    bucket = "".join(f"bucket={url!r}, " for url in _bucket_variable(run).values())
    return Advice(
        f"milepost.start({name!r}, fork={reference!r}, {bucket}...)",
        "Put this name and fork= into your script's call of start, attach or Trainer, and change what you like.",
    )


def export_advice(run: Run, checkpoint: Checkpoint) -> Advice:
    words = ["milepost", "export", _reference(run, checkpoint), f"./{run.name}-{checkpoint.step}.h5"]
    fetch = [shlex.join(["milepost", "sync", url, "--fetch", run.name]) for url in _bucket_variable(run).values()]
    command = " && ".join([*fetch, shlex.join(words)])
    return Advice(command, "One file, with the state and the curves. End it in .safetensors for the weights.")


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
    if isinstance(run._source, PackedRun):
        return Advice(note="An exported file has one checkpoint, its last step's. Replay the run that it came from.")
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
    # An experiment's `replay=` attaches nothing if it fails, where `milepost replay` expects that step to.
    if run.status == FAILED and run.step > 1 and _is_experiment(run._source.newest_attempt()[0]):
        return run.step - 1
    return run.step


def _replay(run: Run, start: Checkpoint, first: int, last: int, words: list[str], notes: list[str]) -> Advice:
    attempt = _attempt_of(run, lineage.position_of(run._source.branch(), first).attempt)
    if _is_experiment(attempt):
        return _experiment_advice(run, attempt, [f"replay={_folder_of(run, start)}@{first}..{last}", *words], notes)
    if attempt.loopless:
        return Advice(note="Only a run with a loop over run.steps or run.batches can be replayed.")
    reference = f"{_folder_of(run, start)}@{first}..{last}"
    if not attempt.code.get("mainfile") or not attempt.command:
        return Advice(note=f"No script launched this run. Put its code into one, for `milepost replay {reference}`.")
    variables = _root_variable(run, attempt) | _bucket_variable(run)
    notes = ["First add the logging that you want to the script.", *notes]
    return _launch(attempt, variables, attempt.command[1:], notes, driver=["milepost", "replay", reference, "--"])


def _experiment_advice(
    run: Run, attempt: AttemptRecord, words: list[str], notes: Sequence[str] = (), **variables: str
) -> Advice:
    program = _program(run._source.manifest().method, attempt)
    if not program:
        return Advice(note=f"No script launched this run. Give its experiment these words: with {shlex.join(words)}")
    return _launch(attempt, variables | _bucket_variable(run), [*program, "with", *words], [*notes])


def _launch(
    attempt: AttemptRecord,
    variables: dict[str, str],
    arguments: list[str],
    notes: list[str],
    driver: Sequence[str] = (),
) -> Advice:
    """A shell's line that gives Python these arguments, in the folder and on the ranks that the attempt had.

    `driver` are the words before Python.
    """
    invocation = attempt.invocation
    threads = attempt.host.get("arithmetic", {}).get("thread count")  # The bits of a step depend on it.
    if isinstance(threads, int):
        variables = {**variables, "OMP_NUM_THREADS": str(threads)}
    if "local_ranks" in invocation:
        script = arguments
        if arguments[:1] == ["-u"]:  # torchrun adds that itself.
            script = arguments[1:]
        arguments = ["-m", "torch.distributed.run", f"--nproc-per-node={invocation['local_ranks']}", *script]
        if invocation.get("ranks") != invocation["local_ranks"]:
            notes = [*notes, "It ran on several machines: add the options by which they meet, or submit the job again."]
    settings = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    command = " ".join([*settings, shlex.join([*driver, invocation.get("python", sys.executable), *arguments])])
    if "directory" in invocation:
        command = f"cd {shlex.quote(invocation['directory'])} && {command}"
    else:
        notes = [*notes, "Run it in the folder from which the run was launched."]
    if "***" in command:
        notes = [*notes, "Put the secret back in place of ***."]
    return Advice(command, " ".join(notes))


def _reference(run: Run, checkpoint: Checkpoint) -> str:
    if isinstance(run._source, PackedRun):
        return str(checkpoint.path)
    folder = _folder_of(run, checkpoint)
    if checkpoint in run.checkpoints:
        return f"{folder}@{checkpoint.step}"
    # A step would mean the branch's checkpoint. Joining keeps a folder that is absolute, and puts a name into ./runs.
    return str(Path("runs", folder, *checkpoint.path.parts[-2:]))


def _folder_of(run: Run, checkpoint: Checkpoint) -> Path:
    """Of a run in a bucket, only the name, by which a launch fetches it."""
    if _bucket_variable(run):
        return Path(run.name)
    return checkpoint.path.parent.parent


def _root_variable(run: Run, attempt: AttemptRecord) -> dict[str, str]:
    """Where the run lies now, which need not be where it was launched. Nothing if a launch looks there anyway."""
    source = run._source
    root = attempt.invocation.get("root")
    if isinstance(source, RunFolder):
        root = str(source.path.parent)
    elif isinstance(source, PackedRun):
        return {}
    elif run.checkpoints and source.bucket_url is None:
        root = str(_folder_of(run, run.checkpoints[-1]).parent)
    if root is None or Path(root) == Path(attempt.invocation.get("directory", ""), "runs"):
        return {}
    return {"MILEPOST_ROOT": root}


def _bucket_variable(run: Run) -> dict[str, str]:
    url = run._source.bucket_url
    return {} if url is None else {"MILEPOST_BUCKET_URL": url}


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
    if method in _BUILT_IN:
        return ["-m", f"milepost.experiments.{method}"]
    return []
