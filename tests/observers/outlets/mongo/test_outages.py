"""Live runs against a database that goes away, loses replies or asks for a password."""

import shlex
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import suppress

import pytest
from pymongo import MongoClient

import milepost
from milepost.observers.outlets.mongo import mirror
from tests.support.mongod import Mongod
from tests.support.processes import wait_until


class Training:
    """A loop that logs step / 7, and goes on for as long as the test asks."""

    def __init__(self, run, capsys):
        self.run, self.steps, self.step = run, run.steps(10**9), 0
        self._capsys, self._said = capsys, ""

    def until(self, condition):
        def advance():
            for _ in range(10):
                self.step = next(self.steps)
                self.run.log({"loss": self.step / 7})
            return condition()

        wait_until(advance)

    def said(self):
        self._said += self._capsys.readouterr().err
        return self._said


@pytest.fixture
def server(mongod, tmp_path):
    """A server of this test's own, not yet started."""
    server = Mongod(tmp_path / "server")
    yield server
    server.stop()


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(mirror, "UPDATE_SECONDS", 0.1)


def mirrored_steps(url):
    with MongoClient(url) as client:
        return (client.get_default_database().metrics.find_one({"name": "loss"}) or {"steps": [0]})["steps"][-1]


def assert_each_point_once(url, last):
    [run] = milepost.open(url).values()
    assert run.status == "COMPLETED"
    assert run.curve("loss").steps.tolist() == list(range(1, last + 1))
    assert run.curve("loss").values.tolist() == [step / 7 for step in range(1, last + 1)]
    with MongoClient(url) as client:
        db = client.get_default_database()
        assert sum(len(chunk["values"]) // 8 for chunk in db["milepost.chunks"].find()) == last
        [drawn] = db.metrics.find()
    assert drawn["steps"] == sorted(set(drawn["steps"]))
    assert (drawn["steps"][0], drawn["steps"][-1]) == (1, last)
    assert len(drawn["steps"]) == last or last > 4000
    assert drawn["values"] == [step / 7 for step in drawn["steps"]]


@pytest.mark.parametrize(
    ("seconds", "options"), [(5, "?serverSelectionTimeoutMS=200"), pytest.param(45, "", marks=pytest.mark.soak)]
)
def test_outage_loses_and_duplicates_nothing(server, tmp_path, capsys, seconds, options):
    url = server.start().url("lab")
    with milepost.start("a", root=tmp_path / "runs", mongo=url + options) as run:
        training = Training(run, capsys)
        training.until(lambda: mirrored_steps(url) > 0)
        server.stop()
        before, back = training.step, time.monotonic() + seconds
        training.until(lambda: time.monotonic() > back and "keeps trying" in training.said())
        reached = training.step
        assert reached > before + 1000 * seconds / 45
        server.start()
        training.until(lambda: mirrored_steps(url) >= reached and "caught up" in training.said())
    assert training.said().count("keeps trying") == 1
    assert_each_point_once(url, training.step)


def test_database_that_is_down_at_launch_is_caught_up_with(server, tmp_path, capsys, hurried):
    url = server.url("lab")
    with milepost.start("a", root=tmp_path / "runs", mongo=f"{url}?serverSelectionTimeoutMS=200") as run:
        training = Training(run, capsys)
        training.until(lambda: "cannot be reached" in training.said())
        server.start()
        training.until(lambda: "caught up" in training.said())
    assert_each_point_once(url, training.step)


def test_command_printed_at_exit_sends_the_rest(server, tmp_path, capsys, hurried):
    url = server.start().url("lab")
    with milepost.start("a", root=tmp_path / "my runs", mongo=url) as run:
        training = Training(run, capsys)
        training.until(lambda: mirrored_steps(url) > 0)
        server.stop()
        training.until(lambda: True)
    command = shlex.split(training.said().splitlines()[-1].partition("To send the rest: ")[2])
    server.start()
    subprocess.run([sys.executable, "-m", *command], check=True)
    assert_each_point_once(url, training.step)


class LossyProxy(socketserver.ThreadingTCPServer):
    """Passes every request on, but hangs up in place of the reply to each of the `doomed` writes."""

    daemon_threads = True

    def __init__(self, port, doomed):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.doomed = port, doomed

    def finish_request(self, client, _):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as server:
            while request := self._message(client):
                server.sendall(request)
                reply = self._message(server)
                if hit := next((one for one in self.doomed if self._encoded(*one) in request), None):
                    return self.doomed.remove(hit)
                client.sendall(reply)

    @staticmethod
    def _encoded(command, collection):
        return f"{command}\0".encode() + (len(collection) + 1).to_bytes(4, "little") + f"{collection}\0".encode()

    @staticmethod
    def _message(connection):
        head = connection.recv(4, socket.MSG_WAITALL)
        return head and head + connection.recv(int.from_bytes(head, "little") - 4, socket.MSG_WAITALL)


def test_dropped_reply_to_each_kind_of_write_duplicates_nothing(mongod, mongo_url, tmp_path, capsys, hurried):
    growing = [("insert", "milepost.chunks"), ("update", "metrics"), ("update", "runs")]
    first = [("insert", name) for name in ("runs", "fs.chunks", "fs.files")]
    first += [("update", "milepost.journals"), ("update", "milepost.records"), ("delete", "milepost.chunks")]
    with LossyProxy(mongod.port, first + growing) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        url = mongo_url.replace(f":{mongod.port}/", f":{proxy.server_address[1]}/") + "?serverMonitoringMode=poll"
        with milepost.start("a", root=tmp_path / "runs", mongo=url) as run:
            training = Training(run, capsys)
            training.until(lambda: not proxy.doomed and "caught up" in training.said())
            for write in growing:
                proxy.doomed.append(write)
                training.until(lambda: not proxy.doomed)
        proxy.shutdown()
    assert_each_point_once(mongo_url, training.step)


def test_wrong_password_is_named_even_after_an_outage_and_the_right_one_works(server, tmp_path, capsys, hurried):
    server.options = ("--auth",)
    right, wrong = (
        server.url("lab?authSource=admin").replace("//", f"//me:{word}@") for word in ("hunter%402", "hunter3")
    )
    with milepost.start("a", root=tmp_path / "runs", mongo=f"{wrong}&serverSelectionTimeoutMS=200") as run:
        training = Training(run, capsys)
        training.until(lambda: "cannot be reached" in training.said())
        with MongoClient(server.start().url("lab")) as client:
            client.admin.command("createUser", "me", pwd="hunter@2", roles=["root"])
        training.until(lambda: "refused the user name and password" in training.said())
    assert milepost.open(tmp_path / "runs")["a"].status == "COMPLETED"
    assert not milepost.open(right)

    with milepost.start("b", root=tmp_path / "runs", mongo=right) as run:
        second = Training(run, capsys)
        second.until(lambda: mirrored_steps(right) > 0)
    assert_each_point_once(right, second.step)
    assert "hunter" not in training.said() + second.said()
    assert not [path for path in (tmp_path / "runs").rglob("*.*") if path.is_file() and b"hunter3" in path.read_bytes()]
