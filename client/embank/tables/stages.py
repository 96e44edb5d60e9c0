"""The steps of creating and dropping a table, in the order that table.proto gives.

- Create: propose a random id and a placement to shard 0, which answers with the table that has the
  name. Create that one, with its placement, on the other shards, write its first rows if it has
  any, and mark it READY on the others and last on shard 0.
- Drop: mark it DROPPING on shard 0, drop it on the others, and last on shard 0.

Invariant: shard 0 is the first to have a name and the last to lose it, and a table that is READY
there exists on every shard. Each step is idempotent, so any client may finish what another began.
"""

import contextlib
import secrets
from collections.abc import Callable

from embank.session import Session
from embank.sharding.table_ref import TableRef
from embank.tables.placer import Placement
from embank_kernels.errors import DataLoss, NotFound
from embank_protos.codecs.modes import Mode, encode_mode
from embank_protos.codecs.specs import encode_spec
from embank_protos.spec import TableSpec
from embank_protos.v1 import shard_pb2
from embank_protos.v1 import table_pb2 as pb

# A table in these stages waits for rows that only its creator or its load has.
WITH_A_WRITER = (pb.STAGE_FILLING, pb.STAGE_LOADING)

Fill = Callable[[TableRef], None]  # Writes a new table's first rows.


def propose(
    session: Session,
    spec: TableSpec,
    placement: Placement,
    mode: Mode | pb.UpdateMode | None,
    stage: pb.Stage,
    lineage: int = 0,
    replaces: int = 0,
) -> tuple[pb.TableInfo, bool]:
    """Return the table that shard 0 gives the name to, and whether it is this proposal."""
    create = shard_pb2.CreateTable(
        table=secrets.randbits(64) or 1,
        lineage=lineage,
        replaces=replaces,
        spec=session.settings.namespace.full_spec(encode_spec(spec)),
        stage=stage,
        mode=mode if isinstance(mode, pb.UpdateMode | None) else encode_mode(mode),
        placement=placement,
    )
    info = session.change_each(shard_pb2.ChangeRequest(create_table=create), [0])[0].table
    info.spec.name = spec.name  # The shard gave the full name.
    return info, info.id == create.table


def complete(session: Session, info: pb.TableInfo, fill: Fill | None) -> None:
    """Create shard 0's table on the other shards, fill it, and mark it READY."""
    others = range(1, session.shards)
    create = shard_pb2.CreateTable(
        table=info.id,
        lineage=info.lineage,
        spec=session.settings.namespace.full_spec(info.spec),
        stage=info.stage,
        mode=info.mode,
        placement=info.placement,
    )
    responses = session.change_each(shard_pb2.ChangeRequest(create_table=create), others)
    for shard, response in responses.items():
        if response.table.id != info.id:
            raise DataLoss(
                f'shard {shard} has a table "{info.spec.name}" that shard 0 has lost; drop it'
            )
    if fill:
        fill(TableRef.fixed(info, session.shards))
    _set_stage(session, info.id, pb.STAGE_READY, others)
    _set_stage(session, info.id, pb.STAGE_READY, range(1))


def drop(session: Session, table_id: int) -> None:
    """Mark the table DROPPING, so that any client can finish this, and remove it."""
    with contextlib.suppress(NotFound):
        _set_stage(session, table_id, pb.STAGE_DROPPING, range(1))
    remove(session, table_id)


def remove(session: Session, table_id: int) -> None:
    """Remove the table from every shard that has it, and last from shard 0."""
    request = shard_pb2.ChangeRequest(drop_table=shard_pb2.DropTable(table=table_id))
    session.change_each(request, range(1, session.shards))
    session.change_each(request, [0])


def _set_stage(session: Session, table_id: int, stage: pb.Stage, shards: range) -> None:
    request = shard_pb2.ChangeRequest(set_stage=shard_pb2.SetStage(table=table_id, stage=stage))
    session.change_each(request, shards)
