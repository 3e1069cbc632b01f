"""Threads stand for ranks here, so that one can die at any chosen request to the store."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from milepost.core.errors import MilepostError
from milepost.core.ranks import meeting
from tests.support.processes import wait_until


class KilledError(Exception):
    pass


class Mortal:
    """A rank's connection, which answers so many requests."""

    def __init__(self, store, requests):
        self._store = store
        self._left = requests

    def __getattr__(self, name):
        self._left -= 1
        if self._left < 0:
            raise KilledError
        return getattr(self._store, name)


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(meeting, "MEETING_SECONDS", 30)
    return dist.HashStore()


@pytest.fixture
def arrive(store):
    """Starts a rank of three, and gives a future of its own address and of those that it has found."""

    def start(rank, connect=None):
        own = uuid.uuid4().hex.encode()

        def exchange(prefix):
            fresh = dist.PrefixStore(prefix, store)
            fresh.set(str(rank), own)
            return own, [fresh.get(str(other)) for other in range(3)]

        before = store.add("milepost/generation", 0)
        future = pool.submit(meeting.meet, store, rank, 3, connect or exchange)
        wait_until(lambda: store.add("milepost/generation", 0) > before)
        return future

    with ThreadPoolExecutor(4) as pool:
        yield start


def assert_met(futures):
    results = [future.result() for future in futures]
    assert [found for _, found in results] == [[own for own, _ in results]] * 3


@pytest.mark.parametrize("dead", [0, 1])
def test_ranks_take_nothing_from_earlier_meetings_however_far_those_got(store, arrive, dead):
    for requests in range(1, 7):
        waiting = arrive(1 - dead)
        with pytest.raises(KilledError):
            meeting._await_full_generation(Mortal(dist.PrefixStore("milepost", store), requests), dead, 3, 1e99)
        last = arrive(2)
        futures = {1 - dead: waiting, 2: last, dead: arrive(dead)}
        assert_met([futures[rank] for rank in range(3)])


def test_a_rank_that_was_left_waiting_gives_way_to_its_successor(arrive):
    orphan = arrive(1)
    successor = arrive(1)
    assert_met([arrive(0), successor, arrive(2)])
    with pytest.raises(MilepostError, match="another process has come as rank 1"):
        orphan.result()


def test_the_death_of_a_rank_that_was_connecting_ends_the_others_when_it_is_back(arrive):
    connecting = threading.Barrier(4)
    over = threading.Event()

    def stuck(prefix):
        connecting.wait()
        over.wait()

    earlier = [arrive(rank, stuck) for rank in range(3)]
    connecting.wait()
    back = arrive(1)
    for future in earlier:
        with pytest.raises(MilepostError, match="lost another rank"):
            future.result(timeout=20)
    over.set()
    assert_met([arrive(0), back, arrive(2)])


def test_a_rank_does_not_wait_for_ever_for_one_that_never_comes(arrive, monkeypatch):
    monkeypatch.setattr(meeting, "MEETING_SECONDS", 0)
    with pytest.raises(MilepostError, match="only 1 of 3 ranks"):
        arrive(0).result()
