"""A rename whose changes reach one shard at a time, so that a test can act between any two."""

import contextlib
import itertools
from unittest import mock

from embank.client import session_of

# On three shards: two that are asked, the beginning, three switches and three drops.
BEGUN, FIRST_SWITCHED, ALL_SWITCHED, ALL_DROPPED = 3, 4, 6, 9


class Died(BaseException):
    pass


def rename_slowly(client, old, new, after_each, replace=True):
    """`after_each` gets the number of changes that shards have applied so far."""
    session = session_of(client)
    send = session.change_each
    count = itertools.count(1)

    def one_by_one(request, shards):
        for shard in shards:
            send(request, [shard])
            after_each(next(count))

    with mock.patch.object(session, "change_each", one_by_one):
        client.rename_table(old, new, replace=replace)


def rename_and_die(client, old, new, changes, replace=True):
    def die(count):
        if count == changes:
            raise Died

    with contextlib.suppress(Died):
        rename_slowly(client, old, new, die, replace)
        raise AssertionError(f"the rename took fewer than {changes} changes")
