"""Connecting to MongoDB, and saying in a line why that failed."""

import importlib
import random
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pymongo import MongoClient, ReadPreference, WriteConcern
from pymongo.database import Database
from pymongo.errors import OperationFailure, PyMongoError, ServerSelectionTimeoutError

from milepost.core.errors import UnreachableError, UsageError
from milepost.observers.outlets.mongo.address import Address

Document = dict[str, Any]
Store = Database[Document]

_DEFAULTS = {"serverSelectionTimeoutMS": 2000, "connectTimeoutMS": 5000, "socketTimeoutMS": 20_000}
_UNAUTHORIZED = 13
_AUTHENTICATION_FAILED = 18


class DatabaseError(UnreachableError):
    """The database cannot be reached, or fails."""


class RefusedError(DatabaseError):
    """The database does not accept the credentials, which no amount of waiting will mend."""


def connect(address: Address) -> Store:
    """The database, which is contacted on first use. Close it with `.client.close()`."""
    if address.server.startswith("mongodb+srv"):
        importlib.import_module("dns.resolver")  # The driver would import it too late for the next line.
    _give_driver_its_own_generator()
    options: dict[str, Any] = {
        key: value for key, value in _DEFAULTS.items() if f"{key.lower()}=" not in address.url.lower()
    }
    try:
        with explained(address):
            client: MongoClient[Document] = MongoClient(address.url, **options)
    except (ValueError, OSError) as error:
        raise UsageError(f"the options of {address} cannot be used: {address.scrub(str(error))}") from None
    # Syncing decides what to write from what it wrote, so it needs answers, and from the primary.
    concern = None
    if not client.write_concern.acknowledged:
        concern = WriteConcern(w=1)
    return client.get_database(address.database, read_preference=ReadPreference.PRIMARY, write_concern=concern)


@contextmanager
def explained(address: Address) -> Iterator[None]:
    """Turn the driver's errors into a `DatabaseError` without credentials."""
    try:
        yield
    except PyMongoError as error:
        cause = re.split(r" \(configured timeouts|, Timeout: |, full error", str(error))[0]
        cause = address.scrub(cause)[:300]
        refused = isinstance(error, OperationFailure) and error.code in (_UNAUTHORIZED, _AUTHENTICATION_FAILED)
        # After a refusal the driver may give up on the server, and repeat the reason in a timeout.
        if refused or "Authentication failed" in cause:
            raise RefusedError(f"MongoDB at {address} refused the user name and password ({cause})") from None
        problem = "cannot be reached" if isinstance(error, ServerSelectionTimeoutError) else "failed"
        raise DatabaseError(f"MongoDB at {address} {problem} ({cause})") from None


def _give_driver_its_own_generator() -> None:
    # pymongo draws each request's id from Python's global generator, at moments that depend on the clock.
    # Training code that uses `random` would get other numbers with the mirror on, and others again on resume.
    private = random.Random()
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] in ("pymongo", "bson", "dns"):
            for key, replacement, shared in (("random", private, random), ("sample", private.sample, random.sample)):
                if vars(module).get(key) is shared:
                    vars(module)[key] = replacement
