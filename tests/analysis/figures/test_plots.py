import io
import math

import numpy as np
import pytest
from PIL import Image

import milepost
from milepost.analysis.figures.plots import figure_bytes, plot, save_figure
from milepost.analysis.figures.traces import MAX_POINTS
from milepost.core.errors import DamageWarning, UsageError
from tests.support.resumed import amend, resumed


def panels(figure):
    return {axes.get_title("left"): axes for axes in figure.axes if axes.axison}


def test_a_run_keeps_its_colour_in_panels_that_others_lack(logged):
    runs = {"a": logged("a", {"x": [1, 2]}), "b": logged("b", {"x": [3, 4], "y": [5, 6]})}
    drawn = panels(plot(runs))
    (a, b), (only,) = drawn["x"].lines, drawn["y"].lines
    assert [list(line.get_ydata()) for line in (a, b, only)] == [[1, 2], [3, 4], [5, 6]]
    assert a.get_color() != b.get_color() == only.get_color()


def test_log_scale_is_used_only_where_it_hides_no_point(logged):
    curves = {"wide": [100, 1, 0.1], "narrow": [3, 2, 1], "signed": [100, 1, -1], "ema/ema_beta": [1e-5, 0.5, 0.9]}
    drawn = panels(plot({"a": logged("a", curves)}))
    assert [name for name, axes in drawn.items() if axes.get_yscale() == "log"] == ["wide"]


def test_long_curves_are_thinned_but_keep_spikes_and_mark_what_is_not_finite(logged):
    values = np.random.default_rng(0).uniform(1, 2, 20_000)
    values[[777, 12_344]] = 500, 0.01
    values[99], values[19_000:] = math.inf, math.nan
    line, mean, marks = plot({"a": logged("a", {"x": values.tolist()})}).axes[0].lines
    assert len(line.get_xdata()) < 1.1 * MAX_POINTS
    assert {(778, 500), (12_345, 0.01)} <= set(map(tuple, line.get_xydata()))
    assert np.median(mean.get_ydata()) == pytest.approx(1.5, abs=0.02)
    assert marks.get_xdata()[:2].tolist() == [100, 19_001]


def test_diverged_curves_and_names_like_formulas_can_be_drawn(logged, tmp_path):
    curves = {r"$\oops$": [1e-300, 1e99, 1.7e308], "huge": [-1.7e308, 1, 1.7e308], "nan": [math.nan] * 3}
    figure = plot({"_$^$": logged("a", curves)})
    save_figure(figure, tmp_path / "new" / "a.svg")
    assert list(panels(figure)) == list(curves)
    assert "<!-- _$^$ -->" in (tmp_path / "new" / "a.svg").read_text()


def lanes(figure):
    """The places of each kind of mark, by the row of its run."""
    strip = next(axes for axes in figure.axes if not axes.axison)
    marks = [line for line in strip.lines if line.get_linestyle() == "None"]
    return {(round(line.get_ydata()[0]), line.get_label()): line.get_xdata().tolist() for line in marks}


@pytest.fixture
def branched(tmp_path):
    """`a` failed in step 7 and was resumed from 4. `b` is its fork at step 8."""

    def train(name, offset, fail_at=None, **options):
        with milepost.start(name, {"batch_size": 10}, root=tmp_path, save_every=4, **options) as run:
            for step in run.steps(12):
                if step == fail_at:
                    raise ZeroDivisionError
                run.log({"loss": step + offset, "ct_schedule/stage": step // 5})

    with pytest.raises(ZeroDivisionError):
        train("a", 0.5, fail_at=7)
    train("a", 0)
    amend(tmp_path / "a", 2, verdict="diverged")
    train("b", 0.25, fork="a@8")
    return milepost.open(tmp_path)


def test_marks_lie_at_their_events_on_the_chosen_axis(branched):
    assert lanes(milepost.plot(branched, "loss", x="images")) == {
        (0, "checkpoint"): [0, 40, 80, 120],
        (0, "CT stage"): [50, 100],
        (0, "diverged resume"): [40],
        (1, "checkpoint"): [80, 120],
        (1, "CT stage"): [100],
        (1, "fork"): [80],
    }
    assert len(plot(branched, "loss", marks=False).axes) == 1


def test_each_resume_is_marked_by_its_verdict_which_the_legend_names(tmp_path):
    figure = plot(resumed(tmp_path, "a", "verified", "close", "unchecked", "verified"))
    marks = {kind: places for (_, kind), places in lanes(figure).items() if kind != "checkpoint"}
    assert marks == {"verified resume": [4, 16], "close resume": [8], "unchecked resume": [12]}
    assert {text.get_text() for text in figure.legends[-1].get_texts()} == {"checkpoint", *marks}


def test_a_fork_starts_at_its_branch_only_beside_its_parent(branched):
    assert plot(branched, "loss").axes[0].lines[1].get_xdata().tolist() == [8, 9, 10, 11, 12]
    assert plot(branched["b"], "loss").axes[0].lines[0].get_xdata().tolist() == list(range(1, 13))


def test_tails_are_drawn_on_request(branched):
    assert len(plot(branched["a"], "loss").axes[0].lines) == 1
    assert plot(branched["a"], "loss", tails=True).axes[0].lines[1].get_xydata().tolist() == [[5, 5.5], [6, 6.5]]


def test_hundreds_of_marks_are_merged_and_a_lone_one_is_kept(logged):
    figure = plot(logged("a", {"ct_schedule/stage": [*range(600), *[599] * 1200, *[600] * 200]}))
    stages = lanes(figure)[0, "CT stage"]
    assert 10 < len(stages) < 20 and stages[-1] == 1801
    assert not figure.axes[0].collections


def test_a_one_step_spike_in_a_million_points_reaches_the_pixels(logged):
    values = np.random.default_rng(0).uniform(1, 2, 1_000_000)
    values[654_320] = 9
    figure = plot(logged("a", {"x": values.tolist()}), marks=False)
    pixels = np.asarray(Image.open(io.BytesIO(figure_bytes(figure, "png", dpi=figure.dpi))).convert("RGB"), int)
    x, y = figure.axes[0].transData.transform((654_321, 8))
    row = pixels[len(pixels) - round(y)]
    blue = np.flatnonzero(row[:, 2] - row[:, 0] > 15)
    assert len(blue) and np.abs(blue - x).max() < 3


def test_smoothing_draws_the_weighted_mean_over_the_points(logged):
    values = np.random.default_rng(0).uniform(1, 2, 30)
    points, trend = plot(logged("a", {"x": values.tolist()}), smooth=0.5).axes[0].lines
    assert np.array_equal(points.get_ydata(), values)
    assert trend.get_ydata()[-1] == pytest.approx(np.average(values, weights=0.5 ** np.arange(30)[::-1]))


def test_a_band_joins_the_runs_that_differ_only_in_seed(logged):
    runs = [
        logged(f"s{seed}", {"x": [seed, 2 * seed]}, config={"seed": seed, "lr": 1, "out_dir": f"out/{seed}"})
        for seed in (1, 2, 6)
    ]
    other = logged("other", {"x": [7, 7]}, config={"seed": 1, "lr": 2})
    figure = plot([*runs, other], band=True)
    assert [line.get_ydata().tolist() for line in figure.axes[0].lines] == [[3, 6], [7, 7]]
    assert set(map(tuple, figure.axes[0].collections[0].get_paths()[0].vertices)) == {(1, 1), (1, 6), (2, 2), (2, 12)}
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["s* (3 runs)", "other"]
    with pytest.raises(UsageError, match="these differ in lr"):
        plot([runs[0], other], band=True)


def test_many_runs_share_one_line_that_shows_only_their_resumes_and_forks(branched):
    figure = plot({f"{name}{copy}": branched[name] for copy in range(25) for name in "ab"}, "loss")
    assert lanes(figure) == {(0, "diverged resume"): [4], (0, "fork"): [8]}
    panel, strip = (axes.get_position().height for axes in figure.axes)
    assert strip < panel / 10


def test_the_cap_on_panels_spares_validation_and_named_metrics_and_says_what_it_cost(logged, caplog, monkeypatch):
    monkeypatch.setattr("milepost.analysis.figures.plots.MAX_PANELS", 5)
    run = logged("a", {name: [1] for name in ("val/loss", "zeta", "system/rss", *(f"act/{n}" for n in range(40)))})
    figure = plot(run)
    assert list(panels(figure)) == ["val/loss", "zeta", "act/0", "act/1", "act/2"]
    assert "not drawn: act/* (37), system/rss" in caplog.text
    assert figure.legends[-1].get_texts()[-1].get_text() == "no room for act/* (37)"
    assert list(panels(plot(run, ["act", "act/39", "val"]))) == ["act/0", "act/1", "act/2", "act/39", "val/loss"]


def test_a_curve_as_the_axis_may_begin_late_and_turn_back(logged):
    turning = [None, *range(3000), *range(3000, 0, -1)]
    values = np.ones(len(turning))
    values[4000] = 9
    runs = [logged("a", {"m": values.tolist(), "$lr$": turning}, state={}), logged("lacks", {"m": [1]})]
    figure = plot(runs, x="$lr$", smooth=0)
    ((name, axes),) = panels(figure).items()
    assert (name, axes.get_xlabel(), len(axes.lines)) == ("m", "$lr$", 1)
    assert (2001, 9) in set(map(tuple, axes.lines[0].get_xydata()))
    assert len(axes.lines[0].get_xdata()) <= MAX_POINTS and np.isfinite(axes.get_xlim()).all()


def test_a_forced_log_scale_marks_what_it_cannot_show(logged):
    axes = plot(logged("a", {"x": [2, -1, 3]}), log=True).axes[0]
    assert (axes.get_yscale(), axes.lines[1].get_xdata().tolist()) == ("log", [2])


def test_a_damaged_run_is_left_out_with_a_warning(logged, tmp_path):
    runs = [logged(name, {"x": [1, 2]}) for name in "ab"]
    (tmp_path / "a" / "run.json").write_text("{")
    with pytest.warns(DamageWarning, match="cannot read run 'a'"):
        figure = plot(milepost.open(tmp_path))
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [runs[1].name]


def test_a_value_between_two_gaps_can_be_seen(logged):
    figure = plot({"a": logged("a", {"x": [math.nan] * 20 + [1] + [math.nan] * 20})}, marks=False)
    pixels = np.asarray(Image.open(io.BytesIO(figure_bytes(figure, "png", dpi=figure.dpi))))
    left, up = figure.axes[0].transData.transform((21, 1))
    assert tuple(pixels[-round(up), round(left), :3]) == (31, 119, 180)


def test_a_folder_name_that_is_not_utf8_can_be_drawn(logged):
    assert b"caf\\udce9" in figure_bytes(plot({"caf\udce9": logged("a", {"x": [1]})}), "svg")
