"""Retrying a call whose tables have new ids, after a load, a rename or a move.

A request names a table by its id, and each of those events gives the table a new one. The shards
answer a stale id with `NotFound`, or with `Moved` if the tables are on other shards now. The client
then updates its `TableRef` and builds the request again. After `Moved` that update has been made
already (see `whereabouts.py`). After `NotFound` it takes a `refresh`.

Invariant: only idempotent calls are retried here, and retries end once the ids stop changing.
Pushes have their own rules, in `changes/push.py`.
"""

from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

from embank.sharding.table_ref import Replaced, TableRef
from embank_kernels.errors import NotFound
from embank_protos.codecs.status import ModeChanged, Moved

T = TypeVar("T")


def following_moves(tables: Collection[TableRef], call: Callable[[], T]) -> T:
    """Make an idempotent call, and retry it whenever its tables have moved to other shards."""
    tried = None
    while True:
        try:
            return call()
        except Moved:
            if (ids := [table.id for table in tables]) == tried:
                raise
            tried = ids


def following_loads(tables: Collection[TableRef], call: Callable[[], T]) -> T:
    """As `following_moves`, and retry once if a table was replaced or its mode has changed."""
    for table in tables:
        if table.dropped:  # Tested here, so that a step makes no Python call for each table.
            table.check_alive()
    try:
        return following_moves(tables, call)
    except (NotFound, ModeChanged):
        suits = [table.refresh() for table in tables]
        if not all(suits):
            raise
    return following_moves(tables, call)


def following_successors(tables: Iterable[TableRef], lookup: Callable[[], T]) -> T:
    """Make a lookup, and retry it for as long as its tables keep getting new ids.

    A reader must not fail because tables are replaced under it, however often. `tables` is iterated
    only after a failure, so a generator costs a successful lookup nothing.
    """
    tried = None
    while True:
        try:
            return lookup()
        except Replaced:  # The client's own refusal, which a retry would only repeat.
            raise
        except (NotFound, Moved) as error:
            tables = list(tables)
            suits = isinstance(error, Moved) or _refresh_stale(tables)
            if not suits or (ids := [table.id for table in tables]) == tried:
                raise
            tried = ids


def _refresh_stale(tables: Iterable[TableRef]) -> bool:
    """As `TableRef.refresh`. With several tables, one call first finds out which are stale."""
    stale = list(dict.fromkeys(tables))
    if len(stale) > 1:
        ready = stale[0].ready_ids()
        stale = [table for table in stale if table.id not in ready]
    suits = [table.refresh() for table in stale]
    return all(suits)
