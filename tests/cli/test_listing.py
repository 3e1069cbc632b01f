"""The options of `ls`, and the lineage and marks that `show` gives."""

import json
import shutil
import sys
from dataclasses import replace

import pytest

import milepost


def train(name, last, config=None, **options):
    with milepost.start(name, config, root="runs", save_every=1, best_metric="loss", **options) as run:
        for step in run.steps(last):
            run.log({"loss": abs(step - 2) + 1 / last})


def names(outcome):
    assert outcome.code == 0, outcome.err
    return [line.split()[0] for line in outcome.out.splitlines()[1:]]


@pytest.fixture
def sweep(cli):
    train("lr-1", 3, {"opt": {"lr": 1e-4}, "n": 1000, "ema": True, "path": None, "kind": "10", "tags": ["x"]})
    train("lr-2", 10, {"opt": {"lr": 0.5}, "n": 1, "ema": False, "path": "a=b", "dims": [1, 2], "use": ["p", "q"]})
    train("base", 2, {"opt": {"lr": 0.25}, "tags": ["x", "y"]})


def test_conditions_are_read_as_people_type_them(cli, sweep):
    first = ["opt.lr=1e-4", "opt.lr = .0001", "n=1e3", "n==1_000", "ema=true", "ema=True", "path=null", "kind=10"]
    second = ["ema=false", "path=a=b", "path='a=b'", "dims=[1, 2]", "dims=(1,2)", "dims=1,2", "use=[p,q]", "n=1.0"]
    for expected, conditions in (("lr-1", first), ("lr-2", second)):
        for condition in conditions:
            assert names(cli("ls", "--where", condition)) == [expected], condition
    assert names(cli("ls", "--where", "opt.lr=0.5", "--where", "opt.lr=0.25")) == ["lr-2", "base"]
    assert cli("ls", "--where", "n=true").out == "No run in runs matches.\n"


def test_conditions_compare_config_keys_fields_labels_and_metrics(cli, sweep):
    train("own", 1, {"project": "q", "group": 8, "step": 50, "opt": {"lr": "1e-2"}}, project="p")
    for conditions, expected in {
        "opt.lr>1e-4": "lr-2 base own",
        "opt.lr>=1e-4 opt.lr<0.25": "lr-1 own",
        "opt.lr=0.01": "own",
        "n!=1": "lr-1 base own",
        "ema>0": "",
        "step<=3": "lr-1 base",
        "step=50": "own",
        "run.step<3": "base own",
        "loss:max>5": "lr-2",
        "loss<1": "base",
        "loss:min<=0.34 loss<2": "lr-1",
        "project=p group>=8 config.project=q": "own",
        "project=q": "",
        "tags=x tags!=y status=completed": "lr-1",
        "created>2020-01-01 name<c": "base",
    }.items():
        assert list(milepost.open().select(where=conditions.split())) == sorted(expected.split()), conditions
    assert names(cli("ls", "--where", "opt.lr > 0.1", "--where", "loss:max<5")) == ["base"]


def test_ls_filters_sorts_and_chooses_columns(cli, sweep):
    assert names(cli("ls", "lr-*", "--status", "dead,completed")) == ["lr-1", "lr-2"]
    assert names(cli("ls", "--tag", "x", "--sort", "opt.lr")) == ["lr-1", "base"]
    assert names(cli("ls", "--sort", "-step")) == ["lr-2", "lr-1", "base"]
    assert names(cli("ls", "--sort", "n")) == ["lr-2", "lr-1", "base"]
    rows = json.loads(cli("ls", "lr-2", "--columns", "opt.lr,loss,loss:min", "--json").out)
    assert rows == [{"name": "lr-2", "opt.lr": 0.5, "loss": 8.1, "loss:min": 0.1}]


def test_bad_options_say_what_to_type(cli, sweep):
    for arguments, message in [
        (["bas"], "Did you mean 'base'"),
        (["runs"], "--root"),
        (["--where", "lr=0.5"], "Did you mean 'opt.lr'"),
        *((["--where", garbled], "KEY=VALUE") for garbled in ("n", "n>", "=1", "n=>1", "n<>1")),
        *((["--where", two], "several conditions") for two in ("n=1 and opt.lr<1", "n!=1,opt.lr=2")),
        (["--where", "n>one"], "needs a number"),
        (["--where", "created>yesterday"], "needs a date"),
        (["--where", "los:min<1"], "Did you mean 'loss'"),
        (["--status", "ded"], "Did you mean 'DEAD'"),
        (["--sort", "stp"], "Did you mean 'step'"),
        (["--columns", "loss:mean"], ":last, :min or :max"),
    ]:
        code, out, err = cli("ls", *arguments)
        assert (code, out) == (2, "") and message in err, arguments


def test_show_draws_ancestors_and_forks_and_notes_a_parent_that_is_gone(cli):
    train("a", 2)
    for name, origin in [("b", "a@1"), ("sibling", "a@2"), ("c", "b@2"), ("d", "b@3"), ("e", "c@3")]:
        train(name, 3, fork=origin)
    tree = "\n+- b, from step 1 (this run)\n   +- c, from step 2\n      +- e, from step 3\n   +- d, from step 3\n\n"
    assert f"lineage\na{tree}" in cli("show", "b").out
    shutil.rmtree("runs/a")
    train("a", 1)
    assert f"lineage\na (not in this root){tree}" in cli("show", "runs/b").out


def test_show_lists_pinned_and_best_checkpoints_however_old(cli):
    train("a", 16)
    cli("pin", "a@1")
    lines = [line.split()[:-1] for line in cli("show", "a").out.splitlines() if line.endswith(".h5")]
    assert lines[:3] == [["1", "1.0625", "pinned"], ["2", "0.0625", "best"], ["5", "3.0625"]]


def test_show_tells_how_far_a_killed_attempt_got_and_its_strategies(cli):
    train("a", 3)
    train("a", 5)
    folder = milepost.open("runs")["a"]._source
    folder.write_attempt(replace(folder.attempts()[0], status="RUNNING", step=None, strategies=["bf16"]))
    row = next(line.split() for line in cli("show", "a").out.splitlines() if "DEAD" in line)
    assert row[:4] == ["1", "DEAD", "0", "3"] and row[-1] == "bf16"


def test_mongodb_gives_the_same_lists_trees_pins_and_points(cli, mongo_url):
    train("a", 3, {"lr": 0.5}, mongo=mongo_url)
    train("b", 4, {"lr": 0.25}, fork="a@2", mongo=mongo_url)
    cli("pin", "a@1")
    cli("sync", mongo_url)
    for command, expected in [
        (["ls", "--where", "lr=.25", "--columns", "parent,loss:max"], "a@2"),
        (["show", "a"], "pinned"),
        (["show", "b"], "+- b"),
        (["curves", "a", "b", "--x", "time", "--tails"], "b,loss,4,2.25"),
    ]:
        from_folder = cli(*command)
        assert expected in from_folder.out and cli(*command, "--root", mongo_url) == from_folder


def test_ls_has_the_step_of_a_live_run_wherever_its_journal_is_torn(cli, tmp_path):
    def listed():
        return json.loads(cli("ls", "--json").out)[0]["step"]

    with milepost.start("a", root="runs") as run:
        for step in run.steps(40):
            run.log({"loss": 1.0})
            if step in (2, 30, 39):
                run.log({"late": 1.0} if step > 2 else {"early": 1.0})
            run._attempt.view.flush()
            assert listed() == step
            if step == 40:
                journal = tmp_path / "runs/a/attempts/0001/journal.open"
                whole = journal.read_bytes()
                for cut in (1, 30, 40):
                    journal.write_bytes(whole[:-cut])
                    assert listed() == 39
                journal.write_bytes(whole)


def test_ls_takes_the_newest_attempt_that_left_a_record(cli, tmp_path):
    train("a", 3)
    (tmp_path / "runs/a/attempts/0002").mkdir()  # A launch that was killed at once.
    listed = [json.loads(cli("ls", "--json").out)[0]]
    train("a", 5)
    listed += json.loads(cli("ls", "--json").out)
    assert [attempt.number for attempt in milepost.open("runs")["a"].attempts] == [1, 3]
    assert [(row["status"], row["step"], row["attempts"]) for row in listed] == [
        ("COMPLETED", 3, 1),
        ("COMPLETED", 5, 2),
    ]


@pytest.mark.parametrize("terminal", [False, True])
def test_a_long_value_is_cut_in_ls_and_whole_elsewhere_and_names_stay_whole(cli, tmp_path, monkeypatch, terminal):
    name = "a-long-name-" * 8
    scores = {f"split{fold}": [fold / 7] * 9 for fold in range(30)}
    config = {"notes": "行\n" * 500, "tags": [f"tag{number}" for number in range(99)]}
    with milepost.start(name, config=config) as run:
        run.result = scores
    with milepost.start("b") as run:
        run.result = 0.5
    assert json.loads(cli("ls", "--json").out)[0]["result"] == scores
    assert str(scores) in cli("show", name).out

    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    lines = cli("ls", "--columns", "result,notes,tags").out.splitlines()
    assert lines[1].startswith(name) and "{'spl" in lines[1] and "tag0," in lines[1] and "0.5" in lines[-1]
    assert len(lines) <= (12 if terminal else 3) and max(map(len, lines)) < len(name) + 130
    assert terminal or (lines[1].count("...") == 3 and len(lines[-1]) < 20)
