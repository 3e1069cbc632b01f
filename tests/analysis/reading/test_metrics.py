"""Choosing metrics by pattern, and by interest."""

import pytest

from milepost.analysis.reading.metrics import in_brief, interesting, matching
from milepost.core.errors import NotFoundError

THINGS = [first + second for first in "abcdefgh" for second in "aeiou"]


def test_default_metrics_leave_out_bookkeeping_unless_there_is_nothing_else():
    names = ["accuracy", "ema/ema_beta", "eval/fd", "loss/a", "loss/total_loss", "param_count/net/total", "system/rss"]
    assert interesting(names) == ["loss/total_loss", "eval/fd", "loss/a", "accuracy", "ema/ema_beta"]
    assert interesting(["profiler/step"]) == ["profiler/step"]


@pytest.mark.parametrize(
    "ordered",
    [
        "train/loss val/loss val/acc train/acc train/grad_norm alpha epoch val/runtime",
        "loss eval_loss eval_f1 grad_norm learning_rate eval_samples_per_second",
        "Loss/train Loss/validation Accuracy/test Accuracy/train Beta",
        "train_loss_step valLoss test_ppl kl_loss episode/return blossom",
    ],
)
def test_losses_and_scores_lead_under_their_usual_names(ordered):
    assert interesting(sorted(ordered.split())) == ordered.split()


@pytest.mark.parametrize(
    "family",
    [
        [f"loss/layer{number}" for number in range(40)],
        [f"val/acc_{thing}" for thing in THINGS],
        [f"{thing}/val_loss" for thing in THINGS],
        [f"eval/{thing}/{kind}" for thing in THINGS for kind in ("acc", "loss")],
        [f"act/{thing}.{number}.{thing}" for thing in THINGS for number in range(3)],
    ],
    ids=lambda family: family[0],
)
def test_a_large_family_crowds_out_no_other_curve(family):
    others = ["train/loss", "val/loss", "val/f1", "eval/bleu", "grad_norm", "zeta"]
    ordered = interesting([*family, *others])
    assert sorted(ordered) == sorted([*family, *others])
    assert set(others) < set(ordered[:16])


def test_a_students_and_its_critics_own_losses_come_before_their_alternating_total():
    ordered = ["loss/vsd_loss", "loss/fake_score_loss", "loss/total_loss", "val/vsd_loss", "eval/fd"]
    assert interesting(sorted(ordered)) == ordered


def test_many_names_are_told_by_their_groups():
    names = ["lr", "system/a", "system/b", "val/one", *(f"layer{number}/norm" for number in range(40))]
    assert in_brief(names) == "layer*/* (40), lr, system/* (2), val/one"


def test_patterns_are_names_groups_or_globs():
    names = ["acc1", "acc[1]", "ema/a_beta", "loss/a", "loss/b", "lossy"]
    assert matching(names, ["acc[1]", "loss", "*_beta", "loss/a"]) == ["acc[1]", "loss/a", "loss/b", "ema/a_beta"]
    with pytest.raises(NotFoundError, match="Did you mean 'lossy'"):
        matching(names, ["losy"])
