"""The data set that `dataloader_train.path` names."""

from pathlib import Path
from typing import Any

import h5py
import torch
from torch import Tensor

from milepost.core.data.arrays import reading
from milepost.core.data.digits import Digits
from milepost.core.data.file_trees import FolderTree, ZipTree
from milepost.core.data.idx import idx_in, is_idx, open_idx
from milepost.core.data.image_files import open_image_files
from milepost.core.data.images import Images, ImageStore, spread
from milepost.core.data.named_arrays import open_hdf5, open_npz
from milepost.core.data.pixels import Shape
from milepost.core.errors import UsageError, concerning
from milepost.core.store.files import local_path


def load_dataset(path: str | None, shape: Shape | None = None, trained_on: str | None = None) -> Digits | Images:
    """The data set at `path`, with its images fitted to `shape` if that is given. None: scikit-learn's digits.

    `trained_on` is the fingerprint in the checkpoint that it is loaded for.
    """
    if path is None:
        return Digits(shape)
    with concerning("dataloader_train.path"):
        if not path or not local_path(path, "dataloader_train.path").exists():
            raise UsageError(f"dataloader_train.path={path!r} does not exist")
        store = _open(Path(path).expanduser().absolute(), trained_on)
        return Images(store, shape)


def reference_images(dataset: Any, n: int) -> tuple[Tensor, Tensor | None]:
    """`n` images from all over `dataset`, always the same, and their labels if it has any. All if it has fewer."""
    items = [dataset[index] for index in spread(len(dataset), n)]
    images = torch.stack([item["real"] for item in items])
    if "condition" not in items[0]:
        return images, None
    labels = torch.stack([torch.as_tensor(item["condition"]) for item in items])
    if (labels >= 0).any():
        return images, labels
    return images, None


def _open(path: Path, trained_on: str | None) -> ImageStore:
    """The kind of a file is told by its content, whatever its name."""
    if path.is_dir():
        idx = idx_in(path)
        if idx is not None:
            return open_idx(idx)
        return open_image_files(FolderTree(path), trained_on)
    if path.is_file():
        with reading(path), path.open("rb") as file:
            start = file.read(4)
        if start.startswith(b"PK"):
            tree = ZipTree(path)
            if tree.names and all(name.endswith(".npy") for name in tree.names):
                return open_npz(path)
            return open_image_files(tree, trained_on)
        if h5py.is_hdf5(path):
            return open_hdf5(path)
        if is_idx(start):
            return open_idx(path)
    raise UsageError(f"{path} is no data set: give a folder or zip of images, or an HDF5, .npz or IDX file")
