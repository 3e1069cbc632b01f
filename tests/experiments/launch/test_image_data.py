import numpy as np
import pytest

import milepost
from milepost.analysis.scoring.evaluation import Evaluator, Settings
from milepost.core.errors import StateError, UsageError
from milepost.core.store.checkpoints.checkpoint_digest import checkpoint_digest
from milepost.core.store.references import find_checkpoint
from milepost.experiments import dmd2, edm
from tests.support.pictures import PIXELS, write_set

COLOUR = np.random.RandomState(0).randint(0, 256, (12, 13, 17, 3), dtype=np.uint8)


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(script, name, path, **updates):
        short = {"trainer.max_iter": 2, "trainer.validation_iter": 2, "dataloader_train.batch_size": 4}
        short |= {"teacher_config": "tiny trainer.max_iter=1"} if script is dmd2 else {}
        updates = {**short, "name": name, "dataloader_train.path": str(path), **updates}
        script.ex.run(named_configs=["tiny"], config_updates=updates)
        return milepost.open("runs")[name]

    return run


def shape(run):
    return [run.config["model"]["net"][key] for key in ("img_channels", "img_resolution", "num_classes")]


def test_shape_and_classes_are_inferred_unless_set_or_a_teachers(train, tmp_path, capfd):
    write_set("folder", tmp_path / "photos", COLOUR)
    inferred = train(edm, "inferred", "photos", **{"model.net.attn_resolutions": [6]})
    assert shape(inferred) == [3, 12, 3]
    assert inferred.config["dataloader_train"]["path"] == str(tmp_path / "photos")
    given = {"model.net.img_resolution": 4, "model.net.img_channels": 1}
    assert shape(train(edm, "given", "photos", **given)) == [1, 4, 3]
    student = {"model.teacher": "given", "model.net.img_resolution": 8}
    assert shape(train(dmd2, "student", "photos", **student)) == [1, 4, 3]
    assert "has model.net.img_resolution=4, not 8" in capfd.readouterr().err


def test_a_teacher_counts_its_epochs_in_the_students_images(train):
    np.savez("twelve.npz", COLOUR[:, :4, :4])
    words = "tiny trainer.max_epochs=2 dataloader_train.batch_size=8 trainer.validation_iter=None"
    student = train(dmd2, "a", "twelve.npz", teacher_config=words, **{"trainer.max_iter": 0})
    assert student.inputs["teacher"]["source"].endswith("@3")


def test_unlabelled_images_train_an_unconditional_network(train):
    np.savez("bare.npz", PIXELS)
    run = train(edm, "bare", "bare.npz")
    assert (shape(run), np.isfinite(run.result)) == ([1, 8, 0], True)
    unscored = train(edm, "fork", "bare.npz", fork="bare@2", **{"trainer.max_iter": 3, "trainer.limit_val_batches": 0})
    assert unscored.result is None, "that is its parent's score"


def test_more_classes_than_the_network_has_are_refused_before_there_is_a_run(train, tmp_path):
    with pytest.raises(UsageError, match=r"num_classes=2, but .* has 3 classes"):
        train(edm, "few", write_set("npz", tmp_path), **{"model.net.num_classes": 2})
    assert not (tmp_path / "runs/few").exists()


def test_moved_data_resumes_exactly_and_is_still_scored_and_replayed(train, tmp_path, capfd):
    write_set("folder", tmp_path / "here")
    train(edm, "unbroken", "here", **{"trainer.max_iter": 4})
    score = train(edm, "moved", "here").result
    (tmp_path / "here").rename(tmp_path / "there")
    train(edm, "moved", "there", **{"trainer.max_iter": 4})
    a, b, early = (find_checkpoint(tmp_path / "runs", name) for name in ("unbroken@4", "moved@4", "moved@2"))
    assert checkpoint_digest(a) == checkpoint_digest(b)
    assert Evaluator().evaluate(early, Settings()).scores["eval/fd"] == score
    edm.ex.run(config_updates={"replay": "moved@1..2"})
    assert "The replay matches the record" in capfd.readouterr().out


def test_changed_data_is_refused_on_resume_and_gets_its_own_teacher(train, tmp_path):
    def teachers():
        return len(list(tmp_path.glob("runs/teacher-*")))

    path = write_set("zip", tmp_path / "a")
    train(dmd2, "first", path)
    train(dmd2, "copy", write_set("zip", tmp_path / "b"))
    assert teachers() == 1
    write_set("zip", tmp_path / "a", 255 - PIXELS)
    with pytest.raises(StateError, match="fingerprint was"):
        train(dmd2, "first", path, **{"trainer.max_iter": 4})
    with pytest.raises(UsageError, match=r"was started with dataloader_train\.path"):
        train(dmd2, "copy", path, **{"trainer.max_iter": 4})
    train(dmd2, "changed", path)
    assert teachers() == 2


def test_photos_in_a_format_that_is_not_read_are_named(train, tmp_path, capfd):
    write_set("folder", tmp_path / "photos")
    (tmp_path / "photos/IMG_1.HEIC").write_bytes(b"?")
    train(edm, "phone", "photos", **{"trainer.validation_iter": None})
    output = capfd.readouterr().err
    assert output.count("IMG_1.HEIC") == 1 and "nearly black" not in output


def test_images_that_use_little_of_their_types_range_get_a_warning(train, capfd):
    np.savez("binary.npz", (PIXELS > 127).astype(np.uint8))
    train(edm, "binary", "binary.npz", **{"trainer.validation_iter": None})
    assert "nearly black" in capfd.readouterr().err
