"""The name of a run that was given none."""

import itertools
import json
import os
import re
import secrets
import socket
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import xxhash

from milepost.core.ranks.group import current_ranks
from milepost.core.store.folder import RunFolder


def _prefix(experiment: str) -> str:
    return re.sub(r"\W+", "_", experiment)[:40]


def new_name(experiment: str) -> str:
    return f"{_prefix(experiment)}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def _job() -> str | None:
    """What the launches of a job share, when SLURM requeues it or torchrun restarts its ranks."""
    if (job := os.environ.get("SLURM_JOB_ID", "")).isdigit():
        return job
    if "TORCHELASTIC_RUN_ID" in os.environ:  # Often just "none", but torchrun's own process outlives a restart.
        agent = psutil.Process(os.getppid())
        return xxhash.xxh32_hexdigest(f"{socket.gethostname()} {agent.pid} {agent.create_time()}".encode())
    return None


def automatic_name(root: Path, experiment: str, request: Any) -> str:
    """A new name, the same on all ranks; but in a job that is restarted, the one that the same `request` got before."""
    return current_ranks().once(lambda: _name_in_job(root, experiment, request) or new_name(experiment))


def _name_in_job(root: Path, experiment: str, request: Any) -> str | None:
    if (job := _job()) is None:
        return None
    # One job may launch several runs, which differ in what they ask for or in the task that launches them.
    identity = json.dumps([request, sys.argv[1:], os.environ.get("SLURM_PROCID")], default=str)
    first = f"{_prefix(experiment)}-job{job}-{xxhash.xxh32_hexdigest(identity.encode())[:6]}"
    previous = None
    for name in itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2))):
        if not RunFolder(root / name).exists():
            break
        previous = name
    restarted = any(os.environ.get(f"{by}_RESTART_COUNT", "0") != "0" for by in ("SLURM", "TORCHELASTIC"))
    return previous if previous and restarted else name
