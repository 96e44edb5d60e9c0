from embank_protos.v1 import shard_pb2 as _shard_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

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
