"""A real Slurm of one node, on loopback. Debian has it as slurmctld, slurmd, slurm-client and munge."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.processes import wait_until

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
# A requeued job waits until its credential has expired.
AuthInfo=cred_expire=5,socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=node Default=YES State=UP
"""


def has_slurm():
    programs = all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch")))
    # Slurm listens at the address of the host's name.
    return programs and socket.gethostbyname(socket.gethostname()).startswith("127.")


needs_slurm = pytest.mark.skipif(
    not has_slurm(), reason="there is no Slurm here (Debian has it as slurmctld, slurmd, slurm-client and munge)"
)


def _free_ports():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        return one.getsockname()[1], other.getsockname()[1]


@contextmanager
def slurm_cluster():
    """Gives the path for SLURM_CONF."""
    with tempfile.TemporaryDirectory() as name, ExitStack() as daemons:  # A socket's path must be short.
        folder = Path(name)
        (folder / "spool").mkdir()
        (folder / "key").write_bytes(os.urandom(128))
        config = folder / "slurm.conf"
        host = socket.gethostname().partition(".")[0]
        config.write_text(CONFIG.format(host=host, ports=_free_ports(), user=getpass.getuser(), folder=folder))
        variables = {**os.environ, "SLURM_CONF": str(config)}

        def start(*command):
            daemon = subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            daemons.callback(daemon.wait)
            daemons.callback(daemon.terminate)

        files = {"socket": "munge.socket", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        start("munged", "--foreground", "--force", *(f"--{option}={folder / file}" for option, file in files.items()))
        wait_until((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "node")
        wait_until(
            lambda: b"idle " in subprocess.run(["sinfo"], env=variables, capture_output=True, check=False).stdout
        )
        yield config
