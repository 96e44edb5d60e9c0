"""Noticing a table that some shard has lost, or has in another form than shard 0."""

from collections.abc import Sequence

from embank.rpc.deadline import sleep_before_retry
from embank.session import Session
from embank.tables.listing import first_few
from embank.tables.warning import warn
from embank_kernels.errors import DataLoss
from embank_protos.codecs.specs import decode_spec, differences
from embank_protos.v1 import shard_pb2
from embank_protos.v1 import table_pb2 as pb

_MOST_NAMED = 8
_LOOKS_AT_A_LOSS = 3
_LAG_SECONDS = 10.0
_POLL_SECONDS = 0.01


def describe_table(session: Session, name: str) -> list[pb.TableInfo | None]:
    """What each shard has under that name.

    During a rename, that is each one's part of the table that has the name on shard 0. Shard 0's
    has `rename` set for as long as anything remains to be done.
    """
    shards = session.cluster.describe(name)
    first = _holder(shards[0].tables, None)
    unfinished = (info.rename for info in shards[0].tables if info.HasField("rename"))
    if first and not first.HasField("rename") and (rename := next(unfinished, None)):
        first.rename.CopyFrom(rename)
    return [first, *(_holder(shard.tables, first) for shard in shards[1:])]


def _holder(infos: Sequence[pb.TableInfo], first: pb.TableInfo | None) -> pb.TableInfo | None:
    same = (info for info in infos if first and info.id == first.id)
    named = (info for info in infos if info.stage != pb.STAGE_REPLACED)
    return next(same, None) or next(named, None)


def whole_table(session: Session, name: str) -> list[pb.TableInfo | None]:
    """As `describe_table`. If the table is READY on shard 0, all shards have the same one."""
    # The shards are asked one after another, so a concurrent create, rename or drop can look like
    # a loss. Report one only after the same mismatch three times in a row: the second round then
    # ran wholly between two others that saw nothing under way.
    clock = session.cluster.watchdog
    deadline = clock.time + min(_LAG_SECONDS, session.settings.timeout / 2)
    ids: list[int | None] = []
    looks = 0
    while looks < _LOOKS_AT_A_LOSS:
        infos = describe_table(session, name)
        first = infos[0]
        last_ids = ids
        ids = [info.id if info else None for info in infos]
        if first and first.stage != pb.STAGE_READY:
            return infos
        if len(set(ids)) == 1:
            _check_alike(session, [info for info in infos if info])
            return infos
        looks = looks + 1 if ids == last_ids else 1
        if looks == _LOOKS_AT_A_LOSS and _differ_by_a_rename(infos) and clock.time < deadline:
            sleep_before_retry(_POLL_SECONDS, f'the rename of "{name}" did not reach every shard')
            looks = 0
    # If all have a table of the name, shard 0 lost the first and then took a second.
    lost = [shard for shard, id in enumerate(ids) if id is None] or [0]
    labels = first_few([session.cluster.connections[shard].label for shard in lost], _MOST_NAMED)
    raise DataLoss(
        f'table "{name}" is missing on {labels}, which must have come back empty; '
        "load it from a checkpoint, or drop it"
    )


def _differ_by_a_rename(infos: list[pb.TableInfo | None]) -> bool:
    """Replicas lag by different times, so they may show a rename's steps out of order."""
    lineages = {info.lineage if info else None for info in infos}
    return len(lineages) == 1 and any(info and info.renamed_from for info in infos)


def ready_everywhere(session: Session) -> dict[int, pb.TableInfo]:
    """By id, shard 0's tables that are READY and on every shard. Their rules have no graphs."""
    first, *others = session.cluster.describe(all_tables=True)
    ids = {info.id for info in first.tables if info.stage == pb.STAGE_READY}
    for shard in others:
        ids &= {info.id for info in shard.tables}
    return {info.id: info for info in first.tables if info.id in ids}


def warn_of_losses(session: Session, shards: Sequence[shard_pb2.DescribeResponse]) -> None:
    """`shards` describe all their tables."""
    everywhere = set.intersection(*({info.id for info in shard.tables} for shard in shards))
    busy = {info.spec.name for info in shards[0].tables if info.stage != pb.STAGE_READY}
    partial = {i.spec.name for shard in shards for i in shard.tables if i.id not in everywhere}
    suspects = sorted(partial - busy)
    for number, name in enumerate(suspects):
        try:
            whole_table(session, name)
        except DataLoss as error:
            others = first_few([f'"{other}"' for other in suspects[number + 1 :]], _MOST_NAMED)
            warn(f"{error}. A shard also lacks {others}" if others else str(error))
            return


def _check_alike(session: Session, infos: list[pb.TableInfo]) -> None:
    for shard, info in enumerate(infos[1:], 1):
        first = infos[0]
        found = []
        if info.spec != first.spec:
            found += differences(decode_spec(info.spec), decode_spec(first.spec))
        if info.placement != first.placement:
            found.append(f"the placement is {list(info.placement)}, not {list(first.placement)}")
        if found:
            raise DataLoss(
                f'table "{first.spec.name}" was not created alike on all shards. On '
                f"{session.cluster.connections[shard].label}, {'; '.join(found)}. "
                "Load it from a checkpoint, or drop it"
            )
