"""Keeping a table's update mode the same on all shards, and warning when a change is a surprise.

Shard 0 decides. A new mode goes there first and then to the others, so a client that dies in
between leaves shards that disagree. Any client that finds them so copies shard 0's mode to the
others. It then looks again, because shard 0 may have got yet another mode meanwhile.
"""

from collections.abc import Sequence

from embank.session import Session
from embank.sharding.table_ref import TableRef
from embank.tables.warning import warn
from embank_kernels.errors import InvalidArgument
from embank_protos.codecs.modes import Mode, Sync, decode_mode, encode_mode, updates_differ
from embank_protos.v1 import shard_pb2
from embank_protos.v1 import table_pb2 as pb

Infos = Sequence[pb.TableInfo]  # One table, as each shard has it.


def dissenters(infos: Infos) -> list[int]:
    """The shards whose mode is not that of shard 0."""
    first = decode_mode(infos[0].mode)
    return [shard for shard, info in enumerate(infos) if decode_mode(info.mode) != first]


def disagreement(infos: Infos) -> InvalidArgument:
    shard = dissenters(infos)[0]
    return InvalidArgument(
        f'the update mode of "{infos[0].spec.name}" is {decode_mode(infos[0].mode)} on shard 0, '
        f"but {decode_mode(infos[shard].mode)} on shard {shard}; open it again, by client.table or "
        "client.parameter, to give all shards the mode of shard 0"
    )


def settle(session: Session, infos: Infos) -> None:
    """Copy shard 0's mode to the shards that differ."""
    _send(session, infos[0].id, decode_mode(infos[0].mode), dissenters(infos))


def choose(session: Session, infos: Infos, mode: Mode) -> bool:
    """Give the table this mode. Returns whether anything had to be sent."""
    if all(_is_chosen(info) and decode_mode(info.mode) == mode for info in infos):
        return False
    old = decode_mode(infos[0].mode)
    in_use = _is_chosen(infos[0]) or any(info.updates for info in infos)
    if in_use and updates_differ(old, mode):
        warn(
            f'this changes the update mode of "{infos[0].spec.name}" from {old} to {mode}, for '
            "every trainer that is using it; to leave the mode alone, as an evaluator should, "
            "pass update=None or open it by client.table or client.parameter"
        )
    _send(session, infos[0].id, mode, [0])
    _send(session, infos[0].id, mode, range(1, session.shards))
    return True


def warn_if_steps_ended(table: TableRef, info: pb.TableInfo) -> None:
    """Warn a rank of a `Sync` table that another client has changed the mode."""
    new = decode_mode(info.mode)
    if isinstance(table.mode, Sync) and updates_differ(table.mode, new):
        warn(
            f"{table.spec.label}: another client has changed its update mode from {table.mode} "
            f"to {new}, which now holds for this client too"
        )


def _is_chosen(info: pb.TableInfo) -> bool:
    return info.mode.WhichOneof("kind") is not None


def _send(session: Session, table_id: int, mode: Mode, shards: Sequence[int]) -> None:
    change = shard_pb2.SetMode(table=table_id, mode=encode_mode(mode))
    session.change_each(shard_pb2.ChangeRequest(set_mode=change), shards)
