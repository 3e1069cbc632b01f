"""The name of a launch's run, and the command that gets back to it."""

import itertools
import json
import os
import re
import secrets
import shlex
import socket
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
import xxhash

from milepost.core.ranks import agent
from milepost.core.ranks.group import Ranks, current_ranks
from milepost.core.run.launch import Launch
from milepost.core.store.folder import RunFolder
from milepost.core.store.plain_data.redaction import redact_command
from milepost.core.store.root import resolve_root
from milepost.core.store.typed_folder import typed_folder

_NAME_VARIABLE = "MILEPOST_RUN"
_asked: Counter[str] = Counter()  # How often this process has named a run for each request.
_own_runs: dict[Path, int] = {}  # Those that the script has opened, each with the number of those before it.


def settle_name(launch: Launch) -> str:
    """The launch's own name, else the environment's, else a new one. It is the same on all ranks."""
    name = _choose_name(launch)
    if is_scripts_own(launch):
        _own_runs.setdefault(launch.root / name, len(_own_runs))
    return name


def is_scripts_own(launch: Launch) -> bool:
    """Whether the script itself opens this run, to train it."""
    return launch.recorded and launch.has_state and launch.replay is None and not launch.is_teacher


def count_own_runs() -> int:
    """A replay knows its run by the number of those before it, if the script makes up another name each time."""
    return len(_own_runs)


def asked_name(launch: Launch) -> str | None:
    return launch.name or os.environ.get(_NAME_VARIABLE)


def _choose_name(launch: Launch) -> str:
    if launch.name is not None:
        return launch.name
    if not launch.recorded:
        return launch.experiment
    ranks = current_ranks()
    name = ranks.once(lambda: _name_outside_job(launch))
    if name is None:
        return _name_in_job(launch, ranks)
    return name


def _name_outside_job(launch: Launch) -> str | None:
    """None if it is for the job to say."""
    named = os.environ.get(_NAME_VARIABLE)
    if not launch.has_state:  # Such a launch cannot continue a run, so its name must be new.
        if named and not (launch.root / named).exists():
            return named
        return new_name(launch.experiment)
    if named:
        return named
    if _job() is None:
        return new_name(launch.method or launch.experiment)
    return None


def new_name(experiment: str) -> str:
    return f"{_prefix(experiment)}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def _prefix(experiment: str) -> str:
    return re.sub(r"\W+", "_", experiment)[:40]


def _job() -> str | None:
    """What the launches of a job share, when SLURM requeues it or torchrun restarts its ranks."""
    job = os.environ.get("SLURM_JOB_ID", "")
    if job.isdigit():
        return job
    if agent.has_agent():  # Its run id is often just "none".
        parent = psutil.Process(os.getppid())
        return _digest(f"{socket.gethostname()} {parent.pid} {parent.create_time()}")
    return None


def _name_in_job(launch: Launch, ranks: Ranks) -> str:
    """A new name; but in a job that has been restarted, the one that the same launch got before.

    Any rank may be the only one that knows. An agent counts only the restarts that its own ranks have caused, and
    after a restart the first rank may have another agent, or a new one.
    """
    prefix = _prefix(launch.method or launch.experiment)
    # One job may launch several runs, which differ in what they ask for or in who launches them.
    asked = [launch.config, sys.argv[1:], *_rank_if_alone(ranks)]
    identity = json.dumps([*asked, _first_task(ranks)], default=str)
    request = ranks.gather(_digest(json.dumps([prefix, *asked], default=str)))[0]
    _asked[request] += 1
    key = f"{request}-{_asked[request]}"

    has_counted = any(os.environ.get(f"{by}_RESTART_COUNT", "0") != "0" for by in ("SLURM", "TORCHELASTIC"))
    [is_restarted] = ranks.highest(has_counted)
    name = next(filter(None, ranks.gather(agent.read_note(key))), None)
    if name is None:
        first = f"{prefix}-job{_job()}-{_digest(identity)[:6]}"
        name = ranks.once(lambda: _numbered_name(launch.root, first, is_restarted=bool(is_restarted)))
    agent.leave_note(key, name)
    return name


def _first_task(ranks: Ranks) -> str | None:
    """The lowest of the SLURM tasks that launch this run together. Which of them has the first rank can change."""
    task = os.environ.get("SLURM_PROCID")
    if task is not None and ranks.size == 1 and agent.has_agent() and not agent.is_only_agent():
        return "0"  # The other tasks of this torchrun cannot be asked. The rank tells such runs apart.
    return min(filter(None, ranks.gather(task)), key=int, default=None)


def _rank_if_alone(ranks: Ranks) -> list[str]:
    """Each rank of a torchrun may have a run of its own. The first one's is named as if it were the only one."""
    rank = os.environ.get("RANK", "0")
    if ranks.size > 1 or rank == "0" or not agent.has_agent():
        return []
    return [rank]


def _numbered_name(root: Path, first: str, *, is_restarted: bool) -> str:
    previous = None
    for name in itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2))):
        if not RunFolder(root / name).exists():
            break
        previous = name
    if is_restarted and previous is not None:
        return previous
    return name


def _digest(text: str) -> str:
    return xxhash.xxh32_hexdigest(text.encode())


def resume_command(launch: Launch, name: str) -> str | None:
    """What to type in a shell to continue the run, if it can be continued."""
    if not launch.has_state:
        return None
    if launch.resume_command is not None:
        return launch.resume_command(name)
    # The interpreter as it was typed, since the `python` on the PATH may be another.
    command = shlex.join(redact_command(sys.orig_argv))
    if launch.name is None:  # The bare command would start another run.
        return f"{_NAME_VARIABLE}={shlex.quote(name)} {command}"
    return command


def replay_command(launch: Launch, name: str, first: int, last: int) -> str:
    """What to type in a shell to re-execute these steps of the run, with this process's command."""
    run = name
    if os.path.abspath(launch.root) != os.path.abspath(resolve_root()):
        run = os.path.abspath(launch.root / name)
    python, *arguments = redact_command(sys.orig_argv)
    if agent.has_agent() and current_ranks().size > 1:
        if arguments[:1] == ["-u"]:  # torchrun adds that itself.
            del arguments[0]
        arguments = ["-m", "torch.distributed.run", f"--nproc-per-node={current_ranks().size}", *arguments]
    return shlex.join(["milepost", "replay", f"{run}@{first}..{last}", "--", python, *arguments])


def stored_command() -> list[str]:
    """This process's command for the attempt's record, which is also read on other machines."""
    return redact_command([Path(sys.executable).name, *sys.orig_argv[1:]])


def stored_invocation(launch: Launch, name: str) -> dict[str, Any]:
    """What a reader needs besides that command, to say how the run is resumed."""
    invocation: dict[str, Any] = {"directory": _first_directory(), "python": sys.executable}
    invocation["names_run"] = launch.name is not None
    if _own_runs.get(launch.root / name):
        invocation["runs_before"] = _own_runs[launch.root / name]
    if os.environ.get("MILEPOST_ROOT"):
        invocation["root"] = str(launch.root)
    if agent.has_agent():
        invocation["ranks"] = int(os.environ.get("WORLD_SIZE", 1))
        invocation["local_ranks"] = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return invocation


def _first_directory() -> str:
    """A script may have changed directory since. Python joined its path to the first one."""
    script = getattr(sys.modules["__main__"], "__file__", None) or ""
    typed = os.sep + sys.argv[0]
    if script.endswith(typed):
        return script.removesuffix(typed) or os.sep
    return str(typed_folder())
