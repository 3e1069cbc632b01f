"""Under Hydra, which moves every launch into a new folder."""

import signal
import subprocess
import sys

import pytest

import milepost
from tests.support.manual import blocks

PAGE = "docs/how-to/hydra.md"
SECRET = "hf_madeUpForThisTest"
HEAD = """
import os, runpy, sys
import hydra, torch
import milepost

def rank(index):
    print("a rank reads", *milepost.open())

sys.argv.append("hydra.job.chdir=true")

@hydra.main(config_path=None, version_base="1.3")
def main(cfg):
"""


def write_script(folder, *lines):
    script = folder / "job.py"
    script.write_text(HEAD + "".join(f"    {line}\n" for line in lines) + 'if __name__ == "__main__":\n    main()\n')
    return script


def test_the_pages_script_resumes_in_a_multirun(launch, tmp_path):
    [config] = blocks(PAGE, "yaml")
    [code] = blocks(PAGE, "python")
    (tmp_path / "config.yaml").write_text(config)
    kill = "\n            if step == 8 and not run.resumed and cfg.lr == 0.01: run.wait(); os.kill(os.getpid(), 9)"
    script = tmp_path / "train.py"
    script.write_text("import os\n" + code.replace("=500", "=5").replace('"loss": loss})', '"loss": loss})' + kill))
    launch(script, "steps=10", env={"HF_TOKEN": SECRET}).expect(-signal.SIGKILL)
    launch(script, "--multirun", "steps=10", "lr=0.01,0.03", env={"HF_TOKEN": SECRET}).expect()

    runs = milepost.open(tmp_path / "runs")
    assert [(run.name, run.step) for run in runs.values()] == [("lr0.01", 10), ("lr0.03", 10)]
    assert runs["lr0.01"].attempts[-1].base.step == 5
    assert runs["lr0.01"].config == {"name": "lr0.01", "lr": 0.01, "steps": 10, "hub_token": "***"}
    assert runs["lr0.01"].attempts[-1].invocation["directory"] == str(tmp_path)
    assert not any(SECRET.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_only_a_jobs_folder_that_holds_runs_stays_their_root(launch, tmp_path):
    milepost.start("a", root=tmp_path / "earlier/mine").close()
    (tmp_path / "fresh/mine/events").mkdir(parents=True)  # TensorBoard's default folder has the name of ours.
    script = write_script(tmp_path, "milepost.start('b', root='mine').close()", "print('has', *milepost.open('mine'))")
    assert "has a b" in launch(script, "hydra.run.dir=earlier").expect().output
    assert "has b" in launch(script, "hydra.run.dir=fresh").expect().output
    assert list(milepost.open(tmp_path / "mine")) == ["b"]


@pytest.mark.soak
def test_a_spawned_rank_finds_the_same_root(tmp_path):
    milepost.start("a", root=tmp_path / "runs").close()
    script = write_script(tmp_path, "torch.multiprocessing.spawn(rank)")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "a rank reads a" in done.stdout


@pytest.mark.soak
@pytest.mark.parametrize("way", ["Trainer", "Experiment", "transformers", "lightning"])
def test_the_other_ways_in_resume(launch, tmp_path, way):
    ways_in = "runpy.run_module('tests.support.ways_in', run_name='__main__', alter_sys=True)"
    script = write_script(tmp_path, "sys.argv[1:] = ['with', 'name=a']", ways_in)
    launch(script, "hydra.run.dir=first", env={"WAY": way, "AT": "6 SIGKILL"}).expect(-signal.SIGKILL)
    launch(script, "hydra.run.dir=second", env={"WAY": way}).expect()
    attempt = milepost.open(tmp_path / "runs")["a"].attempts[-1]
    assert (attempt.base.step, attempt.verdict) == (4, "verified")


def test_track_and_wandb_keep_their_runs_where_the_command_was_typed(launch, tmp_path):
    ways = ["from tests.support import ways_in", "ways_in.through_track('a')", "ways_in.through_wandb('b')"]
    launch(write_script(tmp_path, *ways, "milepost.wandb.finish()"), "hydra.run.dir=job").expect()
    runs = milepost.open(tmp_path / "runs")
    assert [(run.name, run.status, run.step) for run in runs.values()] == [("a", "COMPLETED", 8), ("b", "COMPLETED", 8)]
    assert not (tmp_path / "job/runs").exists()
