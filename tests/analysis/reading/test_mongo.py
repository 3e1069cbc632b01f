"""What polling a database costs."""

from pathlib import Path

import pytest

import milepost
from milepost.analysis.reading.mongo import MongoRun, MongoRuns
from milepost.core.store.journal.journal_writer import BLOCK_ROWS
from milepost.observers.outlets.mongo import chunks
from milepost.observers.outlets.mongo.address import parse_address
from milepost.observers.outlets.mongo.connection import connect
from milepost.observers.outlets.mongo.sync import RunSync


def test_a_poll_fetches_only_new_points_and_lists_no_other_run(mongo_url, tmp_path, monkeypatch):
    fetched = []
    find = MongoRun._find

    def counting(self, *query):
        found = find(self, *query)
        fetched.extend(one["stop"] - one["start"] for one in found if "stop" in one)
        return found

    monkeypatch.setattr(MongoRun, "_find", counting)
    monkeypatch.setattr(MongoRuns, "sources", lambda self: pytest.fail("it listed every run"))
    monkeypatch.setattr(chunks, "MAX_PIECES", 2)
    # What each poll must fetch. After two pieces, and when it is sealed, the mirror sends a block whole.
    expected = {5: 5, 8: 3, 10: 2, 11: 11, 12: 1, BLOCK_ROWS + 2: BLOCK_ROWS + 2, BLOCK_ROWS + 5: 3}
    database = connect(parse_address(mongo_url))
    run = None
    marks = []
    with database.client, milepost.start("a", root=tmp_path) as writer:
        mirror = RunSync(Path(writer.path), database)
        for step in writer.steps(max(expected)):
            writer.log({"m": step})
            if step in expected:
                writer._attempt.view.flush()
                mirror.sync()
                run = run or milepost.open(mongo_url)["a"]
                fetched.clear()
                run.curve("m").values[:] = 0
                assert run.curve("m").values.tolist() == list(range(1, step + 1))
                assert sum(fetched) == expected[step]
                marks.append(run._source.progress(run.attempts[-1]))
                assert marks.count(run._source.progress(run.attempts[-1])) == 1
    assert milepost.open(mongo_url)["a#1"].name == milepost.open(mongo_url)[1].name == "a"
