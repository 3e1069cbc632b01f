import copy
import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from milepost import Callback, Trainer
from milepost.core.data.digits import Digits
from milepost.core.errors import UsageError
from milepost.core.methods.consistency import Consistency
from milepost.core.rng import capture_rng, derive_seed, private_rng
from milepost.observers.quality import QualityScorer, frechet_distance
from milepost.observers.samples import SampleQualityCallback, Sampler, draw_samples, grid_png, score_samples
from milepost.observers.team import Team
from tests.support.denoisers import scramble, small_method
from tests.support.toys import train


def test_samples_depend_on_their_seed_alone():
    method = small_method(Consistency, net={"dropout": 0.5}, student_sample_steps=2)
    images, labels = draw_samples(method, method.net, 20, seed=3)
    torch.manual_seed(99)
    assert torch.equal(images, draw_samples(method, method.net, 20, seed=3)[0])
    assert not torch.equal(images, draw_samples(method, method.net, 20, seed=4)[0])
    assert labels.bincount().tolist() == [2] * 10


def test_samples_are_drawn_without_dropout_and_the_network_goes_on_training():
    method = small_method(Consistency, net={"dropout": 0.5})
    images, _ = draw_samples(method, method.net, 20, seed=0, batch_size=7)
    assert all(module.training for module in method.net.modules())
    torch.testing.assert_close(images, draw_samples(method, method.net.eval(), 20, seed=0)[0])


class Noisy(Consistency):
    """Its samples are its noise, of a size that fits no group of torch's, and some more from the global generator."""

    image_shape = (1, 3, 3)

    def run_sampler(self, net, noise, labels, steps):
        return (noise + torch.rand(len(noise), 1, 1, 1)) / 10


@pytest.mark.parametrize(("n", "batch_size", "classes"), [(1, 5, 10), (33, 7, 0), (300, 50, 0), (401, 250, 20)])
def test_streamed_samples_have_the_bits_and_the_grid_of_noise_drawn_at_once(n, batch_size, classes):
    method = small_method(Noisy, net={"num_classes": classes})
    noise = torch.randn(n, 1, 3, 3, generator=torch.Generator().manual_seed(derive_seed(4, 0)))
    with private_rng(derive_seed(4, 1)):
        expected = torch.cat([method.sample(method.net, part, None) for part in noise.split(batch_size)])
    images, labels = draw_samples(method, method.net, n, 4, batch_size=batch_size)
    assert torch.equal(images, expected)
    if n > 1:
        scorer = QualityScorer([{"real": image} for image in noise[:5]])
        scored = score_samples(Sampler(method, method.net, 4, None, batch_size), scorer, n, 2, Team())
        assert scored.scores == {"eval/fd": frechet_distance(expected, noise[:5])}
        assert len(scored.images) <= 256 and grid_png(scored.images, scored.labels) == grid_png(images, labels)


def test_batches_for_fid_differ_from_each_other_and_need_no_order():
    method = small_method(Noisy)
    sampler = Sampler(method, method.net, 0, None, 4)
    second = sampler.batch(range(4, 8))
    assert not torch.equal(sampler.batch(range(4)), second) and torch.equal(sampler.batch(range(4, 8)), second)


@pytest.mark.parametrize("channels", [1, 3])
def test_grid_has_a_row_for_each_class(channels):
    images = torch.tensor([-1.0, 1.0, 0.0, 0.6, 1.0, -1.0]).reshape(6, 1, 1, 1).expand(6, channels, 8, 8)
    picture = np.asarray(Image.open(io.BytesIO(grid_png(images, torch.arange(6) % 2))))
    assert picture[22::42, 22::42, 0].tolist() == [[0, 128, 255], [255, 204, 0]]


@pytest.mark.parametrize("has_ema", [True, False])
def test_callback_scores_the_ema_if_there_is_one_and_moves_no_generator(has_ema):
    method, digits = small_method(Consistency, student_sample_steps=2), Digits()
    method.ema = scramble(copy.deepcopy(method.net)) if has_ema else None
    callback, before = SampleQualityCallback(num_samples=30), capture_rng()
    callback.on_dataloader_init_end(method, DataLoader(digits), None)
    callback.on_validation_end(method, iteration=10)
    after = capture_rng()
    assert torch.equal(before.pop("torch"), after.pop("torch"))
    np.testing.assert_equal(before["numpy"], after["numpy"])
    images, _ = draw_samples(method, method.ema if has_ema else method.net, 30, seed=0)
    assert callback.scores["eval/fd"] == frechet_distance(images, digits.images)


@pytest.mark.parametrize("arguments", [{"num_samples": 1}, {"num_samples": "many"}, {"steps": 0}, {"seed": -1}])
def test_bad_arguments_are_refused_before_training(arguments):
    with pytest.raises(UsageError, match=f"{next(iter(arguments))} must be a whole number"):
        SampleQualityCallback(**arguments)


def test_a_mistyped_ema_name_is_refused_rather_than_the_net_scored():
    method = small_method(Consistency)
    SampleQualityCallback().on_optimizer_init_end(method)
    method.ema_short = copy.deepcopy(method.net)
    SampleQualityCallback(ema_name="ema_short").on_optimizer_init_end(method)
    with pytest.raises(UsageError, match="Did you mean 'ema_short'"):
        SampleQualityCallback(ema_name="ema_shrot").on_optimizer_init_end(method)


def test_a_resume_may_add_the_scorer_but_not_change_what_it_measures(tmp_path):
    def train_to(step, **arguments):
        callbacks = {"scorer": {"_target_": SampleQualityCallback, **arguments}} if arguments else {}
        train(tmp_path, model=small_method(Consistency), data=Digits(), callbacks=callbacks, max_iter=step)

    train_to(0)
    train_to(1, num_samples=4)
    with pytest.raises(UsageError, match=r"started with trainer.callbacks.scorer.num_samples=4, not 8.*fork"):
        train_to(2, num_samples=8)
    train_to(2, num_samples=4, batch_size=2)
    train_to(3)


def test_a_scorer_that_is_given_as_an_object_cannot_change_its_measure_either(tmp_path):
    def train_to(step, *callbacks):
        trainer = Trainer({"name": "a", "trainer": {"max_iter": step}}, callbacks=callbacks, root=tmp_path)
        trainer.run(small_method(Consistency), Digits())

    train_to(0, SampleQualityCallback(num_samples=4))
    with pytest.raises(UsageError, match=r"started with SampleQualityCallback.*num_samples=4, not 8"):
        train_to(0, Callback(), SampleQualityCallback(num_samples=8))
    train_to(0, SampleQualityCallback(num_samples=4, batch_size=2))
