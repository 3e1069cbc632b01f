"""`run.epochs` and `run.batches`, held to the plain loop that they replace."""

import contextlib
import itertools
import random
import signal

import numpy as np
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    WeightedRandomSampler,
    random_split,
)
from torchdata.stateful_dataloader import StatefulDataLoader

import milepost
from milepost.core.run.opening import recorded
from tests.support.compare import curves, leaves

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:Detected call of `lr_scheduler")

LENGTH = 14  # Four batches, of which the last is not full.


class Cut(Exception):
    pass


class Noisy(Dataset):
    def __init__(self):
        self.own = np.random.default_rng(1)
        self.read = []

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        self.read.append(index)
        return index / LENGTH + 0.1 * (torch.randn(3) + random.random() + np.random.rand() + self.own.random())


class Hardening(Noisy):
    def __init__(self):
        super().__init__()
        self.served = 0

    def __getitem__(self, index):
        self.served += 1
        return super().__getitem__(index) * self.served / 20


class Counting:
    """A sampler that counts its own epochs, and shuffles one list again and again."""

    def __init__(self):
        self.epoch = 0
        self.order = list(range(LENGTH))

    def __iter__(self):
        self.epoch += 1
        random.Random(self.epoch).shuffle(self.order)
        return iter(self.order)


def buffered(items):
    """It draws from the generator that dropout uses, between two steps."""
    held = []
    for item in items:
        held.append(item)
        if len(held) == 6:
            yield held.pop(torch.randint(6, ()))
    yield from held


class Buffering:
    def __iter__(self):
        return buffered(range(LENGTH))


class Stream(IterableDataset):
    def __init__(self):
        self.data = Noisy()

    def __iter__(self):
        return buffered(self.data[index] for index in range(LENGTH))


class Seekable(IterableDataset):
    def __init__(self):
        self.data = Noisy()
        self.position = 0

    def __iter__(self):
        while self.position < LENGTH:
            self.position += 1
            yield self.data[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, saved):
        self.position = saved["position"]


class Remembering(Seekable):
    """As Hugging Face's: its state tells of its last pass, and one that is loaded holds for every pass after that."""

    def __init__(self):
        super().__init__()
        self._starting_state_dict = None

    def __iter__(self):
        first = (self._starting_state_dict or {"position": 0})["position"]
        for self.position in range(first + 1, LENGTH + 1):
            yield self.data[self.position - 1]

    def load_state_dict(self, saved):
        self._starting_state_dict = saved


@pytest.fixture(autouse=True)
def forget_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(autouse=True, scope="module")
def read_the_code_once():
    """These tests open hundreds of runs of the same code, and reading it is a good part of each launch."""
    with pytest.MonkeyPatch.context() as patch:
        code = recorded.gather_code()
        patch.setattr(recorded, "gather_code", lambda stored: code)
        yield


def own(seed=3):
    return torch.Generator().manual_seed(seed)


def accelerated(loader, **options):
    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options)).prepare(loader)


WITHOUT_WORKERS = {
    "shuffled": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "own generator": lambda: DataLoader(Noisy(), 4, shuffle=True, generator=own()),
    "weighted": lambda: DataLoader(Noisy(), 4, sampler=WeightedRandomSampler(range(1, 15), LENGTH)),
    "distributed": lambda: DataLoader(Noisy(), 2, sampler=DistributedSampler(range(LENGTH), 2, 1)),
    "counting sampler": lambda: DataLoader(Noisy(), 4, sampler=Counting()),
    "counting data set": lambda: DataLoader(Hardening(), 4),
    "lazy sampler": lambda: DataLoader(Noisy(), 4, sampler=Buffering()),
    "unbatched": lambda: DataLoader(Noisy(), None, sampler=[3, 1, 4, 2]),
    "torchdata": lambda: StatefulDataLoader(Noisy(), 4, shuffle=True),
    "accelerate": lambda: accelerated(DataLoader(Noisy(), 4, shuffle=True)),
    "accelerate's torchdata": lambda: accelerated(DataLoader(Noisy(), 4, shuffle=True), use_stateful_dataloader=True),
    "stream": lambda: DataLoader(Stream(), 4),
    "accelerate's stream": lambda: accelerated(DataLoader(Stream(), 4)),
    "stream with state": lambda: DataLoader(Seekable(), 4),
    "torchdata's stream": lambda: StatefulDataLoader(Seekable(), 4),
    "stream that remembers": lambda: DataLoader(Remembering(), 4),
    "list": lambda: list(torch.randn(4, 2, 3)),
}
WITH_WORKERS = {
    "workers": lambda: DataLoader(Noisy(), 4, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(Noisy(), 4, sampler=Buffering(), num_workers=1, persistent_workers=True),
    "accelerate's workers": lambda: accelerated(DataLoader(Noisy(), 4, shuffle=True, num_workers=1)),
    "stream's workers": lambda: DataLoader(Stream(), 4, num_workers=1, persistent_workers=True),
}


class PlainRun:
    """The loop as it was before Milepost."""

    epochs = range
    step = 0

    def batches(self, loader):
        for self.batch, batch in enumerate(loader):
            self.step += 1
            yield batch

    def log(self, values):
        pass


class Script:
    def __init__(self, make_loader=WITHOUT_WORKERS["shuffled"]):
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        self.loader = make_loader()
        self.model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        self.sums = milepost.Values(loss=0.0)
        self.state = {name: vars(self)[name] for name in ("model", "optimizer", "scheduler", "sums")}
        self.cut_at = None

    def reach(self, place):
        if place == self.cut_at:
            raise Cut

    def step(self, run, x):
        loss = (self.model(x) - 1).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.sums.loss += loss.item()
        run.log({"loss": loss, "lr": self.optimizer.param_groups[0]["lr"]})
        self.reach(run.step)

    def after_epoch(self, run, epoch):
        self.scheduler.step()
        self.model.eval()
        run.log({"sum": self.sums.loss + torch.rand(()), "lr": self.optimizer.param_groups[0]["lr"]})
        self.reach(f"after {epoch}")

    def before_epoch(self, run, epoch):
        self.model.train()
        self.sums.loss = 0.0
        run.log({"epoch": epoch})
        if isinstance(getattr(self.loader, "sampler", None), DistributedSampler):
            self.loader.sampler.set_epoch(epoch)


def usual(script, run, epochs=3):
    for epoch in run.epochs(epochs):
        script.before_epoch(run, epoch)
        for x in run.batches(script.loader):
            run.log({"index": run.batch})
            script.step(run, x)
        script.after_epoch(run, epoch)


def launch(name, shape, make_loader=WITHOUT_WORKERS["shuffled"], cut_at=None, **options):
    script = Script(make_loader)
    script.cut_at = cut_at
    with contextlib.suppress(Cut), milepost.start(name, state=script.state, **{"save_every": 1, **options}) as run:
        shape(script, run)
    return script


def assert_resumes(shape, make_loader=WITHOUT_WORKERS["shuffled"], cuts=(), **options):
    """Returns the unbroken script. It has no periodic saves, so a save that changed the training would show too."""
    whole = launch("whole", shape, make_loader, save_every=None)
    for place in cuts:
        launch("cut", shape, make_loader, place, **options)
    resumed = launch("cut", shape, make_loader, **options)
    runs = milepost.open("runs")
    assert len(runs["cut"].attempts) == len(cuts) + 1
    assert curves(runs["cut"]) == curves(runs["whole"])
    assert leaves(resumed.model.state_dict()) == leaves(whole.model.state_dict())
    assert [one.inexact for one in runs["cut"].attempts if one.inexact] == []
    return whole


CUTS = (1, 3, "after 0", 5, 8, "after 1", 11, "after 2")


VARIANTS = ("shuffled", "weighted", "unbatched", "torchdata", "accelerate's stream", "torchdata's stream", "list")


@pytest.mark.parametrize(
    "make_loader",
    [
        pytest.param(one, id=name, marks=[pytest.mark.soak] * (name in VARIANTS))
        for name, one in WITHOUT_WORKERS.items()
    ],
)
def test_a_loader_gives_the_bits_of_the_plain_loop_however_it_is_cut(make_loader):
    whole = assert_resumes(usual, make_loader, CUTS)
    plain = Script(make_loader)
    usual(plain, PlainRun())
    assert leaves(whole.model.state_dict()) == leaves(plain.model.state_dict())


@pytest.mark.parametrize("make_loader", WITH_WORKERS.values(), ids=WITH_WORKERS)
def test_workers_resume_with_their_augmentations(make_loader):
    assert_resumes(usual, make_loader, (3, 7))


@pytest.mark.parametrize("kind", ["shuffled", "torchdata", "accelerate", "stream with state", "torchdata's stream"])
def test_consumed_samples_are_not_loaded_again(kind):
    launch("a", usual, WITHOUT_WORKERS[kind], cut_at=11)
    data = launch("a", usual, WITHOUT_WORKERS[kind]).loader.dataset
    assert len(getattr(data, "data", data).read) == LENGTH - 8


def test_a_stream_is_fast_forwarded_under_a_bar(capsys):
    for cut_at in (4, None):
        launch("a", usual, WITHOUT_WORKERS["stream"], cut_at)
    assert "3/3" in capsys.readouterr().err


def test_a_stream_that_has_become_shorter_is_refused():
    launch("a", usual, lambda: torch.randn(9, 2, 3), cut_at=7)
    with pytest.raises(milepost.MilepostError, match="ends after 4 batches, and the checkpoint had read 6"):
        launch("a", usual, lambda: torch.randn(4, 2, 3))


def test_a_workers_set_up_finds_the_scripts_data_set():
    def mark(worker):
        torch.utils.data.get_worker_info().dataset.append(7)

    with milepost.start("a") as run:
        loader = DataLoader([5], None, sampler=[0, 1], num_workers=1, worker_init_fn=mark)
        assert list(run.batches(loader)) == [5, 7]


def splits(**options):
    """One for validation, and one like it that only some epochs use."""
    halves = random_split(torch.randn(12, 3), [6, 6])
    return [DataLoader(half, 4, shuffle=True, **options) for half in halves]


PERSISTENT = {"num_workers": 1, "persistent_workers": True}
VALIDATION = {
    "persistent": lambda script: splits(**PERSISTENT),
    "with the training loader's generator": lambda script: splits(generator=script.loader.generator, **PERSISTENT),
    "accelerate's torchdata": lambda script: [accelerated(one, use_stateful_dataloader=True) for one in splits()],
}


@pytest.mark.parametrize("make_loaders", VALIDATION.values(), ids=VALIDATION)
def test_a_validation_loader_has_its_first_pass_only_once(make_loaders):
    def validating(script, run):
        validation, test = make_loaders(script)
        for epoch in run.epochs(3):
            for x in run.batches(script.loader):
                script.step(run, x)
                if run.batch == 1:
                    run.log({"first": next(iter(validation)).sum()})
            if epoch == 1:
                run.log({"test": torch.cat(list(test))[0, 0]})

    whole = assert_resumes(validating, WITHOUT_WORKERS["own generator"], (4, 7, 11))
    plain = Script(WITHOUT_WORKERS["own generator"])
    validating(plain, PlainRun())
    assert leaves(whole.model.state_dict()) == leaves(plain.model.state_dict())


def test_validation_within_steps_has_its_first_pass_only_once():
    def validating(script, run):
        validation, _ = splits(**PERSISTENT)
        for step in run.steps(9):
            script.step(run, torch.randn(2, 3))
            if step % 3 == 0:
                run.log({"first": torch.cat(list(validation))[0, 0]})

    assert_resumes(validating, cuts=(2, 5))


def breaking(script, run):
    for epoch in run.epochs(9):
        script.before_epoch(run, epoch)
        for x in run.batches(script.loader):
            script.step(run, x)
            if run.batch == 2:
                break
        script.after_epoch(run, epoch)
        if epoch == 2:
            break
    script.reach("end")


def breaking_in_a_variable(script, run):
    for epoch in run.epochs(3):
        numbered = zip(run.batches(script.loader), itertools.count())
        for x, _ in numbered:
            script.step(run, x)
            if run.batch == 2:
                break
        script.after_epoch(run, epoch)


def in_stages(script, run):
    usual(script, run, 1)
    script.scheduler.step()
    for _ in run.steps(6):
        script.step(run, torch.randn(2, 3))
    script.scheduler.step()
    usual(script, run, 2)


def two_loaders(script, run):
    second = DataLoader(Noisy(), 8, shuffle=True, generator=own(4))
    for epoch in run.epochs(3):
        for loader in (script.loader, second):
            for x in run.batches(loader):
                script.step(run, x)
            script.scheduler.step()
        script.after_epoch(run, epoch)


def a_loader_for_each_epoch(script, run):
    for epoch in run.epochs(3):
        for x in run.batches(DataLoader(Noisy(), 4, shuffle=True, generator=own(epoch))):
            script.step(run, x)
        script.after_epoch(run, epoch)


def one_endless_iterator(script, run):
    batches = (x for _ in itertools.count() for x in DataLoader(Stream(), 4))
    for epoch in run.epochs(3):
        for x in run.batches(batches):
            script.step(run, x)
            if run.batch == 2:
                break
        script.after_epoch(run, epoch)


def plain_epochs(script, run):
    for epoch in range(3):
        script.before_epoch(run, epoch)
        for x in run.batches(script.loader):
            script.step(run, x)
        script.after_epoch(run, epoch)


def steps_in_epochs(script, run):
    for epoch in run.epochs(3):
        for _ in run.steps(4 * epoch + 4):
            script.step(run, torch.randn(2, 3))
        script.after_epoch(run, epoch)


def loops_over_steps(script, run, saves=lambda epoch: False):
    nn.init.ones_(script.model[0].bias)  # As if pretrained weights were loaded.
    for epoch in range(3):
        script.before_epoch(run, epoch)
        for _ in run.steps(4 * epoch + 4):
            script.step(run, torch.randn(2, 3))
        script.after_epoch(run, f"{epoch}, unsaved")
        if saves(epoch):
            run.save()
        script.reach(f"after {epoch}")


def saving_between_loops(script, run):
    loops_over_steps(script, run, lambda epoch: True)


def saving_a_new_best(script, run):
    def is_new_best(epoch):
        best = getattr(script.sums, "best", -1)
        script.sums.best = max(best, min(epoch, 1))
        return script.sums.best > best

    loops_over_steps(script, run, is_new_best)


def saving_between_epochs(script, run):
    for epoch in run.epochs(3):
        for x in run.batches(script.loader):
            script.step(run, x)
        run.save()
        script.after_epoch(run, epoch)


def waiting_between_epochs(script, run):
    for epoch in run.epochs(3):
        for x in run.batches(script.loader):
            script.step(run, x)
        script.scheduler.step()
        run.save()
        run.wait()
        assert milepost.open("runs")[run.name].checkpoints[-1].step == run.step
        script.after_epoch(run, epoch)


def shuffling_by_hand(script, run):
    data = torch.randn(LENGTH, 3)
    for epoch in run.epochs(9):
        if run.step >= 10:
            break
        for rows in run.batches(torch.randperm(LENGTH).split(4)):
            script.step(run, data[rows])
        script.after_epoch(run, epoch)


def using_the_last_batch(script, run):
    for epoch in run.epochs(3):
        rows = torch.randn(4, 2, 3)
        for x in run.batches(iter(rows) if epoch % 2 else rows):  # Without a length, and with.
            script.step(run, x)
        run.log({"last": x.sum()})
        script.after_epoch(run, epoch)


SHAPES = [
    (breaking, (2, "after 0", 4, 6, "after 2", "end")),
    (breaking_in_a_variable, (2, "after 0", 4, 7)),
    (in_stages, (3, 5, 6, 7, 9, "after 1")),
    (two_loaders, (5, 6, 7, 9, 12, 14)),
    (a_loader_for_each_epoch, CUTS),
    (one_endless_iterator, (2, 4, 6, 8)),
    (plain_epochs, CUTS),
    (steps_in_epochs, CUTS),
    (loops_over_steps, CUTS),
    (saving_between_loops, CUTS[:-1]),
    (saving_a_new_best, (1, 3, 5, 8, 9, 11)),
    (saving_between_epochs, CUTS),
    (waiting_between_epochs, CUTS),
    (shuffling_by_hand, CUTS),
    (using_the_last_batch, CUTS),
]


@pytest.mark.parametrize(("shape", "cuts"), SHAPES, ids=[shape.__name__ for shape, _ in SHAPES])
@pytest.mark.parametrize("save_every", [1, pytest.param(3, marks=pytest.mark.soak)])
def test_code_around_the_steps_takes_effect_once(shape, cuts, save_every):
    assert_resumes(shape, WITHOUT_WORKERS["own generator"], cuts, save_every=save_every)


def test_a_resume_from_a_save_that_does_not_come_again_is_not_exact(stored):
    for cut_at in ("after 0", None):
        launch("a", saving_a_new_best, cut_at=cut_at)
    assert "has not been reached again" in stored().attempts[-1].inexact[0]


def test_undone_set_up_is_told_once_and_only_what_changed(capsys):
    for cut_at in (7, None):
        launch("a", usual, cut_at=cut_at)
    said = [line for line in capsys.readouterr().err.splitlines() if "ran again" in line]
    assert said == ["milepost: code that ran again has changed state['sums']; the checkpoint's values are back"]


def test_a_finished_run_is_left_alone_and_more_epochs_extend_it(stored):
    make_loader = WITHOUT_WORKERS["counting sampler"]
    for epochs in (2, 2, 3):
        extended = launch("a", lambda script, run: usual(script, run, epochs), make_loader)  # noqa: B023
    whole = launch("whole", usual, make_loader)
    assert len(stored().attempts) == 2
    assert curves(stored()) == curves(stored("whole"))
    assert leaves(extended.model.state_dict()) == leaves(whole.model.state_dict())


def test_epochs_that_break_has_ended_stay_so_until_their_number_changes(stored):
    def stopping(epochs):
        def shape(script, run):
            for _ in run.epochs(epochs):
                for x in run.batches(script.loader):
                    script.step(run, x)
                break

        launch("a", shape)
        return stored().step

    assert [stopping(epochs) for epochs in (5, 5, 6)] == [4, 4, 8]


@pytest.mark.parametrize("make_loader", [WITHOUT_WORKERS["shuffled"], WITHOUT_WORKERS["stream"]])
@pytest.mark.parametrize(("step", "sums"), [(3, []), (4, [4])])
def test_a_stop_at_an_epochs_end_runs_its_code_once(stored, saved, make_loader, step, sums):
    def signalled(script, run):
        script.reach = lambda place: seen.append(place) or (place == step and signal.raise_signal(signal.SIGTERM))
        usual(script, run)

    seen = []
    with pytest.raises(SystemExit):
        launch("a", signalled, make_loader, save_every=None)
    assert (saved(), seen[-1], seen.count("after 0")) == ([0, step], step + 1, len(sums))
    launch("a", usual, make_loader)
    launch("whole", usual, make_loader)
    assert (curves(stored()), stored().attempts[-1].verdict) == (curves(stored("whole")), "verified")


def test_a_script_that_never_gets_back_to_its_epoch_is_not_exact(stored):
    launch("a", usual, cut_at=7)
    launch("a", lambda script, run: usual(script, run, 1))
    assert "without getting back" in stored().attempts[-1].inexact[0]


def test_a_fork_keeps_the_settings_of_its_own_loader():
    for name, size, fork in (("a", 2, None), ("b", 4, "a@1"), ("c", 3, "b@2")):
        with milepost.start(name, save_every=1, fork=fork) as run:
            sizes = {len(batch) for _ in run.epochs(2) for batch in run.batches(DataLoader(range(12), size))}
        assert sizes == {size}


def test_a_signal_between_epochs_saves_after_their_code(stored, saved):
    def signalled(script, run):
        after_epoch = script.after_epoch
        script.after_epoch = lambda *given: (signal.raise_signal(signal.SIGTERM), after_epoch(*given))
        usual(script, run)

    with pytest.raises(SystemExit):
        launch("a", signalled, save_every=None)
    assert (saved(), stored().curve("sum").steps.tolist(), stored().step) == ([0, 4], [4], 4)
    launch("a", usual, save_every=None)
    launch("whole", usual)
    assert (curves(stored()), stored().attempts[-1].verdict) == (curves(stored("whole")), "verified")


def test_an_error_between_epochs_that_the_script_catches_saves_nothing(stored, saved):
    def catching(script, run):
        with contextlib.suppress(Cut):
            usual(script, run)

    launch("a", catching, cut_at="after 1", save_every=3)
    assert (stored().status, saved()) == ("INTERRUPTED", [0, 3, 6])


def test_a_fork_takes_the_new_seed_of_its_loader_from_the_next_epoch(stored):
    def orders(name, seed, **options):
        loader = DataLoader(range(8), 2, shuffle=True, generator=own(seed))
        with milepost.start(name, save_every=2, **options) as run:
            for _ in run.epochs(2):
                for batch in run.batches(loader):
                    run.log({"first": batch[0]})
        return stored(name).curve("first").values.tolist()

    parent = orders("a", 0)
    assert orders("same", 0, fork="a@2") == parent
    other = orders("other", 1, fork="a@2")
    assert other[:4] == parent[:4] and other[4:] != parent[4:]


def test_loops_have_their_lengths_and_refuse_what_is_none():
    with milepost.start("a") as run:
        assert (len(run.epochs(range(1, 4))), len(run.batches([1, 2]))) == (3, 2)
        with pytest.raises(milepost.UsageError, match="a number of epochs or a range, not -1"):
            run.epochs(-1)
        with pytest.raises(milepost.UsageError, match="iterable, not a int"):
            run.batches(3)


@pytest.mark.parametrize("is_random", [True, False])
def test_a_resume_is_not_exact_if_persistent_workers_of_validation_draw(stored, is_random):
    for length in (1, 2):
        validation = DataLoader(Noisy() if is_random else range(4), 4, **PERSISTENT)
        with milepost.start("a", state={"model": torch.nn.Linear(1, 1)}) as run:
            for _ in run.steps(length):
                list(validation)
    assert ["in persistent workers" in reason for reason in stored().attempts[-1].inexact] == [True] * is_random
