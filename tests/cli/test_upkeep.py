import json
import math

import pytest
import torch

import milepost


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def steps(root, name="a"):
    return [checkpoint.step for checkpoint in milepost.open(root)[name].checkpoints]


def reopen(root, **options):
    config = milepost.open(root)["a"].config
    return milepost.start("a", config, {"model": torch.nn.Linear(1, 1, bias=False)}, root=root, **options)


def test_verify_names_each_damaged_file_and_no_other(cli, root):
    assert cli("verify", "--root", root)[:2] == (0, "a: intact\nb: intact\n")
    checkpoints, journal = milepost.open(root)["a"].checkpoints, root / "a/attempts/0001/journal.sealed"
    flip(checkpoints[1].path)
    flip(journal)

    code, out, _ = cli("verify", "--root", root)
    assert code == 1 and "b: intact" in out
    assert [str(path) in out for path in (checkpoints[0].path, checkpoints[1].path, journal)] == [False, True, True]
    assert [cli("verify", name, "--root", root).code for name in ("a@2", "a@4", checkpoints[1].path, "c")] == [
        1,
        0,
        1,
        2,
    ]
    assert len(json.loads(cli("verify", "a", "--root", root, "--json").out)[0]["damage"]) == 2


def test_verify_notices_a_cut_in_what_a_checkpoint_covers(cli, tmp_path):
    with milepost.start("a", root=tmp_path) as run:
        for step in run.steps(3):
            run.log({"loss": step})
        run.wait()
        journal = tmp_path / "a/attempts/0001/journal.open"
        whole = journal.read_bytes()
        journal.write_bytes(whole + b"MPJF torn")
        assert cli("verify", "a", "--root", tmp_path).code == 0
        journal.write_bytes(whole[:-1])
        assert "a checkpoint covers 3" in cli("verify", "a", "--root", tmp_path).out


def test_a_pin_set_while_the_run_is_live_outlasts_retention(cli, root):
    with reopen(root, save_every=1, keep_last=1, keep_first=False) as run:
        assert cli("pin", "a@2", "--root", root).out == "Pinned a@2\n"
        list(run.steps(8))
    assert steps(root) == [2, 8]
    assert cli("pin", "a@3", "--root", root).code == 2
    cli("pin", "a@2", "--remove", "--root", root)
    cli("gc", "--apply", "--root", root)
    assert steps(root) == [8]


def test_gc_only_shows_until_told_to_act(cli, root):
    assert "Nothing to remove" in cli("gc", "--root", root).out
    out = cli("gc", "a", "--keep-last", 1, "--root", root).out
    assert "step-00000002" in out and "Would remove 1 files" in out
    assert steps(root) == [0, 2, 4]
    cli("gc", "a", "--keep-last", 1, "--apply", "--root", root)
    assert (steps(root), steps(root, "b")) == ([0, 4], [0, 2, 4])


def test_gc_takes_an_abandoned_tail_only_on_request(cli, root):
    tail = milepost.open(root)["a"].checkpoints[-1].path
    with reopen(root, rewind=2) as run:
        list(run.steps(3))
    cli("gc", "--apply", "--root", root)
    assert tail.exists()
    cli("gc", "--apply", "--abandoned", "--root", root)
    assert not tail.exists() and steps(root) == [0, 2, 3]


@pytest.mark.parametrize("trouble", ["live", "damaged"])
def test_gc_leaves_a_run_in_trouble_alone(cli, root, trouble):
    if trouble == "live":
        with reopen(root):
            outcome = cli("gc", "--keep-last", 1, "--apply", "--root", root)
    else:
        flip(milepost.open(root)["a"].checkpoints[-1].path)
        outcome = cli("gc", "--keep-last", 1, "--apply", "--root", root)
    assert trouble in outcome.err
    assert (steps(root), steps(root, "b")) == ([0, 2, 4], [0, 4])


def test_gc_keeps_what_a_diverged_run_would_resume_from(cli, tmp_path):
    model = torch.nn.Linear(64, 64)
    with milepost.start("a", state={"model": model}, save_every=1) as run:
        for step in run.steps(3):
            model.weight.data.fill_(step if step < 3 else math.nan)
    last_finite = milepost.open()["a"].checkpoints[2].path
    data = last_finite.read_bytes()
    last_finite.write_bytes(data.replace(torch.full((64,), 2.0).numpy().tobytes(), bytes(256), 1))
    outcome = cli("gc", "--keep-last", 1, "--apply")
    assert outcome.code == 1 and last_finite.name in outcome.err
    assert steps(tmp_path / "runs") == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore::milepost.core.errors.DamageWarning")
@pytest.mark.parametrize("remover", ["gc", "retention"])
def test_a_checkpoint_whose_score_is_lost_to_damage_may_be_the_best(cli, tmp_path, remover):
    def train(until, **options):
        state = {"model": torch.nn.Linear(1, 1)}
        with milepost.start("a", state=state, save_every=1, best_metric="score", **options) as run:
            for step in run.steps(until):
                run.log({"score": step})

    train(2)
    (tmp_path / "runs/a/attempts/0001/journal.sealed").write_bytes(b"")
    train(6, keep_last=1 if remover == "retention" else None)
    if remover == "gc":
        cli("gc", "--keep-last", 1, "--apply")
    assert steps(tmp_path / "runs") == [0, 1, 2, 3, 6]


def test_upkeep_takes_one_runs_folder_as_the_root(cli, root):
    assert cli("pin", "a@0", "--root", root / "a").code == 0
    cli("gc", "--keep-last", 1, "--apply", "--root", root / "a")
    assert (steps(root), steps(root, "b")) == ([0, 4], [0, 2, 4])
    flip(milepost.open(root)["a"].checkpoints[0].path)
    code, out, _ = cli("verify", "--root", root / "a")
    assert code == 1 and "a: DAMAGED" in out and "b: " not in out


def test_verify_never_passes_what_it_has_not_looked_at(cli, root):
    code, _, err = cli("verify", "--root", root.parent)
    assert code == 2 and "there are no runs" in err
    (root / "a/run.json").unlink()
    for names in ([], ["a"]):
        code, out, _ = cli("verify", *names, "--root", root)
        assert code == 1 and str(root / "a/run.json") in out
