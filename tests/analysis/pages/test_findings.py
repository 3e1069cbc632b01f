import math

import numpy as np
import pytest

from milepost.analysis.pages import findings
from milepost.analysis.reading.curves import Curve
from milepost.core.store.records import DEAD, FAILED, AttemptRecord, Position


def curve(name, values):
    steps = np.arange(1, len(values) + 1)
    return Curve(name, steps, np.array(values, float), np.zeros(len(values)), steps)


def attempt(number, base=None, **more):
    return AttemptRecord(number, 0.0, base and Position(*base), {}, **more)


def noise(sigma, count=20_000):
    return np.random.default_rng(0).lognormal(0, sigma, count)


def test_metrics_that_fail_in_one_step_are_one_finding():
    curves = [curve("a", [1, math.nan, math.nan]), curve("b", [1, math.inf, 1]), curve("c", [1, 1, -math.inf])]
    first, second = findings.non_finite([*curves, curve("fine", [1, 2]), curve("empty", [])])
    assert (first.step, second.step) == (2, 3)
    assert first.text == "a is nan (2 of 3 points not finite), b is inf (1 of 3 points not finite)."


def test_spikes_are_found_on_a_falling_curve_and_the_highest_are_told():
    values = noise(0.2) * np.geomspace(1000, 0.01, 20_000)
    values[[999, 4999, 5000, 8999, 12_999, 16_999]] *= [20, 30, 500, 60, 200, 10]
    values[[10, 2000]] = math.nan, 0
    found = findings.spikes(curve("grad_norm", values))
    assert [one.step for one in found] == [5001, 13_000, 9000]
    assert found[-1].text.endswith("It has 2 smaller spikes.")


@pytest.mark.parametrize(
    "values", [noise(1.5), np.geomspace(1, 1e6, 5000), [3.0] * 100, [0.0] * 100, [math.nan] * 100, [1, 99], []]
)
def test_wide_noise_steady_growth_and_degenerate_curves_have_no_spikes(values):
    assert findings.spikes(curve("grad_norm", values)) == []


def test_a_step_that_both_scaling_and_clipping_skip_is_counted_once():
    curves = [curve("amp/skipped", [1, 0, 0, 1, 0]), curve("grad_clip/skipped_steps", [1, 1, 2, 3, 3])]
    assert [(one.step, one.text) for one in findings.skipped_steps({one.name: one for one in curves})] == [
        (3, "1 update skipped for non-finite gradients: at 3."),
        (1, "2 updates skipped by loss scaling: at 1, 4."),
    ]


def test_restarts_lose_work_and_rewinds_do_not():
    attempts = [attempt(1), attempt(2, (1, 10)), attempt(3, (1, 10), rewind="10"), attempt(4, (3, 20), rewind="10")]
    [found] = findings.lost_work(attempts, {1: 13, 2: 90, 3: 27, 4: 30})
    assert found.step == 21 and found.text.startswith("2 restarts cost at least 10 steps. The worst: attempt 3")
    assert findings.lost_work(attempts[:2], {1: 10, 2: 90}) == []


def test_inexact_attempts_are_capped():
    attempts = [attempt(number, (number - 1, number * 10), inexact=["the CPU changed"]) for number in range(2, 102)]
    found = findings.inexact_attempts([attempt(1), *attempts])
    assert [one.step for one in found] == [21, 31, 41]
    assert "the CPU changed" in found[0].text and "97 later attempts" in found[-1].text


def test_a_bad_end_names_its_cause():
    [failed] = findings.bad_end(attempt(1, status=FAILED, fail_trace=["Traceback\n", "OSError: disk full\n"]), 7)
    assert (failed.step, failed.text) == (7, "Attempt 1 failed. OSError: disk full")
    assert [one.kind for one in findings.bad_end(attempt(1, status=DEAD), 7)] == ["killed"]
    assert findings.bad_end(attempt(1), 7) == []
