"""Alerts on their way to a real server."""

import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import milepost
from milepost.cli import main
from milepost.core.errors import StateError, UsageError
from tests.support.processes import wait_until
from tests.support.ways_in import WAYS

SCRIPT = "tests/support/alerting.py"
TOKEN = "plainword"  # Nothing about it looks like a secret.


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        code = 200
        if self.path == "/hung":
            self.server.released.wait()
        elif self.server.refusals:
            self.server.refusals -= 1
            code = 500
        else:
            self.server.messages.append(message)
        self.send_response(code)
        self.end_headers()

    def log_message(self, *unused):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hook) as server:
        server.messages, server.refusals, server.released = [], 0, threading.Event()
        server.url = f"json://127.0.0.1:{server.server_port}"
        server.texts = lambda: sorted(message["message"].split("\n")[0] for message in server.messages)
        monkeypatch.setenv("MILEPOST_ALERT_URL", f"{server.url}/{TOKEN}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


def test_each_goes_out_once_over_a_kill_and_past_a_hung_service_and_the_url_stays_secret(
    server, launch, tmp_path, capsys
):
    urls = {"MILEPOST_ALERT_URL": f"{server.url}/hung?rto=600, {server.url}/{TOKEN}"}
    killed = launch(SCRIPT, "kill", 0, env=urls).expect(-signal.SIGKILL)
    wait_until(lambda: len(server.messages) == 2)
    failed = launch(SCRIPT, "fail", 0, env=urls).expect(1)
    assert "is slow" in failed.output
    wait_until(lambda: len(server.messages) == 3)
    assert [(one["title"], one["type"], one["message"]) for one in server.messages] == [
        ("Milepost run a", "warning", "loss is nan\n(run a, step 3)"),
        ("a: Speed", "warning", "rank 0 is <slow>\n(run a, step 3)"),
        ("Milepost run a", "failure", "the run has failed: ConnectionError: ***\n(run a, step 5)"),
    ]
    assert TOKEN not in killed.output + failed.output.partition("Traceback")[0]  # Python prints the script's error.
    files = [path for path in (tmp_path / "runs").rglob("*") if path.is_file()]
    assert not [path for path in files if TOKEN.encode() in path.read_bytes()]
    with pytest.raises(SystemExit):
        main(["show", "a", "--root", str(tmp_path / "runs")])
    assert "3  warning  Speed: rank 0 is <slow>" in capsys.readouterr().out


def test_a_malformed_url_is_refused_at_launch_and_not_shown(server, monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("MILEPOST_ALERT_URL", f"{server.url} nosuch://{TOKEN}")
    with pytest.raises(UsageError, match=r"MILEPOST_ALERT_URL cannot be used: .* URL 2 of 2") as refusal:
        milepost.start("a", root=tmp_path)
    assert TOKEN not in str(refusal.value) + "".join(capfd.readouterr()) and not list(tmp_path.iterdir())


@pytest.mark.parametrize("culprit", [1, pytest.param(-1, marks=pytest.mark.soak)])
def test_ranks_speak_once_and_one_alone_is_heard(server, launch_ranks, tmp_path, culprit):
    launch_ranks(2, SCRIPT, "fail", culprit).expect(1)
    wait_until(lambda: len(server.messages) >= 4)
    nan, alone, shared, failure = server.texts()
    assert (nan, alone) == ("loss is nan", "only here") and shared.endswith("is <slow>")
    assert failure.endswith("on rank 1: ConnectionError: ***" if culprit == 1 else "ConnectionError: ***")
    assert sorted(alert.text for alert in milepost.open(tmp_path / "runs")["a"].alerts) == server.texts()


@pytest.mark.soak
def test_the_second_rank_tells_of_a_failure_if_the_first_was_killed(server, launch_ranks):
    launch_ranks(3, SCRIPT, "kill", 0).expect(-signal.SIGKILL, 1, 1)
    (failure,) = [text for text in server.texts() if "failed" in text]
    assert "on rank 1" in failure


@pytest.mark.soak
def test_a_refused_alert_is_sent_again(server, tmp_path, caplog):
    server.refusals = 1
    with milepost.start("a", root=tmp_path) as run:
        run.alert("again")
        wait_until(lambda: server.messages)
    assert server.texts() == ["again"] and "did not take an alert" in caplog.text and TOKEN not in caplog.text


@pytest.mark.soak
@pytest.mark.parametrize("way", WAYS)
def test_a_failure_is_sent_through_every_way_in(server, launch, way):
    launch("tests/support/ways_in.py", env={"WAY": way, "AT": "5 fail"}).expect(1)
    wait_until(lambda: server.messages)
    assert server.texts() == ["the run has failed: ZeroDivisionError"]


def test_a_failure_before_the_attempt_begins_is_sent(server, tmp_path):
    with pytest.raises(StateError) as refusal:
        milepost.start("a", state={"model": object()}, root=tmp_path)
    wait_until(lambda: server.messages)
    assert str(refusal.value) in server.texts()[0] and not list(tmp_path.iterdir())
