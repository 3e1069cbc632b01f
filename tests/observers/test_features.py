import sys

import numpy as np
import pytest
import torch
from PIL import Image

import milepost
from milepost.cli import main
from milepost.core.errors import UsageError
from milepost.observers.features import FeatureModel, feature_model
from milepost.observers.quality import QualityScorer, fd_name
from tests.support.compare import differing, final_state

SCORER = "trainer.callbacks.sample_quality"
QUICK = ("with", "tiny", "trainer.max_iter=4", "trainer.save_ckpt_iter=2", "trainer.validation_iter=2")
QUICK += (f"{SCORER}.num_samples=8", f"{SCORER}.num_real=8", "model.sample_steps=1")


@pytest.fixture
def folder(tmp_path):
    """A very small model in the layout of the hub."""
    from transformers import BitImageProcessorPil, Dinov2Config, Dinov2Model

    path = tmp_path / "models" / "mine"
    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=28)
    Dinov2Model(config).save_pretrained(path)
    BitImageProcessorPil(size={"shortest_edge": 28}, crop_size=28).save_pretrained(path)
    return path


def test_dinov2_gives_the_class_token_of_images_prepared_as_its_authors_do():
    from transformers import Dinov2Model

    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    cropped = np.array(Image.fromarray(pixels).resize((256, 256), Image.Resampling.BICUBIC))[16:240, 16:240]
    prepared = torch.from_numpy((cropped / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float()
    with torch.no_grad():
        output = Dinov2Model.from_pretrained("facebook/dinov2-small")(prepared.permute(2, 0, 1)[None])
    images = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 127.5 - 1
    torch.testing.assert_close(FeatureModel("dinov2")(images), output.last_hidden_state[:, 0], rtol=0, atol=1e-3)


def test_real_features_are_computed_once_and_broken_samples_give_nan(folder):
    real, seen = torch.rand(20, 1, 8, 8) * 2 - 1, []
    name, scorer = fd_name(str(folder)), QualityScorer([{"real": one} for one in real], features=str(folder))
    feature_model(str(folder))._model.register_forward_hook(lambda _, __, output: seen.append(len(output[0])))
    assert scorer(real)[name] == pytest.approx(0, abs=1e-6)
    assert scorer(real.abs())[name] > 1e-2
    assert np.isnan(scorer(real / 0)[name])
    assert sum(seen) == 4 * 20


def test_the_result_and_the_best_follow_the_features_and_training_is_unchanged(launch, folder, tmp_path):
    launch("experiments/edm.py", *QUICK, "name=plain").expect()
    launch("experiments/edm.py", *QUICK, "name=a", f"{SCORER}.features={folder}").expect()
    runs, name = milepost.open(tmp_path / "runs"), "eval/fd_features_models_mine"
    distances = runs["a"].curve(name).values.tolist()
    assert (runs["a"].attempts[-1].result, runs["a"].config["trainer"]["best_metric"]) == (distances[-1], name)
    assert runs["a"].curve("eval/fd").values.tolist() == runs["plain"].curve("eval/fd").values.tolist() != distances
    assert (
        differing(final_state(runs["a"], "model", "optimizer"), final_state(runs["plain"], "model", "optimizer")) == []
    )
    with pytest.raises(SystemExit, match="0"):
        main(["eval", "plain@2", "plain@4", "--features", str(folder), "--root", str(runs.path)])
    assert runs["plain"].curve(name).values.tolist() == distances


def test_a_folder_without_a_model_is_refused_before_a_teacher_is_trained(launch, tmp_path):
    output = launch("experiments/dmd2.py", "with", "tiny", f"{SCORER}.features={tmp_path}").expect(2).output
    assert f"cannot use '{tmp_path}' for features" in output
    assert not (tmp_path / "runs").exists()


def test_pickled_weights_are_refused(folder):
    from safetensors.torch import load_file

    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(UsageError, match=r"model\.safetensors"):
        FeatureModel(str(folder))


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UsageError, match="`features` extra"):
        FeatureModel("dinov2")
