"""Which files of a run folder go to a bucket."""

import milepost
from milepost.core.store.folder import RunFolder
from milepost.observers.outlets.bucket.local_files import small_files


def test_artifacts_go_under_any_name_and_a_stray_file_that_stays_is_named(tmp_path, caplog):
    names = [".hidden", "at 12:30?", "a\\b", "lock"]
    with milepost.start("a", root=tmp_path) as run:
        for name in names:
            run.add_artifact(name, name.encode())
    (run.path / "at 12:30.txt").touch()
    sent = [*small_files(RunFolder(run.path)), *small_files(RunFolder(run.path))]
    assert {(run.path / path).read_text() for path in sent if "/artifacts/" in path} == set(names)
    assert caplog.text.count("is not sent to the bucket") == caplog.text.count("at 12:30.txt") == 1
