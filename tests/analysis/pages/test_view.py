"""`milepost view` as a real process, and its page in a real browser on a small laptop's screen."""

import io
import json
import math
import re
import shutil
import signal
import subprocess
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect

import milepost
from milepost.core.store.sweeps import Origin, Score
from tests.observers.conftest import quick_s3_clients, seaweed, url  # noqa: F401
from tests.observers.outlets.board import conftest as board
from tests.support.mongod import Mongod
from tests.support.processes import wait_until
from tests.support.stored_sweeps import store, sweep_of

TRAIN = "tests/support/viewed_training.py"
HOSTILE = "<img src=x onerror=document.title=1> $$x$$ {{7*7}} \"'&amp;+%41"
browser_page = board.page
expect.set_options(timeout=60_000)

# What Bokeh holds for a chart.
DRAWN = """name => {
  const chart = [...charts.values()].find(one => JSON.parse(one.figure.dataset.name) === name);
  if (!chart?.view || chart.isStale || updating.has(chart)) return null;
  const lines = ({ data }) => data.xs.map((x, index) => [[...x], [...data.ys[index]], data.colour[index]]);
  const { bold, faint, tails, bands, crosses } = chart.sources;
  const { x_range, y_scale } = chart.plot;
  return { bold: lines(bold), faint: lines(faint), tails: lines(tails), bands: lines(bands),
           crosses: [...crosses.data.x], range: [x_range.start, x_range.end], scale: y_scale.type };
}"""

# The points of a sweep's chart of scores, each with its place in the window.
SCORED = """name => {
  const chart = charts.get(document.getElementById(`scores-${name}`));
  if (!chart?.view || chart.isStale || updating.has(chart)) return null;
  const { left, top } = chart.place.getBoundingClientRect();
  const { x_scale, y_scale } = chart.view.frame;
  const { x, y, marker } = chart.sources.points.data;
  const point = (at) => [x[at], y[at], marker[at], left + x_scale.compute(x[at]), top + y_scale.compute(y[at])];
  const axis = chart.plot.xaxes[0];
  return { points: Object.fromEntries(chart.points.map(({ name }, at) => [name, point(at)])),
           labels: axis.formatter.doFormat(axis.ticker.ticks), scale: chart.plot.x_scale.type };
}"""


@pytest.fixture
def page(browser_page):
    browser_page.set_viewport_size({"width": 1280, "height": 680})
    browser_page.faults = []
    browser_page.on("pageerror", browser_page.faults.append)
    browser_page.on("console", lambda said: said.type in ("warning", "error") and browser_page.faults.append(said.text))
    return browser_page


@pytest.fixture
def view(launch):
    def start(*arguments):
        process = launch("src/milepost/__main__.py", "view", "--port", 0, *arguments).wait_for("Ctrl-C")
        process.url = re.search(r"http://\S+", process.output)[0]
        process.at = lambda path: process.url.replace("/?", f"/{path}?")
        return process

    return start


def fetch(address):
    try:
        with build_opener(ProxyHandler({})).open(address) as response:
            return response.status, response.read()
    except HTTPError as error:
        return error.code, error.read()


def drawn(page, name, condition=lambda chart: True, holding=DRAWN):
    """A chart, once it meets the condition."""

    def look():
        chart = page.evaluate(holding, name)
        return chart if chart and condition(chart) else None

    return wait_until(look, timeout=60)


def steps_are(last):
    return lambda chart: chart["bold"] and chart["bold"][0][0] == list(range(1, last + 1))


def zoom(page, name, start, stop):
    """Drag between two fractions of a chart's width."""
    box = page.locator(f'[id="chart-{name}"] .plot').bounding_box()
    page.mouse.move(box["x"] + box["width"] * start, box["y"] + 60)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * stop, box["y"] + 90, steps=4)
    page.mouse.up()
    page.wait_for_url(re.compile("start="))


def names(page):
    return page.locator("#rows td.name").all_inner_texts()


@pytest.mark.early
@pytest.mark.usefixtures("quick_interpreters")
def test_the_page_follows_a_run_that_trains_is_killed_and_is_resumed_by_the_command_it_shows(
    view, page, launch, tmp_path
):
    server = view()
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(f"{server.url}&smooth=0")
    expect(page.locator("#none")).to_contain_text("There are no runs in runs yet")

    allowed = tmp_path / "allowed"
    allowed.write_text("15")
    training = launch(TRAIN, "a").wait_for("waiting at 15")
    assert drawn(page, "train/loss", steps_are(15))["bold"][0][1] == [1 / step for step in range(1, 16)]
    expect(page.locator("#rows")).to_contain_text("running")

    # New points come into a zoom that stays, in every chart.
    page.locator('[id="chart-train/loss"]').focus()
    page.keyboard.press("-")
    page.wait_for_url(re.compile("stop="))
    zoomed = drawn(page, "train/loss")["range"]
    allowed.write_text("33")
    for name in ("train/loss", "train/noise"):
        assert drawn(page, name, steps_are(math.ceil(zoomed[1])))["range"] == zoomed
    expect(page.locator('[id="chart-train/loss"]')).to_be_focused()
    page.keyboard.press("0")
    drawn(page, "train/loss", steps_are(33))

    training.wait_for("waiting at 33").kill()
    expect(page.locator("#rows")).to_contain_text("dead")
    page.keyboard.press("4")
    command = page.locator("#advice-resume pre").inner_text()
    allowed.write_text("200")
    done = subprocess.run(command, shell=True, cwd="/", capture_output=True, text=True)
    assert "continues from step 20" in done.stderr, done.stderr
    expect(page.locator("#rows")).to_contain_text("completed")
    expect(page.locator("#advice-resume")).to_have_count(0)
    expect(page.locator(".attempt").first).to_contain_text("from step 0 to 33, abandoned after 20")
    expect(page.locator(".attempt").last).to_contain_text("verified")

    # The commands of a checkpoint work.
    page.get_by_title("checkpoint 40").click()
    export = page.locator("#advice-export pre").inner_text()
    launch("src/milepost/__main__.py", *export.split()[1:]).expect()
    assert milepost.open(tmp_path / "a-40.h5").curve("train/loss").steps[-1] == 40
    launch(TRAIN, *re.findall("'(.*?)'", page.locator("#advice-fork pre").inner_text())).expect()
    expect(page.locator('[id="member-a-from-40"]')).to_contain_text("forked from a at step 40")

    page.keyboard.press("1")
    page.get_by_label("Draw a-from-40").click()
    page.get_by_label("Abandoned tails").click()
    chart = drawn(page, "train/noise", lambda chart: chart["tails"] and len(chart["bold"]) == 1)
    assert chart["bold"][0][1] == milepost.open(tmp_path / "runs")["a"].curve("train/noise").values.tolist()
    assert chart["tails"][0][0] == list(range(21, 34))

    page.keyboard.press("3")
    expect(page.locator("#media-said pre")).to_have_text("<b>100</b>")
    page.get_by_role("slider").focus()
    for _ in range(7):
        page.keyboard.press("ArrowLeft")
    expect(page.locator("#media-said pre")).to_have_text("<b>30</b>")
    sources = page.locator("#media-sample img").evaluate_all("all => all.map(one => one.src)")
    pictures = [Image.open(io.BytesIO(fetch(source)[1])) for source in sources]
    assert [(one.size, one.getpixel((0, 0))[0]) for one in pictures] == [((480, 320), 30), ((320, 480), 30)]
    assert not page.faults and all(one.startswith((server.url.partition("?")[0], "data:")) for one in requests)

    server.send(signal.SIGINT)
    assert server.expect().output.count("\n") == 1
    expect(page.locator("#problem")).to_contain_text("start it again")
    expect(page.locator("#media-said pre")).to_have_text("<b>30</b>")


def test_runs_are_sorted_filtered_selected_and_grouped_and_the_address_holds_the_view(view, page, tmp_path):
    def loss(lr, seed, step):
        return 50.0 if (seed, step) == (1, 4321) else lr + seed / 10 + (step % 7) / 1000

    for lr in (1, 2):
        for seed in (0, 1):
            name = f"lr{lr}-s{seed}"
            config = {"optimizer": {"lr": lr}, "seed": seed, "out_dir": f"out/{name}", "width": 8}
            with milepost.start(name, config, root=tmp_path / "runs", tags=["odd"] * seed) as run:
                for step in run.steps(6000):
                    run.log({"loss": loss(lr, seed, step), "tokens": 10 * step})
                run.log({"val/loss": 1 / lr if seed else math.nan})
    server = view()
    page.goto(f"{server.url}&tab=table")
    expect(page.locator("#pages")).to_contain_text("4 runs")
    headings = [text.strip(" ×").replace("\n", "") for text in page.locator("#rows th").all_inner_texts()]
    assert headings[4:9] == ["loss", "val/loss", "tokens", "optimizer.lr", "seed"] and "out_dir" not in headings
    page.get_by_label("Remove the column tokens").click()
    expect(page.locator("th.metric")).to_have_count(2)
    page.locator("#column").select_option("loss:min")
    page.get_by_role("link", name="loss:min", exact=True).click()
    wait_until(lambda: names(page) == ["lr1-s0", "lr1-s1", "lr2-s0", "lr2-s1"])
    page.keyboard.press("/")
    page.keyboard.type("optimizer.lr > 1e0 odd")
    wait_until(lambda: names(page) == ["lr2-s1"])
    expect(page.locator("#rows thead")).to_contain_text("width")  # A lone run shows its config.
    page.go_back()  # All that was typed is one step, and the box follows even while it has the focus.
    expect(page.locator("#filter")).to_have_value("")
    assert "sort=loss" in page.url
    page.locator("#filter").fill("lr=1")
    expect(page.locator("#refusal")).to_contain_text("Did you mean 'optimizer.lr'")
    page.locator("#filter").fill("")
    expect(page.locator("#refusal")).to_have_count(0)

    # The spike of one step outlives thinning and smoothing, and a zoom brings every point.
    page.get_by_role("link", name="Charts").click()
    page.get_by_label("Smoothing").select_option("0.99")
    chart = drawn(page, "loss", lambda chart: "smooth" in page.url and len(chart["faint"]) == 4)
    x, y, _ = chart["faint"][1]
    assert len(x) <= 2000 and (x[y.index(50)], chart["scale"]) == (4321, "LogScale")
    assert drawn(page, "val/loss")["crosses"] == [6000, 6000]
    zoom(page, "loss", 0.4, 0.5)
    chart = drawn(page, "loss", lambda chart: chart["faint"][0][0][0] > 1)
    steps = range(math.ceil(chart["range"][0]) - 1, math.floor(chart["range"][1]) + 2)
    assert chart["faint"][0][:2] == [list(steps), [loss(1, 0, step) for step in steps]]
    assert drawn(page, "tokens")["range"] == chart["range"]
    assert page.evaluate("tickLabels([0, 5e8, 1.5e9])") == ["0", "500M", "1.5B"]

    # A link that is clicked before the page has caught up keeps the change before it. Bokeh never frees a plot.
    plots = page.evaluate("Bokeh.documents.length")
    page.evaluate("change({ smooth: 0 }); document.querySelector('[data-key=\"2\"]').click()")
    page.locator("#column").wait_for()
    page.keyboard.press("1")
    assert drawn(page, "loss")["faint"] == [] and drawn(page, "tokens") and drawn(page, "val/loss")
    assert page.evaluate("Bokeh.documents.length") == plots

    page.locator("[name=scale]").select_option("linear")
    page.locator("[name=x]").select_option("tokens")
    page.get_by_label("Group by").select_option("seeds")
    page.get_by_label("Draw lr2-s0").click()
    expect(page.locator("#legend")).to_have_text("optimizer.lr=1 (2) optimizer.lr=2 (1)")
    for _ in ("as it was made", "from its address alone"):
        chart = drawn(page, "loss", lambda chart: len(chart["bold"]) == 2)
        x, mean, _ = chart["bold"][0]
        assert mean == pytest.approx([(loss(1, 0, one // 10) + loss(1, 1, one // 10)) / 2 for one in x])
        assert (x[-1], max(chart["bands"][0][1]), chart["scale"]) == (60_000, 50, "LinearScale")
        page.goto(page.url)
    page.get_by_label("Group by").select_option("config.seed")
    page.get_by_label("Bands").click()
    chart = drawn(page, "loss", lambda chart: len(chart["bold"]) == 3)
    assert chart["bold"][0][2] != chart["bold"][1][2] == chart["bold"][2][2]
    page.get_by_label("Draw all runs").click()
    expect(page.locator("#content")).to_contain_text("No run is selected")
    page.go_back()
    drawn(page, "loss", lambda chart: len(chart["bold"]) == 3)
    assert not page.faults


def test_names_stay_text_damage_stays_local_and_nothing_is_served_without_the_token(view, page, tmp_path):
    root = tmp_path / "runs"
    for name in (HOSTILE, "spoilt"):
        config = {HOSTILE: name, "url": "https://me:hunter2@example.org"}
        with milepost.start(name, config, root=root, tags=[name], notes=HOSTILE) as run:
            for step in run.steps(3):
                run.log({HOSTILE: step, f"{HOSTILE}!": milepost.Text(HOSTILE), "bins": milepost.Histogram([1, step])})
    (root / "spoilt" / "attempts" / "0001" / "attempt.json").write_text("[]")
    server = view()
    page.goto(server.url)
    drawn(page, HOSTILE, steps_are(3))
    page.locator(".plot").hover()
    expect(page.locator(".readout")).to_contain_text(HOSTILE)
    expect(page.locator("#rows")).to_contain_text("unreadable")
    page.get_by_role("link", name="Media").click()
    expect(page.locator(".card pre")).to_have_text(HOSTILE)
    wait_until(lambda: page.locator("img.histogram").evaluate("one => one.naturalWidth"))
    page.locator("td.name a", has_text="onerror").click()
    expect(page.locator(".notes")).to_have_text(HOSTILE)
    assert "hunter2" not in page.content() and page.locator("[onerror]").count() == 0 and not page.faults

    shutil.rmtree(root / HOSTILE)
    expect(page.locator("#pages")).to_contain_text("1 run,")
    page.goto(f"{server.url}&smooth=7")
    expect(page.locator("#problem")).to_contain_text("does not describe a view")
    page.get_by_text("Open the default view").click()
    expect(page.locator("#pages")).to_contain_text("1 run,")

    for path in ("", "screen", "chart", "scores", "picture", "script"):
        for address in (server.at(path).partition("?")[0], server.at(path)[:-1]):
            status, content = fetch(address)
            assert status == 403 and b"spoilt" not in content
    assert fetch(f"{server.at('script')}&name=../../pyproject.toml")[0] == 400
    listening = [one.laddr for one in psutil.Process(server.pid).net_connections() if one.status == "LISTEN"]
    assert [one.ip for one in listening] == ["127.0.0.1"] and server.output.count("token") == 1


def test_a_sweep_is_a_live_tree_with_its_scores_which_lead_to_the_curves(view, page, tmp_path):
    def ends():
        """Where each branch ends, as a share of the way from the fork to the furthest."""
        fork, *places = page.locator("#trunk .checkpoint, .end").evaluate_all("all => all.map(one => one.style.left)")
        lengths = [float(place[:-1]) - float(fork[:-1]) for place in places]
        return [round(length / max(lengths), 2) for length in lengths]

    def sweep(last):
        failed = {"state": "failed", "step": 15, "reason": HOSTILE, "output": [HOSTILE]}
        paused = {"state": "paused", "step": 20, "score": Score(20, 0.9)}
        trials = [("1e-5", HOSTILE, failed), ("1e-4", "b", paused), ("1e-3", "b", 0.5), ("1e-2", HOSTILE, last)]
        return sweep_of({"lr": "1e-5..1e-2:log", HOSTILE: "b"}, *trials, origin=Origin("a", "", 10, "a@10", ""))

    root = tmp_path / "runs"
    with milepost.start("other", root=root) as run:
        run.log({"loss": 7})
    store(root, sweep({}))
    page.goto(view().url)
    page.keyboard.press("5")
    expect(page.locator("#tally")).to_contain_text("1 completed, 1 failed, 1 paused, 1 waiting")
    assert page.locator(".trial .name").all_inner_texts() == ["s-2", "s-1", "s-0", "s-3"]
    assert ends() == [1, 0.5, 0.25, 0]
    expect(page.locator('[id="reason-s-0"] summary')).to_contain_text(HOSTILE)

    with milepost.start("s-3", root=root) as run:
        for step in run.steps(30):
            run.log({"loss": 6 / step})
            if step == 12:  # The record has no score of a trial that is running.
                run.wait()
                store(root, sweep({"state": "running"}))
                expect(page.locator('[id="trial-s-3"]')).to_contain_text("running 12")
                chart = drawn(page, "lr", lambda chart: "s-3" in chart["points"], SCORED)
                assert chart["points"]["s-3"][:3] == [1e-2, 0.5, "circle"] and chart["scale"] == "LogScale"
                assert chart["points"]["s-0"][2] == "x"
    store(root, sweep(0.2))
    expect(page.locator(".trial.best .name")).to_have_text("s-3")
    assert drawn(page, "loss", lambda chart: chart["bold"] and chart["bold"][0][0][-1] == 30)["range"][0] == 10
    chart = drawn(page, HOSTILE, lambda chart: chart["points"]["s-3"][1] == 0.2, SCORED)
    assert chart["labels"] == ["b", f"{HOSTILE[:13]}…"]

    page.mouse.move(*chart["points"]["s-3"][3:], steps=3)
    expect(page.locator(".readout:visible")).to_contain_text(f"{HOSTILE}loss0.2 at step 30")
    assert page.locator("[onerror]").count() == 0
    page.mouse.click(*chart["points"]["s-3"][3:])
    expect(page.locator("#narrowed")).to_contain_text("Only the trials of the sweep s")
    assert names(page) == ["s-3"] and len(drawn(page, "loss", steps_are(30))["bold"]) == 1
    page.get_by_text("Show all runs").click()
    drawn(page, "loss", lambda chart: len(chart["bold"]) == 2)
    assert not page.faults


@pytest.mark.parametrize(
    ("fixture", "variable"),
    [("mongo_url", "MILEPOST_MONGO_URL"), pytest.param("url", "MILEPOST_BUCKET_URL", marks=pytest.mark.soak)],
)
def test_a_mirror_is_followed_as_the_folder_is(view, launch, tmp_path, request, fixture, variable):
    def points(server):
        assert fetch(server.at("screen"))[0] == 200
        series = json.loads(fetch(f"{server.at('chart')}&name=train/loss")[1])["series"]
        return series and series[0]["y"]

    def media(server):
        return fetch(f"{server.at('screen')}&tab=media")[1].decode()

    (tmp_path / "allowed").write_text("15")
    mirror_url = request.getfixturevalue(fixture)
    server = view("--root", mirror_url)
    training = launch(TRAIN, "a", env={variable: mirror_url})
    wait_until(lambda: b"running" in fetch(server.at("screen"))[1])
    (tmp_path / "allowed").write_text("200")
    training.expect()
    wait_until(lambda: points(server) == [1 / step for step in range(1, 101)] and "b&gt;100" in media(server))


@pytest.mark.soak
def test_what_could_not_be_read_during_an_outage_is_read_after_it(view, launch, tmp_path):
    (tmp_path / "allowed").write_text("200")
    with Mongod(tmp_path / "mongod") as database:
        launch(TRAIN, "a", env={"MILEPOST_MONGO_URL": database.url("runs")}).expect()
        server = view("--root", database.url("runs"))
        chart = f"{server.at('chart')}&name=train/noise"
        database.stop()
        for address in (chart, server.at("screen"), chart):
            status, content = fetch(address)
            assert status == 503 and b"keeps trying" in content
        database.start()
        wait_until(lambda: fetch(server.at("screen"))[0] == 200)
        assert len(json.loads(fetch(chart)[1])["series"][0]["y"]) == 100


def test_a_taken_port_and_a_root_that_is_no_place_are_named(view, launch, tmp_path):
    port = re.search(r":(\d+)/", view().url)[1]
    assert "Give another with --port" in launch("src/milepost/__main__.py", "view", "--port", port).expect(2).output
    (tmp_path / "file").touch()
    assert "not a folder" in launch("src/milepost/__main__.py", "view", "--root", "file").expect(2).output
