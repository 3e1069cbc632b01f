"""Gradients that are averaged during the backward pass, on real gloo ranks."""

import re

import pytest

import milepost
from tests.support.compare import assert_same_run

SCRIPT = "tests/support/ranked_averaging.py"


def buckets(world):
    """For each step, how many buckets the first rank had sent before the pass reached the first layer, and in all."""
    found = re.findall(r"step (\d+): (\d+) of (\d+) early", world.ranks[0].output)
    return {int(step): (int(early), int(total)) for step, early, total in found}


@pytest.mark.parametrize("precision", ["fp32", pytest.param("pure_bf16", marks=pytest.mark.soak)])
def test_buckets_leave_during_the_backward_pass_and_their_timing_changes_no_bit(launch_ranks, tmp_path, precision):
    whole = buckets(launch_ranks(3, SCRIPT, "whole", precision).expect())
    assert whole[3] == (3, 5), "a layer that one rank suddenly uses is sent again"
    assert whole[6] == (3, 4), "only the first layer's bucket has to wait, and no unused layer holds up the others"
    restored = buckets(launch_ranks(3, SCRIPT, "a", precision, "whole@4").expect())
    assert restored[5] != whole[5]
    runs = milepost.open(tmp_path / "runs")
    assert_same_run(runs["a"], runs["whole"])
