"""A client for looking at what the mirror wrote."""

import pytest

from milepost.observers.outlets.mongo.address import parse_address
from milepost.observers.outlets.mongo.schema import create_indexes


@pytest.fixture
def address(mongo_url):
    return parse_address(mongo_url)


@pytest.fixture
def used_url(mongo_url, db):
    """A database that has its collections, for a run so short that its whole sync falls into the wait at exit.

    mongod yields the processor hundreds of times as it creates them, which takes seconds beside busy tests.
    """
    create_indexes(db)
    for name in ("fs.files", "omniboard.custom.columns", "milepost.columns"):
        db.create_collection(name)
    return mongo_url
