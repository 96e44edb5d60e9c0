from embank_protos.v1 import arrays_pb2 as _arrays_pb2
from embank_protos.v1 import rule_pb2 as _rule_pb2
from embank_protos.v1 import table_pb2 as _table_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class MovePhase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    MOVE_PHASE_UNSPECIFIED: _ClassVar[MovePhase]
    MOVE_PHASE_COPYING: _ClassVar[MovePhase]
    MOVE_PHASE_FROZEN: _ClassVar[MovePhase]
    MOVE_PHASE_RETIRED: _ClassVar[MovePhase]
    MOVE_PHASE_FINISHED: _ClassVar[MovePhase]
    MOVE_PHASE_RECEIVING: _ClassVar[MovePhase]
    MOVE_PHASE_SEALED: _ClassVar[MovePhase]
MOVE_PHASE_UNSPECIFIED: MovePhase
MOVE_PHASE_COPYING: MovePhase
MOVE_PHASE_FROZEN: MovePhase
MOVE_PHASE_RETIRED: MovePhase
MOVE_PHASE_FINISHED: MovePhase
MOVE_PHASE_RECEIVING: MovePhase
MOVE_PHASE_SEALED: MovePhase

class Site(_message.Message):
    __slots__ = ("cluster", "shards")
    class Shard(_message.Message):
        __slots__ = ("addresses", "peers", "epoch", "position")
        ADDRESSES_FIELD_NUMBER: _ClassVar[int]
        PEERS_FIELD_NUMBER: _ClassVar[int]
        EPOCH_FIELD_NUMBER: _ClassVar[int]
        POSITION_FIELD_NUMBER: _ClassVar[int]
        addresses: _containers.RepeatedScalarFieldContainer[str]
        peers: _containers.RepeatedScalarFieldContainer[str]
        epoch: int
        position: int
        def __init__(self, addresses: _Optional[_Iterable[str]] = ..., peers: _Optional[_Iterable[str]] = ..., epoch: _Optional[int] = ..., position: _Optional[int] = ...) -> None: ...
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    cluster: str
    shards: _containers.RepeatedCompositeFieldContainer[Site.Shard]
    def __init__(self, cluster: _Optional[str] = ..., shards: _Optional[_Iterable[_Union[Site.Shard, _Mapping]]] = ...) -> None: ...

class Origin(_message.Message):
    __slots__ = ("move", "site")
    MOVE_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    move: int
    site: Site
    def __init__(self, move: _Optional[int] = ..., site: _Optional[_Union[Site, _Mapping]] = ...) -> None: ...

class MoveState(_message.Message):
    __slots__ = ("phase", "id", "attempt", "sources", "targets", "max_pause", "since", "origins")
    PHASE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    MAX_PAUSE_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    ORIGINS_FIELD_NUMBER: _ClassVar[int]
    phase: MovePhase
    id: int
    attempt: int
    sources: Site
    targets: Site
    max_pause: float
    since: float
    origins: _containers.RepeatedCompositeFieldContainer[Origin]
    def __init__(self, phase: _Optional[_Union[MovePhase, str]] = ..., id: _Optional[int] = ..., attempt: _Optional[int] = ..., sources: _Optional[_Union[Site, _Mapping]] = ..., targets: _Optional[_Union[Site, _Mapping]] = ..., max_pause: _Optional[float] = ..., since: _Optional[float] = ..., origins: _Optional[_Iterable[_Union[Origin, _Mapping]]] = ...) -> None: ...

class Barrier(_message.Message):
    __slots__ = ("tables", "round", "step", "left", "ranks", "trainers", "open_steps", "missing", "awaited")
    TABLES_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    LEFT_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    TRAINERS_FIELD_NUMBER: _ClassVar[int]
    OPEN_STEPS_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    AWAITED_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedScalarFieldContainer[int]
    round: int
    step: int
    left: _containers.RepeatedScalarFieldContainer[int]
    ranks: _containers.RepeatedScalarFieldContainer[int]
    trainers: _containers.RepeatedScalarFieldContainer[int]
    open_steps: int
    missing: str
    awaited: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tables: _Optional[_Iterable[int]] = ..., round: _Optional[int] = ..., step: _Optional[int] = ..., left: _Optional[_Iterable[int]] = ..., ranks: _Optional[_Iterable[int]] = ..., trainers: _Optional[_Iterable[int]] = ..., open_steps: _Optional[int] = ..., missing: _Optional[str] = ..., awaited: _Optional[_Iterable[int]] = ...) -> None: ...

class MoveReport(_message.Message):
    __slots__ = ("clock", "unsteered_seconds", "reaches_decider", "decider_fault", "free_disk_bytes", "barriers", "needs_token", "read_token_digest")
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    UNSTEERED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REACHES_DECIDER_FIELD_NUMBER: _ClassVar[int]
    DECIDER_FAULT_FIELD_NUMBER: _ClassVar[int]
    FREE_DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
    BARRIERS_FIELD_NUMBER: _ClassVar[int]
    NEEDS_TOKEN_FIELD_NUMBER: _ClassVar[int]
    READ_TOKEN_DIGEST_FIELD_NUMBER: _ClassVar[int]
    clock: float
    unsteered_seconds: float
    reaches_decider: bool
    decider_fault: str
    free_disk_bytes: int
    barriers: _containers.RepeatedCompositeFieldContainer[Barrier]
    needs_token: bool
    read_token_digest: bytes
    def __init__(self, clock: _Optional[float] = ..., unsteered_seconds: _Optional[float] = ..., reaches_decider: bool = ..., decider_fault: _Optional[str] = ..., free_disk_bytes: _Optional[int] = ..., barriers: _Optional[_Iterable[_Union[Barrier, _Mapping]]] = ..., needs_token: bool = ..., read_token_digest: _Optional[bytes] = ...) -> None: ...

class Move(_message.Message):
    __slots__ = ("step", "id", "attempt", "sources", "targets", "max_pause", "origins", "push_interval", "limits", "tables", "arrivals", "barriers", "reason", "exempt")
    class Step(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STEP_UNSPECIFIED: _ClassVar[Move.Step]
        STEP_BEGIN: _ClassVar[Move.Step]
        STEP_RECEIVE: _ClassVar[Move.Step]
        STEP_STEER: _ClassVar[Move.Step]
        STEP_SYNC: _ClassVar[Move.Step]
        STEP_DISCARD: _ClassVar[Move.Step]
        STEP_FREEZE: _ClassVar[Move.Step]
        STEP_THAW: _ClassVar[Move.Step]
        STEP_SEAL: _ClassVar[Move.Step]
        STEP_COMMIT: _ClassVar[Move.Step]
        STEP_ABORT: _ClassVar[Move.Step]
        STEP_FINISH: _ClassVar[Move.Step]
    STEP_UNSPECIFIED: Move.Step
    STEP_BEGIN: Move.Step
    STEP_RECEIVE: Move.Step
    STEP_STEER: Move.Step
    STEP_SYNC: Move.Step
    STEP_DISCARD: Move.Step
    STEP_FREEZE: Move.Step
    STEP_THAW: Move.Step
    STEP_SEAL: Move.Step
    STEP_COMMIT: Move.Step
    STEP_ABORT: Move.Step
    STEP_FINISH: Move.Step
    class Arrival(_message.Message):
        __slots__ = ("table", "mode", "hyperparameters", "updates", "renamed_from")
        TABLE_FIELD_NUMBER: _ClassVar[int]
        MODE_FIELD_NUMBER: _ClassVar[int]
        HYPERPARAMETERS_FIELD_NUMBER: _ClassVar[int]
        UPDATES_FIELD_NUMBER: _ClassVar[int]
        RENAMED_FROM_FIELD_NUMBER: _ClassVar[int]
        table: int
        mode: _table_pb2.UpdateMode
        hyperparameters: _containers.RepeatedCompositeFieldContainer[_rule_pb2.Hyperparameter]
        updates: int
        renamed_from: int
        def __init__(self, table: _Optional[int] = ..., mode: _Optional[_Union[_table_pb2.UpdateMode, _Mapping]] = ..., hyperparameters: _Optional[_Iterable[_Union[_rule_pb2.Hyperparameter, _Mapping]]] = ..., updates: _Optional[int] = ..., renamed_from: _Optional[int] = ...) -> None: ...
    STEP_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    MAX_PAUSE_FIELD_NUMBER: _ClassVar[int]
    ORIGINS_FIELD_NUMBER: _ClassVar[int]
    PUSH_INTERVAL_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    ARRIVALS_FIELD_NUMBER: _ClassVar[int]
    BARRIERS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    EXEMPT_FIELD_NUMBER: _ClassVar[int]
    step: Move.Step
    id: int
    attempt: int
    sources: Site
    targets: Site
    max_pause: float
    origins: _containers.RepeatedCompositeFieldContainer[Origin]
    push_interval: float
    limits: _containers.RepeatedCompositeFieldContainer[Barrier]
    tables: _containers.RepeatedScalarFieldContainer[int]
    arrivals: _containers.RepeatedCompositeFieldContainer[Move.Arrival]
    barriers: _containers.RepeatedCompositeFieldContainer[Barrier]
    reason: str
    exempt: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, step: _Optional[_Union[Move.Step, str]] = ..., id: _Optional[int] = ..., attempt: _Optional[int] = ..., sources: _Optional[_Union[Site, _Mapping]] = ..., targets: _Optional[_Union[Site, _Mapping]] = ..., max_pause: _Optional[float] = ..., origins: _Optional[_Iterable[_Union[Origin, _Mapping]]] = ..., push_interval: _Optional[float] = ..., limits: _Optional[_Iterable[_Union[Barrier, _Mapping]]] = ..., tables: _Optional[_Iterable[int]] = ..., arrivals: _Optional[_Iterable[_Union[Move.Arrival, _Mapping]]] = ..., barriers: _Optional[_Iterable[_Union[Barrier, _Mapping]]] = ..., reason: _Optional[str] = ..., exempt: _Optional[_Iterable[int]] = ...) -> None: ...

class Receive(_message.Message):
    __slots__ = ("parts",)
    class Part(_message.Message):
        __slots__ = ("table", "rows", "removed", "waiting", "update_times")
        TABLE_FIELD_NUMBER: _ClassVar[int]
        ROWS_FIELD_NUMBER: _ClassVar[int]
        REMOVED_FIELD_NUMBER: _ClassVar[int]
        WAITING_FIELD_NUMBER: _ClassVar[int]
        UPDATE_TIMES_FIELD_NUMBER: _ClassVar[int]
        table: int
        rows: _arrays_pb2.Rows
        removed: _arrays_pb2.Array
        waiting: _arrays_pb2.Waiting
        update_times: _arrays_pb2.Array
        def __init__(self, table: _Optional[int] = ..., rows: _Optional[_Union[_arrays_pb2.Rows, _Mapping]] = ..., removed: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ..., waiting: _Optional[_Union[_arrays_pb2.Waiting, _Mapping]] = ..., update_times: _Optional[_Union[_arrays_pb2.Array, _Mapping]] = ...) -> None: ...
    PARTS_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.RepeatedCompositeFieldContainer[Receive.Part]
    def __init__(self, parts: _Optional[_Iterable[_Union[Receive.Part, _Mapping]]] = ...) -> None: ...
