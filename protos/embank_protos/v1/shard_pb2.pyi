from embank_protos.v1 import arrays_pb2 as _arrays_pb2
from embank_protos.v1 import move_pb2 as _move_pb2
from embank_protos.v1 import rule_pb2 as _rule_pb2
from embank_protos.v1 import table_pb2 as _table_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Reason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REASON_UNSPECIFIED: _ClassVar[Reason]
    REASON_INVALID_ARGUMENT: _ClassVar[Reason]
    REASON_NOT_FOUND: _ClassVar[Reason]
    REASON_ALREADY_EXISTS: _ClassVar[Reason]
    REASON_RESOURCE_EXHAUSTED: _ClassVar[Reason]
    REASON_UNAVAILABLE: _ClassVar[Reason]
    REASON_UNAUTHENTICATED: _ClassVar[Reason]
    REASON_PERMISSION_DENIED: _ClassVar[Reason]
    REASON_STEP_TIMEOUT: _ClassVar[Reason]
    REASON_DATA_LOSS: _ClassVar[Reason]
    REASON_INTERNAL: _ClassVar[Reason]
    REASON_UNKNOWN_CLIENT: _ClassVar[Reason]
    REASON_MODE_CHANGED: _ClassVar[Reason]
    REASON_DROPPED_MEANWHILE: _ClassVar[Reason]
    REASON_WRONG_SHARD: _ClassVar[Reason]
    REASON_MEMBER_MISSING: _ClassVar[Reason]
    REASON_MOVED: _ClassVar[Reason]

class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ROLE_UNSPECIFIED: _ClassVar[Role]
    ROLE_LEADER: _ClassVar[Role]
    ROLE_STANDBY: _ClassVar[Role]
    ROLE_REPLICA: _ClassVar[Role]

class QueryKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    QUERY_KIND_UNSPECIFIED: _ClassVar[QueryKind]
    QUERY_KIND_ROWS: _ClassVar[QueryKind]
    QUERY_KIND_SUM: _ClassVar[QueryKind]
    QUERY_KIND_MAX: _ClassVar[QueryKind]
    QUERY_KIND_DOT: _ClassVar[QueryKind]
    QUERY_KIND_ATTENTION: _ClassVar[QueryKind]
    QUERY_KIND_CONTAINS: _ClassVar[QueryKind]
    QUERY_KIND_STATE: _ClassVar[QueryKind]
    QUERY_KIND_SCAN: _ClassVar[QueryKind]
    QUERY_KIND_WAITING: _ClassVar[QueryKind]
    QUERY_KIND_TOP_K: _ClassVar[QueryKind]
    QUERY_KIND_ROUND: _ClassVar[QueryKind]
    QUERY_KIND_REMOVED: _ClassVar[QueryKind]
    QUERY_KIND_CHANGED: _ClassVar[QueryKind]

class Metric(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    METRIC_UNSPECIFIED: _ClassVar[Metric]
    METRIC_DOT: _ClassVar[Metric]
    METRIC_COSINE: _ClassVar[Metric]
    METRIC_L2: _ClassVar[Metric]
REASON_UNSPECIFIED: Reason
REASON_INVALID_ARGUMENT: Reason
REASON_NOT_FOUND: Reason
REASON_ALREADY_EXISTS: Reason
REASON_RESOURCE_EXHAUSTED: Reason
REASON_UNAVAILABLE: Reason
REASON_UNAUTHENTICATED: Reason
REASON_PERMISSION_DENIED: Reason
REASON_STEP_TIMEOUT: Reason
REASON_DATA_LOSS: Reason
REASON_INTERNAL: Reason
REASON_UNKNOWN_CLIENT: Reason
REASON_MODE_CHANGED: Reason
REASON_DROPPED_MEANWHILE: Reason
REASON_WRONG_SHARD: Reason
REASON_MEMBER_MISSING: Reason
REASON_MOVED: Reason
ROLE_UNSPECIFIED: Role
ROLE_LEADER: Role
ROLE_STANDBY: Role
ROLE_REPLICA: Role
QUERY_KIND_UNSPECIFIED: QueryKind
QUERY_KIND_ROWS: QueryKind
QUERY_KIND_SUM: QueryKind
QUERY_KIND_MAX: QueryKind
QUERY_KIND_DOT: QueryKind
QUERY_KIND_ATTENTION: QueryKind
QUERY_KIND_CONTAINS: QueryKind
QUERY_KIND_STATE: QueryKind
QUERY_KIND_SCAN: QueryKind
QUERY_KIND_WAITING: QueryKind
QUERY_KIND_TOP_K: QueryKind
QUERY_KIND_ROUND: QueryKind
QUERY_KIND_REMOVED: QueryKind
QUERY_KIND_CHANGED: QueryKind
METRIC_UNSPECIFIED: Metric
METRIC_DOT: Metric
METRIC_COSINE: Metric
METRIC_L2: Metric

class Mark(_message.Message):
    __slots__ = ("epoch", "position")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    position: int
    def __init__(self, epoch: _Optional[int] = ..., position: _Optional[int] = ...) -> None: ...

class Addressee(_message.Message):
    __slots__ = ("shard", "shards", "cluster", "move")
    SHARD_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    MOVE_FIELD_NUMBER: _ClassVar[int]
    shard: int
    shards: int
    cluster: str
    move: int
    def __init__(self, shard: _Optional[int] = ..., shards: _Optional[int] = ..., cluster: _Optional[str] = ..., move: _Optional[int] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("reason", "message")
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    reason: Reason
    message: str
    def __init__(self, reason: _Optional[_Union[Reason, str]] = ..., message: _Optional[str] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("seen", "name", "all_tables", "protocol", "to", "any_role")
    SEEN_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ALL_TABLES_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    ANY_ROLE_FIELD_NUMBER: _ClassVar[int]
    seen: Mark
    name: str
    all_tables: bool
    protocol: int
    to: Addressee
    any_role: bool
    def __init__(self, seen: _Optional[_Union[Mark, _Mapping]] = ..., name: _Optional[str] = ..., all_tables: bool = ..., protocol: _Optional[int] = ..., to: _Optional[_Union[Addressee, _Mapping]] = ..., any_role: bool = ...) -> None: ...

class KnownReplica(_message.Message):
    __slots__ = ("address", "connected")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    CONNECTED_FIELD_NUMBER: _ClassVar[int]
    address: str
    connected: bool
    def __init__(self, address: _Optional[str] = ..., connected: bool = ...) -> None: ...

class Standing(_message.Message):
    __slots__ = ("role", "term", "peer", "serves", "in_sync", "lag_seconds", "note", "replicas")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    TERM_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    SERVES_FIELD_NUMBER: _ClassVar[int]
    IN_SYNC_FIELD_NUMBER: _ClassVar[int]
    LAG_SECONDS_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    role: Role
    term: int
    peer: str
    serves: bool
    in_sync: bool
    lag_seconds: float
    note: str
    replicas: _containers.RepeatedCompositeFieldContainer[KnownReplica]
    def __init__(self, role: _Optional[_Union[Role, str]] = ..., term: _Optional[int] = ..., peer: _Optional[str] = ..., serves: bool = ..., in_sync: bool = ..., lag_seconds: _Optional[float] = ..., note: _Optional[str] = ..., replicas: _Optional[_Iterable[_Union[KnownReplica, _Mapping]]] = ...) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("mark", "shard", "shards", "cluster", "device", "tables", "max_call_bytes", "memory_limit_bytes", "memory_used_bytes", "metrics_address", "version", "protocol", "load", "standing", "move", "move_report", "storage")
    MARK_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    MAX_CALL_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    METRICS_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    STANDING_FIELD_NUMBER: _ClassVar[int]
    MOVE_FIELD_NUMBER: _ClassVar[int]
    MOVE_REPORT_FIELD_NUMBER: _ClassVar[int]
    STORAGE_FIELD_NUMBER: _ClassVar[int]
    mark: Mark
    shard: int
    shards: int
    cluster: str
    device: str
    tables: _containers.RepeatedCompositeFieldContainer[_table_pb2.TableInfo]
    max_call_bytes: int
    memory_limit_bytes: int
    memory_used_bytes: int
    metrics_address: str
    version: str
    protocol: int
    load: int
    standing: Standing
    move: _move_pb2.MoveState
    move_report: _move_pb2.MoveReport
    storage: StorageRoom
    def __init__(self, mark: _Optional[_Union[Mark, _Mapping]] = ..., shard: _Optional[int] = ..., shards: _Optional[int] = ..., cluster: _Optional[str] = ..., device: _Optional[str] = ..., tables: _Optional[_Iterable[_Union[_table_pb2.TableInfo, _Mapping]]] = ..., max_call_bytes: _Optional[int] = ..., memory_limit_bytes: _Optional[int] = ..., memory_used_bytes: _Optional[int] = ..., metrics_address: _Optional[str] = ..., version: _Optional[str] = ..., protocol: _Optional[int] = ..., load: _Optional[int] = ..., standing: _Optional[_Union[Standing, _Mapping]] = ..., move: _Optional[_Union[_move_pb2.MoveState, _Mapping]] = ..., move_report: _Optional[_Union[_move_pb2.MoveReport, _Mapping]] = ..., storage: _Optional[_Union[StorageRoom, _Mapping]] = ...) -> None: ...

class StorageRoom(_message.Message):
    __slots__ = ("cache_bytes_to_come", "free_disk_bytes", "free_host_bytes")
    CACHE_BYTES_TO_COME_FIELD_NUMBER: _ClassVar[int]
    FREE_DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
    FREE_HOST_BYTES_FIELD_NUMBER: _ClassVar[int]
    cache_bytes_to_come: int
    free_disk_bytes: int
    free_host_bytes: int
    def __init__(self, cache_bytes_to_come: _Optional[int] = ..., free_disk_bytes: _Optional[int] = ..., free_host_bytes: _Optional[int] = ...) -> None: ...

class ProbeRequest(_message.Message):
    __slots__ = ("call",)
    CALL_FIELD_NUMBER: _ClassVar[int]
    call: int
    def __init__(self, call: _Optional[int] = ...) -> None: ...

class ProbeResponse(_message.Message):
    __slots__ = ("working",)
    WORKING_FIELD_NUMBER: _ClassVar[int]
    working: bool
    def __init__(self, working: bool = ...) -> None: ...

class Cursor(_message.Message):
    __slots__ = ("tracker", "round", "removed")
    TRACKER_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    tracker: int
    round: int
    removed: int
    def __init__(self, tracker: _Optional[int] = ..., round: _Optional[int] = ..., removed: _Optional[int] = ...) -> None: ...

class Query(_message.Message):
    __slots__ = ("table", "kind", "bags", "weights", "queries", "start", "count", "with_state", "with_times", "metric", "since")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    BAGS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    WITH_STATE_FIELD_NUMBER: _ClassVar[int]
    WITH_TIMES_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    table: int
    kind: QueryKind
    bags: _arrays_pb2.Bags
    weights: _arrays_pb2.Array
    queries: _arrays_pb2.Array
    start: int
    count: int
    with_state: bool
    with_times: bool
    metric: Metric
    since: Cursor
    def __init__(self, table: _Optional[int] = ..., kind: _Optional[_Union[QueryKind, str]] = ..., bags: _Optional[_Union[_arrays_pb2.Bags, _Mapping]] = ..., weights: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ..., queries: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ..., start: _Optional[int] = ..., count: _Optional[int] = ..., with_state: bool = ..., with_times: bool = ..., metric: _Optional[_Union[Metric, str]] = ..., since: _Optional[_Union[Cursor, _Mapping]] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("values", "winners", "log_sum_exp", "rows", "next", "updates", "clock", "update_times", "waiting", "ids", "counts", "cursor", "tracked")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    WINNERS_FIELD_NUMBER: _ClassVar[int]
    LOG_SUM_EXP_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    NEXT_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    UPDATE_TIMES_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    TRACKED_FIELD_NUMBER: _ClassVar[int]
    values: _arrays_pb2.Array
    winners: _arrays_pb2.Array
    log_sum_exp: _arrays_pb2.Array
    rows: _arrays_pb2.Rows
    next: int
    updates: int
    clock: float
    update_times: _arrays_pb2.Array
    waiting: _arrays_pb2.Waiting
    ids: _arrays_pb2.Array
    counts: _arrays_pb2.Array
    cursor: Cursor
    tracked: bool
    def __init__(self, values: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ..., winners: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ..., log_sum_exp: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ..., rows: _Optional[_Union[_arrays_pb2.Rows, _Mapping]] = ..., next: _Optional[int] = ..., updates: _Optional[int] = ..., clock: _Optional[float] = ..., update_times: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ..., waiting: _Optional[_Union[_arrays_pb2.Waiting, _Mapping]] = ..., ids: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ..., counts: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ..., cursor: _Optional[_Union[Cursor, _Mapping]] = ..., tracked: bool = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("spans", "ids", "lengths", "weights")
    SPANS_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    spans: _arrays_pb2.Array
    ids: _arrays_pb2.Array
    lengths: _arrays_pb2.Array
    weights: _arrays_pb2.Array
    def __init__(self, spans: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ..., ids: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ..., lengths: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ..., weights: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ...) -> None: ...

class Blocks(_message.Message):
    __slots__ = ("values", "winners")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    WINNERS_FIELD_NUMBER: _ClassVar[int]
    values: _arrays_pb2.Array
    winners: _arrays_pb2.Array
    def __init__(self, values: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ..., winners: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ...) -> None: ...

class BatchResult(_message.Message):
    __slots__ = ("blocks", "updates")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    blocks: Blocks
    updates: bytes
    def __init__(self, blocks: _Optional[_Union[Blocks, _Mapping]] = ..., updates: _Optional[bytes] = ...) -> None: ...

class LookupRequest(_message.Message):
    __slots__ = ("padding", "payload", "payload_size", "call", "seen", "queries", "batch", "protocol", "to")
    PADDING_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_SIZE_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    padding: bytes
    payload: bytes
    payload_size: int
    call: int
    seen: Mark
    queries: _containers.RepeatedCompositeFieldContainer[Query]
    batch: Batch
    protocol: int
    to: Addressee
    def __init__(self, padding: _Optional[bytes] = ..., payload: _Optional[bytes] = ..., payload_size: _Optional[int] = ..., call: _Optional[int] = ..., seen: _Optional[_Union[Mark, _Mapping]] = ..., queries: _Optional[_Iterable[_Union[Query, _Mapping]]] = ..., batch: _Optional[_Union[Batch, _Mapping]] = ..., protocol: _Optional[int] = ..., to: _Optional[_Union[Addressee, _Mapping]] = ...) -> None: ...

class LookupResponse(_message.Message):
    __slots__ = ("padding", "payload", "payload_size", "failure", "mark", "results", "batch")
    PADDING_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_SIZE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    padding: bytes
    payload: bytes
    payload_size: int
    failure: Failure
    mark: Mark
    results: _containers.RepeatedCompositeFieldContainer[Result]
    batch: BatchResult
    def __init__(self, padding: _Optional[bytes] = ..., payload: _Optional[bytes] = ..., payload_size: _Optional[int] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., mark: _Optional[_Union[Mark, _Mapping]] = ..., results: _Optional[_Iterable[_Union[Result, _Mapping]]] = ..., batch: _Optional[_Union[BatchResult, _Mapping]] = ...) -> None: ...

class Gradient(_message.Message):
    __slots__ = ("table", "bags", "values", "weights", "winners", "seen_updates", "step")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    BAGS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    WINNERS_FIELD_NUMBER: _ClassVar[int]
    SEEN_UPDATES_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    table: int
    bags: _arrays_pb2.Bags
    values: _arrays_pb2.Array
    weights: _arrays_pb2.Array
    winners: _arrays_pb2.Array
    seen_updates: int
    step: int
    def __init__(self, table: _Optional[int] = ..., bags: _Optional[_Union[_arrays_pb2.Bags, _Mapping]] = ..., values: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ..., weights: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ..., winners: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ..., seen_updates: _Optional[int] = ..., step: _Optional[int] = ...) -> None: ...

class Push(_message.Message):
    __slots__ = ("gradients", "rank", "trainer")
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    gradients: _containers.RepeatedCompositeFieldContainer[Gradient]
    rank: int
    trainer: int
    def __init__(self, gradients: _Optional[_Iterable[_Union[Gradient, _Mapping]]] = ..., rank: _Optional[int] = ..., trainer: _Optional[int] = ...) -> None: ...

class PushBatch(_message.Message):
    __slots__ = ("batch", "blocks", "rank", "trainer")
    BATCH_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    batch: Batch
    blocks: Blocks
    rank: int
    trainer: int
    def __init__(self, batch: _Optional[_Union[Batch, _Mapping]] = ..., blocks: _Optional[_Union[Blocks, _Mapping]] = ..., rank: _Optional[int] = ..., trainer: _Optional[int] = ...) -> None: ...

class Write(_message.Message):
    __slots__ = ("table", "rows")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    table: int
    rows: _arrays_pb2.Rows
    def __init__(self, table: _Optional[int] = ..., rows: _Optional[_Union[_arrays_pb2.Rows, _Mapping]] = ...) -> None: ...

class Delete(_message.Message):
    __slots__ = ("table", "ids")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    table: int
    ids: _arrays_pb2.Array
    def __init__(self, table: _Optional[int] = ..., ids: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ...) -> None: ...

class TimedRows(_message.Message):
    __slots__ = ("rows", "update_times")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    UPDATE_TIMES_FIELD_NUMBER: _ClassVar[int]
    rows: _arrays_pb2.Rows
    update_times: _arrays_pb2.Array
    def __init__(self, rows: _Optional[_Union[_arrays_pb2.Rows, _Mapping]] = ..., update_times: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ...) -> None: ...

class Restore(_message.Message):
    __slots__ = ("table", "timed_rows", "waiting")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    TIMED_ROWS_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    table: int
    timed_rows: TimedRows
    waiting: _arrays_pb2.Waiting
    def __init__(self, table: _Optional[int] = ..., timed_rows: _Optional[_Union[TimedRows, _Mapping]] = ..., waiting: _Optional[_Union[_arrays_pb2.Waiting, _Mapping]] = ...) -> None: ...

class Register(_message.Message):
    __slots__ = ("cluster",)
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    cluster: str
    def __init__(self, cluster: _Optional[str] = ...) -> None: ...

class CreateTable(_message.Message):
    __slots__ = ("table", "lineage", "spec", "stage", "mode", "replaces", "placement")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    REPLACES_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    table: int
    lineage: int
    spec: _table_pb2.TableSpec
    stage: _table_pb2.Stage
    mode: _table_pb2.UpdateMode
    replaces: int
    placement: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, table: _Optional[int] = ..., lineage: _Optional[int] = ..., spec: _Optional[_Union[_table_pb2.TableSpec, _Mapping]] = ..., stage: _Optional[_Union[_table_pb2.Stage, str]] = ..., mode: _Optional[_Union[_table_pb2.UpdateMode, _Mapping]] = ..., replaces: _Optional[int] = ..., placement: _Optional[_Iterable[int]] = ...) -> None: ...

class SetStage(_message.Message):
    __slots__ = ("table", "stage")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    table: int
    stage: _table_pb2.Stage
    def __init__(self, table: _Optional[int] = ..., stage: _Optional[_Union[_table_pb2.Stage, str]] = ...) -> None: ...

class DropTable(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: int
    def __init__(self, table: _Optional[int] = ...) -> None: ...

class SetMode(_message.Message):
    __slots__ = ("table", "mode")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    table: int
    mode: _table_pb2.UpdateMode
    def __init__(self, table: _Optional[int] = ..., mode: _Optional[_Union[_table_pb2.UpdateMode, _Mapping]] = ...) -> None: ...

class SetHyperparameters(_message.Message):
    __slots__ = ("table", "values")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    table: int
    values: _containers.RepeatedCompositeFieldContainer[_rule_pb2.Hyperparameter]
    def __init__(self, table: _Optional[int] = ..., values: _Optional[_Iterable[_Union[_rule_pb2.Hyperparameter, _Mapping]]] = ...) -> None: ...

class SetManyHyperparameters(_message.Message):
    __slots__ = ("tables",)
    TABLES_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedCompositeFieldContainer[SetHyperparameters]
    def __init__(self, tables: _Optional[_Iterable[_Union[SetHyperparameters, _Mapping]]] = ...) -> None: ...

class Expire(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: int
    def __init__(self, table: _Optional[int] = ...) -> None: ...

class Purge(_message.Message):
    __slots__ = ("forget",)
    FORGET_FIELD_NUMBER: _ClassVar[int]
    forget: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, forget: _Optional[_Iterable[str]] = ...) -> None: ...

class JoinSteps(_message.Message):
    __slots__ = ("table", "rank", "trainer", "take_over", "wait")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    TAKE_OVER_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    table: int
    rank: int
    trainer: int
    take_over: bool
    wait: bool
    def __init__(self, table: _Optional[int] = ..., rank: _Optional[int] = ..., trainer: _Optional[int] = ..., take_over: bool = ..., wait: bool = ...) -> None: ...

class Place(_message.Message):
    __slots__ = ("round", "step", "waiting", "mode")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    round: int
    step: int
    waiting: bool
    mode: _table_pb2.UpdateMode
    def __init__(self, round: _Optional[int] = ..., step: _Optional[int] = ..., waiting: bool = ..., mode: _Optional[_Union[_table_pb2.UpdateMode, _Mapping]] = ...) -> None: ...

class Leave(_message.Message):
    __slots__ = ("table", "rank", "trainer", "round")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    table: int
    rank: int
    trainer: int
    round: int
    def __init__(self, table: _Optional[int] = ..., rank: _Optional[int] = ..., trainer: _Optional[int] = ..., round: _Optional[int] = ...) -> None: ...

class ChangeRequest(_message.Message):
    __slots__ = ("padding", "payload", "payload_size", "call", "seen", "client", "number", "push", "write", "register", "create_table", "set_stage", "drop_table", "set_mode", "set_hyperparameters", "expire", "join_steps", "leave", "push_batch", "set_many_hyperparameters", "restore", "purge", "rename_table", "delete", "move", "receive", "protocol", "to")
    PADDING_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_SIZE_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PUSH_FIELD_NUMBER: _ClassVar[int]
    WRITE_FIELD_NUMBER: _ClassVar[int]
    REGISTER_FIELD_NUMBER: _ClassVar[int]
    CREATE_TABLE_FIELD_NUMBER: _ClassVar[int]
    SET_STAGE_FIELD_NUMBER: _ClassVar[int]
    DROP_TABLE_FIELD_NUMBER: _ClassVar[int]
    SET_MODE_FIELD_NUMBER: _ClassVar[int]
    SET_HYPERPARAMETERS_FIELD_NUMBER: _ClassVar[int]
    EXPIRE_FIELD_NUMBER: _ClassVar[int]
    JOIN_STEPS_FIELD_NUMBER: _ClassVar[int]
    LEAVE_FIELD_NUMBER: _ClassVar[int]
    PUSH_BATCH_FIELD_NUMBER: _ClassVar[int]
    SET_MANY_HYPERPARAMETERS_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FIELD_NUMBER: _ClassVar[int]
    PURGE_FIELD_NUMBER: _ClassVar[int]
    RENAME_TABLE_FIELD_NUMBER: _ClassVar[int]
    DELETE_FIELD_NUMBER: _ClassVar[int]
    MOVE_FIELD_NUMBER: _ClassVar[int]
    RECEIVE_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    padding: bytes
    payload: bytes
    payload_size: int
    call: int
    seen: Mark
    client: int
    number: int
    push: Push
    write: Write
    register: Register
    create_table: CreateTable
    set_stage: SetStage
    drop_table: DropTable
    set_mode: SetMode
    set_hyperparameters: SetHyperparameters
    expire: Expire
    join_steps: JoinSteps
    leave: Leave
    push_batch: PushBatch
    set_many_hyperparameters: SetManyHyperparameters
    restore: Restore
    purge: Purge
    rename_table: _table_pb2.RenameTable
    delete: Delete
    move: _move_pb2.Move
    receive: _move_pb2.Receive
    protocol: int
    to: Addressee
    def __init__(self, padding: _Optional[bytes] = ..., payload: _Optional[bytes] = ..., payload_size: _Optional[int] = ..., call: _Optional[int] = ..., seen: _Optional[_Union[Mark, _Mapping]] = ..., client: _Optional[int] = ..., number: _Optional[int] = ..., push: _Optional[_Union[Push, _Mapping]] = ..., write: _Optional[_Union[Write, _Mapping]] = ..., register: _Optional[_Union[Register, _Mapping]] = ..., create_table: _Optional[_Union[CreateTable, _Mapping]] = ..., set_stage: _Optional[_Union[SetStage, _Mapping]] = ..., drop_table: _Optional[_Union[DropTable, _Mapping]] = ..., set_mode: _Optional[_Union[SetMode, _Mapping]] = ..., set_hyperparameters: _Optional[_Union[SetHyperparameters, _Mapping]] = ..., expire: _Optional[_Union[Expire, _Mapping]] = ..., join_steps: _Optional[_Union[JoinSteps, _Mapping]] = ..., leave: _Optional[_Union[Leave, _Mapping]] = ..., push_batch: _Optional[_Union[PushBatch, _Mapping]] = ..., set_many_hyperparameters: _Optional[_Union[SetManyHyperparameters, _Mapping]] = ..., restore: _Optional[_Union[Restore, _Mapping]] = ..., purge: _Optional[_Union[Purge, _Mapping]] = ..., rename_table: _Optional[_Union[_table_pb2.RenameTable, _Mapping]] = ..., delete: _Optional[_Union[Delete, _Mapping]] = ..., move: _Optional[_Union[_move_pb2.Move, _Mapping]] = ..., receive: _Optional[_Union[_move_pb2.Receive, _Mapping]] = ..., protocol: _Optional[int] = ..., to: _Optional[_Union[Addressee, _Mapping]] = ...) -> None: ...

class ChangeResponse(_message.Message):
    __slots__ = ("padding", "payload", "payload_size", "failure", "mark", "repeated", "client", "table", "place", "clock", "deleted")
    PADDING_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_SIZE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    REPEATED_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    padding: bytes
    payload: bytes
    payload_size: int
    failure: Failure
    mark: Mark
    repeated: bool
    client: int
    table: _table_pb2.TableInfo
    place: Place
    clock: float
    deleted: int
    def __init__(self, padding: _Optional[bytes] = ..., payload: _Optional[bytes] = ..., payload_size: _Optional[int] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., mark: _Optional[_Union[Mark, _Mapping]] = ..., repeated: bool = ..., client: _Optional[int] = ..., table: _Optional[_Union[_table_pb2.TableInfo, _Mapping]] = ..., place: _Optional[_Union[Place, _Mapping]] = ..., clock: _Optional[float] = ..., deleted: _Optional[int] = ...) -> None: ...

class SparseArray(_message.Message):
    __slots__ = ("shape", "indices", "indptr", "values")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    INDPTR_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    indices: _arrays_pb2.Array
    indptr: _arrays_pb2.Array
    values: _arrays_pb2.Array
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., indices: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ..., indptr: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ..., values: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ...) -> None: ...

class SoftmaxRequest(_message.Message):
    __slots__ = ("padding", "payload", "payload_size", "call", "seen", "input", "axis", "log", "gradient", "protocol", "to")
    PADDING_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_SIZE_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    LOG_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    padding: bytes
    payload: bytes
    payload_size: int
    call: int
    seen: Mark
    input: SparseArray
    axis: int
    log: bool
    gradient: _arrays_pb2.Array
    protocol: int
    to: Addressee
    def __init__(self, padding: _Optional[bytes] = ..., payload: _Optional[bytes] = ..., payload_size: _Optional[int] = ..., call: _Optional[int] = ..., seen: _Optional[_Union[Mark, _Mapping]] = ..., input: _Optional[_Union[SparseArray, _Mapping]] = ..., axis: _Optional[int] = ..., log: bool = ..., gradient: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ..., protocol: _Optional[int] = ..., to: _Optional[_Union[Addressee, _Mapping]] = ...) -> None: ...

class SoftmaxResponse(_message.Message):
    __slots__ = ("padding", "payload", "payload_size", "failure", "mark", "output")
    PADDING_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_SIZE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    padding: bytes
    payload: bytes
    payload_size: int
    failure: Failure
    mark: Mark
    output: SparseArray
    def __init__(self, padding: _Optional[bytes] = ..., payload: _Optional[bytes] = ..., payload_size: _Optional[int] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., mark: _Optional[_Union[Mark, _Mapping]] = ..., output: _Optional[_Union[SparseArray, _Mapping]] = ...) -> None: ...
