import json
import signal
import socket
import sys
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
from pymongo import MongoClient

from milepost.core.errors import MilepostError
from milepost.observers.board import programs
from milepost.observers.board.columns import seed_columns
from tests.support.mongod import Mongod
from tests.support.processes import wait_until


def notes(board):
    """As Omniboard serves them; None while it is down."""
    try:
        with build_opener(ProxyHandler({})).open(f"{board.url}/api/v1/Runs/7", timeout=1) as response:
            return json.load(response)["omniboard"]["notes"]
    except OSError:
        return None


def listening(server):
    return {one.laddr.ip for one in server.net_connections() if one.status == psutil.CONN_LISTEN}


def has_ended(server):
    try:
        return server.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_servers_stay_on_loopback_come_back_when_killed_end_with_the_command_and_keep_notes(board):
    first = board().ready()
    with MongoClient(first.database) as client:
        client.get_default_database().runs.insert_one({"_id": 7, "omniboard": {"notes": "keep"}})
    assert "already showing" in board().expect(2).output
    (omniboard,) = [server for server in first.servers() if server.name() != "mongod"]
    omniboard.kill()
    first.wait_for("Omniboard ended")
    assert wait_until(lambda: notes(first)) == "keep"
    servers = first.servers()
    assert [listening(server) for server in servers] == [{"127.0.0.1"}] * 2
    first.send(signal.SIGTERM)
    first.expect(0)
    assert all(map(has_ended, servers))

    second = board().ready()
    assert notes(second) == "keep"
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
        servers = shown.servers()
        shown.send(signal.SIGHUP)
        assert "sesame" not in shown.expect(0).output
        assert all(map(has_ended, [omniboard, *servers]))


def test_a_busy_port_is_refused(board):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert f"port {port} cannot be used" in board(port).expect(2).output


def test_each_missing_program_is_named_with_the_way_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setattr(programs, "__file__", str(tmp_path / "milepost/observers/board/programs.py"))
    with pytest.raises(MilepostError, match=r"conda-forge mongodb.*conda-forge nodejs.*npm install"):
        programs.require_programs("mongod", "node", "omniboard")


def test_columns_that_users_made_or_deleted_stay_so(mongo_url):
    with MongoClient(mongo_url) as client:
        db = client.get_default_database()
        columns = db["omniboard.metric.columns"]
        columns.insert_one({"name": "loss", "metric_name": "mine", "extrema": "max"})
        db.runs.insert_one({"info": {"metrics": [{"name": "loss/total_loss"}, {"name": "eval/fd"}]}})
        seed_columns(db)
        columns.delete_one({"name": "fd_last"})
        seed_columns(db)
        assert {one["name"]: one["metric_name"] for one in columns.find()} == {"loss": "mine", "fd_best": "eval/fd"}
