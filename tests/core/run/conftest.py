"""A loop of one's own, in this process or another, and the unbroken run to compare it with."""

import json

import pytest

import milepost
from tests.support import own_loop


@pytest.fixture(autouse=True)
def _work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    return own_loop.train(root=tmp_path_factory.mktemp("unbroken"), save_every=None)


@pytest.fixture
def loop(launch):
    return lambda env=None, **options: launch(own_loop.SCRIPT, json.dumps(options), env=env)


@pytest.fixture
def stored(tmp_path):
    return lambda name="a": milepost.open(tmp_path / "runs")[name]


@pytest.fixture
def saved(stored):
    return lambda name="a": [checkpoint.step for checkpoint in stored(name).checkpoints]
