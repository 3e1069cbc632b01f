import os
import random
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import ChainDataset, TensorDataset

from milepost.core.checkpoint.generators import generator_state
from milepost.core.data.digits import Digits
from milepost.core.errors import StateError, UsageError
from milepost.core.rng import derive_seed, seed_all
from milepost.core.run.batches.batches import Batches
from milepost.core.run.batches.tape import Tape
from tests.support.compare import leaves


class Augmented:
    def __init__(self, fingerprint="a"):
        self.fingerprint, self.read, self.broken = fingerprint, [], False

    def __len__(self):
        return 10

    def __getitem__(self, index):
        if self.broken:
            raise OSError("unreadable sample")
        self.read.append(index)
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(()).item()], dtype=torch.float64)


def take(batches, count):
    return torch.cat([next(batches) for _ in range(count)])


@pytest.mark.parametrize("batch_size", [1, 4, 30])
def test_the_stream_is_one_permutation_after_another(batch_size):
    expected = np.concatenate([np.random.RandomState(derive_seed(5, epoch)).permutation(10) for epoch in range(6)])
    batches = Batches(range(10), batch_size, seed=5)
    assert take(batches, 60 // batch_size).tolist() == expected.tolist()
    assert batches.position == 60


def test_samples_are_fetched_and_collated_as_in_a_dataloader():
    class Bulk(list):
        def __getitems__(self, indices):
            return [{"x": -index, "name": str(index)} for index in indices]

    batch = next(Batches(Bulk(range(3)), 4, shuffle=False))
    assert (batch["x"].tolist(), batch["name"]) == ([0, -1, -2, 0], ["0", "1", "2", "0"])
    assert next(Batches("abc", 4, shuffle=False, collate_fn="".join)) == "abca"


@pytest.mark.parametrize("workers", [0, 2])
def test_augmentations_resume_exactly_and_leave_the_global_generators_alone(workers):
    expected = take(Batches(Augmented(), 4), 8)
    assert expected[:, 1:].unique().numel() == 32 * 3
    seed_all(1)
    draws = Augmented()[0]
    seed_all(1)
    with closing(Batches(Augmented(), 4, num_workers=workers)) as batches:
        head, state = take(batches, 3), batches.state_dict()
        take(batches, 2)
        batches.load_state_dict(state)
        assert torch.equal(torch.cat([head, take(batches, 5)]), expected)
    assert torch.equal(Augmented()[0], draws)


def test_a_far_position_is_reached_without_reading_and_with_another_batch_size():
    batches = Batches(Augmented(), 3)
    batches.load_state_dict(Batches(Augmented(), 4).state_dict() | {"position": 10**15 + 2})
    next(batches)
    assert batches.dataset.read == np.random.RandomState(derive_seed(0, 10**14)).permutation(10)[2:5].tolist()


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (Batches(Augmented(), 2, seed=1), "seed was 0 and is now 1"),
        (Batches(Augmented(), 2, shuffle=False), "shuffle"),
        (Batches(range(9), 2), "length was 10 and is now 9"),
        (Batches(Augmented("b"), 2), "fingerprint"),
    ],
)
def test_the_state_of_another_stream_is_refused(other, cause):
    with pytest.raises(StateError, match=cause):
        other.load_state_dict(Batches(Augmented(), 2).state_dict())


@pytest.mark.parametrize(
    ("dataset", "batch_size", "cause"),
    [([], 1, "empty"), (iter([1]), 1, "map-style"), (ChainDataset([]), 1, "map-style"), ([1], 0, "batch_size")],
)
def test_bad_arguments_are_refused(dataset, batch_size, cause):
    with pytest.raises(UsageError, match=cause):
        Batches(dataset, batch_size)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_that_failed_is_not_lost(workers):
    with closing(Batches(Augmented(), 4, num_workers=workers)) as batches:
        batches.dataset.broken = True
        with pytest.raises(OSError, match="unreadable sample"):
            next(batches)
        batches.dataset.broken = False
        assert torch.equal(next(batches), next(Batches(Augmented(), 4)))


def test_workers_start_late_and_end_when_closed_or_dropped():
    batches = Batches(range(4), 1, num_workers=1, collate_fn=lambda samples: os.getpid())
    before = {child.pid for child in psutil.Process().children()}
    worker = next(batches)
    assert worker not in before | {os.getpid()}
    batches.close()
    assert not psutil.pid_exists(worker)
    worker = next(batches)
    del batches
    assert not psutil.pid_exists(worker)


LOOP = """
import os, signal, sys
from milepost.core.run.batches.batches import Batches

for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda *_: os.write(1, b"signal\\n"))
batches = Batches(range(8), 1, num_workers=2, collate_fn=lambda samples: os.getpid())
while True:
    print(*sorted({next(batches) for _ in range(20)}), flush=True)
    if not sys.stdin.readline():
        break
"""


@pytest.fixture
def loop():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", LOOP], text=True, start_new_session=True, **pipes) as process:
        yield process
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def test_workers_outlast_stop_signals_and_let_the_process_exit(loop):
    workers = loop.stdout.readline()
    assert len(workers.split()) == 2
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        os.killpg(loop.pid, number)
        assert loop.stdout.readline() == "signal\n"
    assert loop.communicate("\n", timeout=60) == (workers, "")
    assert loop.returncode == 0


def test_workers_die_with_a_killed_parent(loop):
    def alive(worker):
        with suppress(psutil.NoSuchProcess):
            return worker.status() != psutil.STATUS_ZOMBIE

    workers = [psutil.Process(int(pid)) for pid in loop.stdout.readline().split()]
    assert len(workers) == 2
    loop.kill()
    deadline = time.monotonic() + 30
    while any(map(alive, workers)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not any(map(alive, workers))


@pytest.mark.parametrize(
    "build",
    [
        Digits,
        lambda: Digits((3, 4, 4)),
        lambda: TensorDataset(torch.randn(9, 2, 3), torch.arange(9)),
        lambda: TensorDataset(torch.randn(2, 9).T),
        lambda: TensorDataset(torch.arange(9).to(torch.uint16)),
    ],
)
def test_data_held_in_tensors_gives_the_batches_that_its_items_give(build):
    data = build()
    whole, one_by_one = Batches(data, 7), Batches([data[index] for index in range(len(data))], 7)
    for _ in range(3):
        batch, expected = next(whole), next(one_by_one)
        assert type(batch) is type(expected)
        torch.testing.assert_close(batch, expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize(("base", "arguments"), [(Digits, ()), (TensorDataset, (torch.zeros(9),))])
def test_a_subclass_of_data_held_in_tensors_may_augment(base, arguments):
    class Noisy(base):
        def __getitem__(self, index):
            return torch.rand(())

    assert torch.equal(next(Batches(Noisy(*arguments), 4)), next(Batches(Noisy(*arguments), 4)))


def test_a_normal_number_that_numpy_holds_back_outlasts_a_batch():
    np.random.seed(0)
    expected = np.random.randn(4)
    np.random.seed(0)
    first = np.random.randn()  # They are made in pairs.
    next(Batches(Augmented(), 4))
    assert [first, *np.random.randn(3)] == expected.tolist()


def test_the_tape_sees_every_draw_also_of_a_gaussian_that_was_held_back():
    numpy, python = np.random.RandomState(0), random.Random(0)
    tape = Tape({"numpy": numpy, "python": python})
    draws = [numpy.normal, numpy.normal, numpy.rand, lambda: None, python.gauss, python.gauss, numpy.normal] * 3
    for draw in [*draws, lambda: numpy.rand(312), lambda: numpy.seed(1)]:
        draw()
        assert leaves(tape.states()) == leaves({"numpy": generator_state(numpy), "python": generator_state(python)})
