import json
import math
import random
import shutil
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime

import gridfs
import numpy as np
import pytest

import milepost
from milepost.analysis.reading.mongo import MongoRun, MongoRuns
from milepost.core.errors import MilepostError, NewerFormatError
from milepost.core.store.artifacts import ArtifactWriter
from milepost.core.store.code.code_archive import zip_code
from milepost.core.store.files import md5_of
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal.journal_writer import JournalWriter
from milepost.core.store.record_files import write_record
from milepost.core.store.records import AttemptRecord, JournalId, Manifest, Position
from milepost.observers.outlets.mongo.address import parse_address
from milepost.observers.outlets.mongo.chunks import MAX_PIECES
from milepost.observers.outlets.mongo.connection import connect
from milepost.observers.outlets.mongo.mirror import Mirror
from milepost.observers.outlets.mongo.sync import RunSync, sync_root
from tests.support.mongod import free_port

CODE = {"digest": "d", "sources": [["train.py", md5_of(b"print(1)")]]}


class Launch:
    """An attempt written with the store's own classes, so that a test decides where each block ends."""

    def __init__(self, path, base=None, config=None, block_rows=16):
        self.folder = folder = RunFolder(path)
        self.lock = folder.lock
        assert self.lock.acquire()
        if not folder.exists():
            write_record(path / "run.json", Manifest(uuid.uuid4().hex, path.name, time.time(), "test").to_record())
            (path / "checkpoints").mkdir()
        self.number = len(folder.attempt_numbers()) + 1
        self.attempt = AttemptRecord(self.number, time.time(), base and Position(*base), config or {}, code=CODE)
        folder.attempt_path(self.number).mkdir(parents=True)
        folder.write_sources(self.attempt, zip_code({"train.py": b"print(1)"}))
        self.artifacts = ArtifactWriter(folder.attempt_path(self.number), self.number)
        self.journal = JournalWriter(block_rows)
        self.journal.start(folder.attempt_path(self.number))
        folder.write_attempt(self.attempt)

    def log(self, steps, name="loss", value=None):
        for step in steps:
            self.journal.append(step, (name,), [self.number + step / 7 if value is None else value(step)])
        self.journal.flush()
        return self

    def end(self, status="COMPLETED"):
        self.journal.close()
        self.folder.write_attempt(replace(self.attempt, status=status, stopped=time.time()))
        self.lock.release()
        return self.folder


def bits(points):
    return [column.tobytes() for column in (*points[:3], points.drawn_at)]


def assert_equal(folder, address):
    ours = [one for one in MongoRuns(address).sources() if isinstance(one, MongoRun)]
    [run] = [one for one in ours if one.manifest() == folder.manifest()]
    assert repr(run.attempts()) == repr(folder.attempts())
    for method in ("journals", "metric_names", "all_checkpoints", "all_artifacts", "step"):
        assert getattr(run, method)() == getattr(folder, method)()
    for journal in folder.journals():
        for name in folder.names_in(journal):
            assert bits(run.points_in(journal, name)) == bits(folder.points_in(journal, name))
            assert bits(run.curve(name)) == bits(folder.curve(name))
    for artifact in folder.all_artifacts():
        assert run.read_artifact(artifact) == folder.read_artifact(artifact)
    return run


def drawn(db, run_id=1):
    documents = list(db.metrics.find({"run_id": run_id}))
    listed = db.runs.find_one(run_id)["info"]["metrics"]
    assert sorted((one["name"], one["id"]) for one in listed) == sorted((m["name"], str(m["_id"])) for m in documents)
    assert all(len(one["timestamps"]) == len(one["steps"]) for one in documents)
    return {one["name"]: list(zip(one["steps"], one["values"], strict=True)) for one in documents}


def dump(db):
    return {name: repr(sorted(map(repr, db[name].find()))) for name in db.list_collection_names()}


@pytest.fixture
def follow(address):
    database = connect(address)
    with database.client:
        yield lambda path: RunSync(path, database)


def test_resumed_and_rewound_run_reads_back_equal_and_draws_one_curve(tmp_path, address, db):
    first = Launch(tmp_path / "a").log(range(1, 51)).log([50], "late")
    first.folder.checkpoint_path(Position(1, 40)).touch()
    for step, content in ((10, b"old"), (45, b"abandoned"), (45, b"x" * 600_000)):
        first.artifacts.add(step, "samples/grid.png", content)
    first.end("INTERRUPTED")
    Launch(tmp_path / "a", base=(1, 50)).log(range(51, 71)).end()
    sync_root(tmp_path, address)
    assert drawn(db)["loss"] == [(step, (1 if step <= 50 else 2) + step / 7) for step in range(1, 71)]
    assert "late" in drawn(db)

    rewound = Launch(tmp_path / "a", base=(1, 40)).log(range(41, 61))
    for at in (9, 3):
        rewound.journal.append_at(60, "epoch", at / 2, at)
    folder = rewound.end()
    sync_root(tmp_path, address)
    assert assert_equal(folder, address).id == 1
    assert drawn(db) == {
        "loss": [(step, (1 if step <= 40 else 3) + step / 7) for step in range(1, 61)],
        "epoch": [(3, 1.5), (9, 4.5)],
    }
    [document] = db.runs.find()
    [artifact], [(name, source)] = document["artifacts"], document["experiment"]["sources"]
    file = gridfs.GridFS(db).get(artifact["file_id"])
    assert (artifact["name"], file.read()) == ("samples_grid.png", b"old")
    assert (name, gridfs.GridFS(db).get(source).read()) == ("train.py", b"print(1)")
    assert (document["status"], document["info"]["run_name"], document["info"]["step"]) == ("COMPLETED", "a", 60)


def test_non_finite_values_keep_their_bits_and_are_never_drawn_as_numbers(tmp_path, address, db):
    values = [-0.0, math.nan, 5e-324, -math.inf, 1 / 3]
    folder = Launch(tmp_path / "a").log(range(5), value=values.__getitem__).end()
    sync_root(tmp_path, address)
    assert assert_equal(folder, address).curve("loss").values.tobytes() == np.array(values).tobytes()
    assert drawn(db) == {"loss": [(0, 0), (2, 5e-324), (4, 1 / 3)], "loss (non-finite)": [(1, 1), (3, 1)]}


def test_any_config_survives_and_the_shown_copy_is_plain_json(tmp_path, address, db):
    config = {"a.b": {"$set": 10**30}, "nan": math.nan, "nul\0": "\udc80", "big": [0] * 500_000, "lr": 0.1}
    folder = Launch(tmp_path / "a", config=config).end()
    folder.output_path(1).write_text("".join(f"line {number}\n" for number in range(50_000)))
    sync_root(tmp_path, address)
    assert_equal(folder, address)
    document = db.runs.find_one()
    assert json.loads(json.dumps(document["config"], allow_nan=False))["lr"] == 0.1
    assert len(document["captured_out"]) < 70_000
    assert document["captured_out"].endswith("line 49999\n")


def test_live_run_stays_equal_through_open_blocks_while_two_writers_take_turns(tmp_path, address, db, follow):
    launch = Launch(tmp_path / "a")
    writers = [follow(tmp_path / "a"), follow(tmp_path / "a")]
    for turn, start in enumerate(range(1, 60, 5)):
        launch.log(range(start, start + 5))
        writers[turn % 5 == 3].sync()
        assert assert_equal(launch.folder, address).attempts()[-1].status == "RUNNING"
        assert drawn(db)["loss"] == [(step, 1 + step / 7) for step in range(1, start + 5)]
    launch.end()
    writers[0].sync()
    assert [(one["start"], one["stop"], one["sealed"]) for one in db["milepost.chunks"].find().sort("block")] == [
        (0, size, True) for size in (16, 16, 16, 12)
    ]


def test_writes_that_a_crashed_server_forgot_are_sent_again(tmp_path, address, db, follow):
    launch, writer = Launch(tmp_path / "a").log(range(10)), follow(tmp_path / "a")
    writer.sync()
    durable = {name: list(db[name].find()) for name in db.list_collection_names()}
    launch.log(range(10, 40))
    writer.sync()
    for name, documents in durable.items():
        db[name].delete_many({})
        db[name].insert_many(documents)
    folder = launch.log(range(40, 50)).end()
    writer.sync()
    assert_equal(folder, address)
    assert [step for step, _ in drawn(db)["loss"]] == list(range(50))


def test_slow_run_does_not_pile_up_chunks(tmp_path, address, db, follow):
    launch, writer = Launch(tmp_path / "a", block_rows=1000), follow(tmp_path / "a")
    for step in range(MAX_PIECES + 5):
        launch.log([step])
        writer.sync()
    assert db["milepost.chunks"].count_documents({}) < 5
    assert_equal(launch.folder, address)
    launch.end()


def test_long_curves_of_a_live_run_are_redrawn_after_a_rest_and_at_its_end(tmp_path, address, db, follow):
    launch, writer = Launch(tmp_path / "a", block_rows=1000).log(range(1500)), follow(tmp_path / "a")
    writer.sync()
    last_drawn = []
    for step in range(1500, 1503):
        launch.log([step])
        writer.sync()
        assert_equal(launch.folder, address)
        last_drawn.append(drawn(db)["loss"][-1][0])
    assert last_drawn == [1499, 1501, 1501]
    launch.end()
    writer.sync()
    assert [step for step, _ in drawn(db)["loss"]] == list(range(1503))


def test_side_journal_overrules_the_drawn_curve(tmp_path, address, db, follow):
    launch, writer = Launch(tmp_path / "a").log([1, 2, 3], value=float), follow(tmp_path / "a")
    writer.sync()
    side, path = JournalWriter(), launch.folder.journal_path(JournalId(1, "eval"))
    path.mkdir(parents=True)
    side.start(path)
    side.append(2, ("loss",), [-1.0])
    side.close()
    launch.log([4], value=float)
    writer.sync()
    assert drawn(db) == {"loss": [(1, 1), (2, -1), (3, 3), (4, 4)]}
    assert_equal(launch.folder, address)
    launch.end()


def test_long_curve_is_reduced_as_it_grows_and_keeps_spike_and_last_value(tmp_path, address, db, follow):
    launch, writer = Launch(tmp_path / "a", block_rows=8192), follow(tmp_path / "a")
    for start in range(1, 30_000, 3000):
        launch.log(range(start, start + 3000), value=lambda step: 99.0 if step == 12_345 else math.sin(step))
        writer.sync()
    folder = launch.end()
    writer.sync()
    curve = drawn(db)["loss"]
    assert 1000 < len(curve) <= 4000
    assert curve == sorted(curve)
    assert (12_345, 99) in curve
    assert curve[-1] == (30_000, math.sin(30_000))
    assert_equal(folder, address)
    db.client.drop_database(db)
    sync_root(tmp_path, address)
    assert drawn(db)["loss"] == curve


def test_syncing_again_or_from_several_threads_changes_nothing(tmp_path, address, db):
    launch = Launch(tmp_path / "a").log(range(100))
    launch.artifacts.add(5, "a.txt", b"a")
    folder = launch.end()
    with ThreadPoolExecutor(4) as pool:
        assert {result.id for [result] in pool.map(lambda _: sync_root(tmp_path, address), range(4))} == {1}
    assert_equal(folder, address)
    assert [db[name].count_documents({}) for name in ("runs", "metrics", "milepost.chunks", "fs.files")] == [1, 1, 7, 2]
    before = dump(db)
    sync_root(tmp_path, address)
    assert dump(db) == before


def test_syncing_or_listing_a_run_makes_the_server_look_at_no_other(tmp_path, address, db):
    for name in "abcde":
        Launch(tmp_path / name).log([1]).end()
    sync_root(tmp_path, address)
    db.command("profile", 2)
    sync_root(tmp_path, address)
    milepost.open(address.url).table()
    db.command("profile", 0)
    queries = [one for one in db.system.profile.find() if one["command"].get("filter")]
    assert max(max(one["keysExamined"], one["docsExamined"]) for one in queries) <= 3


def test_same_name_from_two_roots_gets_ids_after_a_stock_run(tmp_path, address, db):
    db.runs.insert_many([{"_id": 7}, {"_id": "typed"}])
    folders = [Launch(tmp_path / root / "a").log(range(size)).end() for root, size in (("x", 5), ("y", 9))]
    for folder in folders:
        sync_root(folder.path.parent, address)
    assert [assert_equal(folder, address).id for folder in folders] == [8, 9]
    assert db["fs.files"].count_documents({}) == 1


def test_tags_and_notes_edited_in_omniboard_survive_a_resume(tmp_path, address, db):
    Launch(tmp_path / "a", config={"tags": ["removed"]}).end()
    sync_root(tmp_path, address)
    assert db.runs.find_one()["omniboard"] == {"tags": ["removed"]}
    db.runs.update_one({}, {"$set": {"omniboard": {"tags": ["mine"], "notes": "good"}}})
    Launch(tmp_path / "a", base=(1, 0), config={"tags": ["removed", "new"]}).end()
    sync_root(tmp_path, address)
    assert db.runs.find_one()["omniboard"] == {"tags": ["mine", "new"], "notes": "good"}


def test_damage_is_reported_stops_no_other_run_and_is_made_up_for_once_restored(tmp_path, address):
    a, b, c = (Launch(tmp_path / name).log(range(40)).end() for name in "abc")
    (a.path / "run.json").write_text("{")
    journal = b.attempt_path(1) / "journal.sealed"
    intact = journal.read_bytes()
    journal.write_bytes(intact[:-1] + bytes([intact[-1] ^ 1]))
    results = sync_root(tmp_path, address)
    assert ("run.json" in results[0].error, "journal.sealed" in results[1].error, results[2].error) == (
        True,
        True,
        None,
    )
    assert_equal(c, address)
    journal.write_bytes(intact)
    assert sync_root(tmp_path, address)[1].error is None
    assert_equal(b, address)


def test_copy_that_went_its_own_way_is_refused(tmp_path, address):
    Launch(tmp_path / "x" / "a").log([1]).end()
    shutil.copytree(tmp_path / "x", tmp_path / "y")
    first, _ = (Launch(tmp_path / root / "a", base=(1, 1)).log([2]).end() for root in "xy")
    sync_root(tmp_path / "x", address)
    assert "another copy" in sync_root(tmp_path / "y", address)[0].error
    assert_equal(first, address)


def test_stale_heartbeat_reads_as_dead_and_a_newer_format_is_refused(tmp_path, address, db):
    launch = Launch(tmp_path / "a")
    sync_root(tmp_path, address)
    launch.end()
    db.runs.update_one({}, {"$set": {"heartbeat": datetime(2020, 1, 1)}})
    assert MongoRuns(address).sources()[0].attempts()[-1].status == "DEAD"
    db.runs.update_one({}, {"$set": {"milepost.format": 3}})
    with pytest.raises(NewerFormatError):
        MongoRuns(address).sources()[0].attempts()
    assert "Upgrade" in sync_root(tmp_path, address)[0].error


@pytest.mark.usefixtures("used_url")
def test_mirror_sends_everything_by_close_and_leaves_the_global_generator_alone(tmp_path, address, capsys):
    launch, mirror = Launch(tmp_path / "a"), Mirror(address)
    state = random.getstate()
    mirror.start(launch.folder)
    folder = launch.log(range(100)).end()
    mirror.close()
    assert random.getstate() == state
    assert f"{address} with id 1" in capsys.readouterr().err
    assert_equal(folder, address)


def test_absent_server_gets_one_warning_and_the_sync_command_without_the_password(tmp_path, capsys):
    address = parse_address(f"mongodb://me:hunter2@127.0.0.1:{free_port()}/db?serverSelectionTimeoutMS=50")
    launch, mirror = Launch(tmp_path / "a"), Mirror(address)
    mirror.start(launch.folder)
    launch.end()
    mirror.close()
    warning, advice = capsys.readouterr().err.splitlines()
    assert "cannot be reached" in warning
    assert advice.endswith(f"milepost sync {address} --root {tmp_path}")
    with pytest.raises(MilepostError, match="cannot be reached") as caught:
        MongoRuns(address).sources()
    assert "hunter2" not in f"{warning}{advice}{caught.value}"


def test_a_live_attempts_verdict_is_sent_and_gets_a_column_once_also_in_an_older_database(tmp_path, address, db):
    Launch(tmp_path / "a").log(range(1, 5)).end()
    sync_root(tmp_path, address)
    assert db.runs.find_one()["milepost"]["verdict"] is None
    columns = db["omniboard.custom.columns"]
    columns.delete_many({"name": {"$ne": "run_name"}})  # As before there were verdicts, with `step` deleted by hand.
    db["milepost.columns"].drop()

    launch = Launch(tmp_path / "a", base=(1, 2)).log([3])
    run = RunSync(tmp_path / "a", connect(address))
    for verdict in ("unchecked", "verified", "diverged"):
        launch.folder.write_attempt(replace(launch.attempt, verdict=verdict))
        run.sync()
        stored = db.runs.find_one()["milepost"]
        assert (stored["verdict"], [one["verdict"] for one in stored["attempts"]]) == (verdict, [None, verdict])
        assert_equal(launch.folder, address)
    assert sorted(columns.distinct("name")) == ["run_name", "verdict"]
    columns.delete_one({"name": "verdict"})
    launch.end()
    sync_root(tmp_path, address)
    assert columns.distinct("name") == ["run_name"]
