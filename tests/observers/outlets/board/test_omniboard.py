import re
import signal
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect
from pymongo import MongoClient

import milepost
from tests.support.incidents import with_incidents
from tests.support.meddlers import Signal, callback
from tests.support.processes import wait_until

PLOTTED = "name => document.querySelector('.js-plotly-plot')?.data?.find(trace => trace.name == name)"
COLUMNS = "JSON.parse(localStorage['default|RunsTable|1']).columnOrder"
PANELS = "document.querySelector('.js-plotly-plot').layout.annotations.map(title => title.text)"


def first_row(page):
    """What is in view of it, by column."""
    row = page.locator(".public_fixedDataTable_bodyRow").first
    expect(row).to_contain_text("COMPLETED", timeout=30_000)
    headers = [text.strip() for text in page.get_by_role("columnheader").all_inner_texts()]
    return dict(zip(headers, row.get_by_role("gridcell").all_inner_texts(), strict=True))


def check_that_choices_stay(page, database):
    """The order of columns and the choice of curves are the board's only until the user makes their own."""

    def columns_after_adding(name):
        database["omniboard.metric.columns"].insert_one({"name": name, "metric_name": "eval/fd", "extrema": "max"})
        page.goto(page.url.partition("?")[0])
        page.wait_for_function(f"{COLUMNS}.includes('{name}')")
        expect(page.locator(".public_fixedDataTable_bodyRow").first).to_contain_text("COMPLETED", timeout=30_000)
        return page.evaluate(COLUMNS)

    columns = columns_after_adding("early")
    assert columns.index("early") < columns.index("tags") < columns.index("hostname")
    page.get_by_text("Show/Hide Columns").click()
    page.locator(".multiselect-container:visible").get_by_text("Step", exact=True).click()
    assert columns_after_adding("late") == [*(key for key in columns if key != "step"), "late"]

    page.locator("[test-attr=cell-row_expander-0]").click()
    page.wait_for_function(PLOTTED, arg="loss/total_loss")
    panels = page.evaluate(PANELS)
    page.locator("#plot-metric-names button").click()
    page.locator("#plot-metric-names label").get_by_text("eval/fd", exact=True).click()
    page.keyboard.press("Escape")
    page.get_by_text("Config", exact=True).click()
    page.get_by_text("Metrics Plot", exact=True).click()
    page.wait_for_function(PLOTTED, arg="loss/total_loss")
    assert set(page.evaluate(PANELS)) == set(panels) - {"eval/fd"}


@pytest.mark.soak
def test_the_guards_incidents_have_a_column_and_are_told_under_info(board, page, tmp_path):
    with_incidents(tmp_path / "runs")
    shown = board().ready()
    with MongoClient(shown.database) as client:
        wait_until(lambda: client.get_default_database().runs.find_one({"status": "COMPLETED"}))
    page.goto(shown.url)
    assert first_row(page)["Incidents"] == "1"
    page.locator("[test-attr=cell-row_expander-0]").click()
    page.get_by_text("Run Info", exact=True).click()
    for _ in ("the list", "its item"):
        page.locator(".react-json-view .collapsed-icon").first.click()
    expect(page.locator(".react-json-view")).to_contain_text(re.compile("device.*cpu.*kind.*transient"))


def test_a_run_that_is_killed_and_resumed_beside_the_board_shows_in_a_browser(board, page, launch, tmp_path):
    shown = board().ready()
    line = ("experiments/edm.py", "with", "tiny", "name=phoenix", *callback("kill", Signal, steps=[14]))
    launch(*line).expect(-signal.SIGKILL)
    with MongoClient(shown.database) as client:
        db = client.get_default_database()
        wait_until(lambda: db.runs.find_one({"milepost.step": {"$gte": 10}}))
        launch(*line).expect()
        wait_until(lambda: db.runs.find_one({"status": "COMPLETED"}))
        wait_until(lambda: db["omniboard.metric.columns"].find_one({"name": "fd_last"}))
    run = milepost.open(tmp_path / "runs")["phoenix"]
    assert run.attempts[1].base.step == 10

    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(f"{shown.origin}/sacred")
    expect(page.locator("body")).to_contain_text("Open the address that `milepost board` printed")
    page.goto(shown.url)
    assert shown.token not in page.url and page.evaluate("document.cookie") == ""
    page.wait_for_function(f"{COLUMNS}.includes('fd_last')")  # They come with a request of their own.
    cells = first_row(page)
    assert (cells["Run Name"], cells["Step"], cells["Status"]) == ("phoenix", "20", "COMPLETED")
    assert cells["Verdict"] == run.attempts[1].verdict
    assert float(cells["Fd Last"]) == run.curve("eval/fd").values[-1]
    assert "Hostname" not in cells

    page.locator("[test-attr=cell-row_expander-0]").click()
    trace = page.wait_for_function(PLOTTED, arg="loss/total_loss").json_value()
    assert trace["x"] == list(range(1, 21))
    assert np.array(trace["y"]) == pytest.approx(run.curve("loss/total_loss").values)
    panels = page.evaluate(PANELS)
    assert len(panels) == 6 < len(run.metrics)
    axes = {page.evaluate(PLOTTED, name)["yaxis"] for name in ("loss/total_loss", "grad_norm/net", "ema/ema_beta")}
    assert len(axes) == 3

    page.get_by_text("Artifacts", exact=True).click()
    page.get_by_role("heading", name="samples_00000020.png").click()
    page.wait_for_function("document.querySelector('img[src$=\"samples_00000020.png\"]')?.naturalWidth > 0")

    page.get_by_text("Source Files", exact=True).click()
    first = page.locator(".accordion__title h5").first
    first.click()
    source = Path(milepost.__file__).parents[1] / first.inner_text().strip()
    expect(page.locator(".accordion__body:visible")).to_contain_text(source.read_text().splitlines()[0], timeout=30_000)

    page.get_by_text("Metrics Plot", exact=True).click()
    with MongoClient(shown.database) as client:
        check_that_choices_stay(page, client.get_default_database())

    assert [url for url in requested if not url.startswith((f"{shown.origin}/", "data:", "blob:"))] == []
    answer = page.request.get(f"{shown.origin}/sacred/api/v1/Runs/1")
    assert answer.ok and "access-control-allow-origin" not in answer.headers

    # A second board, on the same host, must neither displace the first one's cookie nor be opened by it.
    (tmp_path / "other").mkdir()
    other = board(shown.database, "--root", "other").ready()
    assert page.goto(f"{other.origin}/sacred").status == 403
    assert page.goto(other.url).ok
    assert page.goto(f"{shown.origin}/sacred").ok
