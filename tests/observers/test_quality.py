import math

import numpy as np
import pytest
import torch
from scipy.linalg import sqrtm

from milepost.core.data.digits import Digits
from milepost.core.errors import UsageError
from milepost.observers.quality import QualityScorer, frechet_distance


@pytest.fixture(scope="module")
def digits():
    return Digits()


def test_fd_agrees_with_the_matrix_square_root():
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=(n, 12)) @ rng.normal(size=(12, 12)) + rng.normal(size=12) for n in (300, 200))
    cov_a, cov_b = np.cov(a.T), np.cov(b.T)
    expected = np.square(a.mean(0) - b.mean(0)).sum() + np.trace(cov_a + cov_b - 2 * sqrtm(cov_a @ cov_b).real)
    assert frechet_distance(a, b) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("count", [10, 1797])
def test_fd_of_a_shift_is_its_squared_length_though_the_covariance_is_singular(digits, count):
    assert frechet_distance(digits.images[:count], digits.images[:count] + 0.25) == pytest.approx(4, abs=1e-9)


def test_half_of_the_digits_against_the_other_half(digits):
    orders = (np.random.default_rng(seed).permutation(1797) for seed in range(20))
    distances = [frechet_distance(digits.images[order[:898]], digits.images[order[898:]]) for order in orders]
    assert 0.2 < min(distances) < 0.31 < max(distances) < 0.45  # The figure depends on the split.


def test_real_digits_score_well_only_under_their_own_labels(digits):
    scorer = QualityScorer(digits)
    assert scorer(digits.images, digits.labels) == pytest.approx({"eval/fd": 0, "eval/class_accuracy": 1}, abs=0.01)
    assert scorer(digits.images, (digits.labels + 1) % 10)["eval/class_accuracy"] < 0.01
    assert set(scorer(digits.images)) == {"eval/fd"}


@pytest.mark.parametrize(("broken", "value"), [(1, math.inf), (10, math.nan)])
def test_non_finite_samples_give_nan_and_count_as_wrong(digits, broken, value):
    images = digits.images[10:20].clone()
    images[:broken, 0, 0, 0] = value
    scores = QualityScorer(digits)(images, digits.labels[10:20])
    assert math.isnan(scores["eval/fd"])
    assert scores["eval/class_accuracy"] == pytest.approx(1 - broken / 10)


@pytest.mark.parametrize(("shape", "message"), [((1, 4), "at least 2"), ((5, 3), "3 and 4 values")])
def test_samples_that_have_no_fd_are_refused(shape, message):
    with pytest.raises(UsageError, match=message):
        frechet_distance(np.zeros(shape), np.zeros((5, 4)))


@pytest.mark.parametrize("label", [None, -1, 0])
def test_data_with_fewer_than_two_classes_has_no_class_accuracy(digits, label):
    dataset = [{"real": image, **({} if label is None else {"condition": label})} for image in digits.images[:20]]
    assert set(QualityScorer(dataset)(digits.images[:5], digits.labels[:5])) == {"eval/fd"}


def test_a_huge_data_set_is_read_once_in_part_and_its_images_are_shrunk():
    read = []

    class Huge:
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            read.append(index)
            return {"real": torch.zeros(3, 64, 64)}

    scorer, stripes = QualityScorer(Huge(), num_real=100), torch.tensor([1.0, 0.0]).repeat(4, 3, 64, 32)
    assert [scorer(stripes)["eval/fd"] for _ in range(2)] == pytest.approx([3 * 16 * 16 * 0.5**2] * 2)
    assert len(read) == len(set(read)) == 100 and max(read) > 0.9 * 10**9
