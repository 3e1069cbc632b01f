"""A glob stands for runs in every command that takes them."""

import json
import shutil

import pytest

import milepost


@pytest.fixture
def sweep(cli, root):
    """Beside `a` and `b`: `lr-2`, `lr-10`, and one whose name looks like a glob of others."""
    for name in ("lr-2", "lr-10", "[ab]"):
        shutil.copytree(root / "a", root / name)
    return lambda *words: cli("--root", root, *words)


def drawn(outcome):
    assert outcome.code == 0, outcome.err
    return [curve["run"] for curve in json.loads(outcome.out)["curves"]]


def test_a_glob_gives_each_run_once_and_in_natural_order(sweep, root):
    def curves(*runs):
        return drawn(sweep("curves", *runs, "-m", "loss", "--json"))

    assert curves("lr-*") == ["lr-2", "lr-10"]
    assert curves("lr-10", "lr-*", root / "lr-2", "?") == ["lr-10", "lr-2", "a", "b"]
    assert curves("store/lr-*") == ["lr-2", "lr-10"]
    assert curves("[ab]") == ["[ab]"]
    assert curves("[ba]") == ["a", "b"]
    shutil.copytree(root / "a", "other/a")
    assert curves("*/a") == ["other/a", "store/a"]


def test_tags_and_conditions_choose_among_the_named_runs_or_all(sweep, root):
    with milepost.start("lr-3", {"optimizer": {"lr": 3}}, root=root, tags=["high"]) as run:
        run.log({"loss": 1})
    assert drawn(sweep("curves", "--tag", "high", "--json")) == ["lr-3"]
    assert drawn(sweep("curves", "lr-*", "--where", "optimizer.lr<1", "-m", "loss", "--json")) == ["lr-2", "lr-10"]
    assert "none of 1 runs matches high" in sweep("plot", "a", "--tag", "high").err
    assert sweep("plot").code == 2


def test_commands_that_take_many_runs_take_every_match(sweep, root):
    assert sweep("verify", "lr-*").out == "lr-2: intact\nlr-10: intact\n"
    assert sweep("verify", "lr-*@2").out == "lr-2@2: intact\nlr-10@2: intact\n"
    collected = json.loads(sweep("gc", "lr-*", "--keep-last", 1, "--json").out)["files"]
    assert [row["run"] for row in collected] == ["lr-2", "lr-10"]
    assert sweep("pin", "lr-*@2").out == "Pinned lr-2@2\nPinned lr-10@2\n"
    assert sweep("diff", "lr-*").out.startswith("A is lr-2, B is lr-10.")
    assert sweep("diff", "lr-?@2", "lr-1*@4").out.startswith("A is lr-2@2, B is lr-10@4.")

    next(root.glob("b/checkpoints/step-00000002-*")).unlink()
    assert sweep("pin", "?@2").code == 2
    assert not list(root.glob("a/pins/*"))


def test_commands_that_take_one_run_need_one_match(sweep):
    assert json.loads(sweep("show", "lr-1*", "--json").out)["name"] == "lr-10"
    assert "lr-10/checkpoints/step-00000002" in sweep("export", "lr-1*@2", "x.pth").out
    for line in ("show lr-*", "export lr-*@2 x.pth", "sample lr-*", "ema lr-* --sigma-rel 0.1", "diff a lr-*"):
        code, _, err = sweep(*line.split())
        assert code == 2 and "matches 2: lr-2" in err, line


def test_a_glob_without_a_match_is_an_error(sweep):
    lines = ["show", "curves", "plot a", "diff a", "verify", "gc", "pin", "eval", "sample", "ema --sigma-rel 0.1"]
    for line in lines:
        code, _, err = sweep(*line.split(), "lr_*")
        assert code == 2 and "matches 'lr_*'. Did you mean 'lr-2'" in err, line
