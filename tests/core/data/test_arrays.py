import gzip
import struct

import h5py
import numpy as np
import pytest

from milepost.core.data.sources import load_dataset
from milepost.core.errors import UsageError
from tests.support.pictures import LABELS, PIXELS, idx_bytes, read_back, write_files

COLOUR = np.stack([PIXELS, 255 - PIXELS, PIXELS // 2], axis=1)


def npz(folder, *arrays, **named):
    np.savez(folder / "set.npz", *arrays, **named)
    return folder / "set.npz"


@pytest.mark.parametrize(
    "stored",
    [
        COLOUR,
        COLOUR.transpose(0, 2, 3, 1),
        np.asfortranarray(COLOUR),
        COLOUR / 255,
        COLOUR / 127.5 - 1,
        COLOUR.astype(np.float16),
        COLOUR.astype(np.int64),
        (COLOUR.astype(int) * 257).astype(">u2"),
    ],
)
def test_layout_and_range_are_recognised(stored, tmp_path):
    np.testing.assert_array_equal(read_back(npz(tmp_path, stored))[0], COLOUR)


@pytest.mark.parametrize(
    "labels", [LABELS[:, None], LABELS * 1.0, np.eye(3)[LABELS], np.array(["ant", "bee", "cat"])[LABELS]]
)
def test_labels_may_be_a_column_one_hot_or_names(labels, tmp_path):
    assert read_back(npz(tmp_path, PIXELS, labels))[1] == LABELS.tolist()


def test_the_training_split_is_chosen(tmp_path):
    keras = npz(tmp_path, x_test=255 - PIXELS, y_test=LABELS[::-1], x_train=PIXELS, y_train=LABELS)
    with h5py.File(tmp_path / "set.h5", "w") as file:
        file["test/images"], file["test/labels"] = 255 - PIXELS, LABELS[::-1]
        file["train/images"], file["train/labels"] = PIXELS, [f"class {label}" for label in LABELS]
        file["train/masks"], file["label_names"] = PIXELS > 0, ["a", "b", "c"]
    for path in (keras, tmp_path / "set.h5"):
        images, labels = read_back(path)
        np.testing.assert_array_equal(images[:, 0], PIXELS)
        assert labels == LABELS.tolist()


def test_an_idx_file_finds_the_labels_of_its_own_split(tmp_path):
    files = {"t10k-images.idx3-ubyte": PIXELS[:2], "t10k-labels.idx1-ubyte": np.array([7, 5])}
    files |= {"train-images.idx3-ubyte": PIXELS, "train-labels.idx1-ubyte": LABELS}
    write_files(tmp_path, {name: idx_bytes(array) for name, array in files.items()})
    assert read_back(tmp_path / "t10k-images.idx3-ubyte")[1] == [7, 5]


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"a": PIXELS, "b": PIXELS}, r"needs one array `images`.* a \(12, 8, 8\), b"),
        ({"images": PIXELS.reshape(12, 64)}, "3 or 4 dimensions"),
        ({"images": PIXELS[:0]}, r"shape \(0, 8, 8\)"),
        ({"images": PIXELS.astype(object)}, "pickled objects"),
        ({"images": PIXELS * 100.0}, "Pixels must lie in"),
        ({"images": np.where(np.arange(12)[:, None, None] == 5, np.nan, PIXELS)}, "image 5 of .*set.npz"),
        ({"images": PIXELS, "labels": LABELS[:5]}, "one class for each of 12"),
        ({"images": PIXELS, "labels": LABELS + 0.5}, "the label 0.5"),
        ({"images": PIXELS, "labels": LABELS * 10**9}, r"the label 1e\+09"),
        ({"images": PIXELS, "fine_labels": LABELS, "coarse_labels": LABELS}, "several arrays of labels"),
    ],
)
def test_faulty_arrays_are_refused(arrays, words, tmp_path):
    with pytest.raises(UsageError, match=words):
        read_back(npz(tmp_path, **arrays))


def test_huge_sizes_in_a_small_file_are_refused(tmp_path):
    (tmp_path / "huge.gz").write_bytes(gzip.compress(struct.pack(">HBB3I", 0, 8, 3, 2**31, 2**12, 2**12)))
    with pytest.raises(UsageError, match="over half the free space"):
        load_dataset(str(tmp_path / "huge.gz"))
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("images", (2, 10**5, 10**5), "u1", chunks=(1, 64, 64))
    with pytest.raises(UsageError, match="more than 80,000,000 values"):
        load_dataset(str(tmp_path / "huge.h5"))
