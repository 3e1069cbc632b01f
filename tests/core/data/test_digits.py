import numpy as np
import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader

from milepost.core.data.sources import load_dataset


def test_batches_are_the_digits_scaled_to_plus_minus_one():
    [batch], reference = DataLoader(load_dataset(None), batch_size=2000), load_digits()
    assert (batch["real"].shape, batch["real"].dtype) == ((1797, 1, 8, 8), torch.float32)
    np.testing.assert_array_equal(np.interp(reference.images, (0, 16), (-1, 1)), batch["real"][:, 0])
    np.testing.assert_array_equal(reference.target, batch["condition"])
    assert batch["neg_condition"].tolist() == [-1] * 1797


def test_digits_are_fitted_to_another_shape():
    small, large = load_dataset(None), load_dataset(None, (3, 16, 16))
    assert (small.image_shape, large.image_shape, large[5]["real"].shape) == ((1, 8, 8), (3, 16, 16), (3, 16, 16))
    assert (torch.nn.functional.avg_pool2d(large.images, 2) - small.images).abs().mean() < 0.1
