import json
import math
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import milepost
from milepost.core.checkpoint.decode import StoredState
from milepost.core.checkpoint.snapshot import Snapshotter
from milepost.core.checkpoint.write import write_checkpoint
from milepost.core.store.record_files import read_record, write_record
from tests.support.own_loop import train
from tests.support.resumed import amend


@pytest.fixture
def diff(cli):
    def call(*arguments):
        code, out, err = cli("diff", *arguments, "--json")
        assert code == 0, err
        return json.loads(out)

    return call


def log(name, points, **config):
    with milepost.start(name, config=config) as run:
        for step in run.steps(6):
            run.log(points(step))


def save(name, state):
    write_checkpoint(name, Snapshotter().take(state), {})
    return name


def test_a_fork_parts_from_its_parent_where_the_change_first_acts(cli, diff):
    a, b = train(), train("b", lr=0.02, fork="a@4", schedule=lambda one: torch.optim.lr_scheduler.StepLR(one, 3, 0.5))
    found = diff("a", "b")
    assert found["config"] == [{"key": "lr", "a": 0.01, "b": 0.02}]
    step = int(np.flatnonzero(a.curve("lr").values != b.curve("lr").values)[0]) + 1
    assert found["curves"]["part_at"] == step > 4
    assert f"Curves part at step {step}" in cli("diff", "a", "b").out


def test_one_bit_counts_but_nan_cadence_and_the_machine_do_not(diff):
    log("a", lambda step: {"loss": 1.0, "nan": math.nan, "rare": step, "system/load": 1, "own": 0}, extra=None)
    log(
        "b",
        lambda step: (
            {"loss": np.nextafter(1, 2) if step >= 5 else 1.0, "nan": -math.nan, "system/load": 2}
            | ({} if step % 2 else {"rare": step})
        ),
    )
    found = diff("a", "b")
    assert found["config"] == [{"key": "extra", "a": None}]
    curves = found["curves"]
    assert curves["partings"] == [{"metric": "loss", "step": 5, "a": 1, "b": 1 + 2**-52, "difference": 2**-52}]
    assert (curves["points_compared"], curves["only_a"], curves["only_b"]) == (15, ["own"], [])


def test_media_part_where_their_files_first_differ(cli, diff):
    log("a", lambda step: {"same": milepost.Text("x"), "text": milepost.Text(str(step)), "own": milepost.Text("")})
    log("b", lambda step: {"same": milepost.Text("x"), "text": milepost.Text(str(min(step, 3)))})
    assert diff("a", "b")["media"] == {"same": None, "text": 4}
    assert "Media differ" in cli("diff", "a", "b").out


def test_timings_are_left_out_by_their_usual_names_and_by_the_patterns_of_either_run(cli, diff):
    for name, value in (("a", 1), ("b", 2)):
        scaler = torch.amp.GradScaler("cpu", growth_interval=value)
        with milepost.start(name, state={"scaler": scaler}) as run:
            for _ in run.steps(2):
                run.log({"loss": 1, "dt": value, "tok/s": value, "queue": value})
    assert diff("a", "b")["curves"]["part_at"] == 1
    assert [one["key"] for one in diff("a@2", "b@2")["state"]["plain"]] == ["scaler/growth_interval"]
    amend(Path("runs/b"), 1, volatile=["que*", "growth_interval"])
    out = cli("diff", "a", "b").out
    assert "Curves: the same in 2 shared points" in out and out.endswith("): dt, queue, tok/s\n")
    assert cli("export", "b", "b.h5").code == 0
    assert diff("a@2", "b@2")["state"]["plain"] == diff("a@2", "b.h5")["state"]["plain"] == []


def test_clocks_pickles_unused_generators_and_bookkeeping_in_checkpoints_are_left_out(diff):
    def state(n, **own):
        rng = {name: torch.tensor([n]) for name in ("python", "numpy", "torch")}
        rng["cuda"] = []
        loop = {"dt": n / 2, "times": [n, 2.0], "envs": [pickle.dumps(n)], "text": bytes([n]), "time": torch.tensor(n)}
        reserved = {"rng": rng, "extras": {"epoch": n}, "optimizers": n, **own}
        return save(f"{n}.h5", {"loop": loop, "memory": {"position": n}, "_milepost": reserved})

    first = state(1, undrawn={"python": 1, "numpy": 1}, place=1)
    found = diff(first, state(2, undrawn={"python": 2}))["state"]
    assert found["left_out"] == ["loop/dt", "loop/times", "loop/envs/0", "_milepost/rng/python"]
    assert [one["key"] for one in found["tensors"]] == ["loop/time", "_milepost/rng/numpy", "_milepost/rng/torch"]
    assert [one["key"] for one in found["plain"]] == ["loop/text", "memory/position", "_milepost/extras/epoch"]
    assert found["only_a"] == found["only_b"] == []
    assert "_milepost/rng/python" not in diff(first, state(3))["state"]["left_out"]


def test_a_scripts_own_generators_are_left_out_unless_it_draws_from_them(diff):
    for name, last in (("c", 2), ("d", 1), ("d", 2)):
        layer = torch.nn.Identity()
        layer.idle = np.random.default_rng()
        state = {"idle": np.random.default_rng(), "used": np.random.default_rng(), "layer": layer}
        with milepost.start(name, state=state) as run:
            for _ in run.steps(last):
                state["used"].random()
    assert {one["key"].partition("/")[0] for one in diff("c@2", "d@2")["state"]["plain"]} == {"used"}


@pytest.fixture
def edited_script(launch, tmp_path):
    """Runs `a` and `b` of a script that was edited between them."""
    for name, slope in (("a", 2), ("b", 3)):
        (tmp_path / "script.py").write_text(
            f"import sys, milepost\nSLOPE = {slope}\nwith milepost.start(sys.argv[1]) as run:\n"
            "    for step in run.steps(3):\n        run.log({'y': SLOPE * (step - 1)})\n"
        )
        launch(tmp_path / "script.py", name).expect()


def test_edited_code_and_versions_are_shown(edited_script, cli, diff, tmp_path):
    record = tmp_path / "runs/b/attempts/0001/attempt.json"
    write_record(record, json.loads(json.dumps(read_record(record)).replace(f"numpy=={np.__version__}", "numpy==0.1")))
    assert {"key": "numpy", "a": np.__version__, "b": "0.1"} in diff("a", "b")["code"]["versions"]
    assert "\n-SLOPE = 2\n+SLOPE = 3\n" in cli("diff", "a", "b").out
    assert cli("export", "a", "x.h5").code == 0
    assert diff("x.h5", "b")["code"] == diff("a", "b")["code"]
    next((tmp_path / "runs/a/sources").iterdir()).unlink()
    assert "script.py differs, but its text is not stored" in cli("diff", "a", "b").out


def test_mongodb_gives_the_same_diff_as_the_folder(edited_script, cli, diff, mongo_url):
    assert cli("sync", mongo_url).code == 0
    found = diff("a", "b", "--root", mongo_url)
    assert found == diff("a", "b") and found["curves"]["part_at"] == 2
    assert "+SLOPE = 3" in found["code"]["files"][0]["diff"]


def test_references_name_checkpoints(cli, diff, root):
    [weight] = [one for one in diff("a@2", "b", "--root", root)["state"]["tensors"] if one["key"] == "model/weight"]
    assert (weight["max_abs"], weight["rms"], weight["relative"]) == (2, 2, 1)
    assert "model/weight" in cli("diff", "a@2", "b@latest", "--root", root).out
    code, _, err = cli("diff", "a", "bb", "--root", root)
    assert code == 2 and "Did you mean 'b'" in err


def test_every_kind_of_difference_in_state_is_reported(diff, cli):
    x, y = torch.randn(2, 600, 500, generator=torch.Generator().manual_seed(0))
    same = {"nan": torch.tensor([math.nan]), "empty": torch.ones(0), "scalar": torch.tensor(1), "none": {}}
    same |= {"sparse": torch.eye(2).to_sparse(), "text": np.array(["a"]), "float": math.nan, "flag": torch.ones(1) > 0}
    first = {"w": x, "shape": torch.ones(2), "dtype": torch.ones(2), "big": np.array([2**60]), "gone": 1}
    second = {"w": y, "shape": torch.ones(3), "dtype": torch.ones(2).bfloat16(), "big": np.array([2**60 + 1]), "new": 1}
    first |= {"groups": [{"lr": 0.1}], "broken": torch.tensor([1.0, 1.0])}
    second |= {"groups": [{"lr": 0.2}], "broken": torch.tensor([math.nan, 4.0])}
    files = save("a.h5", {"net": first, "same": same}), save("b.h5", {"net": second, "same": same})

    state = diff(*files)["state"]
    w, big, broken = state["tensors"]
    gap = y.double().numpy() - x.double().numpy()
    expected = [abs(gap).max(), np.sqrt(np.mean(gap**2)), np.linalg.norm(gap) / np.linalg.norm(x.double())]
    assert [w["max_abs"], w["rms"], w["relative"]] == pytest.approx(expected, rel=1e-10)
    assert (big["key"], big["differing"]) == ("net/big", 1)
    assert (broken["differing"], broken["non_finite"], broken["max_abs"]) == (2, 1, 3)
    assert [list(one.values()) for one in state["layouts"]] == [
        ["net/shape", "float32[2]", "float32[3]"],
        ["net/dtype", "float32[2]", "bfloat16[2]"],
    ]
    assert state["plain"] == [{"key": "net/groups/0/lr", "a": 0.1, "b": 0.2}]
    assert (state["only_a"], state["only_b"], state["same_tensors"]) == (["net/gone"], ["net/new"], 5)
    assert "only in B: net/new" in cli("diff", *files).out


def test_large_checkpoints_are_held_one_tensor_at_a_time(diff, monkeypatch):
    alive, peaks, load = weakref.WeakValueDictionary(), [], StoredState.load

    def counted(*arguments, **named):
        tensor = load(*arguments, **named)
        alive[id(tensor)] = tensor
        peaks.append(len(alive))
        return tensor

    monkeypatch.setattr(StoredState, "load", counted)
    files = [save(f"{n}.h5", {"net": {f"w{i}": torch.full((2**20,), n + 0.0) for i in range(5)}}) for n in (1, 2)]
    assert len(diff(*files)["state"]["tensors"]) == 5 and max(peaks) == 2
