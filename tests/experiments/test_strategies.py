"""Every strategy, alone and together, survives a kill in the real experiments."""

import signal

import pytest
import torch

import milepost
from tests.support.compare import assert_same_run
from tests.support.meddlers import Signal, callback

DMD2, CLASSIFY = "experiments/dmd2.py", "experiments/classify.py"
QUICK = {
    DMD2: ("trainer.callbacks.sample_quality=None", "trainer.validation_iter=None", "model.student_update_freq=2"),
    CLASSIFY: ("trainer.validation_iter=4",),
}
WORDS = {
    **{name: f"strategy.precision={name}" for name in ("amp_bf16", "amp_fp16", "pure_bf16", "pure_fp16")},
    **{name: f"strategy.{name}=True" for name in ("recompute", "qat")},
    **{name: f"model.net_optimizer.type={name}" for name in ("lars", "lamb")},
}
COMBINATIONS = [*([name] for name in WORDS), ["recompute", "amp_bf16", "lars"], ["recompute", "amp_fp16", "lamb"]]
# These have each strategy between them. The rest is for the soak.
IN_MAKE_TEST = {
    CLASSIFY: [["pure_bf16"], ["pure_fp16"], ["qat"], ["recompute", "amp_fp16", "lamb"]],
    DMD2: [["recompute", "amp_bf16", "lars"]],
}
CASES = [
    pytest.param(
        script,
        strategies,
        id=f"{name}-{'+'.join(strategies)}",
        marks=[] if strategies in IN_MAKE_TEST[script] else [pytest.mark.soak],
    )
    for strategies in COMBINATIONS
    for name, script in (("classify", CLASSIFY), ("dmd2", DMD2))
]


@pytest.mark.parametrize(("script", "strategies"), CASES)
def test_a_kill_leaves_no_trace(launch, runs, script, strategies):
    line = (script, "with", "tiny", *QUICK[script], "trainer.max_iter=8", "trainer.save_ckpt_iter=3")
    launch(*line, *(WORDS[name] for name in strategies), "name=whole").expect()
    for code in (-signal.SIGKILL, 0):
        words = (WORDS[name] for name in reversed(strategies))
        launch(*line, *words, "name=a", *callback("kill", Signal, steps=[5])).expect(code)
    assert [(attempt.base and attempt.base.step, attempt.strategies) for attempt in runs["a"].attempts] == [
        (None, strategies),
        (3, strategies),
    ]
    first, last = (milepost.load_checkpoint(runs["a"].checkpoints[n].path)["model"]["net"] for n in (1, -1))
    assert any(not torch.equal(first[key], last[key]) for key in first), "no update was made after the kill"
    assert_same_run(runs["a"], runs["whole"])


def test_a_fork_may_change_the_precision_and_a_resume_may_not(launch, runs):
    refused = launch(DMD2, "with", "resume=dmd2", "strategy.precision=pure_bf16").expect(2)
    assert "strategy.precision='fp32'" in refused.output
    launch(DMD2, "with", "fork=dmd2", "name=half", "strategy.precision=pure_fp16", "trainer.max_iter=21").expect()
    launch(DMD2, "with", "fork=half", "name=full", "strategy.precision=fp32", "trainer.max_iter=22").expect()
    # Steps 21 and 22 train the critics, so the net has gone through half precision and back untouched.
    before, after = (milepost.load_checkpoint(runs[name].checkpoints[-1].path) for name in ("dmd2", "full"))
    torch.testing.assert_close(after["model"]["net"], before["model"]["net"], rtol=0, atol=0)
