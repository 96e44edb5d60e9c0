"""Every way in which a shard's state changes.

Each kind is a subclass of `base.Change`, listed here under its field of `ChangeRequest`. `Shard`
takes them all through the same phases, live and in recovery.
"""

from embank_kernels.errors import InvalidArgument
from embank_protos.v1 import shard_pb2 as pb
from embank_server.changes import (
    delete,
    members,
    move,
    purge,
    push,
    receive,
    rename,
    restore,
    rows,
    tables,
)
from embank_server.changes.base import Change
from embank_server.state.state import State

_KINDS: dict[str | None, type[Change]] = {
    "push": push.Push,
    "push_batch": push.Push,
    "write": rows.Write,
    "delete": delete.Delete,
    "restore": restore.Restore,
    "expire": rows.Expire,
    "create_table": tables.CreateTable,
    "set_stage": tables.SetStage,
    "drop_table": tables.DropTable,
    "rename_table": rename.RenameTable,
    "set_mode": tables.SetMode,
    "set_hyperparameters": tables.SetHyperparameters,
    "set_many_hyperparameters": tables.SetHyperparameters,
    "purge": purge.Purge,
    "register": members.Register,
    "join_steps": members.JoinSteps,
    "leave": members.Leave,
    "move": move.MoveStep,
    "receive": receive.Receive,
}


def change_for(state: State, request: pb.ChangeRequest) -> Change:
    kind = _KINDS.get(request.WhichOneof("change"))
    if kind is None:
        raise InvalidArgument("the request holds no change that this shard knows")
    return kind(state, request)
