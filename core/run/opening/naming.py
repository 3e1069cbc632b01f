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
from pathlib import Path

import psutil
import xxhash

from milepost.core.ranks.group import current_ranks
from milepost.core.run.launch import Launch
from milepost.core.store.folder import RunFolder
from milepost.core.store.plain_data.redaction import redact_command

_NAME_VARIABLE = "MILEPOST_RUN"


def settle_name(launch: Launch) -> str:
    """The launch's own name, else the environment's, else a new one. It is the same on all ranks."""
    if launch.name is not None:
        return launch.name
    if not launch.recorded:
        return launch.experiment
    return current_ranks().once(lambda: _name_for(launch))


def _name_for(launch: Launch) -> str:
    named = os.environ.get(_NAME_VARIABLE)
    if not launch.has_state:  # Such a launch cannot continue a run, so its name must be new.
        if named and not (launch.root / named).exists():
            return named
        return new_name(launch.experiment)
    if named:
        return named
    experiment = launch.method or launch.experiment
    job = _job()
    if job is None:
        return new_name(experiment)
    return _name_in_job(launch, f"{_prefix(experiment)}-job{job}")


def new_name(experiment: str) -> str:
    return f"{_prefix(experiment)}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def _prefix(experiment: str) -> str:
    return re.sub(r"\W+", "_", experiment)[:40]


def _job() -> str | None:
    """What the launches of a job share, when SLURM requeues it or torchrun restarts its ranks."""
    job = os.environ.get("SLURM_JOB_ID", "")
    if job.isdigit():
        return job
    if "TORCHELASTIC_RUN_ID" in os.environ:  # Often just "none", but torchrun's own process outlives a restart.
        agent = psutil.Process(os.getppid())
        return xxhash.xxh32_hexdigest(f"{socket.gethostname()} {agent.pid} {agent.create_time()}".encode())
    return None


def _name_in_job(launch: Launch, stem: str) -> str:
    """A new name; but in a job that has been restarted, the one that the same launch got before."""
    # One job may launch several runs, which differ in what they ask for or in the task that launches them.
    identity = json.dumps([launch.config, sys.argv[1:], os.environ.get("SLURM_PROCID")], default=str)
    first = f"{stem}-{xxhash.xxh32_hexdigest(identity.encode())[:6]}"
    previous = None
    for name in itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2))):
        if not RunFolder(launch.root / name).exists():
            break
        previous = name
    restarted = any(os.environ.get(f"{by}_RESTART_COUNT", "0") != "0" for by in ("SLURM", "TORCHELASTIC"))
    if restarted and previous is not None:
        return previous
    return name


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


def stored_command() -> list[str]:
    """This process's command for the attempt's record, which is also read on other machines."""
    return redact_command([Path(sys.executable).name, *sys.orig_argv[1:]])
