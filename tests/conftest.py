"""Fixtures that tests of several layers share."""

import gc
import os
import signal
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from tests.support.mongod import Mongod, find_mongod
from tests.support.processes import Process
from tests.support.ranks import World

_IN_MEMORY = "/dev/shm"

# Test processes share the cores, and torch's threads spin while they wait for one that has no core.
os.environ["OMP_NUM_THREADS"] = "1"
# Each of the thousands of runs would ask git about this clone. Tests of that record make a repository of their own.
os.environ["GIT_CEILING_DIRECTORIES"] = str(Path(__file__).parents[1])
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
for _name in [name for name in os.environ if name.startswith(("MILEPOST_", "SLURM_", "TORCHELASTIC_", "WORLD_SIZE"))]:
    del os.environ[_name]
# After `make test &` the shell has us ignore it, and every process that a test interrupts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    # Only for the whole suite, which waits for tens of thousands of fsyncs. The workers inherit the folder.
    if config.getoption("numprocesses", None) and _has_room(_IN_MEMORY):
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", _IN_MEMORY)


def _has_room(folder):
    """The suite needs up to 2 GB. A container's /dev/shm often has 64 MB, or refuses to run programs."""
    if not os.access(folder, os.W_OK):
        return False
    disk = os.statvfs(folder)
    room = min(disk.f_bavail * disk.f_frsize, psutil.virtual_memory().available)
    return room > 4 * 2**30 and not disk.f_flag & os.ST_NOEXEC


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports leave a million objects and little garbage, so no collection need walk them, now or later."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("early") is None)
    for item in items:
        sys.modules.pop(item.module.__name__, None)  # See `_only_this_test_file`.


@pytest.fixture(autouse=True, scope="module")
def _only_this_test_file(request):
    """A run stores every file that was imported from the project, which need not be all the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, request.module.__name__, request.module)
        yield


@pytest.fixture(autouse=True, scope="module")
def _quick_garbage_collection():
    """Nor need they walk what earlier tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def quick_interpreters(monkeypatch):
    """Each new Python process imports torch a third sooner, since it seldom collects garbage."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "support" / "startup"), prepend=os.pathsep)


@pytest.fixture
def launch(tmp_path):
    """Starts a script, given by its path in the project, as a process that works in this test's folder."""
    started = []

    def start(script, *arguments, **options):
        started.append(Process(script, *arguments, cwd=tmp_path, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture
def launch_ranks(launch):
    """Starts a script as so many gloo ranks, with the environment that torchrun would give them."""
    return lambda size, script, *arguments: World(launch, size, script, arguments)


@pytest.fixture(scope="session")
def mongod(tmp_path_factory):
    if find_mongod() is None:
        reason = "there is no mongod on PATH or in .tools/mongodb/bin (conda-forge has it as `mongodb`)"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with Mongod(tmp_path_factory.mktemp("mongod")) as server:
        yield server


@pytest.fixture
def mongo_url(mongod):
    """An empty database of this test's own."""
    return mongod.url(f"test_{uuid.uuid4().hex[:12]}")
