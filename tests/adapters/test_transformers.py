"""`attach` on a real `transformers.Trainer`. What it must equal is the same script without Milepost."""

import re
import shutil
import sys

import pytest
import torch

import milepost
from tests.support.attached import printed, soak, verdicts
from tests.support.compare import assert_same_run
from tests.support.processes import PROJECT

SCRIPT = "tests/support/transformers_training.py"
BEST = "load_best_model_at_end=True save_strategy='steps' save_steps=4 save_total_limit=1"
EPOCHS = "eval_strategy='epoch' logging_strategy='epoch' eval_on_start=True"
PLATEAU = "lr_scheduler_type='reduce_lr_on_plateau' lr_scheduler_kwargs={'patience':0} metric_for_best_model='loss'"
WORKERS = "dataloader_num_workers=2"
PERSISTENT = f"{WORKERS} dataloader_persistent_workers=True"


@pytest.fixture
def train(launch):
    return lambda name, words="", at="0", **env: launch(SCRIPT, name, *words.split(), env={"AT": at, **env})


@pytest.fixture(
    params=[
        f"lora scaler {EPOCHS} {PLATEAU}",
        f"subclass bf16=True {BEST} greater_is_better=True",
        PERSISTENT,
        soak("stream max_steps=14"),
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
def words(request):
    """Ways to train, all of which must be exact."""
    return request.param


@pytest.mark.soak
def test_glitches_in_and_between_epochs_leave_the_bits_of_a_clean_run(train, runs, words):
    words = words.replace("model_init", "")  # Its model does not exist in time to be given the fault.
    whole = train("whole", words)
    struck = train("struck", f"{words} on_nan='stop'", GLITCHES="1 6 10 14")
    assert printed(struck) == printed(whole)
    assert_same_run(runs()["struck"], runs()["whole"])
    assert {one.kind for one in runs()["struck"].incidents} == {"transient"}
    assert [one.inexact for one in runs()["struck"].attempts if one.inexact] == []


@pytest.mark.soak
def test_other_data_for_an_epochs_last_step_comes_from_the_next_epoch(tmp_path):
    import transformers  # Here, since the other tests leave that to their processes.

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    data = [{"x": torch.tensor([value])} for value in (1.0, 2.0, 3.0, 4.0, torch.nan)]
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "num_train_epochs": 3}
    settings |= {"train_sampling_strategy": "sequential", "report_to": [], "save_strategy": "no", "use_cpu": True}
    trainer = transformers.Trainer(Model(1, 1), transformers.TrainingArguments(tmp_path, **settings), None, data)
    milepost.attach(trainer, "a", root=tmp_path, guard=milepost.Guard("loss", on_nan="other_data"))
    trainer.train()
    assert trainer.state.global_step == 6
    assert [one.step for one in milepost.open(tmp_path)["a"].incidents] == [3, 5, 7]


def test_a_run_that_is_killed_in_and_between_epochs_ends_as_the_plain_script(train, runs, words):
    plain = train("plain", words)
    whole = train("whole", words)
    for at in ("2 SIGKILL", "5 SIGTERM", "10 SIGKILL", "12 SIGKILL"):  # They resume from steps 0, 5, 8 and 10.
        train("cut", words, at).expect(143 if "TERM" in at else -9)
    last = train("cut", words)
    assert printed(last) == printed(whole) == printed(plain)
    assert_same_run(runs()["cut"], runs()["whole"])
    assert verdicts(runs()["cut"]) == ["verified"] * 4
    assert not [reason for attempt in runs()["cut"].attempts for reason in attempt.inexact]


def test_what_the_trainer_logs_becomes_curves_and_its_arguments_the_config(train, runs, tmp_path):
    history = printed(train("a", "lora subclass hub_token='hf_abcdefghijklmnopqrstuvwxyz'"))["history"]
    run = runs()["a"]
    logged = {key for entry in history for key in entry} - {"step", "text"}
    assert {"loss", "grad_norm", "eval_loss", "first_id", "train_loss", "final_loss"} <= logged <= set(run.metrics)
    for name in logged - {"epoch"}:
        points = zip(run.curve(name).steps.tolist(), run.curve(name).values.tolist(), strict=True)
        assert list(points) == [(entry["step"], entry[name]) for entry in history if name in entry]
    assert (run.config["learning_rate"], run.config["model"]["n_embd"], run.config["peft"]["r"]) == (0.01, 8, 2)
    assert not [path for path in (tmp_path / "runs").rglob("*") if path.is_file() and b"hf_abcdef" in path.read_bytes()]


def test_an_early_stop_comes_at_the_same_step_and_its_best_model_needs_no_folder_of_the_trainers(train, runs, tmp_path):
    words = f"early {BEST} greater_is_better=False num_train_epochs=9 save_every=7 resume_from_checkpoint=True"
    plain = printed(train("plain", words.rpartition(" ")[0]))
    assert plain["output"][0] == 16
    train("a", words, "14 SIGKILL").expect(-9)
    shutil.rmtree(tmp_path / "out-a")
    assert printed(train("a", words)) == plain
    again = train("a", words)
    assert printed(again) == plain
    assert "resume_from_checkpoint is set aside" in again.output
    run = runs()["a"]
    assert (len(run.attempts), run.step) == (2, 16)
    scores = dict(zip(run.curve("eval_loss").steps.tolist(), run.curve("eval_loss").values.tolist(), strict=True))
    best = min(scores, key=scores.get)
    assert best < 16 and best in [one.step for one in run.checkpoints]
    assert (run.curve("final_loss").steps.tolist(), run.curve("final_loss").values.tolist()) == ([best], [scores[best]])
    assert "cannot go on from the framework's checkpoint" in train("b", f"{words} output_dir='out-a'").expect(1).output
    assert "b" not in runs()


def test_only_where_and_how_often_may_change_on_a_resume(train, runs):
    plain = train("plain")
    train("a", "", "10 SIGKILL").expect(-9)
    assert "learning_rate=0.01, not 0.02" in train("a", "learning_rate=0.02").expect(1).output
    changed = train("a", "logging_steps=1 output_dir='elsewhere' save_strategy='epoch'")
    assert printed(changed)["weights"] == printed(plain)["weights"]
    assert verdicts(runs()["a"]) == ["verified"]
    seconds, speed = (runs()["a"].curve(f"train_{name}").values[-1] for name in ("runtime", "steps_per_second"))
    assert seconds * speed == pytest.approx(15 - 8, rel=0.02)


def test_training_again_after_an_interruption_resumes_within_the_process(train, runs):
    plain = train("plain", "subclass")
    assert printed(train("a", "subclass notebook", "8 interrupt")) == printed(plain)
    assert printed(train("a", "subclass rewind=8")) == printed(plain)
    assert verdicts(runs()["a"]) == ["verified"] * 2


def test_what_a_resume_cannot_bring_back_is_named_before_and_after_the_kill(train, runs):
    assert "will not bring back LateAverage.average" in train("a", "late_average", "4 SIGKILL").expect(-9).output
    train("a", "late_average").expect()
    assert runs()["a"].attempts[-1].inexact[0].startswith("LateAverage.average was made during training")


def test_a_fork_applies_its_rate_and_a_rewind_trains_again(train, runs):
    whole = printed(train("a"))
    fork = train("b", "fork='a@6' learning_rate=0.02")
    fork.expect()
    rates = {name: runs()[name].curve("learning_rate").values for name in "ab"}
    assert (rates["b"] / rates["a"]).tolist() == [1, 1, 2, 2, 2]
    assert printed(train("a", "rewind=6")) == whole
    assert runs()["a"].attempts[-1].base.step == 6


@pytest.mark.parametrize(("words", "first"), [("", 6), ("stream", 8), soak("stream", 6), soak("datasets", 8)])
def test_a_longer_launch_goes_on_where_the_data_was(train, runs, words, first):
    words += " lr_scheduler_type='constant' may_change='max_steps' eval_steps=2"
    plain = train("plain", f"{words} max_steps=14")
    train("a", f"{words} max_steps={first}").expect()
    assert printed(train("a", f"{words} max_steps=14"))["weights"] == printed(plain)["weights"]


@pytest.mark.parametrize("words", ["", soak("stream max_steps=14"), soak(f"{BEST} {WORKERS} greater_is_better=True")])
def test_two_ranks_end_as_those_of_the_plain_script(launch_ranks, runs, monkeypatch, words):
    def train(name, at="0"):
        monkeypatch.setenv("AT", at)
        return launch_ranks(2, SCRIPT, name, "per_device_train_batch_size=2", *words.split())

    plain = printed(train("plain").expect().ranks[0])
    train("a", "5 SIGTERM").expect(143)
    train("a", "10 SIGTERM").expect(143)
    train("a", "14 SIGUSR1").expect(138)
    assert printed(train("a").expect().ranks[0]) == plain
    assert verdicts(runs()["a"])[:2] == ["verified"] * 2
    assert runs()["a"].curve("loss").values.tolist() == [one["loss"] for one in plain["history"] if "loss" in one]


@pytest.mark.soak
def test_check_passes_an_exact_script_and_keeps_its_loggers_out(launch, tmp_path):
    command = ["check", "--", sys.executable, PROJECT / SCRIPT, "a", "report_to=['tensorboard','wandb']"]
    env = {"TENSORBOARD_LOGGING_DIR": tmp_path / "events", "WANDB_MODE": "offline"}
    assert "exact" in launch("src/milepost/__main__.py", *command, env=env).expect().output
    assert not list(tmp_path.rglob("*tfevents*")) and not list(tmp_path.rglob("*.wandb"))


def test_what_cannot_be_exact_is_refused_at_attach(train, tmp_path):
    output = train("a", "auto_find_batch_size=True optim='galore_adamw_layerwise'").expect(1).output
    assert re.search(r"in attach_to.*uses auto_find_batch_size, .*, and optim='galore", output, re.DOTALL)
    assert not (tmp_path / "runs").exists()


OWN_RESUMES = {  # For each row of the manual's table: the script, the step that is killed, and the one that is saved.
    "dropout, accumulation, warm-up": ("calm fixed", 10, 8),
    "evaluation after each epoch": ("calm fixed eval_strategy='epoch'", 12, 10),
    "random augmentation": ("calm", 10, 8),
    "random augmentation in workers": (f"calm {WORKERS}", 10, 8),
    "a masking collator with a `seed`": ("calm fixed masking", 10, 8),
    "a shuffled stream, in its second pass": ("calm datasets max_steps=14", 8, 6),
    "`EarlyStoppingCallback`": ("calm fixed early metric_for_best_model='loss' num_train_epochs=9", 12, 10),
    "a callback that keeps an average": ("fixed", 10, 8),
}


@pytest.mark.soak
@pytest.mark.parametrize("row", OWN_RESUMES)
def test_the_manuals_table_is_what_each_resume_gives(train, row):
    words, killed, saved = OWN_RESUMES[row]

    def outcome(resumed):
        losses = [[entry["loss"] for entry in one["history"] if "loss" in entry] for one in (resumed, unbroken)]
        same = (resumed["weights"] == unbroken["weights"], losses[0] == losses[1])
        return {(True, True): "same", (True, False): "another loss"}.get(same, "other weights")

    unbroken = printed(train("plain", words))
    own = f"{words} output_dir='own' save_strategy='steps' save_steps={saved}"
    train("plain", own, f"{killed} SIGKILL").expect(-9)
    theirs = outcome(printed(train("plain", f"{own} resume_from_checkpoint=True")))
    train("a", f"{words} save_every={saved}", f"{killed} SIGKILL").expect(-9)
    ours = outcome(printed(train("a", words)))
    assert f"| {row} | {theirs} | {ours} |" in (PROJECT / "docs/how-to/transformers.md").read_text().splitlines()


@pytest.mark.soak
def test_two_ranks_go_back_for_glitches_on_one(launch_ranks, runs, monkeypatch):
    def train(name, *words):
        return printed(launch_ranks(2, SCRIPT, name, "per_device_train_batch_size=2", *words).expect().ranks[0])

    plain = train("plain")
    monkeypatch.setenv("GLITCHES", "1 6 15")
    assert train("a", "on_nan='stop'") == plain
    found = [(one.step, one.kind, one.rank) for one in runs()["a"].incidents]
    assert found == [(step, "transient", 1) for step in (1, 6, 15)]
