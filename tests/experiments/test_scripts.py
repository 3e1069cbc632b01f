import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import milepost
from milepost.cli import main
from milepost.core.store.checkpoints.checkpoint_digest import checkpoint_digest
from tests.support.compare import assert_same_run, leaves
from tests.support.processes import PROJECT

DMD2, EDM = "experiments/dmd2.py", "experiments/edm.py"


def teachers(runs):
    return [name for name in runs if name.startswith("teacher-")]


def test_dmd2_logs_each_phase_on_its_own_steps(unbroken):
    run = unbroken["dmd2"]
    every, student = list(range(1, 21)), [5, 10, 15, 20]
    critic = [step for step in every if step not in student]
    for steps, names in (
        (every, ["loss/total_loss", "ema/ema_beta"]),
        (student, ["loss/vsd_loss", "loss/gan_loss_gen", "grad_norm/net", "lr/net"]),
        (critic, ["loss/fake_score_loss", "loss/gan_loss_disc", "grad_norm/fake_score", "grad_norm/discriminator"]),
        ([10, 20], ["eval/fd", "eval/class_accuracy"]),
        ([0], ["param_count/net/total"]),
    ):
        assert {name: run.curve(name).steps.tolist() for name in names} == dict.fromkeys(names, steps)
    assert {"profiler/forward", "system/process_memory_gib"} <= set(run.metrics)


def test_teacher_with_another_noise_scale_than_the_named_configs_is_followed_with_a_warning(launch, runs):
    untrained = ("with", "tiny", "trainer.max_iter=0", "trainer.validation_iter=None")
    launch(EDM, *untrained, "name=plain").expect()
    output = launch("experiments/scm.py", *untrained, "name=a", "model.teacher=plain").expect().output
    assert "like its teacher and has model.net.noise_level_scale=1.0, not 0.125" in output
    assert runs["a"].config["model"]["net"]["noise_level_scale"] == 1


def test_show_leads_with_dmd2s_own_losses(unbroken, capsys):
    with pytest.raises(SystemExit):
        main(["show", "dmd2", "--root", str(unbroken.path)])
    rows = capsys.readouterr().out.partition("\nmetric ")[2].splitlines()[1:3]
    assert [row.split()[0] for row in rows] == ["loss/vsd_loss", "loss/fake_score_loss"]


def test_consistency_follows_the_ct_schedule(unbroken):
    assert unbroken["consistency"].curve("ct_schedule/stage").values.tolist() == [step // 5 for step in range(20)]


def test_every_run_has_an_ema_grad_norms_sample_grids_and_its_last_fd_as_the_result(unbroken):
    assert len(unbroken) == 3
    for run in unbroken.values():
        assert (run.status, run.result) == ("COMPLETED", run.curve("eval/fd").values[-1])
        assert {"ema/ema_beta", "grad_norm/net"} <= set(run.metrics)
        assert list(run.artifacts) == ["samples_00000010.png", "samples_00000020.png"]
        assert np.asarray(Image.open(io.BytesIO(run.artifacts["samples_00000020.png"]))).std() > 0


def test_students_share_one_teacher_and_start_from_its_ema(unbroken):
    (teacher,) = (unbroken[name] for name in teachers(unbroken))
    path = teacher.checkpoints[-1].path
    assert len(teacher.attempts) == 1
    assert teacher.name == "teacher-fde9310d5c", "0.1.0 named it so. A new config key belongs in teachers._LATER_KEYS"
    for student in (unbroken["dmd2"], unbroken["consistency"]):
        assert student.inputs["teacher"] == {"source": f"{teacher.name}@20", "digest": checkpoint_digest(path)}
        start = milepost.load_checkpoint(student.checkpoints[0].path)["model"]
        assert leaves(start["net"]) == leaves(start["ema"]) == leaves(milepost.load_checkpoint(path)["model"]["ema"])


def test_only_the_teachers_own_settings_retrain_it(launch, runs):
    quick = ("with", "tiny", "trainer.max_iter=1")
    launch(DMD2, *quick, "seed=3", "model.net_optimizer.lr=1e-5", "dataloader_train.batch_size=4").expect()
    assert len(teachers(runs)) == 1
    launch(DMD2, *quick, "teacher_config=tiny trainer.max_iter=2").expect()
    assert len(teachers(runs)) == 2


def test_a_guided_consistency_student_is_warned_of_a_teacher_that_always_had_labels(launch, runs):
    words = ("with", "tiny", "trainer.max_iter=1", "trainer.validation_iter=None", "model.mode=distillation")
    output = launch("experiments/consistency.py", *words, "model.guidance_scale=2").expect().output
    assert "trained without model.label_dropout" in output


@pytest.mark.soak
def test_so_is_a_fork_that_turns_guidance_on(launch, runs):
    words = ("with", "fork=dmd2@0", "trainer.max_iter=1", "trainer.validation_iter=None")
    assert "label_dropout" not in launch(DMD2, *words).expect().output
    assert "trained without model.label_dropout" in launch(DMD2, *words, "model.guidance_scale=2").expect().output


def test_concurrent_launches_wait_for_one_teacher(launch, tmp_path):
    launches = [launch(DMD2, "with", "tiny", "trainer.max_iter=1", f"name={name}") for name in "ab"]
    for process in launches:
        process.expect()
    runs = milepost.open(tmp_path / "runs")
    assert [len(runs[name].attempts) for name in teachers(runs)] == [1]
    assert runs["a"].inputs == runs["b"].inputs


def test_a_given_teacher_brings_its_network(launch, tmp_path):
    launch(EDM, "with", "tiny", "name=first", "model.net.model_channels=16", "trainer.max_iter=2").expect()
    launch(DMD2, "with", "tiny", "name=a", "model.teacher=first", "trainer.max_iter=2").expect()
    with pytest.raises(SystemExit, match="0"):
        main(["mv", "first", "mine", "--root", str(tmp_path / "runs")])
    launch(DMD2, "with", "tiny", "name=a", "model.teacher=mine", "trainer.max_iter=2").expect()
    runs = milepost.open(tmp_path / "runs")
    assert sorted(runs) == ["a", "mine"]
    assert runs["a"].config["model"]["net"]["model_channels"] == 16
    assert runs["a"].inputs["teacher"]["digest"] == checkpoint_digest(runs["mine"].checkpoints[-1].path)


def test_the_same_line_resumes_and_a_finished_run_is_left_alone(launch, runs):
    launch(DMD2, "with", "tiny", "name=a", "trainer.max_iter=10").expect()
    for _ in range(2):
        output = launch(DMD2, "with", "tiny", "name=a").expect().output
        assert len(runs["a"].attempts) == 2
        assert all(text in output for text in ("result: ", "runs/a", "milepost plot a", "milepost sync"))
    assert_same_run(runs["a"], runs["dmd2"])


@pytest.mark.parametrize("how", ["-m", "environment"])
def test_mongodb_has_the_same_numbers_as_the_folder(launch, runs, mongod, mongo_url, how):
    flag = ["-m", f"127.0.0.1:{mongod.port}:{mongo_url.rpartition('/')[2]}"] if how == "-m" else []
    launch(DMD2, "with", "tiny", "name=a", *flag, env={} if flag else {"MILEPOST_MONGO_URL": mongo_url}).expect()

    folder, mirror = runs["a"], milepost.open(mongo_url)["a"]
    assert (mirror.status, mirror.result, mirror.config) == ("COMPLETED", folder.result, folder.config)
    assert mirror.metrics == folder.metrics and dict(mirror.artifacts) == dict(folder.artifacts)
    for name in folder.metrics:
        for column in ("steps", "values", "times"):
            assert getattr(mirror.curve(name), column).tobytes() == getattr(folder.curve(name), column).tobytes()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["with", "tny"], "Did you mean 'tiny'"),
        (["with", "tiny", "trainer.max_itr=3"], "Did you mean 'max_iter'"),
        (["with", "tiny", "model.teacher=nowhere.h5"], "no file nowhere.h5"),
        (["with", "resume=nobody"], "no run 'nobody'"),
        (["with", "tiny", "name=../up"], "cannot name a run"),
        (["--no-such-flag"], "usage"),
    ],
)
def test_bad_usage_exits_with_2_and_leaves_nothing(launch, tmp_path, words, message):
    output = launch(DMD2, *words).expect(2).output
    assert message in output and "Traceback" not in output
    assert not (tmp_path / "runs").exists()


def test_print_config_and_unobserved_record_nothing(launch, tmp_path):
    assert "student_update_freq = 5" in launch(DMD2, "print_config", "with", "cfg").expect().output
    assert "step 2/2" in launch(DMD2, "with", "tiny", "trainer.max_iter=2", "-u").expect().output
    assert not (tmp_path / "runs").exists()


@pytest.mark.usefixtures("quick_interpreters")
def test_a_script_runs_as_a_module_without_warnings(tmp_path):
    command = [sys.executable, "-m", "milepost.experiments.edm", "with", "tiny", "name=a", "trainer.max_iter=2"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    assert milepost.open(tmp_path / "runs")["a"].step == 2


def test_no_script_shadows_a_module_that_could_be_imported():
    names = [path.stem for path in (PROJECT / "experiments").glob("[!_]*.py")]
    code = f"import importlib.util as u; print([n for n in {names} if u.find_spec(n)])"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True).strip() == "[]"
