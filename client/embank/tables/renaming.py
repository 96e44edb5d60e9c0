"""The steps of a rename, in the order that RENAMING in table.proto gives.

Shard 0 records the rename first, and is the last to switch and to drop the replaced table. So what
it says of a name holds for the whole cluster: the table that is READY there is served by every
shard. Each step is idempotent, and any client that finds the record on shard 0 may `finish`.
"""

from embank.session import Session
from embank.tables import bulk, stages
from embank_protos.v1 import shard_pb2
from embank_protos.v1 import table_pb2 as pb


def begin(session: Session, rename: pb.Rename) -> None:
    """Raises `NotFound` or `AlreadyExists` if another client has changed either name meanwhile."""
    with bulk.explaining_old_shards("rename_table"):
        _send(session, pb.RenameTable.STEP_ASK, rename, range(1, session.shards))
        _send(session, pb.RenameTable.STEP_BEGIN, rename, range(1))


def finish(session: Session, rename: pb.Rename) -> None:
    _send(session, pb.RenameTable.STEP_SWITCH, rename, range(1, session.shards))
    _send(session, pb.RenameTable.STEP_SWITCH, rename, range(1))
    if rename.replaces:
        stages.remove(session, rename.replaces)


def _send(session: Session, step: pb.RenameTable.Step, rename: pb.Rename, shards: range) -> None:
    change = pb.RenameTable(step=step, rename=rename)
    session.change_each(shard_pb2.ChangeRequest(rename_table=change), shards)
