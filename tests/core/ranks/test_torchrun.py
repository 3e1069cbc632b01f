"""Two real torchrun agents on loopback, each standing for a machine."""

import os
from contextlib import suppress

import psutil
import pytest

import milepost
from tests.support.compare import assert_same_run
from tests.support.mongod import free_port
from tests.support.processes import PROJECT, wait_until
from tests.support.ranks import LOOPBACK

SCRIPT = "tests/support/ranked_restarts.py"
FRESH_STORES = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}

pytestmark = pytest.mark.usefixtures("quick_interpreters")


def rendezvous(backend, node, port):
    """Node 0 hosts the agents' store."""
    if backend == "static":
        return f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"
    settings = f"is_host={node == 0},keep_alive_interval=1"
    return "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job", f"--rdzv-conf={settings}"


@pytest.fixture
def survive(launch, launch_ranks, tmp_path):
    """Kills a node's rank, agent or both in step 5, starts the agents that end again, and checks the job's run."""
    agents = []
    port = free_port()
    paths = os.pathsep.join([str(PROJECT / "src"), os.environ["PYTHONPATH"]])

    def run(backend, node, victim, *words, env=None):
        def start(node):
            line = ("--nnodes=2", "--max-restarts=2", "--local-addr=127.0.0.1", f"--log-dir={tmp_path / 'logs'}")
            line += (*rendezvous(backend, node, port), *words)
            return launch("tests/support/torchrun.py", *line, env={**LOOPBACK, "PYTHONPATH": paths, **(env or {})})

        (tmp_path / "linger").touch()
        agents.extend([start(0), start(1)])
        agent = psutil.Process(agents[node].pid)
        for one in agents:
            one.wait_for("lingers")
        [rank] = agent.children()
        for process in {"rank": [rank], "agent": [agent], "machine": [agent, rank]}[victim]:
            process.kill()
        if victim == "agent":
            wait_until(lambda: "torchrun is gone" in agents[node].output)
        (tmp_path / "linger").unlink()
        if victim != "rank":
            if node == 0:  # No agent outlives their store.
                assert agents[1].wait().code != 0
                agents[1] = start(1)
            agents[node] = start(node)
        for one in agents:
            one.expect()

        [survivor] = milepost.open(tmp_path / "runs").values()
        assert len(survivor.attempts) == 2
        assert survivor.attempts[1].base.step >= 4
        launch_ranks(2, SCRIPT, "milepost", "whole").expect()
        assert_same_run(survivor, milepost.open(tmp_path / "runs")["whole"])

    yield run
    for agent in agents:  # Their ranks have sessions of their own.
        if agent.code is None:
            with suppress(psutil.NoSuchProcess):
                for rank in psutil.Process(agent.pid).children():
                    rank.kill()


def test_two_agents_restart_a_killed_rank_into_the_same_unnamed_run(survive):
    forked = ("--run-path", "--start-method=fork")  # This spares each rank the import of torch.
    survive("c10d", 1, "rank", *forked, PROJECT / SCRIPT, "milepost")


@pytest.mark.soak
@pytest.mark.parametrize("victim", ["rank", "agent", "machine"])
@pytest.mark.parametrize("node", [0, 1])
@pytest.mark.parametrize("setup", ["static", "c10d", "fresh stores", "fresh stores, the script's group"])
def test_two_agents_survive_any_kill(survive, setup, node, victim):
    if setup == "c10d" and node == 1 and victim != "rank":
        pytest.skip("torchrun fails before it starts a rank: its old agent tells a new one nothing of the shared store")
    owner = "script" if "script" in setup else "milepost"
    name = ["a"] if node == 0 and victim != "rank" else []  # With all agents new, it is another job.
    env = FRESH_STORES if "fresh" in setup else None
    survive("static" if setup == "static" else "c10d", node, victim, PROJECT / SCRIPT, owner, *name, env=env)
