from collections import OrderedDict, deque

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from milepost.core.checkpoint.decode import load_checkpoint
from milepost.core.checkpoint.snapshot import Snapshotter
from milepost.core.checkpoint.weights import read_weights
from milepost.core.checkpoint.write import write_checkpoint
from milepost.core.errors import DamageError, MilepostError
from milepost.core.store.checkpoints.checkpoint_digest import checkpoint_digest
from milepost.core.store.checkpoints.checkpoint_file import rank_file, verify_checkpoint
from tests.support.mangling import checkpoint_parts, mangled_bytes, mangled_json, seal_checkpoint, seeded

WHOLE = torch.arange(8.0).view(4, 2)


def refusals(path):
    """How many readers refuse the file. Each must name it, and none may fail in another way."""
    count = 0
    for read in (verify_checkpoint, checkpoint_digest, load_checkpoint, read_weights):
        try:
            read(path)
        except MilepostError as error:
            assert path.name in str(error)
            count += 1
    return count


def written(path, state):
    write_checkpoint(path, Snapshotter().take(state), {"step": 1})
    return path


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    state = {
        "net": OrderedDict(weight=torch.nn.Parameter(WHOLE.T), count=torch.tensor(3)),
        "arrays": [np.arange(3), np.float32(2), torch.eye(2).to_sparse(), bytes(5000)],
        "plain": (float("nan"), 2**80, torch.device("cpu"), torch.int8, deque([1], 2), {1}, 1j),
    }
    return written(tmp_path_factory.mktemp("good") / "good.h5", state)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """The manifests and arrays of two ranks, which have half of `weight` each, and the same `bias`."""
    folder, parts = tmp_path_factory.mktemp("ranks"), []
    for rank, half in enumerate(WHOLE.chunk(2)):
        manifest, arrays = checkpoint_parts(written(folder / "x.h5", {"net": {"weight": half, "bias": torch.ones(2)}}))
        manifest["meta"] |= {"rank": rank, "world_size": 2}
        manifest["arrays"][0]["shard"] = {"shape": [4, 2], "offset": [2 * rank, 0]}
        if rank:
            manifest["arrays"][1]["same_as"], arrays[1] = 1, b""
        parts.append((manifest, arrays))
    return parts


def sharded(folder, parts):
    (path := folder / "sharded.h5").mkdir(exist_ok=True)
    for rank, part in enumerate(parts):
        seal_checkpoint(rank_file(path, rank), *part)
    return path


def test_files_sealed_by_the_description_of_the_format_are_read(good, ranks, tmp_path):
    seal_checkpoint(tmp_path / "x.h5", *checkpoint_parts(good))
    assert not refusals(tmp_path / "x.h5") and checkpoint_digest(tmp_path / "x.h5") == checkpoint_digest(good)
    assert not refusals(path := sharded(tmp_path, ranks)) and torch.equal(read_weights(path)["weight"], WHOLE)


@seeded(40)
@given(st.data())
def test_mangled_bytes_are_damage(good, tmp_path, data):
    (path := tmp_path / "x.h5").write_bytes(mangled_bytes(data, good.read_bytes()))
    assert bool(refusals(path)) == (path.read_bytes() != good.read_bytes())


@seeded(40)
@given(st.integers(1, 6), st.sampled_from([0, 1, 2**20, 2**26, 2**40, 2**63 - 1, 2**64 - 1]))
def test_a_senseless_trailer_with_a_good_checksum_is_refused(good, tmp_path, field, value):
    seal_checkpoint(tmp_path / "x.h5", *checkpoint_parts(good), lambda old: [*old[:field], value, *old[field + 1 :]])
    assert refusals(tmp_path / "x.h5") == 4


@seeded(100)
@given(st.data())
def test_a_senseless_manifest_with_good_checksums_is_read_or_refused_by_name(good, tmp_path, data):
    manifest, arrays = checkpoint_parts(good)
    seal_checkpoint(tmp_path / "x.h5", mangled_json(data, manifest), arrays)
    refusals(tmp_path / "x.h5")


@seeded(60)
@given(st.data(), st.integers(0, 1), st.sampled_from(["meta", "arrays", "arrays"]))
def test_senseless_records_of_ranks_never_give_a_wrong_tensor(ranks, tmp_path, data, rank, key):
    parts, (manifest, arrays) = list(ranks), ranks[rank]
    parts[rank] = {**manifest, key: mangled_json(data, manifest[key])}, arrays
    if not refusals(path := sharded(tmp_path, parts)) and "shard" in parts[0][0]["arrays"][0]:
        assert torch.equal(read_weights(path)["weight"], WHOLE)


WRONG_HOLDERS = ([], [[1]], [[2, 0]], [[1, 1]], [[1, 2]], [[1, 0], [1, 0]], [[0, 0], [1, 0]])


@pytest.mark.parametrize(
    ("rank", "number", "edit", "reader"),
    [
        (1, 0, {"shard": {"shape": [4, 2], "offset": [1, 0]}}, load_checkpoint),
        (1, 0, {"shape": [2**40, 2], "shard": {"shape": [2**41, 2], "offset": [2, 0]}}, load_checkpoint),
        (1, 0, {"dtype": "int32"}, load_checkpoint),
        (1, 1, {"same_as": 0}, verify_checkpoint),
        (1, 1, {"same_as": -1}, verify_checkpoint),
        (0, 1, {"same_as": 1}, verify_checkpoint),
        *((0, 0, {"held_by": holders}, verify_checkpoint) for holders in WRONG_HOLDERS),
    ],
)
def test_parts_that_do_not_fit_together_are_damage(ranks, tmp_path, rank, number, edit, reader):
    manifest, arrays = checkpoint_parts(file := rank_file(path := sharded(tmp_path, ranks), rank))
    manifest["arrays"][number] |= edit
    seal_checkpoint(file, manifest, arrays)
    with pytest.raises(DamageError):
        reader(path)


@pytest.mark.parametrize("size", [0, -1, 10**15, "2"])
def test_a_senseless_world_size_does_not_pass_for_verified(ranks, tmp_path, size):
    parts = [({**manifest, "meta": manifest["meta"] | {"world_size": size}}, arrays) for manifest, arrays in ranks]
    with pytest.raises(DamageError):
        verify_checkpoint(sharded(tmp_path, parts))
