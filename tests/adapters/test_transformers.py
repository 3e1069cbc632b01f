"""`attach` on a real `transformers.Trainer`. What it must equal is the same script without Milepost."""

import json
import re
import shutil

import pytest

import milepost
from tests.support.compare import assert_same_run

SCRIPT = "tests/support/transformers_training.py"
BEST = "load_best_model_at_end=True save_strategy='steps' save_steps=4 save_total_limit=1"
EPOCHS = "eval_strategy='epoch' logging_strategy='epoch' eval_on_start=True"
PLATEAU = "lr_scheduler_type='reduce_lr_on_plateau' lr_scheduler_kwargs={'patience':0} metric_for_best_model='loss'"
WORKERS = "dataloader_num_workers=2"
PERSISTENT = f"{WORKERS} dataloader_persistent_workers=True"


def summary(process):
    return json.loads(re.findall(r"^summary (.*)", process.expect().output, re.MULTILINE)[-1])


def verdicts(run):
    return [attempt.verdict for attempt in run.attempts[1:]]


@pytest.fixture
def train(launch):
    return lambda name, words="", at="0": launch(SCRIPT, name, *words.split(), env={"AT": at})


@pytest.fixture
def runs(tmp_path):
    return lambda: milepost.open(tmp_path / "runs")


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


@pytest.mark.parametrize(
    "words",
    [
        f"lora scaler {EPOCHS} {PLATEAU}",
        f"subclass bf16=True {BEST} greater_is_better=True",
        PERSISTENT,
        "stream max_steps=14",
        soak(""),
        soak("seq2seq predict_with_generate=True include_num_input_tokens_seen='all'"),
        soak("masking model_init neftune_noise_alpha=5"),
        soak(f"lora {BEST} greater_is_better=True"),
        soak(f"masking {WORKERS}"),
        soak(f"stream max_steps=14 {WORKERS}"),
        soak(f"stream max_steps=14 {PERSISTENT}"),
        soak("datasets max_steps=14"),
        soak(f"datasets max_steps=14 {PERSISTENT}"),
        soak("stream max_steps=14 accelerator_config={'dispatch_batches':False}"),
        soak("max_steps=14 gradient_accumulation_steps=1 accelerator_config={'dispatch_batches':True}"),
        soak("train_sampling_strategy='group_by_length' optim='adafactor' num_train_epochs=2.7"),
    ],
)
def test_a_run_that_is_killed_in_and_between_epochs_ends_as_the_plain_script(train, runs, words):
    plain = train("plain", words)
    whole = train("whole", words)
    for at in ("2 SIGKILL", "5 SIGTERM", "10 SIGKILL", "12 SIGKILL"):  # They resume from steps 0, 5, 8 and 10.
        train("cut", words, at).expect(143 if "TERM" in at else -9)
    last = train("cut", words)
    assert summary(last) == summary(whole) == summary(plain)
    assert_same_run(runs()["cut"], runs()["whole"])
    assert verdicts(runs()["cut"]) == ["verified"] * 4
    assert not [reason for attempt in runs()["cut"].attempts for reason in attempt.inexact]
