"""`attach` on a real `lightning.Trainer`. What it must equal is the same script without Milepost."""

import collections
import hashlib
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
import safetensors.torch

import milepost
from milepost.analysis.diffs.checkpoint_diff import diff_checkpoints
from milepost.core.checkpoint.export import export_checkpoint
from tests.support.attached import printed, soak, verdicts
from tests.support.compare import curves, differing
from tests.support.mongod import free_port
from tests.support.processes import PROJECT, Process
from tests.support.ranks import LOOPBACK, World

SCRIPT = "tests/support/lightning_training.py"


def assert_same(run, unbroken):
    """By `milepost diff`, since the notes on a checkpoint's place have paths and clock readings."""
    assert curves(unbroken)
    assert differing(curves(run), curves(unbroken)) == []
    state = diff_checkpoints(run.checkpoints[-1].path, unbroken.checkpoints[-1].path)["state"]
    assert [one for kind in ("tensors", "layouts", "plain", "only_a", "only_b") for one in state[kind]] == []
    assert state["step_a"] == state["step_b"]


@pytest.fixture
def train(launch):
    return lambda name, words="", at="0", **env: launch(SCRIPT, name, *words.split(), env={"AT": at, **env})


@pytest.fixture(
    params=[
        "plateau rates scaler two_val accumulate_grad_batches=2 val_check_interval=3 max_time='00:01:00:00'",
        "stateful several ema logger=False",
        soak(""),
        soak("pickled csv"),
        soak("old_name bar csv saving"),
        soak("one_cycle generator precision='bf16-mixed' gradient_clip_val=0.5"),
        soak("accumulating val_check_interval=0.5 num_sanity_val_steps=0"),
        soak("plateau val_check_interval=4 check_val_every_n_epoch=None"),
        soak("check_val_every_n_epoch=2 num_sanity_val_steps=0"),
        soak("val_check_interval='00:00:00:00'"),
        soak("stopping max_epochs=9"),
        soak("stopping val_check_interval=3 min_steps=19"),
        soak("swa max_epochs=2"),
        soak("swa"),
        soak("ema"),
        soak("finetuning rates"),
        soak("manual"),
        soak("max_epochs=-1 max_steps=19"),
        soak("limit_train_batches=5 max_epochs=4 generator"),
        soak("overfit_batches=5 max_epochs=4"),
        soak("workers"),
        soak("workers one_cycle generator"),
        soak("persistent two_val"),
        soak("persistent limit_train_batches=5 max_epochs=4"),
        soak("reload_dataloaders_every_n_epochs=1"),
        soak("reload_dataloaders_every_n_epochs=2 max_epochs=4 persistent"),
        soak("reload_dataloaders_every_n_epochs=1 stream"),
        soak("stream accumulate_grad_batches=2"),
        soak("stream limit_train_batches=6 max_epochs=4"),
        soak("stream workers"),
        soak("stream persistent"),
        soak("stateful"),
        soak("stateful torchdata saving"),
        soak("torchdata saving"),
        soak("torchdata saving saves_loader"),
        soak("several"),
        soak("several persistent"),
        soak("several stream"),
        soak("several mode='max_size'"),
        soak("several mode='min_size' max_epochs=7"),
        soak("tuned"),
        soak("curriculum"),
        soak("curriculum workers"),
        soak("curriculum reload_dataloaders_every_n_epochs=2 max_epochs=4"),
        soak("skipping max_epochs=4"),
        soak("iterator max_epochs=1"),
        soak("hugging_face"),
    ],
)
def words(request):
    """Ways to train, all of which must be exact."""
    return request.param


@pytest.mark.soak
def test_glitches_in_and_between_epochs_leave_the_bits_of_a_clean_run(train, runs, words):
    whole = train("whole", words).expect()  # Side by side, two CSV loggers may take the same folder.
    struck = train("struck", f"{words} on_nan='stop'", GLITCHES="1 8 13 18")
    while words.startswith(("iterator", "swa")) and struck.wait().code:
        assert "Run the same command again" in refusal(struck)
        struck = train("struck", f"{words} on_nan='stop'")
    assert printed(struck) == printed(whole)
    assert_same(runs()["struck"], runs()["whole"])
    assert {one.kind for one in runs()["struck"].incidents} == {"transient"}
    assert [one.inexact for one in runs()["struck"].attempts if one.inexact] == []


def test_a_run_that_is_killed_in_and_between_epochs_ends_as_the_plain_script(train, runs, words):
    plain = train("plain", words)
    whole = train("whole", words)
    for at in ("2 SIGKILL", "7 SIGTERM", "11 SIGTERM", "16 SIGKILL", "19 SIGKILL"):
        train("cut", words, at).expect(143 if "TERM" in at else -9)
    assert printed(train("cut", words)) == printed(whole) == printed(plain)
    assert printed(whole, "rows") == printed(plain, "rows")
    assert_same(runs()["cut"], runs()["whole"])
    assert [one.inexact for one in runs()["cut"].attempts if one.inexact] == []
    assert "will not bring back" not in whole.output
    assert set(verdicts(runs()["cut"])) <= {"verified", "unchecked"}
    assert verdicts(runs()["cut"]).count("verified") >= 2


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The run `a` of the script without further words, in a root of its own; and what it has printed."""
    folder = tmp_path_factory.mktemp("unbroken")
    process = Process(SCRIPT, "a", "rates", cwd=folder).expect()
    return milepost.open(folder / "runs")["a"], process


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def exported_digest(run, folder):
    """As the script makes one of its weights."""
    export_checkpoint(run.checkpoints[-1].path, folder / "a.safetensors")
    weights = safetensors.torch.load_file(folder / "a.safetensors")
    names = milepost.load_checkpoint(run.checkpoints[-1].path)["model"]
    return hashlib.sha256(repr([weights[name].tolist() for name in names]).encode()).hexdigest()[:12]


def refusal(process):
    return process.expect(1).output.splitlines()[-1]


def test_the_curves_are_what_another_logger_is_given(unbroken):
    run, process = unbroken
    given = collections.defaultdict(list)
    for _, row in printed(process, "rows"):
        for name, value in row.items():
            given[name].append(value)
    assert set(run.metrics) == given.keys() >= {"loss_step", "loss_epoch", "val_loss", "lr-Adam", "direct"}
    for name in given.keys() - {"epoch"}:
        assert run.curve(name).values.tolist() == given[name], name
    assert run.curve("loss_step").steps.tolist() == run.curve("epoch").steps.tolist() == list(range(1, 22))
    assert run.curve("val_loss").steps.tolist() == run.curve("loss_epoch").steps.tolist() == [7, 14, 21]


def test_the_config_has_the_hyperparameters_and_the_settings(unbroken):
    config = unbroken[0].config
    assert (config["lr"], config["activation"]) == (0.02, "<Tanh>")
    assert config["datamodule"] == {"size": 28, "data_dir": "here"}
    assert (config["trainer"]["max_epochs"], config["trainer"]["precision"]) == (3, "32-true")


@pytest.mark.parametrize(
    ("words", "short", "long"),
    [
        ("ema scored max_epochs=-1", "max_steps=10", "max_steps=17"),
        soak("max_epochs=-1", "max_steps=7", "max_steps=17"),
        soak("max_epochs=-1 stream", "max_steps=10", "max_steps=17"),
        soak("persistent", "max_epochs=1", "max_epochs=3"),
        soak("reload_dataloaders_every_n_epochs=2", "max_epochs=2", "max_epochs=3"),
        soak("stateful", "max_epochs=2", "max_epochs=3"),
    ],
)
def test_a_finished_run_stays_as_it_is_until_it_is_made_longer(train, runs, tmp_path, words, short, long):
    first = printed(train("a", f"{words} {short}"))
    assert exported_digest(runs()["a"], tmp_path) == first["weights"]  # With `ema`, that is the average.
    before = files_in(tmp_path / "runs")
    assert printed(train("a", f"{words} {short}")) == first
    assert files_in(tmp_path / "runs") == before
    assert printed(train("a", f"{words} {long}")) == printed(train("plain", f"{words} {long}"))
    assert runs()["a"].curve("loss_step").steps.tolist() == list(range(1, runs()["a"].step + 1))


@pytest.mark.soak
@pytest.mark.parametrize(
    "words", ["swa", "swa layer_norm", "stopping max_epochs=9", "stopping val_check_interval=3", "saving scored"]
)
def test_relaunching_a_finished_run_gives_its_final_weights(train, runs, tmp_path, words):
    first = printed(train("a", words))
    assert exported_digest(runs()["a"], tmp_path) == first["weights"]
    before = files_in(tmp_path / "runs") | files_in(tmp_path / "listing")
    assert printed(train("a", words)) == first == printed(train("plain", f"{words} default_root_dir='plain'"))
    assert files_in(tmp_path / "runs") | files_in(tmp_path / "listing") == before


def test_lightnings_checkpoints_never_compete_and_the_best_is_still_found(train, runs, tmp_path):
    words = "saving scored csv pickled ckpt_path='last'"
    plain = printed(train("plain", f"{words} default_root_dir='plain'"))
    [last] = tmp_path.rglob("last.ckpt")
    assert f"cannot go on from the framework's checkpoint {last}" in refusal(train("a", f"saving ckpt_path='{last}'"))
    assert not list(tmp_path.glob("runs/*/run.json"))

    train("a", words, "17 SIGKILL").expect(-9)
    resumed = train("a", f"{words} ckpt_path='{last}'")  # The logger's new version moves the checkpoints' folder.
    assert printed(resumed) == plain
    assert resumed.output.count("ckpt_path is set aside") == 1
    run = runs()["a"]
    best = run.curve("val_loss").steps[1 + run.curve("val_loss").values[1:].argmax()]
    assert (*run.curve("test_size").steps, *run.curve("test_size").values) == (best, plain["test"]["test_size"])
    assert best == 7 and best in [one.step for one in run.checkpoints]  # It is no multiple of `save_every`.
    assert run.curve("val_loss").steps.tolist() == [0, 7, 14, 21]
    assert run.attempts[-1].retention["best_metric"] == "val_loss"


def test_lightnings_files_keep_their_names_after_a_kill(train, tmp_path):
    train("a", "saving_last save_every=100", "10 SIGKILL").expect(-9)
    train("a", "saving_last save_every=100").expect()
    assert sorted(path.name for path in (tmp_path / "own").iterdir()) == ["last.ckpt", "model.ckpt"]


def test_a_fork_applies_its_rate_and_a_resume_refuses_it(train, runs, unbroken, tmp_path):
    shutil.copytree(unbroken[0].checkpoints[0].path.parents[1], tmp_path / "runs" / "a")
    assert "was started with lr=0.02, not 0.01" in refusal(train("a", "rates lr=0.01"))
    train("b", "rates lr=0.01 fork='a@10'").expect()
    ratios = runs()["b"].curve("lr-Adam").values / runs()["a"].curve("lr-Adam").values
    assert ratios.tolist() == pytest.approx([1, 1, 0.5])
    losses = [runs()[name].curve("loss_step").values for name in "ab"]
    assert (losses[0] == losses[1]).tolist() == [True] * 11 + [False] * 10


@pytest.mark.soak
def test_a_rewind_and_a_fork_without_changes_repeat_the_run(train, runs, unbroken, tmp_path):
    shutil.copytree(unbroken[0].checkpoints[0].path.parents[1], tmp_path / "runs" / "a")
    assert printed(train("b", "rates fork='a@14'")) == printed(train("a", "rates rewind=4")) == printed(unbroken[1])
    assert_same(runs()["a"], unbroken[0])
    assert_same(runs()["b"], unbroken[0])
    assert printed(train("c", "rates fork='a@10' batch_size=2"))["step"] == 10 + 8 + 14


@pytest.mark.soak
def test_a_resume_may_log_less_often_and_watch_otherwise(train, runs, unbroken):
    train("a", "rates arguments log_every_n_steps=1 num_sanity_val_steps=2", "12 SIGKILL").expect(-9)
    assert printed(train("a", "bar csv arguments log_every_n_steps=3 num_sanity_val_steps=1")) == printed(unbroken[1])
    assert verdicts(runs()["a"]) == ["verified"]


@pytest.mark.soak
@pytest.mark.parametrize("at", ["2 fail", "12 fail", "16 fail"])
def test_fit_after_a_failure_in_the_same_process_is_a_resume(train, runs, at):
    assert printed(train("a", "steady", at)) == printed(train("whole", "steady"))
    assert [one.status for one in runs()["a"].attempts] == ["FAILED", "COMPLETED"]
    # `LateAverage` takes up a loaded state only if it has made no average yet.
    assert curves(runs()["a"], but=["average"]) == curves(runs()["whole"], but=["average"])


@pytest.mark.soak
@pytest.mark.parametrize("words", ["ema", "max_steps=21 max_epochs=-1 limit_train_batches=6 val_check_interval=3"])
@pytest.mark.parametrize("event", ["SIGKILL", "SIGTERM"])
def test_a_run_may_be_ended_in_its_last_step_its_last_validation_or_after_both(train, runs, words, event):
    whole = printed(train("whole", words))
    for hook in ("step", "validation", "end"):
        train(hook, words, f"21 {event}", HOOK=hook).expect(143 if event == "SIGTERM" else -9)
        assert printed(train(hook, words)) == whole
        assert_same(runs()[hook], runs()["whole"])
        assert runs()[hook].status == "COMPLETED"


@pytest.mark.soak
def test_a_validation_by_the_clock_is_named_and_its_wait_carries_over(train, runs):
    words = "val_check_interval='00:01:00:00'"
    assert "may not be exact: val_check_interval is a time" in train("a", words, "5 SIGTERM").expect(143).output
    train("a", words, "9 SIGTERM").expect(143)
    notes = [milepost.load_checkpoint(one.path)["_milepost"]["place"]["notes"] for one in runs()["a"].checkpoints]
    waits = [one["callbacks"]["since validation"] for one in notes]
    assert waits == sorted(waits)
    assert "val_check_interval is a time" in runs()["a"].attempts[-1].inexact[0]


@pytest.mark.soak
def test_the_default_logger_and_checkpoints_keep_their_folders(train, runs, tmp_path):
    words = "logger=True enable_checkpointing=True"
    train("plain", f"{words} default_root_dir='plain'").expect()
    train("whole", f"{words} default_root_dir='whole'").expect()
    for root in ("plain", "whole"):
        [path] = (tmp_path / root).rglob("*.ckpt")
        assert path == tmp_path / root / "lightning_logs/version_0/checkpoints/epoch=2-step=21.ckpt"
    train("cut", words, "12 SIGKILL").expect(-9)
    train("cut", words).expect()
    assert_same(runs()["cut"], runs()["whole"])
    assert "hp_metric" not in runs()["whole"].metrics


@pytest.mark.soak
def test_a_run_of_two_ranks_goes_on_alone(launch_ranks, train, runs):
    launch_ranks(2, SCRIPT, "a", "strategy='ddp'", "devices=2", "max_epochs=-1", "max_steps=6").expect()
    assert printed(train("a", "max_epochs=2"))["step"] == 6 + 4  # Half of its second epoch was left.
    assert runs()["a"].attempts[-1].inexact == ["the world size was 2 and is now 1"]


@pytest.mark.soak
def test_the_throughput_monitor_counts_on(train, runs):
    train("a", "throughput", "12 SIGKILL").expect(-9)
    train("a", "throughput").expect()
    assert runs()["a"].curve("train/samples").values.tolist() == list(range(4, 88, 4))
    assert verdicts(runs()["a"]) == ["verified"]


@pytest.mark.soak
def test_a_stop_signal_to_all_workers_saves(train, runs):
    train("a", "persistent", "7 group").expect(143)
    assert runs()["a"].checkpoints[-1].step == 7
    assert printed(train("a", "persistent")) == printed(train("plain", "persistent"))


def test_a_slurm_job_is_requeued_after_the_save(train, runs, tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\necho "scontrol $*, with $(ls runs/a/checkpoints | tail -1)"\n')
    scontrol.chmod(0o755)
    slurm = {"SLURM_NTASKS": 1, "SLURM_JOB_ID": 7, "SLURM_JOB_NAME": "a", "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
    job = train("a", "", "3 SIGUSR1", PATH=f"{tmp_path}:{os.environ['PATH']}", SLURM_NODEID=0, **slurm)
    assert "scontrol requeue 7, with step-00000003" in job.expect(128 + signal.SIGUSR1).output
    assert not list(tmp_path.glob("hpc_ckpt*"))


@pytest.mark.parametrize("words", ["accumulate_grad_batches=2 val_check_interval=3", soak("persistent stopping")])
def test_two_ranks_resume_exactly(launch, runs, words):
    def train(name, **env):
        settings = [*words.split(), "strategy='ddp'", "devices=2", "max_epochs=3"]
        return World(lambda *given, **options: launch(*given, env=options["env"] | env), 2, SCRIPT, [name, *settings])

    plain = train("plain").expect()
    train("cut", AT="2 SIGTERM", RANK_AT=1).expect(143)
    train("cut", AT="12 SIGKILL").expect(-9)
    assert printed(train("cut").expect().ranks[0]) == printed(plain.ranks[0])
    assert verdicts(runs()["cut"]) == ["verified", "verified"]
    logged = [row["loss_epoch"] for _, row in printed(plain.ranks[0], "rows") if "loss_epoch" in row]
    assert runs()["cut"].curve("loss_epoch").values.tolist() == logged


def command(*words, cwd, **env):
    environment = {**os.environ, **LOOPBACK, **env}
    return subprocess.run(
        [sys.executable, *words], cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )


@pytest.mark.soak
@pytest.mark.parametrize("launcher", ["", "-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1"])
def test_two_ranks_under_either_launcher(runs, tmp_path, launcher):
    def train(name, **env):
        port = [f"--master-port={free_port()}"] if launcher else []
        return command(
            *launcher.split(), *port, PROJECT / SCRIPT, name, "strategy='ddp'", "devices=2", cwd=tmp_path, **env
        )

    stopped = train("cut", AT="6 SIGTERM", RANK_AT="0")
    assert stopped.returncode == (1 if launcher else 143), stopped.stderr
    assert runs()["cut"].checkpoints[-1].step == 6
    summaries = [re.findall("summary .*", train(name).stdout) for name in ("cut", "plain")]
    assert summaries[0] == summaries[1] != []
    assert verdicts(runs()["cut"]) == ["verified"]


@pytest.mark.soak
def test_spawned_workers_may_be_given_a_method_of_the_data_module(tmp_path):
    plain, attached = (command(PROJECT / SCRIPT, name, "spawned", cwd=tmp_path) for name in ("plain", "a"))
    assert attached.returncode == 0, attached.stderr
    assert attached.stdout == plain.stdout


@pytest.mark.soak
def test_check_passes_and_export_gives_the_weights(unbroken, tmp_path):
    words = ["saving", "csv", "pickled"]
    checked = command("-m", "milepost", "check", "--", sys.executable, PROJECT / SCRIPT, "a", *words, cwd=tmp_path)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    assert not list(tmp_path.rglob("*.ckpt")) and not (tmp_path / "lightning_logs").exists()
    exported = command("-m", "milepost", "export", unbroken[0].checkpoints[-1].path, "a.safetensors", cwd=tmp_path)
    assert exported.returncode == 0, exported.stderr
    assert "head.weight" in safetensors.torch.load_file(tmp_path / "a.safetensors")


def test_what_cannot_be_made_exact_is_refused_and_a_second_attach_replaces_the_first(launch):
    output = launch("tests/support/lightning_refusals.py").expect().output
    refusals = dict(re.findall(r"^(\w+): attach\(\) (.*)", output, re.MULTILINE))
    assert "spawns or forks" in refusals["spawn"]
    assert "FSDPStrategy" in refusals["parallel"]
    assert "LearningRateFinder" in refusals["finder"]
    assert "dataloader_iter" in refusals["iterator"]
    assert "2.2 or newer, and this is 2.1.4" in refusals["old"]
    assert "batch: Lightning reads one batch ahead of a loader without a length" in output
    assert "no part of the run" in output
    assert "runs {'second': [1, 2], 'third': [1, 2]}" in output


@pytest.mark.soak
def test_the_manuals_table_is_what_both_resumes_do(launch):
    def rows(text):
        return re.findall(r"^\| .* \| (?:equal|differs) \|$", text, re.MULTILINE)

    measured = rows(launch("tests/support/lightning_own_resume.py").expect().output)
    assert measured == rows((PROJECT / "docs/how-to/lightning.md").read_text()) != []


@pytest.mark.soak
def test_two_ranks_go_back_for_glitches_on_one(launch_ranks, runs, monkeypatch):
    def train(name, *words):
        return printed(launch_ranks(2, SCRIPT, name, "strategy='ddp'", "devices=2", *words).expect().ranks[0])

    plain = train("plain")
    monkeypatch.setenv("GLITCHES", "1 5 12")
    assert train("a", "on_nan='stop'") == plain
    found = [(one.step, one.kind, one.rank) for one in runs()["a"].incidents]
    assert found == [(step, "transient", 1) for step in (1, 5, 12)]
