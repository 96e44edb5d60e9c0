"""Noticing a table that some shard has lost, or has in another form than shard 0."""

from collections.abc import Sequence

from embank.session import Session
from embank.tables.warning import warn
from embank_kernels.errors import DataLoss
from embank_protos.codecs.specs import decode_spec, differences
from embank_protos.v1 import shard_pb2
from embank_protos.v1 import table_pb2 as pb

_MOST_NAMED = 8


def describe_table(session: Session, name: str) -> list[pb.TableInfo | None]:
    """What each shard has under that name."""
    return [next(iter(shard.tables), None) for shard in session.cluster.describe(name)]


def whole_table(session: Session, name: str) -> list[pb.TableInfo | None]:
    """As `describe_table`. If the table is READY on shard 0, all shards have the same one."""
    # The shards are asked one after another, so a concurrent create or drop can look like a
    # loss. Report one only after three mismatches in a row: the second round then ran wholly
    # between two others that saw no create or drop under way.
    for _ in range(3):
        infos = describe_table(session, name)
        first = infos[0]
        ids = [info.id if info else None for info in infos]
        if first and first.stage != pb.STAGE_READY:
            return infos
        if len(set(ids)) == 1:
            _check_alike(session, [info for info in infos if info])
            return infos
    # If all have a table of the name, shard 0 lost the first and then took a second.
    lost = [shard for shard, id in enumerate(ids) if id is None] or [0]
    labels = _listed([session.cluster.connections[shard].label for shard in lost])
    raise DataLoss(
        f'table "{name}" is missing on {labels}, which must have come back empty; '
        "load it from a checkpoint, or drop it"
    )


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
            others = _listed([f'"{other}"' for other in suspects[number + 1 :]])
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


def _listed(names: list[str]) -> str:
    text = ", ".join(names[:_MOST_NAMED])
    return f"{text} and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else text
