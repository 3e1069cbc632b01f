"""The EDM2 network in the real experiments."""

import signal

import pytest

import milepost
from milepost.experiments.edm import ex
from tests.support.compare import assert_same_run
from tests.support.meddlers import Signal, callback

EDM2 = (
    *("with", "tiny", "model.net.type=edm2", "model.net.attn_resolutions=[4]", "model.net.dropout=0.1"),
    *("trainer.max_iter=7", "trainer.save_ckpt_iter=3", "trainer.validation_iter=None", "model.net_optimizer.lr=0.05"),
)
STUDENT = ("teacher_config=tiny trainer.max_iter=4 trainer.validation_iter=None",)
WORDS = {"edm": (), "dmd2": (*STUDENT, "model.student_update_freq=2"), "consistency": STUDENT}


@pytest.mark.parametrize("method", WORDS)
def test_each_method_resumes_exactly(launch, tmp_path, method):
    line = (f"experiments/{method}.py", *EDM2, *WORDS[method])
    launch(*line, "name=whole").expect()
    for code in (-signal.SIGKILL, 0):
        launch(*line, "name=a", *callback("kill", Signal, steps=[5])).expect(code)
    runs = milepost.open(tmp_path / "runs")
    assert runs["a"].attempts[-1].base.step == 3
    assert_same_run(runs["a"], runs["whole"])
    assert len(runs) == (2 if method == "edm" else 3)
    assert all("forced_weight_norm" in run.config["trainer"]["callbacks"] for run in runs.values())


@pytest.mark.parametrize("precision", ["fp32", "pure_bf16"])
@pytest.mark.soak
def test_sharded_weights_are_normalised_though_a_rank_has_no_row_of_some(launch_ranks, tmp_path, precision):
    words = ("trainer.fsdp=True", f"strategy.precision={precision}", "strategy.recompute=True", "name=a")
    words += ("trainer.grad_accum_rounds=2", "trainer.callbacks.rows._target_=tests.support.weight_norms.RowError")
    launch_ranks(2, "experiments/dmd2.py", *EDM2, *WORDS["dmd2"], *words).expect()
    run = milepost.open(tmp_path / "runs")["a"]
    assert run.curve("row_error/stepped").values.max() < 1e-3
    assert run.curve("row_error/used").values.max() < 1e-2


@pytest.mark.parametrize(
    ("net", "callbacks", "expected"),
    [
        ("unet", {}, []),
        ("edm2", {}, ["forced_weight_norm"]),
        ("edm2", {"forced_weight_norm": None}, []),
        ("edm2", {"mine": {"_target_": "milepost.ForcedWeightNormCallback"}}, ["mine"]),
    ],
)
def test_the_callback_comes_with_the_network_unless_the_user_decides(net, callbacks, expected):
    updates = {"model": {"net": {"type": net}}, "trainer": {"callbacks": callbacks}}
    entries = ex.run("print_config", updates).config["trainer"]["callbacks"]
    assert [name for name, entry in entries.items() if "Forced" in entry["_target_"]] == expected


def test_qat_is_refused_before_a_teacher_is_trained(launch, tmp_path):
    assert "cannot quantise" in launch("experiments/dmd2.py", *EDM2, "strategy.qat=True").expect(2).output
    assert not (tmp_path / "runs").exists()
