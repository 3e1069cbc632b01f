"""No flipped bit in a run folder is both unnoticed and able to change what a reader gets."""

import random

import pytest

import milepost
from milepost.core.checkpoint.snapshot import Snapshotter
from milepost.core.checkpoint.write import write_checkpoint
from milepost.core.errors import DamageWarning, MilepostError
from milepost.core.store.upkeep.verification import find_damage
from tests.support.compare import leaves
from tests.support.damage import eventful, flip, killed, reading


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its newest attempt was killed just after a save, so that its journal has no end that a kill may have torn."""
    root = tmp_path_factory.mktemp("flips") / "runs"
    eventful(root)

    def save(run, step):
        run.save()
        run.wait()

    folder = killed(root, 16, during=save, keep_last=1, keep_first=False)
    last = folder.checkpoints()[-1]
    folder.ema_snapshots_path.mkdir()
    meta = {**last.position._asdict(), "method": None, "config": {}, "averages": {}, "parameters": []}
    write_checkpoint(folder.ema_snapshot_path(last.position), Snapshotter().take({"ema": b"weights"}), meta)
    return folder


def everything(folder):
    files = [*folder.checkpoints(), *folder.ema_snapshots()]
    return reading(folder.path.parent), [leaves(milepost.load_checkpoint(one.path)) for one in files]


@pytest.mark.parametrize("bits_a_file", [12, pytest.param(1500, marks=pytest.mark.soak)])
def test_a_flipped_bit_changes_nothing_or_stops_the_reader_and_is_named_by_verify(folder, bits_a_file):
    whole, rng = everything(folder), random.Random(0)
    files = sorted(
        one for one in folder.path.rglob("*") if one.is_file() and one.name not in ("output.log", "fingerprints.jsonl")
    )
    files = [one for one in files if one.stat().st_size]
    assert {one.suffix for one in files} == {".json", ".jsonl", ".open", ".sealed", ".txt", ".zip", ".h5"}
    assert find_damage(folder) == []
    for path in files:
        bits = 8 * path.stat().st_size
        noticed = 0
        for bit in rng.sample(range(bits), min(bits, bits_a_file)):
            flip(path, bit)
            try:
                assert everything(folder) == whole, f"bit {bit} of {path} changed what was read"
            except (MilepostError, DamageWarning):
                noticed += 1
                try:
                    damage = find_damage(folder)
                except MilepostError as error:  # The bit was in a format's number.
                    damage = [str(error)]
                assert str(path.parent) in "".join(damage), f"verify does not name bit {bit} of {path}"
            finally:
                flip(path, bit)
        assert noticed, f"the readers never looked at {path}"
