import json
import signal

import pytest

import milepost
from milepost.core.errors import UsageError, WriteError
from milepost.core.store.checkpoints.checkpoint_digest import checkpoint_digest
from milepost.core.store.folder import RunFolder
from milepost.core.store.upkeep.garbage import find_garbage, remove_garbage
from milepost.core.store.upkeep.verification import find_damage
from tests.support.averaging import snapshot_files, two_emas
from tests.support.compare import leaves
from tests.support.toys import train


def positions(path):
    return [tuple(one.position) for one in RunFolder(path).ema_snapshots()]


def digests(path):
    return [(one.step, checkpoint_digest(one.path)) for one in RunFolder(path).ema_snapshots()]


def test_snapshots_hold_only_the_power_emas_and_change_no_state(tmp_path):
    emas = {**two_emas(), "constant": {"_target_": "milepost.EMACallback", "ema_name": "constant"}}
    plain = train(tmp_path, "plain", callbacks=emas, max_iter=7, save_ckpt_iter=1)
    run = train(tmp_path, callbacks=emas, max_iter=7, ema_snapshot_iter=3)
    assert checkpoint_digest(run.checkpoints[-1].path) == checkpoint_digest(plain.checkpoints[-1].path)
    assert positions(tmp_path / "a") == [(1, 3), (1, 6), (1, 7)]
    for snapshot in RunFolder(tmp_path / "a").ema_snapshots():
        modules = milepost.load_checkpoint(plain.checkpoints[snapshot.step].path)["model"]
        expected = {"model": {name: modules[name] for name in ("ema", "short")}}
        assert leaves(milepost.load_checkpoint(snapshot.path)) == leaves(expected)


def test_a_checkpoint_never_overtakes_a_snapshot(tmp_path, launch):
    settings = {"max_iter": 8, "ema_snapshot_iter": 2, "save_ckpt_iter": 4}
    launch("tests/support/averaging.py", 0.4, json.dumps(settings)).expect(-signal.SIGKILL)
    root = tmp_path / "runs"
    assert positions(root / "a") == [(1, 2), (1, 4)]
    (leftover := root / "a/ema-snapshots/.torn.tmp").touch()
    for name in ("a", "unbroken"):
        train(root, name, callbacks=two_emas(), **settings)
    assert positions(root / "a") == [(1, 2), (1, 4), (2, 6), (2, 8)] and not leftover.exists()
    assert digests(root / "a") == digests(root / "unbroken")


def test_the_cadence_may_change_and_an_abandoned_tail_keeps_its_snapshots_to_itself(tmp_path):
    class Fails(milepost.Callback):
        steers = True

        def on_training_step_begin(self, model, iteration=0):
            if iteration == 8 and self.config.trainer.ema_snapshot_iter == 2:
                raise RuntimeError("out of memory")

    def launch(every):
        callbacks = [milepost.EMACallback(type="power"), Fails()]
        train(tmp_path, callbacks=callbacks, max_iter=10, save_ckpt_iter=4, ema_snapshot_iter=every)

    with pytest.raises(RuntimeError, match="out of memory"):
        launch(2)
    launch(5)
    assert positions(tmp_path / "a") == [(1, 2), (1, 4), (2, 5), (2, 10)]
    assert len(snapshot_files(tmp_path / "a")) == 5


def test_retention_and_gc_leave_snapshots_alone_and_verify_checks_them(tmp_path):
    run = train(tmp_path, callbacks=two_emas(), save_ckpt_iter=1, ema_snapshot_iter=1, keep_last=2)
    folder = RunFolder(tmp_path / "a")
    remove_garbage(folder, find_garbage(folder, 1, abandoned=True))
    assert [one.step for one in run.checkpoints] == [0, 6]
    assert len(positions(folder.path)) == 6 and not list(find_damage(folder))
    first, second, third = (one.path for one in folder.ema_snapshots()[:3])
    content = bytearray(first.read_bytes())
    content[len(content) // 2] ^= 1
    first.write_bytes(content)
    second.write_bytes(third.read_bytes())
    damage = list(find_damage(folder))
    assert len(damage) == 2 and str(first) in damage[0] and str(second) in damage[1]


def test_a_snapshot_that_cannot_be_written_stops_the_run_before_its_checkpoint(tmp_path):
    class Blocks(milepost.Callback):
        def on_training_step_begin(self, model, iteration=0):
            (tmp_path / "a/ema-snapshots/step-00000004-attempt-0001.h5").mkdir(parents=True, exist_ok=True)

    callbacks = [milepost.EMACallback(type="power"), Blocks()]
    with pytest.raises(WriteError, match="ema-snapshots"):
        train(tmp_path, callbacks=callbacks, ema_snapshot_iter=2, save_ckpt_iter=2)
    assert [one.step for one in milepost.open(tmp_path)["a"].checkpoints] == [0, 2]


def test_snapshots_without_a_power_ema_are_refused_before_a_run_exists(tmp_path):
    with pytest.raises(UsageError, match=r"ema\.type=power"):
        train(tmp_path, callbacks=[milepost.EMACallback()], ema_snapshot_iter=2)
    assert not (tmp_path / "a").exists()
