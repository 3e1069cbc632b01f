"""What the page's server gives a browser to draw."""

import json
import math

import milepost
from milepost import wandb
from milepost.analysis.pages.live.server import Site


def charts_of(root):
    site = Site(milepost.open(root))
    site.screen({})

    def chart(name, **view):
        return json.loads(site.chart({key: [value] for key, value in {"name": name, **view}.items()})[0])

    return chart


def test_a_band_keeps_a_spike_between_the_points_of_a_sparser_run(tmp_path):
    for seed, every in enumerate((1, 10)):
        with milepost.start(f"s{seed}", {"seed": seed}, root=tmp_path) as run:
            for step in range(0, 101, every):
                run.log({"loss": 50 if step == 35 else 1}, step=step)
    [band] = charts_of(tmp_path)("loss", group="seeds")["series"]
    assert max(band["outline"]["y"]) == 50


def test_values_off_the_scale_are_marked_on_their_side(tmp_path):
    with milepost.start("a", root=tmp_path) as run:
        for value in (1, 0, math.inf, 2):
            run.log({"some": value, "none": math.nan})
    chart = charts_of(tmp_path)
    [line] = chart("some", scale="log")["series"]
    assert (line["below"], line["above"]) == ([1], [2])
    assert chart("none")["is_blank"] and "Every value here is NaN" in chart("none")["problems"][0]


def test_a_defined_axis_is_the_most_specific_one_and_leaves_no_run_out(tmp_path, monkeypatch):
    monkeypatch.setenv("MILEPOST_ROOT", str(tmp_path))
    with wandb.init(name="defining") as run:
        run.define_metric("*", step_metric="tokens")
        run.define_metric("val/*", step_metric="epoch")
        run.log({"tokens": 100, "epoch": 1, "loss": 1, "val/loss": 1, "val/acc": 1})
    with milepost.start("plain") as run:
        run.log({"val/acc": 1})
    chart = charts_of(tmp_path)
    assert [chart(name)["axis"] for name in ("loss", "val/loss", "val/acc")] == ["curve:tokens", "curve:epoch", "step"]
    assert len(chart("val/acc")["series"]) == 2
