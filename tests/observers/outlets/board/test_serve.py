import json
import os
import signal
import socket
import stat
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import unquote

import psutil
import pytest
from pymongo import MongoClient

from milepost.analysis.reading.metrics import interesting
from milepost.core.errors import MilepostError
from milepost.observers.outlets.board import programs
from milepost.observers.outlets.board.columns import seed_metrics
from tests.support.mongod import Mongod
from tests.support.processes import wait_until

RUN = "/sacred/api/v1/Runs/7"


def ask(board, path, method="GET", **headers):
    with closing(HTTPConnection(board.origin.removeprefix("http://"), timeout=30)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode(), response.headers


def notes(board):
    """As Omniboard serves them; None while it has no database."""
    status, body, _ = ask(board, f"{RUN}?token={board.token}")
    return json.loads(body)["omniboard"]["notes"] if status == 200 else None


def assert_private(board):
    wrong = board.token[::-1]
    handshake = {"Connection": "Upgrade", "Upgrade": "websocket"}
    paths = ["/", "/sacred", "/favicon.ico", "/api/v1/databases", "//", RUN, f"{RUN}?token=", f"{RUN}?token={wrong}"]
    answers = [ask(board, path) for path in paths]
    answers += [ask(board, RUN, method) for method in ("DELETE", "PUT", "POST", "OPTIONS")]
    answers += [ask(board, RUN, **handshake), ask(board, RUN, Cookie=f"a=; b; milepost-board-1={wrong}")]
    assert {(status, "the address that" in body) for status, body, _ in answers} == {(403, True)}
    assert board.output.count(board.token) == 1
    assert not any(board.token in word for server in board.servers() for word in server.cmdline())


def can_connect_as(user, path):
    connect = "require('net').connect(process.argv[1], () => process.exit(0))"
    command = [programs.find_program("node"), "-e", connect, path]
    return subprocess.run(command, user=user, cwd="/", capture_output=True).returncode == 0


def listening(server):
    return {one.laddr.ip for one in server.net_connections() if one.status == psutil.CONN_LISTEN}


def has_ended(server):
    try:
        return server.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_servers_admit_only_their_owner_come_back_when_killed_end_with_the_command_and_keep_notes(board, tmp_path):
    data = tmp_path / "runs/.board"
    with Mongod(data) as open_to_all, MongoClient(open_to_all.url("milepost"), journal=True) as client:
        client.milepost.runs.insert_one({"_id": 7, "omniboard": {"notes": "keep"}})
    (data / "data").rename(data / "mongodb")
    data.chmod(0o777)

    first = board(env={"TMPDIR": tmp_path}).ready()
    assert_private(first)
    assert notes(first) == "keep"
    socket_path = Path(unquote(first.database.split("/")[2]))
    assert [stat.S_IMODE(folder.stat().st_mode) for folder in (data, socket_path.parent)] == [0o700, 0o700]
    if os.geteuid() == 0:
        assert can_connect_as("root", socket_path) and not can_connect_as("nobody", socket_path)
    assert "already showing" in board().expect(2).output

    # Through a tunnel, the browser knows the board by another port.
    status, _, headers = ask(first, f"/sacred?a=1&token={first.token}", Host="localhost:8123", Accept="text/html")
    assert (status, headers["Location"]) == (303, "/sacred?a=1")
    tunnelled = {"Host": "localhost:8123", "Cookie": headers["Set-Cookie"].split(";")[0]}

    for server in first.servers():
        server.kill()
    with pytest.raises(OSError, match="in use"):
        socket.create_server(("127.0.0.1", int(first.origin.rpartition(":")[2])))
    first.wait_for("Omniboard ended")
    assert wait_until(lambda: notes(first)) == "keep"
    assert ask(first, RUN, Origin="http://localhost:8123", **tunnelled)[0] == 200
    assert ask(first, RUN, Origin="http://localhost:8124", **tunnelled)[0] == 403
    assert_private(first)
    servers = first.servers()
    assert [listening(server) for server in servers if server.name() == "mongod"] == [set()]
    assert [listening(server) for server in servers if server.name() != "mongod"] == [{"127.0.0.1"}]
    first.send(signal.SIGTERM)
    first.expect(0)
    assert all(map(has_ended, servers)) and not socket_path.parent.exists()

    second = board().ready()
    assert notes(second) == "keep" and second.token != first.token
    servers = second.servers()
    second.send(signal.SIGKILL if sys.platform == "linux" else signal.SIGHUP)
    wait_until(lambda: all(map(has_ended, servers)), timeout=20)


@pytest.mark.soak
def test_a_password_reaches_omniboard_unseen_and_a_hung_omniboard_is_replaced(board, tmp_path):
    with Mongod(tmp_path / "server", "--auth") as server:
        with MongoClient(server.url("admin")) as client:
            client.admin.command("createUser", "ada", pwd="sesame", roles=["root"])
        url = f"mongodb://ada:sesame@127.0.0.1:{server.port}"
        with MongoClient(url) as client:
            client.sacred.runs.insert_one({"_id": 7, "omniboard": {"notes": "private"}})
        wrong = board(env={"MILEPOST_MONGO_URL": url.replace("sesame", "barley")}).expect(1)
        assert "refused the user name and password" in wrong.output and "barley" not in wrong.output

        shown = board(env={"MILEPOST_MONGO_URL": url}).ready()
        (omniboard,) = shown.servers()
        assert "sesame" not in " ".join(omniboard.cmdline())
        omniboard.suspend()
        shown.wait_for("does not answer")
        assert wait_until(lambda: notes(shown)) == "private"
        assert_private(shown)
        servers = shown.servers()
        shown.send(signal.SIGHUP)
        assert "sesame" not in shown.expect(0).output
        assert all(map(has_ended, [omniboard, *servers]))


def test_a_busy_port_is_refused(board):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert f"port {port} cannot be used" in board(port=port).expect(2).output


def test_each_missing_program_is_named_with_the_way_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setattr(programs, "__file__", str(tmp_path / "milepost/observers/outlets/board/programs.py"))
    with pytest.raises(MilepostError, match=r"conda-forge mongodb.*conda-forge nodejs.*npm install"):
        programs.require_programs("mongod", "node", "omniboard")


def test_columns_that_users_made_or_deleted_stay_so(mongo_url):
    with MongoClient(mongo_url) as client:
        db = client.get_default_database()
        columns = db["omniboard.metric.columns"]
        columns.insert_one({"name": "loss", "metric_name": "mine", "extrema": "max"})
        db.runs.insert_one({"info": {"metrics": [{"name": "loss/total_loss"}, {"name": "eval/fd"}]}})
        seed_metrics(db, interesting)
        columns.delete_one({"name": "fd_last"})
        seed_metrics(db, interesting)
        assert {one["name"]: one["metric_name"] for one in columns.find()} == {"loss": "mine", "fd_best": "eval/fd"}


def test_the_total_loss_gets_a_column_only_for_a_run_that_has_no_critics(mongo_url):
    with MongoClient(mongo_url) as client:
        db = client.get_default_database()

        def shown_after(*names):
            db.runs.insert_one({"info": {"metrics": [{"name": name} for name in names]}})
            seed_metrics(db, interesting)
            return set(db["omniboard.metric.columns"].distinct("metric_name"))

        own = {"loss/vsd_loss", "loss/fake_score_loss"}
        assert shown_after("loss/total_loss", *own) == own
        assert shown_after("loss/total_loss") == {"loss/total_loss", *own}


def test_a_loop_of_ones_own_gets_columns_for_its_leading_metrics(mongo_url):
    with MongoClient(mongo_url) as client:
        db = client.get_default_database()
        names = ["alpha", "train/loss", "train/loss (non-finite)", "val/loss", "val/acc.top1"]
        db.runs.insert_one({"info": {"metrics": [{"name": name} for name in names]}})
        seed_metrics(db, interesting)
        columns = {one["name"]: one["metric_name"] for one in db["omniboard.metric.columns"].find()}
        assert columns == {"train_loss_last": "train/loss", "val_loss_last": "val/loss"}
