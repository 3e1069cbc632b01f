"""What earlier releases stored, in a bucket."""

import json
import shutil
from pathlib import Path

import pytest

import milepost
from milepost.cli import main
from tests.release import record_tracking
from tests.release.record import state_digest

RECORDED = Path(__file__).parents[3] / "release/callbacks-by-module/runs/trainer"


def test_a_record_with_old_callback_names_travels_unchanged_and_is_never_taken_for_damaged(url):
    shutil.copytree(RECORDED, "runs/trainer")
    for words in (f"sync {url}", f"sync {url}", "verify --repair", f"sync {url} --root fetched --fetch trainer"):
        with pytest.raises(SystemExit, match="0"):
            main(words.split())
    record = "attempts/0001/attempt.json"
    for root in ("runs", "fetched"):
        assert Path(root, "trainer", record).read_bytes() == (RECORDED / record).read_bytes()
    callbacks = milepost.open("fetched")["trainer"].config["trainer"]["callbacks"]
    assert callbacks["ema"]["_target_"] == "milepost.EMACallback"


@pytest.mark.parametrize("recorded", record_tracking.RECORDED, ids=lambda path: path.parent.name)
def test_a_recorded_bucket_reads_and_is_fetched_as_it_was(url, seaweed, recorded):
    for file in filter(Path.is_file, (recorded / "bucket").rglob("*")):
        seaweed.files.pipe_file(f"{url}/{file.relative_to(recorded / 'bucket')}", file.read_bytes())
    expected = json.loads((recorded / "expected.json").read_text())["runs"]
    found = {name: record_tracking.described_in_full(run) for name, run in milepost.open(url).items()}
    assert found == {name: one["run"] for name, one in expected.items()}
    with pytest.raises(SystemExit, match="0"):
        main(["sync", url, "--fetch", "tracked"])
    assert state_digest(milepost.open("runs")["tracked"]) == expected["tracked"]["state"]
