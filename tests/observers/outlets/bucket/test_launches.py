import shutil
import signal

import pytest

import milepost
from tests.support.compare import assert_same_run
from tests.support.meddlers import Signal, callback

TINY = ("experiments/dmd2.py", "with", "tiny", "trainer.max_iter=6", "trainer.validation_iter=None")
STOP = callback("stop", Signal, steps=[3], name="SIGTERM")
STOPPED = 128 + signal.SIGTERM


class FailsToBegin(milepost.Callback):
    steers = False

    def on_train_begin(self, model, iteration=0):
        raise SystemExit(1)


def test_an_experiment_resumes_forks_and_requeues_on_empty_machines_with_one_teacher(url, launch):
    def on(machine, *words, code=0, **env):
        return launch(*words, "--bucket", url, env={"MILEPOST_ROOT": machine, **env}).expect(code).output

    output = on("A", *TINY, "name=a", *STOP, code=STOPPED)
    assert "trains one first" in output and f"resume=a --bucket {url}" in output
    on("B", *TINY[:2], "resume=a")
    assert [path.name for path in milepost.open("B").path.iterdir()] == ["a"]
    resumed = milepost.open("B")["a"]
    assert resumed.attempts[-1].base.step == 3 and url not in str(resumed.config)

    assert "trains one first" not in on("C", *TINY, SLURM_JOB_ID=5)
    (job,) = [path.name for path in milepost.open("C").path.glob("*job5*")]
    assert_same_run(resumed, milepost.open("C")[job])
    assert "fetched run 'dmd2-job5" in on("D", *TINY, SLURM_JOB_ID=5, SLURM_RESTART_COUNT=1)
    assert_same_run(milepost.open("D")[job], resumed)

    on("E", *TINY[:2], "fork=a@3", "name=b")
    assert_same_run(milepost.open("E")["b"], resumed)
    assert "fetched run 'a'" not in on("F", *TINY[:2], "fork=a@3", "name=b")

    assert "The replay matches" in on("G", *TINY[:2], "replay=a@2..2")
    student = (*TINY, "name=c", "trainer.max_iter=1", "model.teacher=a@3", "trainer.warm_start=a@0")
    on("H", *student, f"trainer.callbacks.early._target_={__name__}.FailsToBegin", code=1)
    assert not milepost.open("H")["c"].checkpoints
    assert "fetched run 'c'" in on("I", *student, "trainer.callbacks.early=None")


@pytest.mark.soak
def test_a_sharded_run_resumes_from_the_bucket(url, launch_ranks, tmp_path):
    line = (*TINY, "trainer.fsdp=True")
    launch_ranks(2, *line, "name=whole").expect()
    launch_ranks(2, *line, "name=a", *STOP, "-B", url).expect(STOPPED)
    shutil.rmtree(tmp_path / "runs" / "a")
    world = launch_ranks(2, *line, "name=a", *STOP, "-B", url).expect()
    assert world.output.count("fetched run 'a'") == 1
    runs = milepost.open("runs")
    assert runs["a"].attempts[-1].base.step == 3 and runs["a"].checkpoints[0].path.is_dir()
    assert_same_run(runs["a"], runs["whole"])
