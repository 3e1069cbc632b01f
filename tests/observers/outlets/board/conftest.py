"""A real `milepost board`, and a browser that can reach nothing but this machine."""

import os
import re
import shutil

import psutil
import pytest

from milepost.observers.outlets.board.programs import find_program
from tests.support.browser import CHROMIUM, chromium
from tests.support.processes import Process


def lack(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


class Board(Process):
    def ready(self):
        self.wait_for("Ctrl-C")
        self.url, self.origin, self.token = re.search(r"(http://\S+)/sacred\?token=(\w+)", self.output).group(0, 1, 2)
        self.database = re.search(r"mongodb://\S+", self.output)[0]
        return self

    def servers(self):
        return psutil.Process(self.pid).children()


@pytest.fixture
def board(tmp_path):
    """Starts the command on this test's root."""
    if missing := [name for name in ("mongod", "node", "omniboard") if not find_program(name)]:
        lack(f"missing: {', '.join(missing)} (see docs/how-to/mongodb.md)")
    (tmp_path / "runs").mkdir(exist_ok=True)
    started = []

    def start(*arguments, port=0, env=None):
        started.append(Board("src/milepost/__main__.py", "board", "--port", port, *arguments, cwd=tmp_path, env=env))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        if socket := re.search(r"%2Ftmp%2F(milepost-board-\w+)", process.output):  # A killed board leaves its folder.
            shutil.rmtree(f"/tmp/{socket[1]}", ignore_errors=True)


@pytest.fixture
def page():
    if not CHROMIUM:
        lack("there is no chromium on PATH")
    with chromium() as browser:
        # A laptop's window. The table draws only the columns that are in view.
        yield browser.new_page(viewport={"width": 1366, "height": 768})
