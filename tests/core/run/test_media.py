"""Media belong to their step, and follow the branch as points do."""

import errno
import threading
from contextlib import suppress

import numpy as np
import PIL.Image
import pytest
import torch

import milepost
from milepost import Histogram, Image, Text, UsageError
from milepost.core.checkpoint.export import export_checkpoint
from milepost.core.errors import DamageError, NotFoundError
from milepost.core.media import media_writer
from milepost.core.store.artifacts import ArtifactWriter
from milepost.core.store.records import Artifact
from tests.support import toys
from tests.support.processes import PROJECT, wait_until

SCRIPT = "tests/support/media_loop.py"
PLACES = [(0, "set-up"), *((step, "step") for step in (1, 2, 3)), (3, "epoch"), *((step, "step") for step in (4, 5, 6))]
PLACES += [(6, "epoch"), (6, "before save"), (6, "after save")]


def texts(run, name="text"):
    return [(item.step, item.load()) for item in run.media(name)]


def by_launches(launches):
    return [(step, f"{place} {launch}") for (step, place), launch in zip(PLACES, launches, strict=True)]


def count_to(last, name="a", mark="", **options):
    with milepost.start(name, state={"model": torch.nn.Linear(1, 1)}, save_every=2, **options) as run:
        for step in run.steps(last):
            run.log({"text": Text(f"{step}{mark}"), "image": Image(np.full((2, 2), step, np.uint8))})


class Slow(Text):
    """It is encoded only once the test lets it."""

    def __init__(self, gate):
        super().__init__("slow")
        self.gate = gate

    def encode(self):
        assert self.gate.wait(20)
        return super().encode()


def test_after_kills_and_a_stop_each_place_has_one_medium(launch, stored):
    launch(SCRIPT, "A", 2, "SIGKILL").expect(-9)
    launch(SCRIPT, "B", 2, "SIGTERM").expect(143)  # It runs step 3 ahead, for nothing but a comparison.
    assert texts(stored()) == [(0, "set-up B"), (1, "step B"), (2, "step B")]
    launch(SCRIPT, "C", "after-3", "SIGKILL").expect(-9)
    launch(SCRIPT, "D", "end", "SIGKILL").expect(-9)
    launch(SCRIPT, "E").expect()
    assert texts(stored()) == by_launches("BBBDDDDDDDE")


@pytest.mark.parametrize("fails_at", [None, 1, 3])
def test_code_around_a_loop_keeps_each_medium_once_and_where_a_point_would_be(stored, fails_at):
    def say(name, value, step=None):
        run.log({name: value, f"{name} text": Text(str(value))}, step)

    for failure in (fails_at, None):
        with suppress(KeyError), milepost.start("a", state={"model": torch.nn.Linear(1, 1)}, save_every=2) as run:
            say("twice", 1)
            say("twice", 2)
            say("placed", 1, step=7)
            for epoch in run.epochs(1):
                say("twice", 3 + epoch)
                for _ in run.batches(range(3)):
                    say("placed", run.step, step=10 * run.step)
                    if run.step == failure:
                        raise KeyError
            say("placed", 4, step=30)
    placed = [(7, 1), (10, 1), (20, 2), (30, 3), (30, 4)]
    for name, expected in {"twice": [(0, 1), (0, 2), (0, 3)], "placed": placed}.items():
        curve = stored().curve(name)
        assert list(zip(curve.steps, curve.values, strict=True)) == expected
        assert [(step, int(text)) for step, text in texts(stored(), f"{name} text")] == expected


def test_ranks_store_the_first_ones_media_and_any_that_it_lacks(launch_ranks, stored):
    launch_ranks(2, SCRIPT, "A").expect()
    assert texts(stored()) == by_launches("A" * 11)
    assert {item.caption for item in stored().media("text")} == {"0"}
    assert [(item.step, item.caption) for item in stored().media("second rank")] == [(n, "1") for n in range(1, 7)]


def test_a_rewind_a_fork_and_an_export_have_the_media_of_their_branch(stored):
    count_to(6)
    count_to(5, mark="'", rewind=2)
    expected = [(1, "1"), (2, "2"), (3, "3'"), (4, "4'"), (5, "5'")]
    assert texts(stored()) == expected
    export_checkpoint(stored().checkpoints[-2].path, "a.h5")
    assert texts(milepost.open("a.h5")) == expected[:4]
    for name, parent in (("b", "a@4"), ("c", "a.h5")):
        count_to(5, name, mark="''", fork=parent)
        assert texts(stored(name)) == [*expected[:4], (5, "5''")]
        assert [item.load().getpixel((0, 0)) for item in stored(name).media("image")] == [1, 2, 3, 4, 5]


def test_names_may_be_odd_repeated_and_shared_with_a_curve(stored):
    names = ["val/x", "val_x", "VAL_X", "../../up", "ü :*?", "x" * 500]
    with milepost.start("a") as run:
        for step in run.steps(2):
            run.log({name: Text(name) for name in names})
            run.log({"both": step, "several": [Text("a"), Text("b\ud800")], "nested": {"bins": Histogram([step])}})
            run.log({"both": Image(np.zeros((2, 3)), caption="dark"), "several": Text("")})
            run.log({"by epoch": Text("")}, step=10 - step)
    run = stored()
    assert run.media_names == {
        **dict.fromkeys([*names, "several", "by epoch"], "text"),
        "both": "image",
        "nested/bins": "histogram",
    }
    assert all(texts(run, name) == [(1, name), (2, name)] for name in names)
    assert texts(run, "several")[:4] == [(1, "a"), (1, "b\\ud800"), (1, ""), (2, "a")]
    assert [item.step for item in run.media("by epoch")] == [8, 9]
    assert run.curve("both").values.tolist() == [1, 2]
    assert (run.media("both")[0].caption, run.media("both")[0].load().size) == ("dark", (3, 2))
    assert not run.artifacts
    with pytest.raises(NotFoundError, match="several"):
        run.media("severa")


def test_a_bare_value_is_refused_with_the_name_of_its_wrapper_and_stores_nothing(stored):
    with milepost.start("a") as run:
        for value, wrapper in (("x", "Text"), (PIL.Image.new("L", (1, 1)), "Image"), (torch.zeros(3), "Histogram")):
            with pytest.raises(UsageError, match=f"milepost.{wrapper}"):
                run.log({"fine": Text(""), "bare": value})
    assert stored().media_names == {}
    with pytest.raises(UsageError, match="closed"):
        run.log({"late": Text("")})


def test_training_goes_on_while_a_medium_is_encoded_but_its_checkpoint_waits(stored, saved):
    gate = threading.Event()
    with milepost.start("a", state={"model": torch.nn.Linear(1, 1)}, save_every=2) as run:
        for step in run.steps(3):
            if step == 1:
                run.wait()
                run.log({"text": Slow(gate)})
            if step == 3:
                threading.Timer(0.2, gate.set).start()
                wait_until(lambda: 2 in saved())
                assert texts(stored()) == [(1, "slow")]


def test_log_waits_while_too_much_is_waiting_and_drops_nothing(stored, monkeypatch):
    monkeypatch.setattr(media_writer, "MAX_WAITING_BYTES", 1)
    gate = threading.Event()
    with milepost.start("a") as run:
        for step in run.steps(3):
            run.log({"text": Slow(gate)})
            if step == 1:
                threading.Timer(0.1, gate.set).start()
            else:
                assert gate.is_set()
    assert len(stored().media("text")) == 3


def test_no_checkpoint_passes_a_medium_that_could_not_be_written(monkeypatch, saved, stored):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(ArtifactWriter, "_store_medium", fail)
    with pytest.raises(milepost.MilepostError, match="No space"):
        count_to(4)
    assert stored().status == "FAILED" and set(saved()) <= {0}  # Step 0's may be written after step 1 has logged.


def test_a_reader_that_polls_parses_only_new_lines_and_still_sees_damage(stored, monkeypatch, tmp_path):
    parsed = []
    plain = Artifact.from_record
    monkeypatch.setattr(Artifact, "from_record", lambda *arguments: parsed.append(1) or plain(*arguments))
    with milepost.start("a") as run:
        reader = stored()
        for step in run.steps(5):
            run.log({"text": Text("x")})
            run.wait()
            assert len(reader.media("text")) == len(parsed) == step
    index = tmp_path / "runs/a/attempts/0001/artifacts.jsonl"
    index.write_bytes(index.read_bytes().replace(b'"step": 2', b'"step": 7'))
    next(index.parent.glob("texts/00000003*")).write_text("y")
    with pytest.warns(UserWarning, match="line 2"):
        items = reader.media("text")
    assert [item.step for item in items] == [1, 3, 4, 5]
    with pytest.raises(DamageError, match="checksum"):
        items[1].load()


def test_methods_and_callbacks_log_media_in_training_and_in_a_test_after_it(stored):
    class Showing(toys.Regression):
        def test_step(self, data_batch, iteration):
            self.log("test/batch", Text(str(len(data_batch[0]))))
            return super().training_step(data_batch, iteration)

    class Weights(milepost.Callback):
        def on_validation_end(self, model, iteration=0, idx=0):
            self.log_dict({"weights": Histogram(model.parameters())})

    config = {"name": "a", "trainer": {"max_iter": 4, "validation_iter": 2}, "dataloader_train": {"batch_size": 8}}
    for _ in range(2):  # The second launch finds the run finished, and adds nothing.
        model = Showing()
        trainer = milepost.Trainer(config, callbacks=[Weights()])
        trainer.run(model, toys.regression_data(), toys.regression_data())
        trainer.test(model, toys.regression_data(12))
        assert [(item.step, item.load().counts.sum()) for item in stored().media("weights")] == [(2, 41), (4, 41)]
        assert texts(stored(), "test/batch") == [(4, "8"), (4, "4")]


def test_the_sample_grids_of_format_1_read_as_a_series():
    run = milepost.open(PROJECT / "tests/release/format-1/runs")["a"]
    assert run.media_names == {"samples": "image"}
    assert [(item.step, item.load().format) for item in run.media("samples")] == [(4, "PNG"), (8, "PNG")]
    assert run.media("samples")[0].read() == run.artifacts["samples_00000004.png"]
