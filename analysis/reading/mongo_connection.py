"""The connection that the runs read from one MongoDB database share."""

import weakref

from milepost.observers.outlets.mongo.address import Address
from milepost.observers.outlets.mongo.connection import connect


class MongoConnection:
    """Open until `close`, or until nothing holds it. A run may outlive the list that it came from, so each holds it."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.database = connect(address)
        self.close = weakref.finalize(self, self.database.client.close)
