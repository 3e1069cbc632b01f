import json
from itertools import pairwise

import pytest
import torch
from diffusers import DiffusionPipeline

import milepost
from milepost.analysis.scoring import pipelines
from milepost.analysis.scoring.sampling import generator_with
from milepost.core.data.digits import Digits
from milepost.core.methods.consistency import Consistency
from milepost.core.methods.edm import EDM
from milepost.core.store.references import find_checkpoint
from milepost.core.training.strategies.qat import apply_qat
from milepost.experiments import consistency, edm, meanflow, scm
from milepost.experiments.launch.generative.published import Published
from milepost.observers.outlets.mirrors import NO_MIRRORS
from tests.support.published import publish

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation", "ignore:__array_wrap__")  # In diffusers.

OWN = {"type": "diffusers", "model_channels": 8, "channel_mult": [1, 2], "attn_resolutions": [4], "num_classes": 3}


class Flowing(Consistency):
    """Euler steps in t, where z = (1 − t)·x + t·ε, of unequal length and told how far each goes."""

    def __init__(self, config):
        super().__init__(config)
        self.net.backbone.add_span_input()
        torch.nn.init.normal_(self.net.backbone.embed_span.weight)

    def run_sampler(self, net, noise, labels, steps):
        times = (self.top * torch.linspace(1, 0, (steps or 1) + 1) ** 1.5).tolist()
        z = times[0] * noise
        for t, r in pairwise(times):
            z = z - (t - r) * (z - net(z / (1 - t), t / (1 - t), labels, span=t - r)) / t
        return z

    top = 80 / 81


class StartingLow(Flowing):
    top = 0.75


class Clipping(Consistency):
    def run_sampler(self, net, noise, labels, steps):
        return net(80 * noise, 80, labels).clamp(-0.1, 0.1)


def assert_same_images(folder, method, steps, within):
    """As a user would see it, with other noise and labels than the export has tried."""
    labels = torch.arange(5) % method.num_classes if method.num_classes else None
    pipeline = DiffusionPipeline.from_pretrained(folder)
    generator = torch.Generator().manual_seed(7)
    theirs = pipeline(5, labels, steps, generator=generator, output_type="pt").images * 2 - 1
    torch.manual_seed(7)
    ours = method.sample(method.net, torch.randn(5, *method.image_shape), labels, steps)
    assert (ours.abs() < 1).float().mean() > 0.5, "clipped images would agree too easily"
    torch.testing.assert_close(theirs, ours, atol=within, rtol=0)
    return pipeline


def test_network_trained_here_is_exported_from_checkpoints_and_a_posthoc_ema(cli, tmp_path):
    common = {"model": {"net": {"type": "diffusers"}}, "trainer": {"max_iter": 4, "ema_snapshot_iter": 2}}
    common["trainer"]["callbacks"] = {"sample_quality": {"num_samples": 10}}
    edm.ex.run(named_configs=["tiny"], config_updates={**common, "name": "t"})
    model = {"teacher": "t", "student_sample_steps": 2}
    consistency.ex.run(named_configs=["tiny"], config_updates={**common, "model": model, "name": "a"})
    assert cli("eval", "a", "--n", 10).code == 0
    assert cli("ema", "a", "--sigma-rel", 0.1, "--out", "ema.h5").code == 0

    for reference, options, weights, steps in [
        ("a", [], "ema", 2),
        ("a", ["--weights", "net", "--steps", 1], "net", 1),
        ("ema.h5", ["--steps", 4], "ema", 4),
    ]:
        result = cli("export", reference, f"out{steps}", "--as", "diffusers", *options)
        assert result.code == 0, result.err
        assert f"the {weights} weights of step 4. Called with num_inference_steps={steps}," in result.out
        path = find_checkpoint(tmp_path / "runs", reference)
        method = generator_with(path, weights)
        method.net.cpu()
        pipeline = assert_same_images(tmp_path / f"out{steps}", method, steps, 1e-4 if steps == 1 else 1e-3)
    assert pipeline.unet.config.num_class_embeds == 10
    index = json.loads((tmp_path / "out2/model_index.json").read_text())
    assert index["unet"][0] == index["scheduler"][0] == "diffusers"

    before = sorted(tmp_path.iterdir())
    for arguments, cause in [
        (["t", "no", "--as", "diffusers"], "Heun"),
        (["a", "out1", "--as", "diffusers"], "is there already"),
        (["a", "no.pth", "--steps", 2], "only for --as diffusers"),
    ]:
        result = cli("export", *arguments)
        assert result.code == 2 and cause in result.err
    assert sorted(tmp_path.iterdir()) == before


@pytest.mark.parametrize("script", [meanflow, scm])
def test_named_config_that_starts_low_is_exported_in_one_step(tmp_path, script):
    model = script.ex._plan(tmp_path, ["tiny"], {"model": {"net": OWN}}, NO_MIRRORS).config.model
    assert model.student_sample_sigmas[0] < 80
    torch.manual_seed(0)
    method = script.ex._method(model).eval()
    pipelines._write(method, tmp_path / "out", None)
    assert_same_images(tmp_path / "out", method, 1, 1e-4)


def test_method_of_ones_own_is_exported_once_it_is_named(cli, tmp_path):
    method = Flowing({"net": {**OWN, "num_classes": 0}})
    milepost.Trainer({"name": "a", "trainer": {"max_iter": 1}}).run(method, Digits())
    words = ["export", "a", "out", "--as", "diffusers", "--steps", 2]
    assert "--method" in cli(*words).err
    assert cli(*words, "--method", f"{__name__}:Flowing").code == 0
    assert_same_images(tmp_path / "out", method.cpu().eval(), 2, 1e-3)


@pytest.mark.parametrize(
    ("unet", "schedule", "null_class", "steps", "within"),
    [
        ({"out_channels": 6, "center_input_sample": True}, {"prediction_type": "sample"}, None, 1, 1e-4),
        ({"num_class_embeds": 4}, {"prediction_type": "v_prediction"}, 1, 3, 1e-3),
        (
            {"num_class_embeds": 1},
            {"prediction_type": "v_prediction", "beta_schedule": "squaredcos_cap_v2"},
            0,
            1,
            1e-4,
        ),
    ],
)
def test_student_of_a_diffusers_teacher_is_exported(tmp_path, unet, schedule, null_class, steps, within):
    publish(tmp_path / "teacher", unet, **schedule)
    method = Consistency({"net": Published("teacher", tmp_path / "teacher").network(null_class)}).eval()
    pipelines._write(method, tmp_path / "out", steps)
    assert_same_images(tmp_path / "out", method, steps, within)


@pytest.mark.parametrize("steps", [1, 2])
def test_student_that_predicts_the_noise_is_exported(tmp_path, steps):
    """Its error is multiplied by σ, so that most pixels of a random one are clipped."""
    publish(tmp_path / "teacher")
    torch.manual_seed(0)
    method = Consistency({"net": Published("teacher", tmp_path / "teacher").network(None)}).eval()
    assert pipelines._write(method, tmp_path / "out", steps)[0] == steps


@pytest.mark.parametrize(("kind", "steps", "within"), [(Flowing, 5, 1e-3), (StartingLow, 1, 1e-4)])
def test_sampler_of_ones_own_is_known_by_what_it_does(tmp_path, kind, steps, within):
    torch.manual_seed(0)
    method = kind({"net": OWN}).eval()
    pipelines._write(method, tmp_path / "out", steps)
    assert_same_images(tmp_path / "out", method, steps, within)


def test_what_diffusers_cannot_draw_is_refused_and_leaves_nothing(tmp_path):
    torch.manual_seed(0)
    quantised = Consistency({"net": OWN})
    apply_qat(quantised.net)
    for method, steps, cause in [
        (Consistency(), 1, "model.net.type=diffusers"),
        (EDM({"net": OWN, "guidance_scale": 2}), 1, "guidance"),
        (quantised, 1, "strategy.qat"),
        (Clipping({"net": OWN}), 1, "off by up to"),
        (StartingLow({"net": OWN}), 2, "Try --steps 1"),
        (Flowing({"net": OWN}), 9, "room for 8 steps"),
    ]:
        with pytest.raises(pipelines._Inexpressible, match=cause):
            pipelines._write(method.eval(), tmp_path / "out", steps)
        assert not list(tmp_path.iterdir())
