import gzip
import io
import json
import struct
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from milepost.core.data.sources import load_dataset
from milepost.core.errors import UsageError
from tests.support.mangling import mangled_bytes, mangled_json, seeded

IMAGES = np.arange(32, dtype=np.uint8).reshape(2, 4, 4)
IDX = struct.pack(">4B3I", 0, 0, 8, 3, 2, 4, 4) + IMAGES.tobytes()
LABELS = {"labels": [["0.png", 1], ["1.png", 0]]}


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def zipped(members, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, compression)
    return file.getvalue()


PICTURES = {f"{n}.png": saved(lambda file, n=n: Image.fromarray(IMAGES[n]).save(file, "PNG")) for n in range(2)}
ARRAYS = {"images.npy": saved(lambda file: np.save(file, IMAGES)), "y.npy": saved(lambda file: np.save(file, [1, 0]))}
FILES = {
    "idx": IDX,
    "idx.gz": gzip.compress(IDX, mtime=0),
    "npz": zipped(ARRAYS),
    "deflated.npz": zipped(ARRAYS, zipfile.ZIP_DEFLATED),
    "zip": zipped({**PICTURES, "dataset.json": json.dumps(LABELS)}),
}


def is_read(path, content):
    """False if it is refused by name. It may fail in no other way."""
    path.unlink(missing_ok=True)  # An earlier example may still have it mapped.
    path.write_bytes(content)
    try:
        dataset = load_dataset(str(path))
        assert all(dataset[index]["real"].abs().max() <= 1.1 for index in range(min(len(dataset), 4)))
    except UsageError as error:
        assert path.name in str(error)
        return False
    return True


@pytest.mark.parametrize("kind", FILES)
def test_the_unspoilt_files_are_read(tmp_path, kind):
    assert is_read(tmp_path / "data.bin", FILES[kind])


@pytest.mark.parametrize("kind", FILES)
@seeded(25)
@given(data=st.data())
def test_mangled_bytes_are_read_or_refused_by_name(tmp_path, kind, data):
    is_read(tmp_path / "data.bin", mangled_bytes(data, FILES[kind]))


@seeded(60)
@given(st.data(), st.sampled_from(list(ARRAYS)))
def test_a_mangled_array_in_an_intact_npz_is_read_or_refused_by_name(tmp_path, data, name):
    is_read(tmp_path / "data.bin", zipped({**ARRAYS, name: mangled_bytes(data, ARRAYS[name])}))


@seeded(60)
@given(st.data())
def test_a_senseless_dataset_json_is_read_or_refused_by_name(tmp_path, data):
    is_read(tmp_path / "data.bin", zipped({**PICTURES, "dataset.json": json.dumps(mangled_json(data, LABELS))}))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_idx_header_that_claims_exabytes_is_refused(tmp_path, pack):
    assert not is_read(tmp_path / "data.bin", pack(struct.pack(">4B3I", 0, 0, 8, 3, 2**31, 2**15, 2**15)))
