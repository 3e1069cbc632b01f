"""A client for looking at what the mirror wrote."""

import pytest
from pymongo import MongoClient

from milepost.observers.mongo.address import parse_address


@pytest.fixture
def address(mongo_url):
    return parse_address(mongo_url)


@pytest.fixture
def db(mongo_url):
    with MongoClient(mongo_url) as client:
        yield client.get_default_database()
