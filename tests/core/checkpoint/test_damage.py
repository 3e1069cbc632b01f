import errno
import os
import struct

import h5py
import pytest
import torch
import xxhash

from milepost.core.checkpoint.decode import load_checkpoint
from milepost.core.checkpoint.export import export_checkpoint
from milepost.core.checkpoint.snapshot import Snapshot, Snapshotter
from milepost.core.checkpoint.write import write_checkpoint
from milepost.core.errors import DamageError, NewerFormatError, NotFoundError, UsageError
from milepost.core.store.checkpoints.checkpoint_file import read_meta, verify_checkpoint


@pytest.fixture
def path(save):
    return save({"net": {"w": torch.arange(5.0), "empty": torch.ones(0)}, "count": 3}, step=4)


def test_every_flipped_byte_is_damage(path):
    with open(path, "r+b", buffering=0) as file:
        for offset, byte in enumerate(path.read_bytes()):
            os.pwrite(file.fileno(), bytes([byte ^ (1 << offset % 8)]), offset)
            with pytest.raises(DamageError, match=path.name):
                load_checkpoint(path)
            os.pwrite(file.fileno(), bytes([byte]), offset)
    verify_checkpoint(path)


def test_every_cut_is_damage(path):
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(DamageError, match=path.name):
            read_meta(path)


def test_added_and_missing_bytes_are_damage(path):
    data = path.read_bytes()
    for changed in (data + b"\0", b"\0" + data, data + data, data[:99] + data[100:], data[:-72] + b"\0" + data[-72:]):
        path.write_bytes(changed)
        with pytest.raises(DamageError):
            verify_checkpoint(path)


def test_damaged_tensor_is_named_and_the_rest_stays_readable(path, tmp_path):
    with h5py.File(path) as file:
        offset = file["state/net/w"].id.get_offset()
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), b"\1", offset)
    for read in (verify_checkpoint, load_checkpoint, lambda path: export_checkpoint(path, tmp_path / "copy.h5")):
        with pytest.raises(DamageError, match=r"state\['net'\]\['w'\]"):
            read(path)
    assert read_meta(path) == {"step": 4} and load_checkpoint(path, only=("count",)) == 3


def test_newer_format_is_not_damage(path):
    data = bytearray(path.read_bytes())
    data[-64:-56] = struct.pack("<Q", 3)
    data[-8:] = struct.pack("<Q", xxhash.xxh3_64_intdigest(bytes(data[-72:-8])))
    path.write_bytes(data)
    with pytest.raises(NewerFormatError, match="format 3"):
        load_checkpoint(path)


def test_foreign_and_missing_files_are_refused(tmp_path):
    with h5py.File(tmp_path / "foreign.h5", "w") as file:
        file["x"] = [1]
    with pytest.raises(DamageError, match="not a Milepost checkpoint"):
        load_checkpoint(tmp_path / "foreign.h5")
    with pytest.raises(NotFoundError, match="nothing"):
        load_checkpoint(tmp_path / "nothing.h5")
    with pytest.raises(UsageError, match="not a checkpoint file"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    "node", [["print", "x"], ["dtype", "load"], ["defaultdict", [], "print"], ["scalar", "|O", "00" * 8], {"array": 5}]
)
def test_intact_file_with_a_senseless_tree_is_refused(tmp_path, node):
    write_checkpoint(tmp_path / "a.h5", Snapshot(["dict", [["item", "a", node]]], [], []), {})
    with pytest.raises(DamageError, match="malformed manifest"):
        load_checkpoint(tmp_path / "a.h5")


@pytest.mark.parametrize("name", ["old.h5", "old.pth", "old.safetensors"])
def test_failed_write_keeps_its_errno_and_the_older_file(save, tmp_path, name):
    resource = pytest.importorskip("resource")
    state, target = {"net": {"w": torch.ones(100_000)}}, tmp_path / name
    source = save(state)
    target.write_bytes(b"older")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=name) as caught:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        try:
            if name.endswith(".h5"):
                write_checkpoint(target, Snapshotter().take(state), {})
            else:
                export_checkpoint(source, target)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert list(tmp_path.iterdir()) == [target] and target.read_bytes() == b"older"
