import shutil
import signal

import pytest
import torch

import milepost
from milepost.experiments.classify import MONITOR, Classifier, RowReader, digit_sets
from tests.support.compare import assert_same_run
from tests.support.meddlers import KillInTest, Signal, callback
from tests.support.processes import PROJECT

CLASSIFY = "experiments/classify.py"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "runs").mkdir()
    return milepost.open(tmp_path / "runs")


def scored_by_hand(run, step):
    """The test loss and accuracy of a checkpoint."""
    net = RowReader(run.config["model"]["width"], 0.0)
    [path] = [checkpoint.path for checkpoint in run.checkpoints if checkpoint.step == step]
    net.load_state_dict(milepost.load_checkpoint(path)["model"]["net"])
    images, labels = digit_sets()[2].tensors
    logits = net(images)[0].detach()
    return torch.nn.functional.cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).sum().item() / 300


def test_a_copy_of_the_script_reads_95_percent_of_held_out_digits(launch, root, tmp_path):
    launch(shutil.copy(PROJECT / CLASSIFY, tmp_path / "mine.py"), "with", "cfg", "name=a").expect()
    run = root["a"]
    watched = run.curve(MONITOR)
    _, accuracy = scored_by_hand(run, watched.steps[watched.values.argmin()])
    assert accuracy >= 0.95
    assert run.attempts[-1].result == pytest.approx(accuracy)
    clean, noisy = (run.curve(f"val/accuracy/dataloader_idx_{idx}").values[-1] for idx in (0, 1))
    assert clean > noisy


def test_no_digit_is_in_two_sets():
    training, (clean, _), test = digit_sets()
    images = torch.cat([one.tensors[0] for one in (training, clean, test)])
    assert len(images.unique(dim=0)) == len(images) == 1797


def test_truncation_cuts_the_gradient_but_not_what_the_net_remembers():
    method = Classifier({"truncated_bptt_steps": 3, "dropout": 0, "input_noise": 0})
    images, labels = digit_sets()[0][:5]
    splits = method.split_batch([images.requires_grad_(), labels])
    losses, output = [method.training_step(split, 1) for split in splits][-1]
    torch.testing.assert_close(output["logits"], method.net(images)[0])
    losses["total_loss"].backward()
    assert images.grad.any(dim=(0, 2)).tolist() == [False] * 6 + [True] * 2


def test_kills_in_mid_epoch_with_truncated_bptt_leave_no_trace(launch, root):
    line = (CLASSIFY, "with", "tiny", "model.truncated_bptt_steps=3", "trainer.save_ckpt_iter=5")
    launch(*line, "name=whole").expect()
    for code in (-signal.SIGKILL, -signal.SIGKILL, 0):
        launch(*line, "name=a", *callback("kill", Signal, steps=[8, 37])).expect(code)
    run = root["a"]
    assert [attempt.base.step for attempt in run.attempts[1:]] == [5, 35]
    assert_same_run(run, root["whole"])
    steps, epochs = run.curve("train/accuracy_step"), run.curve("train/accuracy_epoch")
    assert epochs.steps.tolist() == [20, 40]
    assert epochs.values == pytest.approx(steps.values.reshape(2, 20).mean(axis=1))


def test_it_stops_early_tests_its_best_checkpoint_and_stays_stopped(launch, root):
    line = (
        *(CLASSIFY, "with", "tiny", "name=a", "model.net_optimizer.lr=0.1", "trainer.max_iter=400"),
        *("trainer.keep_last=1", "trainer.callbacks.early_stopping.patience=2"),
    )
    for more in ((), (), ("trainer.max_iter=800",)):
        launch(*line, *more).expect()
        run = root["a"]
        watched = run.curve(MONITOR)
        best = watched.steps[watched.values.argmin()]
        assert [checkpoint.step for checkpoint in run.checkpoints] == [0, best, best + 20]
        loss, accuracy = scored_by_hand(run, best)
        assert run.curve("test/total_loss").values == pytest.approx([loss])
        assert run.curve("test/accuracy").steps.tolist() == [best]
        assert (run.status, run.attempts[-1].result) == ("COMPLETED", pytest.approx(accuracy))
    launch(CLASSIFY, "with", "fork=a", "name=b", "trainer.callbacks.early_stopping.patience=3").expect()
    assert root["b"].checkpoints[-1].step > best + 20


def test_a_kill_in_the_test_pass_leaves_no_trace(launch, root):
    launch(CLASSIFY, "with", "tiny", "name=whole").expect()
    for code in (-signal.SIGKILL, 0):
        launch(CLASSIFY, "with", "tiny", "name=a", *callback("kill", KillInTest)).expect(code)
    assert_same_run(root["a"], root["whole"])
    assert root["a"].attempts[-1].result == root["whole"].attempts[-1].result


def test_each_checkpoint_that_was_tested_has_one_test_point(launch, root):
    for words in (("tiny", "name=a"), ("resume=a", "tags=again"), ("replay=a@31..40",)):
        launch(CLASSIFY, "with", *words).expect()
        assert root["a"].curve("test/accuracy").steps.tolist() == [40]
    launch(CLASSIFY, "with", "resume=a", "trainer.max_iter=50").expect()
    assert root["a"].curve("test/accuracy").steps.tolist() == [40, 50]


@pytest.mark.soak
@pytest.mark.parametrize(
    "strategy", [*(f"precision={kind}_{half}" for kind in ("amp", "pure") for half in ("bf16", "fp16")), "qat=True"]
)
def test_it_learns_with_each_strategy(launch, root, strategy):
    words = (f"strategy.{strategy}", "strategy.recompute=True", "model.truncated_bptt_steps=4")
    launch(CLASSIFY, "with", "tiny", "name=a", *words).expect()
    assert root["a"].attempts[-1].result > 0.3  # Three times chance.


def test_a_data_path_is_refused_rather_than_ignored(launch):
    assert "digit_sets" in launch(CLASSIFY, "with", "tiny", "dataloader_train.path=mine.npz").expect(2).output
