"""A client opens direct streams in the background, and uses the channel until it has them."""

from embank.rpc.call import CHANGE, LOOKUP
from tests.harness.counter import IDS


def go_direct(client, table):
    """Make calls until each shard has direct streams for the next ones."""
    for connection in client._session.cluster.connections:
        idle = connection.streams._direct
        while not (idle[LOOKUP.path] and idle[CHANGE.path]):
            table.write(IDS, table.read(IDS))
