from embank_protos.v1 import shard_pb2 as _shard_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PromoteRequest(_message.Message):
    __slots__ = ("force",)
    FORCE_FIELD_NUMBER: _ClassVar[int]
    force: bool
    def __init__(self, force: bool = ...) -> None: ...

class PromoteResponse(_message.Message):
    __slots__ = ("standing", "message")
    STANDING_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    standing: _shard_pb2.Standing
    message: str
    def __init__(self, standing: _Optional[_Union[_shard_pb2.Standing, _Mapping]] = ..., message: _Optional[str] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("process", "folder", "address", "failover_after")
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    FAILOVER_AFTER_FIELD_NUMBER: _ClassVar[int]
    process: int
    folder: int
    address: str
    failover_after: float
    def __init__(self, process: _Optional[int] = ..., folder: _Optional[int] = ..., address: _Optional[str] = ..., failover_after: _Optional[float] = ...) -> None: ...

class Leadership(_message.Message):
    __slots__ = ("serial", "term", "leader", "standby", "floor")
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    TERM_FIELD_NUMBER: _ClassVar[int]
    LEADER_FIELD_NUMBER: _ClassVar[int]
    STANDBY_FIELD_NUMBER: _ClassVar[int]
    FLOOR_FIELD_NUMBER: _ClassVar[int]
    serial: int
    term: int
    leader: Member
    standby: Member
    floor: _shard_pb2.Mark
    def __init__(self, serial: _Optional[int] = ..., term: _Optional[int] = ..., leader: _Optional[_Union[Member, _Mapping]] = ..., standby: _Optional[_Union[Member, _Mapping]] = ..., floor: _Optional[_Union[_shard_pb2.Mark, _Mapping]] = ...) -> None: ...

class GreetRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Greeting(_message.Message):
    __slots__ = ("member", "shard", "shards", "cluster", "lineage", "term", "mark", "leads", "follows", "peer")
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    TERM_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    LEADS_FIELD_NUMBER: _ClassVar[int]
    FOLLOWS_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    member: Member
    shard: int
    shards: int
    cluster: str
    lineage: int
    term: int
    mark: _shard_pb2.Mark
    leads: bool
    follows: bool
    peer: str
    def __init__(self, member: _Optional[_Union[Member, _Mapping]] = ..., shard: _Optional[int] = ..., shards: _Optional[int] = ..., cluster: _Optional[str] = ..., lineage: _Optional[int] = ..., term: _Optional[int] = ..., mark: _Optional[_Union[_shard_pb2.Mark, _Mapping]] = ..., leads: bool = ..., follows: bool = ..., peer: _Optional[str] = ...) -> None: ...

class ReplicaFolder(_message.Message):
    __slots__ = ("folder", "address")
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    folder: int
    address: str
    def __init__(self, folder: _Optional[int] = ..., address: _Optional[str] = ...) -> None: ...

class Acquaintance(_message.Message):
    __slots__ = ("lineage", "term", "replicas", "is_copy")
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    TERM_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    IS_COPY_FIELD_NUMBER: _ClassVar[int]
    lineage: int
    term: int
    replicas: _containers.RepeatedCompositeFieldContainer[ReplicaFolder]
    is_copy: bool
    def __init__(self, lineage: _Optional[int] = ..., term: _Optional[int] = ..., replicas: _Optional[_Iterable[_Union[ReplicaFolder, _Mapping]]] = ..., is_copy: bool = ...) -> None: ...

class HeartbeatRequest(_message.Message):
    __slots__ = ("leader", "standby", "replicas")
    LEADER_FIELD_NUMBER: _ClassVar[int]
    STANDBY_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    leader: Greeting
    standby: int
    replicas: _containers.RepeatedCompositeFieldContainer[ReplicaFolder]
    def __init__(self, leader: _Optional[_Union[Greeting, _Mapping]] = ..., standby: _Optional[int] = ..., replicas: _Optional[_Iterable[_Union[ReplicaFolder, _Mapping]]] = ...) -> None: ...

class HeartbeatResponse(_message.Message):
    __slots__ = ("greeting", "acknowledged", "busy", "note")
    GREETING_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    greeting: Greeting
    acknowledged: bool
    busy: bool
    note: str
    def __init__(self, greeting: _Optional[_Union[Greeting, _Mapping]] = ..., acknowledged: bool = ..., busy: bool = ..., note: _Optional[str] = ...) -> None: ...

class Abilities(_message.Message):
    __slots__ = ("device", "memory_limit_bytes", "max_call_bytes", "max_clients", "format_version")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_CALL_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_CLIENTS_FIELD_NUMBER: _ClassVar[int]
    FORMAT_VERSION_FIELD_NUMBER: _ClassVar[int]
    device: str
    memory_limit_bytes: int
    max_call_bytes: int
    max_clients: int
    format_version: int
    def __init__(self, device: _Optional[str] = ..., memory_limit_bytes: _Optional[int] = ..., max_call_bytes: _Optional[int] = ..., max_clients: _Optional[int] = ..., format_version: _Optional[int] = ...) -> None: ...

class FeedRequest(_message.Message):
    __slots__ = ("follower", "abilities", "may_copy", "logged", "purged", "purge_failure", "idle_seconds")
    FOLLOWER_FIELD_NUMBER: _ClassVar[int]
    ABILITIES_FIELD_NUMBER: _ClassVar[int]
    MAY_COPY_FIELD_NUMBER: _ClassVar[int]
    LOGGED_FIELD_NUMBER: _ClassVar[int]
    PURGED_FIELD_NUMBER: _ClassVar[int]
    PURGE_FAILURE_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    follower: Greeting
    abilities: Abilities
    may_copy: bool
    logged: int
    purged: int
    purge_failure: str
    idle_seconds: float
    def __init__(self, follower: _Optional[_Union[Greeting, _Mapping]] = ..., abilities: _Optional[_Union[Abilities, _Mapping]] = ..., may_copy: bool = ..., logged: _Optional[int] = ..., purged: _Optional[int] = ..., purge_failure: _Optional[str] = ..., idle_seconds: _Optional[float] = ...) -> None: ...

class FeedMessage(_message.Message):
    __slots__ = ("padding", "payload", "payload_size", "leader", "snapshot_version", "section", "record", "ends_snapshot", "ends_batch", "is_current", "clock")
    PADDING_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_SIZE_FIELD_NUMBER: _ClassVar[int]
    LEADER_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_VERSION_FIELD_NUMBER: _ClassVar[int]
    SECTION_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    ENDS_SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    ENDS_BATCH_FIELD_NUMBER: _ClassVar[int]
    IS_CURRENT_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    padding: bytes
    payload: bytes
    payload_size: int
    leader: Greeting
    snapshot_version: int
    section: bytes
    record: bytes
    ends_snapshot: bool
    ends_batch: bool
    is_current: bool
    clock: float
    def __init__(self, padding: _Optional[bytes] = ..., payload: _Optional[bytes] = ..., payload_size: _Optional[int] = ..., leader: _Optional[_Union[Greeting, _Mapping]] = ..., snapshot_version: _Optional[int] = ..., section: _Optional[bytes] = ..., record: _Optional[bytes] = ..., ends_snapshot: bool = ..., ends_batch: bool = ..., is_current: bool = ..., clock: _Optional[float] = ...) -> None: ...
