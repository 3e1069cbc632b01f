import os
import uuid
from functools import cache
from pathlib import Path

import certifi
import pytest
from botocore.loaders import JSONFileLoader
from pymongo import MongoClient

from tests.support.seaweed import Seaweed, find_weed


@pytest.fixture
def db(mongo_url):
    with MongoClient(mongo_url) as client:
        yield client.get_default_database()


@pytest.fixture(scope="session")
def quick_s3_clients(tmp_path_factory):
    """The tests make hundreds of clients. Each would parse megabytes of botocore's JSON, and every root certificate."""
    end = "-----END CERTIFICATE-----\n"
    certificates = tmp_path_factory.mktemp("certificates") / "one.pem"  # The server speaks plain HTTP.
    certificates.write_text(Path(certifi.where()).read_text().partition(end)[0] + end)
    load_once = cache(JSONFileLoader().load_file)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JSONFileLoader, "load_file", staticmethod(load_once))
        yield certificates


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory, quick_s3_clients):
    if find_weed() is None:
        reason = "there is no weed on PATH or in .tools/seaweedfs/bin (conda-forge has it as `seaweedfs`)"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    server = Seaweed(tmp_path_factory.mktemp("seaweed"))
    with pytest.MonkeyPatch.context() as patch:
        _point_at(server, patch)
        server.__enter__()
    yield server
    server.__exit__()


def _point_at(server, patch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        patch.delenv(name)
    for name, value in server.environment().items():
        patch.setenv(name, value)


@pytest.fixture
def url(seaweed, quick_s3_clients, monkeypatch, tmp_path):
    """An empty prefix of this test's own. The environment leads to the test's server, and nowhere else."""
    _point_at(seaweed, monkeypatch)
    monkeypatch.setenv("AWS_CA_BUNDLE", str(quick_s3_clients))
    monkeypatch.setattr("fsspec.config.conf", {})
    monkeypatch.setenv("FSSPEC_CONFIG_DIR", str(tmp_path / "none"))
    monkeypatch.chdir(tmp_path)
    return f"s3://runs/{uuid.uuid4().hex[:12]}"
