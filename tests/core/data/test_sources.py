import os
import pickle
import shutil
import tracemalloc

import numpy as np
import pytest
import torch

from milepost.core.data.sources import load_dataset, reference_images
from milepost.core.errors import UsageError
from milepost.core.run.batches.batches import Batches
from tests.support.pictures import KINDS, LABELS, PIXELS, read_back, write_set

every_kind = pytest.mark.parametrize("kind", KINDS)


@every_kind
def test_images_labels_and_shape_come_back(kind, tmp_path):
    path = write_set(kind, tmp_path)
    dataset, (images, labels) = load_dataset(str(path)), read_back(path)
    assert (len(dataset), dataset.image_shape, dataset.num_classes) == (12, (1, 8, 8), 3)
    np.testing.assert_array_equal(images[:, 0], PIXELS)
    assert labels == LABELS.tolist()
    digit = load_dataset(None)[0]
    assert {k: (v.dtype, v.shape) for k, v in dataset[0].items()} == {k: (v.dtype, v.shape) for k, v in digit.items()}


@every_kind
def test_workers_read_what_one_process_does(kind, tmp_path):
    dataset = load_dataset(str(write_set(kind, tmp_path)))
    alone, forked = Batches(dataset, 24), Batches(dataset, 24, num_workers=2)
    pickled = Batches(pickle.loads(pickle.dumps(dataset)), 24)
    for _ in range(12):
        wanted = next(alone)["real"]
        assert torch.equal(wanted, next(forked)["real"])
        assert torch.equal(wanted, next(pickled)["real"])
    forked.close()


@every_kind
def test_fingerprint_follows_the_content_alone(kind, tmp_path):
    path = write_set(kind, tmp_path / "a")
    first = load_dataset(str(path)).fingerprint
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for file in (tmp_path / "b").rglob("*"):
        os.utime(file, (10**9, 10**9))
    assert load_dataset(str(tmp_path / "b" / path.relative_to(tmp_path / "a")), (3, 4, 4)).fingerprint == first
    pixels, labels = PIXELS.copy(), LABELS.copy()
    pixels[7, 3, 3] ^= 1
    labels[4] = 0
    assert load_dataset(str(write_set(kind, tmp_path / "c", pixels=pixels))).fingerprint != first
    assert load_dataset(str(write_set(kind, tmp_path / "d", labels=labels))).fingerprint != first


@pytest.mark.parametrize("kind", KINDS[2:])
def test_arrays_are_not_loaded_whole(kind, tmp_path):
    pixels = np.zeros((600, 256, 256), np.uint8)
    path = write_set(kind, tmp_path, pixels, np.zeros(600, int))
    tracemalloc.start()
    try:
        dataset = load_dataset(str(path))
        assert dataset.fingerprint
        assert dataset[599]["real"].max() == -1
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < pixels.nbytes / 2


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_truncated_file_is_named(kind, tmp_path):
    path = write_set(kind, tmp_path)
    file = next(path.glob("train-images*")) if path.is_dir() else path
    os.truncate(file, file.stat().st_size // 2)
    with pytest.raises(UsageError, match=f"cannot read {file}"):
        load_dataset(str(path))


def test_what_is_no_data_set_is_refused_by_name(tmp_path):
    (tmp_path / "notes.txt").write_text("words")
    for path, words in (
        ("photos", "path='photos' does not exist"),
        ("", "does not exist"),
        (tmp_path / "notes.txt", "notes.txt is no data set"),
        (tmp_path, "holds no images.*such as 'notes.txt'"),
    ):
        with pytest.raises(UsageError, match=words):
            load_dataset(str(path))


def test_reference_images_come_from_all_over_the_set(tmp_path):
    dataset = load_dataset(str(write_set("npz", tmp_path)))
    images, labels = reference_images(dataset, 3)
    np.testing.assert_allclose(images[:, 0], PIXELS[[0, 4, 8]] / 127.5 - 1, atol=1e-6)
    assert labels.tolist() == [0, 1, 2]
    assert len(reference_images(dataset, 100)[0]) == 12
    np.savez(tmp_path / "bare.npz", PIXELS)
    assert reference_images(load_dataset(str(tmp_path / "bare.npz")), 3)[1] is None
