"""One writer at a time, where `flock` is missing on one side or on both."""

import errno
import json
import os
import shutil
import signal
import socket
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import milepost
from milepost.core.errors import UsageError
from milepost.core.store import lock as locking
from milepost.core.store.checkpoints.holding import holding
from milepost.core.store.lease import OwnLease
from milepost.core.store.lock import RunLock
from tests.support import mounts
from tests.support.compare import assert_same_run
from tests.support.own_loop import train
from tests.support.processes import wait_until


@pytest.fixture(autouse=True)
def in_a_folder_with_short_leases(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mounts.with_short_leases(monkeypatch)


@pytest.fixture
def trainer(launch):
    """Starts a process that stays in step 6 until there is a file `go`."""
    at = [[6, "wait"], [6, "hold"]]
    return lambda **options: launch(mounts.SCRIPT, json.dumps({"at": at, **options})).wait_for("holding")


def status(root="runs"):
    return milepost.open(root)["a"].status


@pytest.mark.parametrize(
    ("theirs", "our_error"),
    [
        ({"workers": 1}, errno.ENOSYS),  # The worker outlives the trainer.
        pytest.param({"host": "other"}, errno.ENOLCK, marks=pytest.mark.soak),
        pytest.param({"host": "other", "has_flock": True}, errno.EOPNOTSUPP, marks=pytest.mark.soak),
        ({"host": "other", "has_flock": "on its own machine"}, None),
        pytest.param({"host": "other"}, None, marks=pytest.mark.soak),
    ],
)
def test_a_live_run_is_refused_and_a_killed_one_resumes(trainer, monkeypatch, theirs, our_error):
    if our_error is not None:
        mounts.without_flock(monkeypatch, our_error)
    process = trainer(**theirs)
    assert status() == "RUNNING"
    with pytest.raises(UsageError, match="is live"):
        train()
    process.send(signal.SIGKILL)  # Nobody collects its exit code yet, so it stays as a zombie.
    wait_until(lambda: status() == "DEAD")
    assert_same_run(train(), train(root="whole"))
    assert not list(Path("runs/a").glob(".*.lease"))


def test_a_stalled_trainer_keeps_its_run_on_this_machine_but_not_in_a_copy(trainer, monkeypatch):
    mounts.without_flock(monkeypatch)
    trainer().send(signal.SIGSTOP)
    shutil.copytree("runs", "copy")
    wait_until(lambda: status("copy") == "DEAD")
    assert status() == "RUNNING"
    with pytest.raises(UsageError, match="is live"):
        train()


def test_a_trainer_that_stalls_on_another_machine_is_taken_over_and_then_writes_nothing(trainer, monkeypatch):
    def files():
        return {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}

    mounts.without_flock(monkeypatch)
    stalled = trainer(host="other")
    stalled.send(signal.SIGSTOP)
    assert train().status == "COMPLETED"
    before = files()
    Path("go").touch()
    stalled.send(signal.SIGCONT)
    assert "taken this one for dead" in stalled.expect(1).output
    assert files() == before


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_another_machines_clock_neither_ends_its_lease_nor_prolongs_it(tmp_path, monkeypatch, skew):
    mounts.without_flock(monkeypatch)
    utime = os.utime
    monkeypatch.setattr(os, "utime", lambda path: utime(path, (time.time() + skew,) * 2))
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "other")
        theirs = OwnLease(tmp_path, "lock")
    theirs.renew()
    ours = RunLock(tmp_path / "lock")
    assert not ours.acquire(patience=0)
    theirs.release()
    theirs.path.write_bytes(b"")  # As a kill leaves it.
    os.utime(theirs.path)
    assert ours.acquire(patience=0)
    ours.release()


def test_a_flock_that_holds_on_one_machine_only_is_not_believed(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "other")
        theirs = OwnLease(tmp_path, "lock", has_flock=True)
    (tmp_path / "lock").touch()
    ours = RunLock(tmp_path / "lock")
    assert ours.is_held()
    monkeypatch.setattr("milepost.core.store.lease.BUSY_SECONDS", 0)  # As if the holder had stalled for a moment.
    assert not ours.is_held()
    table = [SimpleNamespace(mountpoint="/", opts="rw"), SimpleNamespace(mountpoint=tmp_path, opts="rw,localflock")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)
    monkeypatch.setattr(locking, "_locks_locally", {})
    assert ours.is_held() and not ours.acquire(patience=0)
    theirs.release()


def test_of_launches_that_all_find_the_run_free_exactly_one_gets_it(tmp_path, monkeypatch):
    mounts.without_flock(monkeypatch)
    locks = [RunLock(tmp_path / "lock") for _ in range(4)]
    together = threading.Barrier(len(locks))
    arrived = set()
    winners = []

    def announce_together(*arguments, **keywords):
        if threading.current_thread() not in arrived:
            arrived.add(threading.current_thread())
            together.wait()
        return OwnLease(*arguments, **keywords)

    monkeypatch.setattr(locking, "OwnLease", announce_together)
    threads = [threading.Thread(target=lambda one=one: one.acquire(0) and winners.append(one)) for one in locks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(winners) == 1
    winners[0].release()


def test_a_checkpoint_that_is_being_read_is_pruned_only_afterwards(monkeypatch):
    mounts.without_flock(monkeypatch)
    keep = {"keep_last": 1, "keep_first": False}
    (first,) = train(last=4, **keep).checkpoints
    with holding(lambda: first.path):
        assert [one.step for one in train(last=8, **keep).checkpoints] == [4, 8]
    assert [one.step for one in train(**keep).checkpoints] == [12]
