"""What the commands, plots and pages say about the guard's incidents."""

import json
import socket

import pytest

import milepost
from milepost.analysis.figures.plots import plot
from milepost.analysis.pages.live.server import Site
from tests.analysis.figures.test_plots import lanes, panels
from tests.support.incidents import with_incidents

WHERE = f"on {socket.gethostname()} (cpu)"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    return with_incidents(tmp_path_factory.mktemp("runs"), nan_at=45)


def test_show_ls_and_the_report_name_them_and_take_no_attempt_for_killed(cli, guarded, tmp_path):
    root = "--root", guarded._source.path.parent
    facts = json.loads(cli("show", "a", "--json", *root).out)
    assert [(one["step"], one["kind"], one["device"]) for one in facts["incidents"]] == [
        (28, "transient", "cpu"),
        (45, "reproducible", "cpu"),
    ]
    assert [one["went_back"] for one in facts["attempts"]] == [True, True, False]
    said = " ".join(cli("show", "a", *root).out.split())
    assert said.count("WENT BACK") == 2 and "3 FAILED" in said and "INTERRUPTED" not in said
    assert said.count("loss jumped") == 1  # Not again as an alert.
    assert "28 transient loss jumped to 1e+06" in said and f"45 reproducible loss was nan {WHERE}" in said
    assert cli("ls", "--where", "incidents>1", "--columns", "incidents", *root).out.split()[2:] == ["a", "2"]

    assert cli("report", *root).code == 0
    report = (tmp_path / "report.html").read_text()
    assert report.count(">went back<") == 2 and f"loss was nan {WHERE}" in report
    assert ">transient<" in report and "lost work<" not in report and ">interrupted<" not in report
    assert "Attempt 3 failed" not in report


def test_they_are_marked_and_the_abandoned_spike_does_not_set_the_scale(guarded):
    figure = plot(guarded, "loss", tails=True)
    axes = panels(figure)["loss"]
    assert axes.get_ylim()[1] < 3 and axes.get_yscale() == "linear"
    assert 28 in next(line for line in axes.lines if line.get_marker() == "x").get_xdata()
    marks = lanes(figure)
    assert (marks[0, "transient incident"], marks[0, "reproducible incident"]) == ([28], [45])

    site = Site(milepost.open(guarded._source.path.parent))
    site.screen({})
    chart = json.loads(site.chart({"name": ["loss"], "tails": ["1"]})[0])
    assert chart["y_range"][1] < 3 and chart["series"][0]["tails"][0]["y"][-2:] == [1 + 1 / 27, None]
    assert [(one["x"], one["kind"]) for one in chart["incidents"]] == [(28, "transient"), (45, "reproducible")]
    assert all(WHERE in one["text"] for one in chart["incidents"])
