"""What `embank reshard abort` and `embank reshard finish` do, in the test's own process."""

from embank.resharding import ending
from tests.harness.moves import side


def abort(shards, force=False):
    with side(shards) as reached:
        ending.abort(reached, force, print)


def finish(shards, force=False):
    with side(shards) as reached:
        ending.finish(reached, force, print)
