"""Small image data sets on disk, and a way to read them back."""

import gzip
import io
import json
import struct
import zipfile

import h5py
import numpy as np
import torch
from PIL import Image

from milepost.core.data.sources import load_dataset

PIXELS = np.random.RandomState(0).randint(0, 256, (12, 8, 8), dtype=np.uint8)
LABELS = np.arange(12) // 4


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def idx_bytes(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype("u1").tobytes()


def write_set(kind, folder, pixels=PIXELS, labels=LABELS):
    """Store the images in one of `KINDS`, and return the path to name."""
    folder.mkdir(exist_ok=True)
    if kind == "folder":
        return write_files(folder, {f"class{labels[i]}/{i:02}.png": encoded(image) for i, image in enumerate(pixels)})
    if kind == "zip":
        files = {f"00000/img{i:08}.png": encoded(image) for i, image in enumerate(pixels)}
        listing = json.dumps({"labels": list(zip(files, labels.tolist(), strict=True))})
        return write_zip(folder / "set.zip", {**files, "dataset.json": listing})
    if kind == "hdf5":
        with h5py.File(folder / "set.h5", "w") as file:
            file.create_dataset("images", data=pixels, compression="gzip", chunks=(2, *pixels.shape[1:]))
            file["labels"] = labels
        return folder / "set.h5"
    if "npz" in kind:
        (np.savez if kind == "npz" else np.savez_compressed)(folder / "set.npz", images=pixels, labels=labels)
        return folder / "set.npz"
    pack, suffix = (bytes, "") if kind == "idx" else (gzip.compress, ".gz")
    files = {"train-images-idx3-ubyte": pixels, "train-labels-idx1-ubyte": labels, "t10k-images-idx3-ubyte": pixels[:2]}
    return write_files(folder, {name + suffix: pack(idx_bytes(array)) for name, array in files.items()})


KINDS = ("folder", "zip", "hdf5", "npz", "compressed npz", "idx", "compressed idx")


def read_back(path, shape=None):
    """All images as N×C×H×W in 0…255, and their labels."""
    items = list(load_dataset(str(path), shape))
    images = (torch.stack([item["real"] for item in items]).numpy() + 1) * 127.5
    return images.round().astype(int), [int(item["condition"]) for item in items]
