"""The tables in an answer to `Describe`. RENAMING in table.proto says what a rename shows."""

from embank_protos.v1 import arrays_pb2, shard_pb2
from embank_protos.v1 import table_pb2 as pb
from embank_server.state.state import State
from embank_server.tables.table import Table


def described_tables(state: State, request: shard_pb2.DescribeRequest) -> list[pb.TableInfo]:
    """Call under the lock."""

    def is_asked(name: str) -> bool:
        return request.all_tables or name == request.name

    if not request.all_tables and (named := state.named(request.name)):
        named.check_protocol(request.protocol)
    infos = [table.info() for table in state.all_tables() if is_asked(table.spec.name)]
    holders = [info for info in infos if info.stage != pb.STAGE_REPLACED]
    replaced = [info for info in infos if info.stage == pb.STAGE_REPLACED]
    coming = [
        _as_renamed(state.tables[rename.table], rename)
        for rename in state.renames()
        if is_asked(rename.new_name)
    ]
    if request.protocol:
        return [*holders, *coming, *replaced]
    by_name = {info.spec.name: info for info in (*holders, *coming)}
    return [_for_protocol_0(info) for info in by_name.values()]


def _as_renamed(table: Table, rename: pb.Rename) -> pb.TableInfo:
    info = table.info()
    info.id = info.lineage = rename.new_id
    info.spec.name = rename.new_name
    return info


def _for_protocol_0(info: pb.TableInfo) -> pb.TableInfo:
    if info.stage == pb.STAGE_RENAMING:
        info.stage = pb.STAGE_LOADING
    if info.renamed_from and info.spec.HasField("rule"):
        info.lineage = info.id
    if info.spec.dtype == arrays_pb2.D_TYPE_INT8:  # The nearest type that such a client can name.
        info.spec.dtype = arrays_pb2.D_TYPE_UINT8
    return info
