import functools
import hashlib
import http.server
import json
import math
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch.utils.data import Dataset

import milepost
from milepost.cli import main
from milepost.core.data import arrays, file_trees
from milepost.core.data.sources import load_dataset
from milepost.core.errors import UsageError
from milepost.observers import fid, inception
from milepost.observers.feature_file import FeatureFile
from milepost.observers.features import feature_model
from milepost.observers.fid import FidScorer, frechet_and_kernel_distance
from milepost.observers.inception import Inception, quantised
from milepost.observers.quality import QualityScorer
from milepost.observers.samples import configured_lead
from milepost.observers.team import Team
from tests.support.compare import differing, final_state
from tests.support.fidelity import STEM, load_fidelity, seeded_weights
from tests.support.processes import Process
from tests.support.shared import made_once

SCRIPT = "tests/support/with_inception_stem.py"
SCORER = "trainer.callbacks.sample_quality"
QUICK = (
    *("with", "tiny", "trainer.max_iter=2", "trainer.save_ckpt_iter=1", "trainer.validation_iter=2"),
    *("trainer.ema_snapshot_iter=1", "trainer.batch_size_global=16", "dataloader_train.batch_size=8"),
    *("model.sample_steps=2", f"{SCORER}.num_samples=8", f"{SCORER}.num_real=8", f"{SCORER}.batch_size=8"),
    f"{SCORER}.fid_samples=20",
)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return seeded_weights(tmp_path_factory)


@pytest.fixture(scope="module")
def label(weights):
    return f"_custom_{hashlib.sha256(weights.read_bytes()).hexdigest()[:8]}"


@pytest.fixture(autouse=True)
def fidelity(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    yield load_fidelity()
    feature_model.cache_clear()


@pytest.fixture
def stem(fidelity, monkeypatch):
    """As in SCRIPT."""
    monkeypatch.setattr(inception, "_LAYER", STEM)
    monkeypatch.setattr(fidelity.FeatureExtractorInceptionV3, "INPUT_IMAGE_SIZE", 19)


def distances(a, b):
    files = [FeatureFile.temporary(*rows.shape) for rows in (a, b)]
    for file, rows in zip(files, (a, b), strict=True):
        file.write(0, rows)
        file.write_moments(lambda: None)
    return frechet_and_kernel_distance(*files, lambda: None)


def pictures(count, seed, channels=3):
    return torch.rand(count, channels, 8, 8, generator=torch.Generator().manual_seed(seed)) ** (1 + seed) * 2 - 1


def items(images):
    return [{"real": image} for image in images]


class Bytes(Dataset):
    def __init__(self, images):
        self.images = torch.from_numpy(np.clip(images.numpy() * 127.5 + 128, 0, 255).astype(np.uint8))

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index]


def test_fid_of_two_normals_has_its_closed_form_also_far_from_zero(monkeypatch):
    monkeypatch.setattr(fid, "_KID_SUBSETS", 1)
    a, b = np.random.default_rng(0).normal(size=(2, 50_000, 4))
    near = distances(a, 0.5 + 2 * b)[0]
    assert near == pytest.approx(5, abs=0.1)
    assert distances(a + 1e4, 0.5 + 2 * b + 1e4)[0] == pytest.approx(near, abs=1e-3)


@pytest.mark.parametrize(("subsets", "error"), [(4, 1), pytest.param(100, 0.25, marks=pytest.mark.soak)])
def test_kid_of_two_normals_has_its_closed_form_and_the_subsets_of_torch_fidelity(
    fidelity, monkeypatch, subsets, error
):
    assert fid._KID_SUBSETS == 100
    monkeypatch.setattr(fid, "_KID_SUBSETS", subsets)
    generator = torch.Generator().manual_seed(0)
    a = torch.randn(50_000, 1, generator=generator)
    b = torch.randn(40_000, 1, generator=generator) + 0.5
    kid = distances(a.numpy(), b.numpy())[1]
    assert kid == pytest.approx(3.578125, abs=error)
    theirs = fidelity.metric_kid.kid_features_to_metric(a, b, kid_subsets=subsets, verbose=False)
    assert kid == pytest.approx(theirs[fidelity.KEY_METRIC_KID_MEAN], rel=1e-4)


def test_quantising_truncates_and_gives_back_the_bytes_of_real_images():
    levels = torch.arange(256.0).reshape(1, 1, 16, 16)
    assert torch.equal(quantised(levels / 255 * 2 - 1), levels.byte().repeat(1, 3, 1, 1))
    assert quantised(torch.tensor([-2, -0.001, 0, 0.0078, 2]).reshape(5, 1, 1, 1))[:, 0].flatten().tolist() == [
        *(0, 127, 128, 128, 255)
    ]


@pytest.mark.parametrize("layer", [STEM, pytest.param("2048", marks=pytest.mark.soak)])
def test_scores_are_those_of_calculate_metrics(fidelity, weights, label, tmp_path, monkeypatch, layer):
    monkeypatch.setattr(inception, "_LAYER", layer)
    samples = pictures(5, seed=1)
    real = pictures(6, seed=0)
    torch.save(safetensors.torch.load_file(weights), tmp_path / "seeded.pth")
    theirs = fidelity.calculate_metrics(
        input1=Bytes(samples),
        input2=Bytes(real),
        fid=True,
        kid=True,
        kid_subset_size=5,
        feature_layer_fid=layer,
        feature_layer_kid=layer,
        feature_extractor_weights_path=str(tmp_path / "seeded.pth"),
        cuda=False,
        cache=False,
        save_cpu_ram=True,
        verbose=False,
    )
    ours = QualityScorer(items(real), num_real=2, features=f"inception:{weights}")(samples)
    assert theirs[fidelity.KEY_METRIC_FID] > 0.1
    assert ours[f"eval/fid{label}_n5"] == pytest.approx(theirs[fidelity.KEY_METRIC_FID], rel=1e-5)
    assert ours[f"eval/kid{label}_n5"] == pytest.approx(theirs[fidelity.KEY_METRIC_KID_MEAN], rel=1e-3)


def test_real_features_are_cached_by_content_shape_and_extractor(weights, stem, tmp_path, monkeypatch, caplog):
    extractor = Inception(f"inception:{weights}")
    seen = []
    extractor._model.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    samples = pictures(3, seed=1)
    real = pictures(40, seed=0, channels=1)

    def score(images, samples=samples):
        """The scores, and how many real images they took."""
        seen.clear()
        scores = FidScorer(items(images), extractor)(lambda part: samples[part.start : part.stop], 3, 2, Team())
        return list(scores.values()), sum(seen) - 3

    with ThreadPoolExecutor(3) as threads:
        first, *others = [scores for scores, _ in threads.map(score, [real] * 3)]
    [path] = (tmp_path / "torch" / "hub" / "milepost-fid").iterdir()
    assert others == [first, first] and score(real.clone()) == (first, 0)
    assert all(map(math.isnan, score(real, samples / 0)[0]))

    whole = path.read_bytes()
    for damaged in (whole[:100], whole[:50] + bytes([whole[50] ^ 1]) + whole[51:]):
        path.write_bytes(damaged)
        assert score(real) == (first, 40) and path.read_bytes() == whole

    edited = real.clone()
    edited[37, 0, 3, 3] *= -1
    assert score(edited)[1] == score(real.reshape(40, 1, 4, 16))[1] == 40
    extractor.identity += " of other weights"
    assert score(real)[1] == 40

    monkeypatch.setenv("TORCH_HOME", str(path))  # No folder can be made there.
    assert score(real) == (first, 40)


@pytest.mark.parametrize("name", ["folder", "images.npz"])
def test_a_large_data_set_is_read_in_part_and_yet_no_edit_is_missed(weights, stem, monkeypatch, tmp_path, name):
    monkeypatch.setattr(fid, "_MOST_HASHED_WHOLE", 8)
    monkeypatch.setattr(fid, "_HASHED_OTHERWISE", 2)
    monkeypatch.setattr(arrays, "_HASHED_BYTES", 1)
    monkeypatch.setattr(file_trees, "_HASHED_FILES", 1)
    extractor = feature_model(f"inception:{weights}")
    images = np.zeros((10, 8, 8), np.uint8)
    (tmp_path / "folder").mkdir()

    def write(indices):
        np.savez(tmp_path / "images.npz", images=images)
        for index in indices:
            Image.fromarray(images[index]).save(tmp_path / "folder" / f"{index}.bmp")

    def marks():
        dataset = load_dataset(str(tmp_path / name))
        scorer = FidScorer(dataset, extractor)
        with mock.patch.object(scorer, "_read", wraps=scorer._read) as reading:
            key = scorer._key(Team())
        reading.assert_called_once_with([0, 5])
        return dataset.fingerprint, key

    write(range(10))
    fingerprint, key = marks()
    assert marks() == (fingerprint, key)
    time.sleep(0.02)  # A tick of the file system's clock.
    images[3, 4, 4] = 255
    write([3])
    same_fingerprint, other_key = marks()
    assert (same_fingerprint, other_key != key) == (fingerprint, True)


class Announcing:
    def __reduce__(self):
        return print, ("unpickled",)


def test_weights_that_do_not_fit_are_refused_and_never_unpickled(tmp_path, capsys):
    torch.save(Announcing(), tmp_path / "other.pth")
    torch.save(Announcing(), tmp_path / "pickle.safetensors")
    safetensors.torch.save_file({"weight": torch.zeros(1)}, tmp_path / "small.safetensors")
    for name, cause in {
        "other.pth": "its SHA-256 is",
        "pickle.safetensors": "does not fit",
        "small.safetensors": "does not fit .* Missing key",
        "absent.pth": "is no file",
    }.items():
        with pytest.raises(UsageError, match=cause):
            Inception(f"inception:{tmp_path / name}")
    assert "unpickled" not in capsys.readouterr().out


def test_the_default_weights_are_checked_and_alone_get_the_bare_name(fidelity, weights, tmp_path, monkeypatch):
    """A server on loopback plays the release, and seeded weights those of the papers."""
    served = tmp_path / "weights.pth"
    torch.save(safetensors.torch.load_file(weights), served)
    kept = tmp_path / "torch" / "hub" / "checkpoints" / "weights.pth"
    assert inception._PAPERS_SHA256[:8] in fidelity.feature_extractor_inceptionv3.URL_INCEPTION_V3
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        url = f"http://127.0.0.1:{server.server_port}/weights.pth"
        monkeypatch.setattr(fidelity.feature_extractor_inceptionv3, "URL_INCEPTION_V3", url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with pytest.raises(UsageError, match=r"invalid hash(.|\n)*inception:FILE"):
                Inception("inception")
            assert not kept.exists()
            monkeypatch.setattr(inception, "_PAPERS_SHA256", hashlib.sha256(served.read_bytes()).hexdigest())
            assert Inception("inception").label == ""
        finally:
            server.shutdown()
    kept.write_bytes(b"half a download")
    with pytest.raises(UsageError, match="its SHA-256 is"):
        Inception("inception")
    entry = {"_target_": "milepost.SampleQualityCallback", "features": "inception"}
    assert configured_lead({"trainer": {"callbacks": {"scores": entry}}}) == "eval/fid"


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_fidelity", None)
    with pytest.raises(UsageError, match="`fid` extra"):
        Inception("inception")


@pytest.mark.parametrize("error", ["RuntimeError", "AttributeError", "OSError"])
def test_a_torchvision_that_does_not_load_is_done_without(fidelity, tmp_path, monkeypatch, error):
    (tmp_path / "torchvision.py").write_text(f"raise {error}")
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.startswith(("torch_fidelity", "torchvision"))]:
        monkeypatch.delitem(sys.modules, name)
    assert load_fidelity().KEY_METRIC_FID == fidelity.KEY_METRIC_FID
    assert "torchvision" not in sys.modules


def test_images_that_are_neither_grey_nor_rgb_are_refused_at_once(weights):
    with pytest.raises(UsageError, match=r"grey or RGB .* 4×8×8"):
        QualityScorer(items(pictures(2, seed=0, channels=4)), features=f"inception:{weights}")


# Whole runs.


@pytest.fixture(scope="module")
def alone(tmp_path_factory, weights):
    """A folder with 70 images, and two runs on them in one process: `scored` has FID, and `plain` does not."""

    def fill(folder):
        images = np.random.default_rng(0).integers(256, size=(70, 8, 8, 1), dtype=np.uint8)
        np.savez(folder / "data.npz", images=images, labels=np.arange(70) % 3)
        for words in (["name=plain"], ["name=scored", f"{SCORER}.features=inception:{weights}"]):
            data = f"dataloader_train.path={folder / 'data.npz'}"
            Process(SCRIPT, *QUICK, data, *words, cwd=folder, env={"TORCH_HOME": folder / "torch"}).expect()

    return made_once(tmp_path_factory, "fid", fill)


@pytest.fixture
def words(alone, weights):
    return *QUICK, "name=a", f"dataloader_train.path={alone / 'data.npz'}", f"{SCORER}.features=inception:{weights}"


def scores_of(run):
    return {name: run.curve(name).values.tolist() for name in run.metrics if name.startswith("eval/")}


def extracted(process):
    return sum(map(int, re.findall(r"extracting (\d+)", process.output)))


def test_fid_leads_changes_no_other_score_and_is_what_the_commands_give(alone, weights, label, stem, tmp_path, capsys):
    runs = milepost.open(alone / "runs")
    name = f"eval/fid{label}_n20"
    scores = scores_of(runs["scored"])
    assert (runs["scored"].result, runs["scored"].config["trainer"]["best_metric"]) == (scores[name][0], name)
    assert scores.keys() - scores_of(runs["plain"]).keys() == {name, f"eval/kid{label}_n20"}
    assert scores["eval/fd"] == scores_of(runs["plain"])["eval/fd"]

    def command(*words):
        with pytest.raises(SystemExit, match="0"):
            main([*words, "--features", f"inception:{weights}", "--root", str(runs.path), "--json"])
        return json.loads(capsys.readouterr().out)

    copy = tmp_path / "copy.h5"
    copy.write_bytes(runs["plain"].checkpoints[-1].path.read_bytes())
    assert command("eval", str(copy))[0]["scores"] == {name: values[0] for name, values in scores.items()}
    assert list(command("eval", str(copy), "--n", "6", "--weights", "net")[0]["scores"]) == [
        *("eval/fd_net", "eval/class_accuracy_net", f"eval/fid{label}_n6_net", f"eval/kid{label}_n6_net")
    ]
    files = ("--out", str(tmp_path / "ema.h5"), "--plot", str(tmp_path / "ema.png"))
    swept = command("ema", "plain", "--sigma-rel", "0.1,0.25", "--n", "6", *files)
    by_length = {point["sigma_rel"]: point["scores"][f"eval/fid{label}_n6"] for point in swept["sweep"]}
    assert [point["fd"] for point in swept["sweep"]] == list(by_length.values())
    assert swept["sigma_rel"] == min(by_length, key=by_length.get)


@pytest.mark.soak
def test_a_monitor_is_checked_without_an_extra_fid(launch, words, label):
    def monitoring(metric):
        stop = "trainer.callbacks.stop"
        return launch(SCRIPT, *words, f"{stop}._target_=milepost.EarlyStopping", f"{stop}.monitor={metric}")

    for metric, advice in {"eval/fid": f"eval/fid{label}_n20", "eval/class_acuracy": "eval/class_accuracy"}.items():
        refused = monitoring(metric).expect(2)
        assert (advice in refused.output, extracted(refused)) == (True, 0)
    assert extracted(monitoring(f"eval/kid{label}_n20").expect()) == 70 + 20


@pytest.mark.soak
def test_a_stop_cuts_scoring_short_and_another_count_gets_another_curve(launch, alone, words, label, tmp_path):
    stopped = launch(SCRIPT, *words, env={"SIGNAL_AT": 4}).expect(128 + signal.SIGTERM)
    assert extracted(stopped) == 70 + 8
    assert extracted(launch(SCRIPT, *words).expect()) == 20
    expected = scores_of(milepost.open(alone / "runs")["scored"])
    assert scores_of(milepost.open(tmp_path / "runs")["a"]) == expected

    launch(SCRIPT, *words, "trainer.max_iter=4", f"{SCORER}.fid_samples=10").expect()
    run = milepost.open(tmp_path / "runs")["a"]
    assert [run.curve(f"eval/fid{label}_n{count}").steps.tolist() for count in (20, 10)] == [[2], [4]]
    assert run.config["trainer"]["best_metric"] == f"eval/fid{label}_n10"


@pytest.mark.soak
def test_steps_after_a_scoring_have_the_bits_of_a_run_without_it(launch, words, tmp_path):
    longer = (*words, "trainer.max_iter=4", "model.net.dropout=0.1")
    launch(SCRIPT, *longer).expect()
    launch(SCRIPT, *longer, "name=b", "trainer.validation_iter=None", f"{SCORER}.features=None").expect()
    states = [final_state(milepost.open(tmp_path / "runs")[name], "model", "optimizer") for name in "ab"]
    assert differing(*states) == []


@pytest.mark.parametrize("kind", ["fsdp", pytest.param("ddp", marks=pytest.mark.soak)])
def test_two_ranks_share_the_images_stop_together_and_give_the_score_of_one(
    launch_ranks, words, label, stem, tmp_path, monkeypatch, capsys, kind
):
    monkeypatch.setenv("SIGNAL_AT", "1")
    stopped = launch_ranks(2, SCRIPT, *words, f"trainer.{kind}=True").expect(128 + signal.SIGTERM)
    run = milepost.open(tmp_path / "runs")["a"]
    assert (list(map(extracted, stopped.ranks)), run.checkpoints[-1].step, scores_of(run)) == ([32, 32], 2, {})

    monkeypatch.delenv("SIGNAL_AT")
    world = launch_ranks(2, SCRIPT, *words, f"trainer.{kind}=True").expect()
    assert list(map(extracted, world.ranks)) == [32 + 6 + 8 + 4, 32 + 8]
    shared = scores_of(milepost.open(tmp_path / "runs")["a"])
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "empty"))
    with pytest.raises(SystemExit, match="0"):
        main(["eval", "a", "--root", str(tmp_path / "runs"), "--json"])
    of_one = json.loads(capsys.readouterr().out)[0]["scores"]
    for name in (f"eval/fid{label}_n20", f"eval/kid{label}_n20"):
        assert shared[name] == [pytest.approx(of_one[name], rel=1e-6)]


@pytest.mark.soak
def test_a_rank_that_fails_to_score_takes_the_others_out_of_it_and_training_goes_on(
    launch_ranks, words, tmp_path, monkeypatch
):
    monkeypatch.setenv("FAIL_AT", "2")
    world = launch_ranks(2, SCRIPT, *words, "trainer.fsdp=True", "trainer.max_iter=4").expect(1)
    assert "there is no result" in world.ranks[0].output
    assert "rank 1 could not score: MemoryError('no room" in world.ranks[0].output
    assert milepost.open(tmp_path / "runs")["a"].checkpoints[-1].step == 4
