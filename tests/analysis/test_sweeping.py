"""The pure parts of a sweep: its settings, its search, and its halving."""

import math
import random
from dataclasses import replace

import pytest

from milepost.analysis.sweeping.halving import next_stage, rung_shares
from milepost.analysis.sweeping.searching import grid, propose, wave_of
from milepost.analysis.sweeping.settings import escaped, filled, parse_setting
from milepost.core.store.sweeps import Score, Sweep, Trial, rung_step


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0.01,3e-4", ("0.01", "3e-4")),
        ("[0.9,0.99],[0,0.5]", ("[0.9,0.99]", "[0,0.5]")),
        (r"a\,b,c\d, it's", ("a,b", r"c\d", " it's")),
        ("../a,a..b,{,(", ("../a", "a..b", "{", "(")),
    ],
)
def test_a_list_is_split_at_its_own_commas(text, values):
    assert parse_setting("x", text) == values


def test_only_placeholders_are_filled_and_values_stay_as_they_are():
    command = ["--lr={lr}", "{a.b}{lr}", '{"x": {"y": 1}}', "{{lr}}", "{}"]
    words = filled(command, {"lr": "{a.b}", "a.b": r"\1"})
    assert words == ["--lr={a.b}", r"\1{a.b}", '{"x": {"y": 1}}', "{lr}", "{}"]
    assert filled(escaped(words), {}) == words


def test_a_sample_of_a_grid_begins_every_larger_one():
    lists = {"a": tuple("123"), "b": tuple("xyz")}
    assert grid(lists, 7, seed=0)[:4] == grid(lists, 4, seed=0) != grid(lists, 4, seed=1)
    assert len({tuple(values.values()) for values in grid(lists, 8, seed=0)}) == 8


def searched(texts, count, loss, seed=0, tried=()):
    settings = {key: parse_setting(key, text) for key, text in texts.items()}
    tried = list(tried)
    while len(tried) < count:
        proposed = propose(settings, tried, [loss(one) for one in tried[: wave_of(len(tried)).start]], seed)
        if not proposed:
            break
        tried += proposed
    return tried[:count]


def test_a_search_closes_in_on_the_best_and_is_the_same_when_it_is_extended():
    def distance(values):
        if values["kind"] == "broken":
            return math.inf
        return abs(math.log10(float(values["lr"])) + 4)

    texts = {"lr": "1e-8..1e-1:log", "layers": "1..4", "kind": "good,broken"}
    tried = searched(texts, 31, distance)
    assert all(1e-8 <= float(one["lr"]) <= 0.1 and one["layers"] in "1234" for one in tried)
    later = [one for seed in range(5) for one in searched(texts, 31, distance, seed)[16:]]
    assert sum(distance(one) < 1 for one in later) >= 2 * len(later) / 7  # By chance, one in seven would be so near.
    assert searched(texts, 16, distance, tried=tried[:10]) == tried[:16]
    assert searched(texts, 2, distance, seed=1) != tried[:2]


def test_a_search_tries_no_values_twice_and_ends_when_they_are_used_up():
    tried = searched({"n": "1..11"}, 16, lambda values: int(values["n"]))
    assert sorted(int(one["n"]) for one in tried) == list(range(1, 12))


def halved(curves, failing, order):
    """Each trial's last step, if `order` picks which of the due launches ends next. `failing` has their fatal steps."""
    sweep = Sweep("s", 0, [], {}, "score", "max")
    shares = rung_shares(len(curves))
    steps = [rung_step(0, 1600, share) for share in shares]
    trials = {name: Trial(name, {}, step=0) for name in curves}
    while (stage := next_stage(sweep, list(trials.values()), len(curves), len(shares))).trials:
        trial = order.choice(stage.trials)
        step = 1600 if stage.rung is None else steps[stage.rung]
        if failing.get(trial.name, math.inf) <= step:
            trials[trial.name] = replace(trial, state="failed", step=failing[trial.name], rungs=[])
            continue
        rungs = [Score(one, curves[trial.name][one]) for one in steps if one <= step]
        state = "completed" if stage.rung is None else "paused"
        trials[trial.name] = replace(trial, state=state, step=step, rungs=rungs, score=Score(step, 1))
    return {name: trial.step for name, trial in trials.items()}


def test_sixteen_trials_cost_three_full_runs_and_the_best_gets_to_the_end():
    steps = halved({str(n): [n] * 1601 for n in range(16)}, {}, random.Random(0))
    assert list(steps.values()) == [100] * 8 + [200] * 4 + [400] * 2 + [800, 1600]
    assert sum(steps.values()) == 3 * 1600


@pytest.mark.parametrize("seed", range(10))
def test_who_goes_on_does_not_depend_on_who_ends_first(seed):
    chance = random.Random(seed)
    curves = {str(n): chance.choices([0, 1, 2, 3, 4, 5, math.nan], k=1601) for n in range(23)}
    failing = {name: chance.randrange(1600) for name in chance.sample(sorted(curves), 8)}
    first, *others = (halved(curves, failing, random.Random(order)) for order in range(6))
    assert 1600 in first.values() and all(other == first for other in others)
