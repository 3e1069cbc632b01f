"""`store_once`: what is copied, what is written, and that no checkpoint ever loses a tensor."""

import copy
import ctypes
import errno
import json
import os
import random
import shutil
import signal
import sys
import weakref
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import milepost
from milepost.cli import main
from milepost.core.checkpoint import once, write_sharded
from milepost.core.checkpoint.decode import StoredState
from milepost.core.checkpoint.digest import device_digests
from milepost.core.checkpoint.snapshot import Snapshotter
from milepost.core.errors import DamageError, NotFoundError
from milepost.core.store.checkpoints import tensor_files as sweeping
from milepost.core.store.checkpoints.checkpoint_digest import checkpoint_digest
from milepost.core.store.checkpoints.checkpoint_file import open_until, read_meta
from milepost.core.store.checkpoints.holding import holding
from milepost.core.store.folder import RunFolder
from milepost.core.store.upkeep.verification import find_damage
from tests.support.compare import assert_same_run, leaves
from tests.support.damage import cut, flip
from tests.support.frozen_loop import LAYER_BYTES, SCRIPT, WIDTH, build, train
from tests.support.processes import wait_until

EDITS = (2, 3, 5)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train(root=tmp_path_factory.mktemp("plain"), edit_at=EDITS, store_once=False)


@pytest.fixture
def copies(monkeypatch):
    """For each save, the keys of the model's tensors that it has copied."""
    taken = []
    take = Snapshotter.take

    def watched(*arguments):
        snapshot = take(*arguments)
        taken.append({one.paths[0][1] for one in snapshot.copies if one.paths[0][0] == "model" and one.data.size})
        return snapshot

    monkeypatch.setattr(Snapshotter, "take", watched)
    return taken


def tensor_files(name="a"):
    return sorted(Path("runs", name, "checkpoints/tensors").iterdir())


def file_of(tensor, name="a"):
    [path] = [path for path in tensor_files(name) if path.read_bytes() == tensor.detach().numpy().tobytes()]
    return path


def times_stored(tensor, name="a"):
    files = [path for path in Path("runs", name).rglob("*") if path.is_file()]
    return sum(path.read_bytes().count(tensor.detach().numpy().tobytes()) for path in files)


def damage(name="a"):
    return find_damage(RunFolder(Path("runs", name)))


def command(*words):
    with pytest.raises(SystemExit) as stop:
        main([str(word) for word in words])
    return stop.value.code


def test_a_frozen_tensor_is_written_once_for_all_attempts_and_copied_once_by_each(copies, plain):
    train(last=3, edit_at=EDITS)
    base = build()[0].weight
    written = file_of(base).stat().st_mtime_ns
    run = train(edit_at=EDITS)
    assert ["0.weight" in keys for keys in copies] == [True, False, False, False, True, False, False]
    assert (times_stored(base), file_of(base).stat().st_mtime_ns) == (1, written)
    assert_same_run(run, plain)
    assert checkpoint_digest(run.checkpoints[2].path) == checkpoint_digest(plain.checkpoints[2].path)
    assert not (plain.checkpoints[0].path.parent / "tensors").exists()


def test_the_copy_of_a_frozen_tensor_goes_with_its_write(monkeypatch):
    buffers = []
    take = Snapshotter.take

    def watched(*arguments):
        snapshot = take(*arguments)
        buffers.extend((weakref.ref(buffer), buffer.nbytes) for _, buffer in snapshot.buffers)
        return snapshot

    def look(run, step, model):
        run.wait()
        wait_until(lambda: sum(size for buffer, size in buffers if buffer() is not None) < 2 * LAYER_BYTES, timeout=10)

    monkeypatch.setattr(Snapshotter, "take", watched)
    train(last=1, during=look)


def test_what_changes_at_every_save_is_neither_hashed_in_the_stall_nor_given_files(monkeypatch):
    hashed = []
    digests = once.wide_digests
    monkeypatch.setattr(once, "wide_digests", lambda tensors: hashed.append(len(tensors)) or digests(tensors))
    model = build().requires_grad_()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)  # It bumps no version counter.
    state = {"model": model, "optimizer": optimizer}
    with milepost.start("a", state=state, save_every=1, store_once=True) as run:
        for _ in run.steps(4):
            model(torch.randn(2, WIDTH)).sum().backward()
            optimizer.step()
            run.save()
            run.wait()
            run.save()
    assert (hashed, len(tensor_files())) == ([0] * 9, 3)  # Those of step 0.


def swap_two(weight):
    weight.data[0, :2] = weight.data[0, :2].flip(0)


def shift_a_sum(weight):
    weight.data.view(torch.int32)[3, 5:7] += torch.tensor([1, -1], dtype=torch.int32)


SNEAKY_EDITS = [
    lambda weight: weight.data.mul_(2),
    lambda weight: weight.detach().numpy().__setitem__((77, 31), 0.0),
    lambda weight: ctypes.memset(weight.data_ptr() + weight.nbytes - 4, 1, 1),
    lambda weight: setattr(weight, "data", weight.data + 1),
    lambda weight: setattr(weight, "data", weight.data.T),
    lambda weight: weight.set_(torch.randn(WIDTH, WIDTH)),
    swap_two,
    shift_a_sum,
]


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_no_edit_of_a_tensor_whose_copy_is_skipped_goes_unseen(copies, monkeypatch, stored, as_on_a_gpu):
    if as_on_a_gpu:
        monkeypatch.setattr(once, "wide_digests", lambda tensors: device_digests(tensors) if tensors else [])
        monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda _: sys._getframe(1).f_globals is not vars(once)))
    model = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in SNEAKY_EDITS).requires_grad_(False)
    expected = {0: leaves(model.state_dict())}
    with milepost.start("a", state={"model": model}, save_every=1, store_once=True) as run:
        for step in run.steps(6):
            for layer, edit in zip(model, SNEAKY_EDITS, strict=True):
                if step == 2:
                    edit(layer.weight)
            if step == 3:
                model[0].weight.data.div_(2)  # And so back.
            expected[step] = leaves(model.state_dict())
    assert [len(copies[step]) for step in (1, 2, 6)] == [0, len(SNEAKY_EDITS), 0]
    for checkpoint in stored().checkpoints:
        assert leaves(milepost.load_checkpoint(checkpoint.path, "model")) == expected[checkpoint.step]
    assert times_stored(model[0].weight) == 1


def test_what_is_frozen_later_or_only_left_alone_is_stored_once_too(copies, stored):
    model = build()
    model[0].requires_grad_()  # No optimizer has it.
    expected = {}

    def thaw(run, step, model):
        model[1].requires_grad_(step in (2, 3))
        if step in (2, 3, 4):
            model[1].weight.data += 1
        expected[step] = leaves(copy.deepcopy(model.state_dict()))

    run = train(model=model, during=thaw)
    assert (times_stored(model[0].weight), times_stored(model[1].weight), copies[-1]) == (1, 1, {"2.weight"})
    assert {one.step: leaves(milepost.load_checkpoint(one.path, "model")) for one in run.checkpoints[1:]} == expected


def test_a_frozen_nan_spoils_every_checkpoint_and_not_only_the_first(stored):
    model = build()
    model[0].weight.data[5, 5] = torch.nan
    with milepost.start("a", state={"model": model}, save_every=1, store_once=True) as run:
        list(run.steps(2))
    assert [read_meta(one.path)["finite"] for one in stored().checkpoints] == [False] * 3


def test_pruning_frees_what_no_checkpoint_needs_also_once_the_option_is_off(plain):
    options = {"edit_at": EDITS, "keep_last": 1, "keep_first": False}
    train(last=1, **options)
    assert len(tensor_files()) == 2
    assert_same_run(train(store_once=False, **options), plain)
    assert tensor_files() == []


def test_a_checkpoint_that_is_being_loaded_keeps_its_tensors_and_one_that_is_pruned_first_is_no_damage():
    first, second, _ = (one.path for one in train(last=2, edit_at=[1], keep_first=False).checkpoints)
    with ExitStack() as closing:
        loading = StoredState(second, closing)
        unheld = open_until(closing, first)
        assert command("gc", "--keep-last", 1, "--apply") == 0
        assert second.exists() and loading.load()
        with pytest.raises(NotFoundError, match="removed while it was read"):
            list(map(unheld.read_array, range(len(unheld.arrays))))


def test_gc_frees_tensors_with_their_last_checkpoint_unless_that_is_read_or_unreadable(capsys):
    run = train(edit_at=[3])
    old = file_of(build()[1].weight)
    zeroth, first, second, *_ = (one.path for one in run.checkpoints)
    with holding(lambda: second):
        zeroth.unlink()
        assert command("gc", "--keep-last", 1, "--apply") == 0
    assert (second.exists(), damage()) == (True, [])
    second.unlink()

    intact = first.read_bytes()
    cut(first)
    assert (command("gc", "--apply"), old.exists()) == (0, True)  # It may yet be repaired.
    first.write_bytes(intact)
    first.rename(first.with_name("mine.h5"))
    assert (command("gc", "--apply"), old.exists()) == (0, True)
    first.with_name("mine.h5").unlink()
    capsys.readouterr()
    assert command("gc", "--json") == 0
    [row] = json.loads(capsys.readouterr().out)["files"]
    assert (row["file"], row["bytes"], old.exists()) == (old.name, LAYER_BYTES, True)
    assert (command("gc", "--apply"), old.exists(), damage()) == (0, False, [])


def test_a_reader_of_a_step_that_is_saved_again_sees_no_damage():
    model = build()
    with milepost.start("a", state={"model": model}, store_once=True) as run, ExitStack() as closing:
        run.save()
        run.wait()
        loading = StoredState(next(Path("runs/a/checkpoints").glob("*.h5")), closing)
        model[0].weight.neg_()
        run.save()
        run.wait()
        with pytest.raises(NotFoundError, match="saved again"):
            loading.load()


def test_no_tensor_goes_while_a_checkpoint_cannot_be_opened_or_is_arriving(monkeypatch):
    zeroth = train(last=1).checkpoints[0].path
    before = tensor_files()
    mine = zeroth.with_name("mine.h5")
    needed_by = sweeping.needed_by

    def failing(path):
        if path == mine:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return needed_by(path)

    def arriving(path):
        shutil.copy("away", mine)
        return needed_by(path)

    zeroth.rename("away")
    for ask in (arriving, failing):
        monkeypatch.setattr(sweeping, "needed_by", ask)
        RunFolder(Path("runs/a")).tensor_files.remove_unneeded()
        assert tensor_files() == before


def test_a_save_that_fills_the_disk_gives_back_the_room_of_its_tensors(monkeypatch):
    def full(*unused):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    train(last=1, store_once=False)
    monkeypatch.setattr(write_sharded, "write_checkpoint", full)
    with pytest.raises(OSError, match="No space"):
        train(last=2)
    assert tensor_files() == []


def test_forks_and_exports_outlive_the_run_and_a_lone_copy_says_what_to_do(plain):
    run = train(last=4, edit_at=EDITS)
    assert_same_run(train(edit_at=EDITS, rewind=2), plain)
    train("b", last=3, fork="a@3")
    assert command("export", "a@4", "x.h5") == 0
    os.symlink(run.checkpoints[4].path, "link.h5")
    assert leaves(milepost.load_checkpoint("link.h5")) == leaves(milepost.load_checkpoint("x.h5"))
    shutil.copy(run.checkpoints[4].path, "lone.h5")
    shutil.rmtree("runs/a")
    with pytest.raises(DamageError, match=r"lacks state\['model'\]\['0.weight'\].*milepost export"):
        milepost.load_checkpoint("lone.h5")
    assert_same_run(train("b", edit_at=EDITS, fork="a@3"), plain)
    assert_same_run(train("c", edit_at=EDITS, fork="x.h5"), plain)
    assert (times_stored(build()[0].weight, "b"), damage("b")) == (1, [])


@pytest.mark.parametrize("spoil", [flip, *(pytest.param(one, marks=pytest.mark.soak) for one in (cut, Path.unlink))])
def test_a_spoilt_file_is_named_and_comes_back_from_memory(spoil, plain):
    base = build()[0].weight
    train(last=2, edit_at=EDITS)
    path = file_of(base)
    spoil(path)
    assert [str(path) in message for message in damage()] == [True] * 3

    def spoil_again(run, step, model):
        if step == 5:
            run.wait()
            spoil(path)

    run = train(edit_at=EDITS, during=spoil_again)
    assert (run.attempts[-1].base.step, damage()) == (2, [])
    assert_same_run(run, plain)


def test_a_spoilt_file_that_the_resume_has_not_read_is_not_built_on():
    def there_and_back(run, step, model):
        if step in (1, 3):
            model[0].weight.neg_()

    train(last=2, during=there_and_back)
    flip(file_of(build()[0].weight))
    train(last=3, during=there_and_back)
    assert damage() == []


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(1, 40))])
def test_kills_between_writing_and_pruning_lose_no_tensor_and_leave_none_behind(launch, plain, seed):
    draw = random.Random(seed)
    options = {"edit_at": EDITS, "keep_last": 1, "keep_first": False}
    for _ in range(8 if seed else 3):
        process = launch(SCRIPT, json.dumps({**options, "die_at": draw.randint(1, 8)})).wait()
        assert process.code in (0, -signal.SIGKILL), process.output
        assert not Path("runs/a/run.json").exists() or damage() == []  # Before a resume can mend anything.
    assert_same_run(train(**options), plain)
    run = train(last=7, **options)
    state = leaves(milepost.load_checkpoint(run.checkpoints[-1].path, "model"))
    assert {path.read_bytes() for path in tensor_files()} == {state[f"/{n}.weight"][2] for n in (0, 1)}


def test_ranks_store_replicas_and_shards_once(launch_ranks):
    launch_ranks(2, "tests/support/ranked_frozen.py").expect()
    base = build()[1].weight
    assert [times_stored(whole, "ddp") for whole in (base, torch.arange(1e5))] == [1, 1]
    assert [times_stored(half, "fsdp") for half in base.chunk(2)] == [1, 1]
    assert [damage(name) for name in ("ddp", "fsdp", "ddp-6", "fsdp-6")] == [[]] * 4
    for name in ("ddp", "fsdp"):
        whole = milepost.load_checkpoint(milepost.open("runs")[name].checkpoints[-1].path)
        assert torch.equal(whole["model"]["1.weight"], base)
