"""Which shards have lost tables, judged by what the others hold.

It follows from the order in which `tables/stages.py` creates and drops tables:

- A table that is ready on shard 0 exists on every shard.
- Shard 0 is the first to have a name and the last to lose it. Only during a load does it hold
  another table under the name than the other shards, and that one is not ready.
- A table that is ready on any shard was once on all, so none of them can be without a history.

Shards are not asked at one instant, so a table that is made or dropped meanwhile may look lost.
`Observer` therefore asks again before it believes these findings.
"""

from collections.abc import Iterable
from typing import NamedTuple

from embank_protos.v1 import shard_pb2, table_pb2


class Loss(NamedTuple):
    shard: int
    table: int  # Its id, which no later table of that name has.
    name: str


def apparent_losses(shards: Iterable[shard_pb2.DescribeResponse]) -> set[Loss]:
    """`shards` are those that answered, with all their tables."""
    by_number = {shard.shard: shard for shard in shards}
    if len({shard.cluster for shard in by_number.values()} - {""}) > 1:
        return set()  # A shard of another cluster says nothing about what this one should hold.
    first = by_number.get(0)
    on_first = {info.spec.name: info for info in first.tables} if first else {}
    names = {info.id: info.spec.name for shard in by_number.values() for info in shard.tables}
    ready = {info.id for shard in by_number.values() for info in shard.tables if _is_ready(info)}

    def is_due(table: int, shard: shard_pb2.DescribeResponse) -> bool:
        """Whether the shard ought to have this table."""
        if first is None:
            return table in ready and not shard.mark.position
        owner = on_first.get(names[table])
        if shard is first:
            return owner is None or _is_ready(owner)
        if owner is None:  # Shard 0 has lost it, and cannot say how far it had come.
            return table in ready
        return owner.id == table and _is_ready(owner)

    return {
        Loss(number, table, names[table])
        for number, shard in by_number.items()
        for table in names.keys() - {info.id for info in shard.tables}
        if is_due(table, shard)
    }


def _is_ready(info: table_pb2.TableInfo) -> bool:
    return info.stage == table_pb2.STAGE_READY
