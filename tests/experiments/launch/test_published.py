import json
import shutil
import signal

import numpy as np
import pytest
import safetensors.torch
import torch
import xxhash

import milepost
from milepost.analysis.scoring.evaluation import Evaluator, Settings
from milepost.analysis.scoring.sampling import sample_checkpoint
from milepost.core.checkpoint.weights import read_weights
from milepost.core.errors import DamageError, NotFoundError, UsageError
from milepost.core.methods.edm import EDM
from milepost.experiments import consistency, dmd2, fdistill
from milepost.experiments.launch.generative import teachers
from milepost.experiments.launch.generative.published import Published, find_published
from milepost.observers.outlets.mirrors import NO_MIRRORS
from milepost.observers.samples import draw_samples
from tests.support.compare import assert_same_run, leaves
from tests.support.meddlers import Signal, callback
from tests.support.published import publish, sampler_of

DMD2, CT = "experiments/dmd2.py", "experiments/consistency.py"
WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def edit(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def planned(tmp_path, script=dmd2, **model):
    """The `model` group of a new run whose teacher is the folder `model`."""
    return script.ex._plan(
        tmp_path / "runs", ["tiny"], {"model": {"teacher": "model", **model}}, NO_MIRRORS
    ).config.model


def images_file(path, classes):
    pixels = np.random.default_rng(0).integers(256, size=(24, 8, 8, 3), dtype=np.uint8)
    np.savez(path, images=pixels, labels=np.arange(24) % classes)
    return f"dataloader_train.path={path}"


def test_every_layout_gives_the_same_teacher(tmp_path):
    model, _ = publish(tmp_path / "pipeline")
    publish(tmp_path / "flat", flat=True)
    publish(tmp_path / "pickled", pickled=True)
    publish(tmp_path / "old", flat=True)
    old_names = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    weights = model.state_dict()
    for new, old in old_names.items():
        weights = {key.replace(new, old): value for key, value in weights.items()}
    safetensors.torch.save_file(weights, tmp_path / "old" / WEIGHTS)
    for name in ("pipeline", "flat", "pickled", "old"):
        loaded = sampler_of(tmp_path / name).net.backbone.unet
        assert leaves(loaded.state_dict()) == leaves(model.state_dict())


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("config", {"_class_name": "UNet2DConditionModel"}, "UNet2DConditionModel"),
        ("config", {"time_embedding_type": "fourier"}, "time_embedding_type='fourier'"),
        ("config", {"class_embed_type": "identity"}, "class_embed_type='identity'"),
        ("config", {"down_block_types": ["os.system", "DownBlock2D"]}, "os.system"),
        ("config", {"sample_size": [8, 16]}, "sample_size"),
        ("config", {"out_channels": 4}, "out_channels=4"),
        ("scheduler_config", {"beta_schedule": "sigmoid"}, "beta_schedule='sigmoid'"),
        ("scheduler_config", {"prediction_type": "flow_prediction"}, "flow_prediction"),
        ("scheduler_config", {"rescale_betas_zero_snr": True}, "pure noise"),
        ("scheduler_config", {"timestep_type": "continuous"}, "timestep_type='continuous'"),
        ("scheduler_config", {"_class_name": "EDMEulerScheduler", "beta_schedule": None}, "EDMEulerScheduler"),
        ("model_index", {"vqvae": ["diffusers", "VQModel"]}, "latents"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(tmp_path, file, changes, cause):
    publish(tmp_path / "model")
    edit(next(tmp_path.rglob(f"{file}.json")), **changes)
    with pytest.raises(UsageError, match=f"(?s)model cannot be a teacher: .*{cause}"):
        planned(tmp_path)


def test_missing_files_and_pickled_objects_are_named(tmp_path):
    publish(tmp_path / "model", flat=True, pickled=True)
    torch.save({"weight": range(3)}, tmp_path / "model/diffusion_pytorch_model.bin")
    with pytest.raises(DamageError, match="unrestricted unpickling"):
        teachers.load_teacher(teachers.find_teacher(tmp_path, "model"))
    (tmp_path / "model/scheduler_config.json").unlink()
    with pytest.raises(NotFoundError, match=r"has no scheduler_config\.json"):
        planned(tmp_path)


@pytest.mark.parametrize("slip", ["techer", "runs/techer", "a/b@5", "a/b.h5", "./a/b", "/a/b", "~/nil", "a/b/c"])
def test_a_slip_in_a_run_name_or_path_is_not_looked_up_on_the_hub(tmp_path, slip):
    (tmp_path / "runs").mkdir()
    assert find_published(tmp_path / "runs", "owner/model") == Published("owner/model", None)
    assert find_published(tmp_path / "runs", slip) is None
    with pytest.raises(NotFoundError, match="there is no"):
        planned(tmp_path, teacher=slip)


def test_guidance_needs_a_teacher_that_can_do_without_a_label(tmp_path):
    publish(tmp_path / "model")
    with pytest.raises(UsageError, match="unconditional"):
        planned(tmp_path, guidance_scale=2)
    publish(tmp_path / "model", {"num_class_embeds": 4})
    with pytest.raises(UsageError, match="teacher_null_class"):
        planned(tmp_path, guidance_scale=2)
    with pytest.raises(UsageError, match="4 class embeddings"):
        planned(tmp_path, guidance_scale=2, teacher_null_class=4)
    assert planned(tmp_path, guidance_scale=2, teacher_null_class=3).net.num_classes == 3


@pytest.mark.parametrize(
    ("script", "model"),
    [
        (dmd2, {"student_sample_steps": 2}),
        (dmd2, {"gan_loss_weight_gen": 0.1}),
        (consistency, {}),
        (fdistill, {}),
        (dmd2, {"student_sample_sigmas": [9, 1]}),
    ],
)
def test_what_needs_real_images_is_refused_without_them(tmp_path, script, model):
    publish(tmp_path / "model")
    with pytest.raises(UsageError, match=r"needs real images\. Set dataloader_train\.path"):
        planned(tmp_path, script, **model)


def test_a_run_without_data_resumes_exactly_and_needs_its_teachers_folder_only_once(launch, tmp_path):
    publish(tmp_path / "model", flat=True)
    teacher = sampler_of(tmp_path / "model")
    digest = xxhash.xxh3_128_hexdigest((tmp_path / "model" / WEIGHTS).read_bytes())
    line = (DMD2, "with", "cifar10", "model.teacher=model", "trainer.max_iter=6", "trainer.save_ckpt_iter=3")
    line += ("dataloader_train.batch_size=2", "trainer.callbacks.sample_quality.num_samples=4")
    kill = callback("kill", Signal, steps=[5])
    whole, killed = launch(*line, "name=whole"), launch(*line, "name=a", *kill)
    assert "learns from the teacher alone" in whole.expect().output
    killed.expect(-signal.SIGKILL)
    shutil.rmtree(tmp_path / "model")
    launch(*line, "name=a", *kill).expect()

    runs = milepost.open(tmp_path / "runs")
    run, path = runs["a"], runs["a"].checkpoints[-1].path
    assert run.attempts[1].base.step == 3
    assert_same_run(run, runs["whole"])
    assert run.inputs["teacher"] == {"source": "model", "digest": digest}
    assert np.isfinite(run.curve("loss/vsd_loss").values).all()
    assert not [name for name in run.metrics if "gan" in name or name.startswith("eval/")]
    assert "samples_00000006.png" in run.artifacts
    assert torch.equal(
        sample_checkpoint(path, 2, weights="teacher").images, draw_samples(teacher, teacher.net, 2, 0, 18)[0]
    )
    with pytest.raises(UsageError, match="no real images"):
        Evaluator().evaluate(path, Settings())


def test_real_images_bring_the_gan_term_few_steps_consistency_and_scores(launch, tmp_path):
    publish(tmp_path / "model", {"num_class_embeds": 4}, prediction_type="v_prediction")
    line = ("model.teacher=model", "model.teacher_null_class=3", images_file(tmp_path / "data.npz", classes=3))
    line += ("trainer.max_iter=5", "dataloader_train.batch_size=4", "trainer.callbacks.sample_quality.num_samples=6")
    started = [
        launch(DMD2, "with", "cifar10", "name=a", *line, "model.guidance_scale=2", "model.student_sample_steps=2"),
        launch(CT, "with", "tiny", "name=b", *line, "model.mode=distillation", "strategy.recompute=True"),
    ]
    for process in started:
        process.expect()
    shutil.rmtree(tmp_path / "model")
    runs = milepost.open(tmp_path / "runs")
    assert {"loss/gan_loss_gen", "loss/gan_loss_disc"} <= set(runs["a"].metrics)
    for run in (runs["a"], runs["b"]):
        first, last = (checkpoint.path for checkpoint in run.checkpoints)
        assert leaves(read_weights(first, "net")) == leaves(read_weights(last, "teacher"))
        assert leaves(read_weights(first, "net")) != leaves(read_weights(last, "net"))
        assert np.isfinite(run.curve("loss/total_loss").values).all()
        assert Evaluator().evaluate(last, Settings()).scores["eval/fd"] == pytest.approx(
            run.curve("eval/fd").values[-1]
        )


def test_a_teacher_of_our_own_is_sampled_with_heun_too(unbroken):
    path = unbroken["dmd2"].checkpoints[-1].path
    method = EDM({"net": unbroken["dmd2"].config["model"]["net"]})
    method.net.load_state_dict(read_weights(path, "teacher"))
    assert torch.equal(
        sample_checkpoint(path, 3, weights="teacher").images, draw_samples(method, method.net, 3, 0, 18)[0]
    )


@pytest.mark.soak
def test_dmd2_on_the_published_cifar10_teacher_resumes_exactly(launch, tmp_path):
    line = (DMD2, "with", "cifar10", "dataloader_train.batch_size=1", "trainer.validation_iter=None")
    line += ("model.student_update_freq=2", "trainer.max_iter=4", "trainer.keep_first=False", "trainer.keep_last=1")
    whole = launch(*line, "name=whole")
    launch(*line, "name=a", "trainer.max_iter=2").expect()
    launch(*line, "name=a", env={"HF_HUB_OFFLINE": 1, "HF_HUB_CACHE": tmp_path / "empty"}).expect()
    whole.expect()
    runs = milepost.open(tmp_path / "runs")
    assert runs["a"].attempts[1].base.step == 2
    assert runs["a"].curve("loss/vsd_loss").values[-1] > 0
    assert_same_run(runs["a"], runs["whole"])
    shutil.rmtree(tmp_path / "runs")  # Gigabytes, which pytest would keep.
