"""A run of Milepost 0.1.0, whose callback names are migrated as it is read, in a bucket."""

import shutil
from pathlib import Path

import pytest

import milepost
from milepost.cli import main

RECORDED = Path(__file__).parents[3] / "release/callbacks-by-module/runs/trainer"


def test_its_record_travels_unchanged_and_is_never_taken_for_damaged(url):
    shutil.copytree(RECORDED, "runs/trainer")
    for words in (f"sync {url}", f"sync {url}", "verify --repair", f"sync {url} --root fetched --fetch trainer"):
        with pytest.raises(SystemExit, match="0"):
            main(words.split())
    record = "attempts/0001/attempt.json"
    for root in ("runs", "fetched"):
        assert Path(root, "trainer", record).read_bytes() == (RECORDED / record).read_bytes()
    callbacks = milepost.open("fetched")["trainer"].config["trainer"]["callbacks"]
    assert callbacks["ema"]["_target_"] == "milepost.EMACallback"
