from embank_protos.v1 import arrays_pb2 as _arrays_pb2
from embank_protos.v1 import rule_pb2 as _rule_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Storage(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STORAGE_UNSPECIFIED: _ClassVar[Storage]
    STORAGE_DISK: _ClassVar[Storage]
    STORAGE_HOST: _ClassVar[Storage]

class Stage(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STAGE_UNSPECIFIED: _ClassVar[Stage]
    STAGE_CREATING: _ClassVar[Stage]
    STAGE_FILLING: _ClassVar[Stage]
    STAGE_LOADING: _ClassVar[Stage]
    STAGE_READY: _ClassVar[Stage]
    STAGE_DROPPING: _ClassVar[Stage]
    STAGE_RENAMING: _ClassVar[Stage]
    STAGE_REPLACED: _ClassVar[Stage]
STORAGE_UNSPECIFIED: Storage
STORAGE_DISK: Storage
STORAGE_HOST: Storage
STAGE_UNSPECIFIED: Stage
STAGE_CREATING: Stage
STAGE_FILLING: Stage
STAGE_LOADING: Stage
STAGE_READY: Stage
STAGE_DROPPING: Stage
STAGE_RENAMING: Stage
STAGE_REPLACED: Stage

class Init(_message.Message):
    __slots__ = ("normal", "uniform", "constant")
    class Normal(_message.Message):
        __slots__ = ("mean", "std")
        MEAN_FIELD_NUMBER: _ClassVar[int]
        STD_FIELD_NUMBER: _ClassVar[int]
        mean: float
        std: float
        def __init__(self, mean: _Optional[float] = ..., std: _Optional[float] = ...) -> None: ...
    class Uniform(_message.Message):
        __slots__ = ("low", "high")
        LOW_FIELD_NUMBER: _ClassVar[int]
        HIGH_FIELD_NUMBER: _ClassVar[int]
        low: float
        high: float
        def __init__(self, low: _Optional[float] = ..., high: _Optional[float] = ...) -> None: ...
    NORMAL_FIELD_NUMBER: _ClassVar[int]
    UNIFORM_FIELD_NUMBER: _ClassVar[int]
    CONSTANT_FIELD_NUMBER: _ClassVar[int]
    normal: Init.Normal
    uniform: Init.Uniform
    constant: float
    def __init__(self, normal: _Optional[_Union[Init.Normal, _Mapping]] = ..., uniform: _Optional[_Union[Init.Uniform, _Mapping]] = ..., constant: _Optional[float] = ...) -> None: ...

class Parameter(_message.Message):
    __slots__ = ("shape",)
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, shape: _Optional[_Iterable[int]] = ...) -> None: ...

class TableSpec(_message.Message):
    __slots__ = ("name", "dim", "rows", "dtype", "master_weights", "init", "seed", "rule", "admit_after", "max_rows", "expire_after", "unknown_zeros", "parameter", "shard_count", "auto_shards", "storage")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIM_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    MASTER_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    INIT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    RULE_FIELD_NUMBER: _ClassVar[int]
    ADMIT_AFTER_FIELD_NUMBER: _ClassVar[int]
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    EXPIRE_AFTER_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_ZEROS_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_FIELD_NUMBER: _ClassVar[int]
    SHARD_COUNT_FIELD_NUMBER: _ClassVar[int]
    AUTO_SHARDS_FIELD_NUMBER: _ClassVar[int]
    STORAGE_FIELD_NUMBER: _ClassVar[int]
    name: str
    dim: int
    rows: int
    dtype: _arrays_pb2.DType
    master_weights: bool
    init: Init
    seed: int
    rule: _rule_pb2.Rule
    admit_after: int
    max_rows: int
    expire_after: float
    unknown_zeros: bool
    parameter: Parameter
    shard_count: int
    auto_shards: bool
    storage: Storage
    def __init__(self, name: _Optional[str] = ..., dim: _Optional[int] = ..., rows: _Optional[int] = ..., dtype: _Optional[_Union[_arrays_pb2.DType, str]] = ..., master_weights: bool = ..., init: _Optional[_Union[Init, _Mapping]] = ..., seed: _Optional[int] = ..., rule: _Optional[_Union[_rule_pb2.Rule, _Mapping]] = ..., admit_after: _Optional[int] = ..., max_rows: _Optional[int] = ..., expire_after: _Optional[float] = ..., unknown_zeros: bool = ..., parameter: _Optional[_Union[Parameter, _Mapping]] = ..., shard_count: _Optional[int] = ..., auto_shards: bool = ..., storage: _Optional[_Union[Storage, str]] = ...) -> None: ...

class UpdateMode(_message.Message):
    __slots__ = ("asynchronous", "synchronous")
    class Async(_message.Message):
        __slots__ = ("max_staleness",)
        MAX_STALENESS_FIELD_NUMBER: _ClassVar[int]
        max_staleness: int
        def __init__(self, max_staleness: _Optional[int] = ...) -> None: ...
    class Sync(_message.Message):
        __slots__ = ("trainers", "mean", "timeout_seconds")
        TRAINERS_FIELD_NUMBER: _ClassVar[int]
        MEAN_FIELD_NUMBER: _ClassVar[int]
        TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
        trainers: int
        mean: bool
        timeout_seconds: float
        def __init__(self, trainers: _Optional[int] = ..., mean: bool = ..., timeout_seconds: _Optional[float] = ...) -> None: ...
    ASYNCHRONOUS_FIELD_NUMBER: _ClassVar[int]
    SYNCHRONOUS_FIELD_NUMBER: _ClassVar[int]
    asynchronous: UpdateMode.Async
    synchronous: UpdateMode.Sync
    def __init__(self, asynchronous: _Optional[_Union[UpdateMode.Async, _Mapping]] = ..., synchronous: _Optional[_Union[UpdateMode.Sync, _Mapping]] = ...) -> None: ...

class TableInfo(_message.Message):
    __slots__ = ("id", "lineage", "spec", "stage", "mode", "hyperparameters", "rows", "bytes", "updates", "writes", "placement", "renamed_from", "rename", "host_bytes")
    ID_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    HYPERPARAMETERS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    WRITES_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    RENAMED_FROM_FIELD_NUMBER: _ClassVar[int]
    RENAME_FIELD_NUMBER: _ClassVar[int]
    HOST_BYTES_FIELD_NUMBER: _ClassVar[int]
    id: int
    lineage: int
    spec: TableSpec
    stage: Stage
    mode: UpdateMode
    hyperparameters: _containers.RepeatedCompositeFieldContainer[_rule_pb2.Hyperparameter]
    rows: int
    bytes: int
    updates: int
    writes: int
    placement: _containers.RepeatedScalarFieldContainer[int]
    renamed_from: int
    rename: Rename
    host_bytes: int
    def __init__(self, id: _Optional[int] = ..., lineage: _Optional[int] = ..., spec: _Optional[_Union[TableSpec, _Mapping]] = ..., stage: _Optional[_Union[Stage, str]] = ..., mode: _Optional[_Union[UpdateMode, _Mapping]] = ..., hyperparameters: _Optional[_Iterable[_Union[_rule_pb2.Hyperparameter, _Mapping]]] = ..., rows: _Optional[int] = ..., bytes: _Optional[int] = ..., updates: _Optional[int] = ..., writes: _Optional[int] = ..., placement: _Optional[_Iterable[int]] = ..., renamed_from: _Optional[int] = ..., rename: _Optional[_Union[Rename, _Mapping]] = ..., host_bytes: _Optional[int] = ...) -> None: ...

class Rename(_message.Message):
    __slots__ = ("table", "old_name", "new_id", "new_name", "replaces")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    OLD_NAME_FIELD_NUMBER: _ClassVar[int]
    NEW_ID_FIELD_NUMBER: _ClassVar[int]
    NEW_NAME_FIELD_NUMBER: _ClassVar[int]
    REPLACES_FIELD_NUMBER: _ClassVar[int]
    table: int
    old_name: str
    new_id: int
    new_name: str
    replaces: int
    def __init__(self, table: _Optional[int] = ..., old_name: _Optional[str] = ..., new_id: _Optional[int] = ..., new_name: _Optional[str] = ..., replaces: _Optional[int] = ...) -> None: ...

class RenameTable(_message.Message):
    __slots__ = ("step", "rename")
    class Step(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STEP_UNSPECIFIED: _ClassVar[RenameTable.Step]
        STEP_ASK: _ClassVar[RenameTable.Step]
        STEP_BEGIN: _ClassVar[RenameTable.Step]
        STEP_SWITCH: _ClassVar[RenameTable.Step]
    STEP_UNSPECIFIED: RenameTable.Step
    STEP_ASK: RenameTable.Step
    STEP_BEGIN: RenameTable.Step
    STEP_SWITCH: RenameTable.Step
    STEP_FIELD_NUMBER: _ClassVar[int]
    RENAME_FIELD_NUMBER: _ClassVar[int]
    step: RenameTable.Step
    rename: Rename
    def __init__(self, step: _Optional[_Union[RenameTable.Step, str]] = ..., rename: _Optional[_Union[Rename, _Mapping]] = ...) -> None: ...
