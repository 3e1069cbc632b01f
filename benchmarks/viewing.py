"""How soon `milepost view` shows its first charts, beside Trackio and TensorBoard, and how it takes 10,000 runs.

Each turn starts a new server and a new browser profile. A server gets the time to load what it loads unasked.
"""

import json
import os
import re
import shutil
import socket
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.request import ProxyHandler, build_opener

import numpy as np
import psutil
from playwright.sync_api import Browser, Page

import milepost
from benchmarks.many_runs import multiply, train_originals
from benchmarks.measure import Row, listed, rounded, seconds
from tests.support.browser import chromium

RUNS, POINTS, MANY = 100, 100_000, 10_000
METRICS = ("train/loss", "train/grad_norm", "train/accuracy")
ROUNDS = 3
PATIENCE_MS = 180_000
_TRAINING = """
import time, milepost
with milepost.start("live") as run:
    for step in run.steps(10**6):
        run.log({"train/loss": 1.0, "train/now": time.time()})
        time.sleep(0.05)
"""


class Viewer(NamedTuple):
    command: list[str]
    address: Callable[[subprocess.Popen[str]], str]  # Returns once the server has loaded the runs.
    wait_for_chart: Callable[[Page], object]


def _values(points: int) -> list[dict[str, float]]:
    noise = np.random.default_rng(0).random((points, len(METRICS)))
    curves = np.geomspace(3, 0.1, points)[:, None] * (1 + 0.3 * noise)
    return [dict(zip(METRICS, row, strict=True)) for row in curves.tolist()]


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def _await(address: str, is_ready: Callable[[bytes], bool] = bool) -> None:
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while time.monotonic() < deadline:
        with suppress(OSError), build_opener(ProxyHandler({})).open(address) as response:
            if is_ready(response.read()):
                return
        time.sleep(0.1)
    raise TimeoutError(f"{address} did not get ready")


def _see(page: Page, selector: str) -> None:
    """Playwright's own wait looks only twice a second."""
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while not page.locator(selector).count():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{selector} did not appear")
        time.sleep(0.05)


def _milepost_on(root: Path) -> Viewer:
    def address(server: subprocess.Popen[str]) -> str:
        assert server.stdout is not None
        return re.findall(r"http\S+", server.stdout.readline())[0]

    command = [sys.executable, "-m", "milepost", "view", "--root", str(root), "--port", "0"]
    return Viewer(command, address, lambda page: _see(page, ".chart .note:empty"))


def _fill_milepost(root: Path, runs: int, values: list[dict[str, float]]) -> Viewer:
    with milepost.start("run-000", {"lr": 0.1}, root=root) as run:
        for _, row in zip(run.steps(len(values)), values, strict=True):
            run.log(row)
    for number in range(1, runs):
        shutil.copytree(run.path, root / f"run-{number:03d}")
    return _milepost_on(root)


def _fill_trackio(folder: Path, runs: int, values: list[dict[str, float]]) -> Viewer:
    """It fixes its folder when it is imported, so each size is a project in `TRACKIO_DIR`."""
    from trackio.sqlite_storage import SQLiteStorage

    project = folder.name
    SQLiteStorage.bulk_log(project, "run-000", values, range(1, len(values) + 1), config={"lr": 0.1})
    with sqlite3.connect(Path(os.environ["TRACKIO_DIR"], f"{project}.db")) as database:
        for name in (f"run-{number:03d}" for number in range(1, runs)):
            database.execute(
                "INSERT INTO metrics (run_id, run_name, timestamp, step, metrics) "
                "SELECT ?, ?, timestamp, step, metrics FROM metrics WHERE id <= ?",
                (name, name, len(values)),
            )
    database.close()
    port = _free_port()
    options = f"open_browser=False, share=False, block_thread=True, host='127.0.0.1', server_port={port}"
    show = f"import trackio; trackio.show({project!r}, {options})"

    def address(server: subprocess.Popen[str]) -> str:
        _await(f"http://127.0.0.1:{port}/")
        return f"http://127.0.0.1:{port}/?project={project}"

    return Viewer([sys.executable, "-c", show], address, lambda page: _see(page, "canvas.marks, svg.marks"))


def _fill_tensorboard(folder: Path, runs: int, values: list[dict[str, float]]) -> Viewer:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    writer = EventFileWriter(str(folder / "run-000"), max_queue_size=10_000)
    for step, row in enumerate(values, 1):
        points = [{"tag": name, "simple_value": value} for name, value in row.items()]
        writer.add_event(Event(step=step, wall_time=time.time(), summary={"value": points}))
    writer.close()
    for number in range(1, runs):
        shutil.copytree(folder / "run-000", folder / f"run-{number:03d}")
    port = _free_port()

    def is_loaded(content: bytes) -> bool:
        return sum(len(tags) == len(METRICS) for tags in json.loads(content).values()) == runs

    def address(server: subprocess.Popen[str]) -> str:
        _await(f"http://127.0.0.1:{port}/data/plugin/scalars/tags", is_loaded)
        return f"http://127.0.0.1:{port}/"

    def wait_for_chart(page: Page) -> None:
        _see(page, "scalar-card line-chart")
        _see(page, "scalar-card-component:not(:has(mat-spinner)) line-chart .x-axis text")

    options = ["--logdir", str(folder), "--host", "127.0.0.1", "--port", str(port)]
    return Viewer([sys.executable, "-m", "tensorboard.main", *options], address, wait_for_chart)


@contextmanager
def _running(command: list[str], **options: object) -> Iterator[subprocess.Popen[str]]:
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, **options)
    try:
        yield process
    finally:
        for one in [*process.children(recursive=True), process]:
            one.kill()
        process.wait()


@contextmanager
def _page(browser: Browser) -> Iterator[Page]:
    with browser.new_context(viewport={"width": 1366, "height": 768}) as context:
        context.set_default_timeout(PATIENCE_MS)
        yield context.new_page()


def _first_chart(browser: Browser, viewer: Viewer) -> tuple[float, float]:
    """The seconds from opening the page, and from starting the command."""
    with _page(browser) as page:
        started = time.perf_counter()
        with _running(viewer.command) as server:
            address = viewer.address(server)
            opened = time.perf_counter()
            page.goto(address, wait_until="commit")
            viewer.wait_for_chart(page)
            page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")  # It is painted.
            now = time.perf_counter()
            return now - opened, now - started


def _beside_peers(browser: Browser, scratch: Path, runs: int, points: int) -> Row:
    values = _values(points)
    fills = {"Milepost": _fill_milepost, "Trackio": _fill_trackio, "TensorBoard": _fill_tensorboard}
    viewers = {name: fill(scratch / f"{name}{runs}", runs, values) for name, fill in fills.items()}
    times = defaultdict(list)
    late = []
    for _ in range(ROUNDS):
        for name in [name for name in viewers if name not in late]:
            try:
                times[name].append(_first_chart(browser, viewers[name]))
            except TimeoutError:
                late.append(name)
    opened = {name: statistics.median(one for one, _ in times[name]) for name in viewers if name not in late}
    started = {name: statistics.median(one for _, one in times[name]) for name in opened}
    peer = min(opened.keys() - {"Milepost"}, key=opened.__getitem__)
    figures = [listed(opened, "s from opening the page"), listed(started, "from starting the command")]
    figures += [f"{name} showed none in {PATIENCE_MS // 1000} s" for name in late]
    return Row(
        f"the page's first chart, of {runs} runs with {points:,} points a curve",
        f"{rounded(opened[peer] / opened['Milepost'])}× sooner than {peer}, the faster peer",
        "within 2 s of opening the page",
        opened["Milepost"] <= 2,
        "; ".join(figures),
    )


def _new_points(browser: Browser, root: Path) -> Row:
    """A run logs the time, so the newest point on the chart tells its own age."""
    viewer = _milepost_on(root)
    newest = """[...charts.values()].find(one => one.figure.id === "chart-train/now")?.data?.series[0].y.at(-1)"""
    training = _running([sys.executable, "-c", _TRAINING], env={**os.environ, "MILEPOST_ROOT": str(root)})
    with training, _running(viewer.command) as server, _page(browser) as page:
        page.goto(viewer.address(server))
        _see(page, '[id="chart-train/now"] .note:empty')
        ages = []
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            ages.append(time.time() - page.evaluate(newest))
            time.sleep(0.1)
    figures = {"median": statistics.median(ages), "greatest": max(ages)}
    work = f"the age of the newest point on the page, of a live run among those {RUNS}"
    return Row(work, f"at most {max(ages):.1f} s", "within 3 s", max(ages) <= 3, listed(figures, "s"))


def _table(browser: Browser, root: Path) -> Row:
    viewer = _milepost_on(root)
    command = [sys.executable, "-m", "milepost", "ls", "--root", str(root)]
    listing = seconds(lambda: subprocess.run(command, check=True, capture_output=True))
    times = {}
    with _page(browser) as page:
        started = time.perf_counter()
        with _running(viewer.command) as server:
            page.goto(f"{viewer.address(server)}&tab=table")
            _see(page, "#rows td")
            times["first rows"] = time.perf_counter() - started
            _see(page, f'#pages:has-text("{MANY:,} runs")')
            times["all read"] = time.perf_counter() - started
            actions = {
                "sort": (lambda: page.click('th a:text-is("step")'), 'th[aria-sort]:has-text("step")'),
                "next page": (lambda: page.click("#next"), '#pages:has-text("page 2 of")'),
                "filter": (lambda: page.fill("#filter", "status=dead"), f'#pages:has-text("{MANY // 5:,} of")'),
            }
            for name, (act, outcome) in actions.items():
                times[name] = seconds(lambda act=act, outcome=outcome: (act(), _see(page, outcome)))
            memory = psutil.Process(server.pid).memory_info().rss
    slowest = max(times[name] for name in actions)
    return Row(
        f"sort, filter or turn the page in a table of {MANY:,} runs",
        f"{rounded(listing / slowest)}× sooner than `milepost ls` lists them",
        "within a second",
        slowest <= 1,
        f"{listed({**times, 'ls': listing}, 's')}; the server holds {memory / 1e6:.0f} MB",
    )


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name, chromium() as browser:
        scratch = Path(name)
        os.environ["TRACKIO_DIR"] = str(scratch / "trackio")
        yield _beside_peers(browser, scratch, RUNS // 10, POINTS // 10)
        yield _beside_peers(browser, scratch, RUNS, POINTS)
        yield _new_points(browser, scratch / f"Milepost{RUNS}")
        originals = train_originals(scratch / "originals", "large")
        yield _table(browser, multiply(originals, scratch / "runs", range(MANY)))
