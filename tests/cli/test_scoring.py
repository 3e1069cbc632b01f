import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch.utils.data import Subset

import milepost
from milepost.analysis.scoring.evaluation import Evaluator
from milepost.core.checkpoint.weights import read_weights
from milepost.core.data.digits import Digits
from milepost.core.methods.edm import EDM
from milepost.core.store.checkpoints.checkpoint_digest import checkpoint_digest
from milepost.core.store.folder import RunFolder
from tests.support.compare import leaves
from tests.support.denoisers import SMALL_NET
from tests.support.processes import Process, wait_until
from tests.support.shared import made_once
from tests.support.toys import train

EDM_PY = "experiments/edm.py"
QUICK = [
    *("with", "cfg", "tiny", "trainer.max_iter=8", "trainer.save_ckpt_iter=4", "trainer.ema_snapshot_iter=2"),
    *("model.net_optimizer.warmup_iter=0", "model.net_optimizer.decay=constant", "model.sample_steps=2"),
    *("trainer.callbacks.sample_quality.num_samples=30", "trainer.callbacks.sample_quality.seed=5"),
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """One training twice: `a` validated only at its end, and `validated` at each checkpoint."""

    def fill(folder):
        for name, every in {"a": 8, "validated": 4}.items():
            Process(EDM_PY, *QUICK, f"name={name}", f"trainer.validation_iter={every}", cwd=folder).expect()

    return made_once(tmp_path_factory, "scoring", fill) / "runs"


@pytest.fixture
def runs(trained, tmp_path):
    shutil.copytree(trained, tmp_path / "runs")
    return milepost.open(tmp_path / "runs")


def points(run, name="eval/fd"):
    curve = run.curve(name)
    return dict(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))


def test_eval_gives_the_numbers_of_validation_at_each_checkpoints_step(cli, runs):
    code, out, err = cli("eval", "a", "--all", "--json")
    assert (code, err) == (0, "")
    assert {one["step"]: one["scores"]["eval/fd"] for one in json.loads(out)} == points(runs["a"])
    assert list(points(runs["a"])) == [0, 4, 8]
    for name in ("eval/fd", "eval/class_accuracy"):
        assert points(runs["validated"], name).items() <= points(runs["a"], name).items()
    assert cli("verify", "a").code == 0


@pytest.mark.parametrize(
    ("options", "name"),
    [
        (["--weights", "net"], "eval/fd_net"),
        (["--weights", "ema_short", "--steps", 3, "--n", 20, "--seed", 0], "eval/fd_ema_short_steps3_n20_seed0"),
    ],
)
def test_other_settings_get_a_metric_of_their_own(cli, runs, options, name):
    before = points(runs["a"])
    assert name in cli("eval", "a@4", "a", *options).out
    assert points(runs["a"]) == before
    assert list(points(runs["a"], name)) == [4, 8] and points(runs["a"], name)[8] != before[8]


def test_settings_that_are_the_runs_own_keep_the_name(cli, runs):
    assert cli("eval", "a@4", "--weights", "ema", "--n", 30, "--seed", 5).code == 0
    assert points(runs["a"]) == points(runs["validated"])


def test_best_sees_the_scores(cli, runs, launch):
    launch(EDM_PY, *QUICK, "name=b", "trainer.validation_iter=None", "trainer.best_mode=max").expect()
    assert cli("eval", "b@best").code == 2
    assert cli("eval", "b", "--all").code == 0
    scores = points(runs["b"])
    assert cli("eval", "b@best").out.startswith(f"b@{max(scores, key=scores.get)} ")


def test_a_score_of_an_abandoned_checkpoint_stays_off_the_branch(cli, runs, launch):
    abandoned = runs["a"].checkpoints[1].path
    launch(EDM_PY, "with", "resume=a@0", "trainer.save_ckpt_iter=8").expect()
    assert cli("eval", abandoned).code == 0
    assert list(points(runs["a"])) == [8]
    assert RunFolder(runs.path / "a").curve(
        "eval/fd", RunFolder(runs.path / "a").all_checkpoints()[1].position
    ).steps == [4]


def test_a_checkpoint_pruned_meanwhile_is_passed_over_and_a_damaged_one_named(cli, runs, monkeypatch):
    first, second, _ = (one.path for one in runs["a"].checkpoints)
    score = Evaluator.score
    monkeypatch.setattr(Evaluator, "score", lambda *arguments: second.unlink(missing_ok=True) or score(*arguments))
    code, _, err = cli("eval", "a", "--all")
    assert code == 0 and f"passing over {second}" in err and list(points(runs["a"])) == [0, 8]
    first.write_bytes(first.read_bytes()[:-1])
    code, out, err = cli("eval", "a", "--all")
    assert code == 1 and first.name in err and out.startswith("a@8 ")


def test_the_live_mirror_carries_scores_of_a_run_that_is_training(cli, runs, launch, mongo_url):
    endless = ("name=live", "trainer.max_iter=1000000", "trainer.validation_iter=None", "trainer.keep_last=1")
    process = launch(EDM_PY, *QUICK, *endless, "trainer.keep_every=4", env={"MILEPOST_MONGO_URL": mongo_url})
    wait_until(lambda: list(runs.path.glob("live/checkpoints/step-00000004-*")) or process.code is not None)
    assert cli("eval", "live@4").code == 0
    mirrored = milepost.open(mongo_url)
    wait_until(lambda: "live" in mirrored and "eval/fd" in mirrored["live"].metrics)
    assert process.code is None
    assert points(mirrored["live"]) == {4: points(runs["validated"])[4]}


def test_scores_reach_mongodb_after_the_run_has_ended(cli, runs, mongo_url, monkeypatch):
    assert cli("eval", "a@4", "--mongo", mongo_url).code == 0
    assert points(milepost.open(mongo_url)["a"]) == points(runs["validated"])
    assert cli("eval", "a@0", "--root", mongo_url).code == 0
    assert list(points(milepost.open(mongo_url)["a"])) == [0, 4, 8]
    monkeypatch.setenv("MILEPOST_MONGO_URL", mongo_url)
    assert cli("eval", "a", "--weights", "net").code == 0
    assert points(milepost.open(mongo_url)["a"], "eval/fd_net") == points(runs["a"], "eval/fd_net")


def trainer_run(root, data, callbacks=(), strategy=None, **settings):
    config = {"name": "t", "trainer": {"max_iter": 2, "callbacks": settings}, "strategy": strategy or {}}
    method = EDM({"net": SMALL_NET, "sample_steps": 1})
    milepost.Trainer(config, callbacks=callbacks, root=root / "runs").run(method, data)
    return milepost.open(root / "runs")["t"]


@pytest.mark.parametrize("strategy", [{}, {"precision": "pure_bf16"}, {"qat": True}])
def test_a_trainers_own_run_is_sampled_and_scored_as_it_validated(cli, tmp_path, strategy):
    scorer = {"_target_": milepost.SampleQualityCallback, "num_samples": 20}
    run = trainer_run(tmp_path, Digits(), strategy=strategy, scorer=scorer)
    assert json.loads(cli("eval", "t", "--json").out)[0]["scores"]["eval/fd"] == points(run)[2]
    assert cli("sample", "t", "--n", 2).code == 0


def test_scores_do_not_mix_with_those_of_a_callback_whose_settings_are_unknown(cli, tmp_path):
    run = trainer_run(tmp_path, Digits(), [milepost.SampleQualityCallback(num_samples=20)])
    assert cli("eval", "t@0").code == 0
    assert list(points(run)) == [2] and list(points(run, "eval/fd_n2000")) == [0]


def test_eval_refuses_a_run_that_trained_on_other_data_than_its_config_names(cli, tmp_path):
    trainer_run(tmp_path, Subset(Digits(), range(100)))
    code, _, err = cli("eval", "t")
    assert code == 2 and "The length was 100, and is 1797" in err


def test_eval_imports_no_callback_that_the_run_names(cli, runs, launch, tmp_path, monkeypatch):
    source = "import milepost\nopen('imported', 'w').close()\nclass SampleQualityCallback(milepost.Callback): ...\n"
    (tmp_path / "own_scorer.py").write_text(source)
    launch(EDM_PY, *QUICK, "name=b", "trainer.callbacks.own._target_=own_scorer.SampleQualityCallback").expect()
    (tmp_path / "imported").unlink()
    monkeypatch.syspath_prepend(tmp_path)
    assert cli("eval", "b@4").code == 0 and not (tmp_path / "imported").exists()


def test_a_reconstructed_ema_is_sampled_exported_and_scored_apart_from_its_run(cli, runs):
    assert cli("ema", "a@4", "--sigma-rel", 0.1).code == 0
    file = "a-step-4-ema-0.1.h5"
    assert cli("export", file, "x.safetensors").code == cli("export", file, "x.pth").code == 0
    tracked = read_weights(runs["a"].checkpoints[1].path, "ema")
    for exported in (safetensors.torch.load_file("x.safetensors"), torch.load("x.pth")["model"]["ema"]):
        torch.testing.assert_close(dict(exported), dict(tracked), atol=1e-5, rtol=0)  # γ=6.94 is rounded.
    assert cli("export", file, "x.h5").code == 0 and leaves(read_weights("x.h5")) == leaves(read_weights(file))
    assert cli("sample", file, "--n", 3, "--out", "x.npz").code == 0 and len(np.load("x.npz")["images"]) == 3
    [result] = json.loads(cli("eval", file, "--json").out)
    assert result["scores"]["eval/fd"] == pytest.approx(points(runs["validated"])[4], rel=1e-3)
    assert result["run"] is None and list(points(runs["a"])) == [8]


def test_a_sweep_scores_each_length_and_writes_the_best(cli, runs):
    report = json.loads(cli("ema", "a", "--sigma-rel", "0.15,0.1", 0.05, "--json").out)
    distances = {one["sigma_rel"]: one["scores"]["eval/fd"] for one in report["sweep"]}
    assert list(distances) == [0.05, 0.1, 0.15] and distances[report["sigma_rel"]] == min(distances.values())
    assert distances[0.1] == pytest.approx(points(runs["a"])[8], rel=1e-3)
    assert json.loads(cli("eval", report["checkpoint"], "--json").out)[0]["scores"]["eval/fd"] == min(
        distances.values()
    )
    with Image.open(report["plot"]) as picture:
        assert picture.width > picture.height
    assert len(RunFolder(runs.path / "a").journals()) == 1


def test_forks_and_rewinds_have_their_branchs_snapshots_and_replays_add_none(cli, runs, launch, tmp_path):
    def snapshots(name):
        return {tuple(one.position): checkpoint_digest(one.path) for one in RunFolder(runs.path / name).ema_snapshots()}

    before = snapshots("a")
    launch(EDM_PY, "with", "fork=a@5", "name=b").expect()
    launch(EDM_PY, "with", "replay=a@1..8", "trainer.ema_snapshot_iter=1").expect()
    launch(EDM_PY, *QUICK, "name=u", "-u").expect()
    assert len(list(tmp_path.glob("runs/[au]/ema-snapshots/*"))) == len(before) == 4
    launch(EDM_PY, "with", "resume=a@4").expect()
    expected = dict(zip([(1, 2), (1, 4), (2, 6), (2, 8)], before.values(), strict=True))
    assert snapshots("a") == snapshots("b") == expected
    shutil.rmtree(runs.path / "a")
    for name in ("b", "validated"):
        assert cli("ema", name, "--sigma-rel", 0.075, "--out", f"{name}.h5").code == 0
    assert checkpoint_digest("b.h5") == checkpoint_digest("validated.h5")


def test_emas_whose_length_a_fork_changed_are_not_taken_for_power_emas(cli, runs, launch):
    changes = [f"trainer.callbacks.{name}.gamma=3" for name in ("ema", "ema_short")]
    launch(EDM_PY, "with", "fork=a@4", "name=b", *changes).expect()
    code, _, err = cli("ema", "b", "--sigma-rel", 0.1)
    assert code == 2 and "a fork changed its schedule" in err
    assert cli("ema", "b", "--sigma-rel", 0.1, "--step", 4).code == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("ema plain --sigma-rel 0.1", "trainer.ema_snapshot_iter"),
        ("ema a --sigma-rel 0.3", "between 0.0001 and 0.2886"),
        ("ema a --sigma-rel nan", "between 0.0001 and 0.2886"),
        ("ema a --sigma-rel long", "takes numbers"),
        ("ema a --sigma-rel 0.1 --out x.pth", "must end in .h5"),
        ("ema a --sigma-rel 0.1 --out runs/a/checkpoints/x.h5", "lies in the run's folder"),
        ("ema a --sigma-rel 0.1 --plot x.png", "for a sweep"),
        ("eval a@4 --all", "--all takes runs"),
        ("eval a --weights emma", "Did you mean 'ema'"),
        ("eval plain", "by the method 'Regression'"),
    ],
)
def test_bad_usage_is_explained(cli, runs, words, message):
    if "plain" in words:
        train(runs.path, "plain")
    code, _, err = cli(*words.split())
    assert code == 2 and message in err
