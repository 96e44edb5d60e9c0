from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Op(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OP_UNSPECIFIED: _ClassVar[Op]
    OP_OPERAND: _ClassVar[Op]
    OP_SCALAR: _ClassVar[Op]
    OP_CONSTANT: _ClassVar[Op]
    OP_NEGATE: _ClassVar[Op]
    OP_ABS: _ClassVar[Op]
    OP_SIGN: _ClassVar[Op]
    OP_SQRT: _ClassVar[Op]
    OP_EXP: _ClassVar[Op]
    OP_LOG: _ClassVar[Op]
    OP_ADD: _ClassVar[Op]
    OP_SUBTRACT: _ClassVar[Op]
    OP_MULTIPLY: _ClassVar[Op]
    OP_DIVIDE: _ClassVar[Op]
    OP_POWER: _ClassVar[Op]
    OP_MINIMUM: _ClassVar[Op]
    OP_MAXIMUM: _ClassVar[Op]
    OP_STORED: _ClassVar[Op]
    OP_LESS: _ClassVar[Op]
    OP_LESS_EQUAL: _ClassVar[Op]
    OP_EQUAL: _ClassVar[Op]
    OP_NOT: _ClassVar[Op]
    OP_AND: _ClassVar[Op]
    OP_OR: _ClassVar[Op]
    OP_WHERE: _ClassVar[Op]
    OP_ROW_SUM: _ClassVar[Op]
    OP_ROW_MEAN: _ClassVar[Op]
    OP_ROW_MAX: _ClassVar[Op]

class SlotKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SLOT_KIND_UNSPECIFIED: _ClassVar[SlotKind]
    SLOT_KIND_ELEMENT: _ClassVar[SlotKind]
    SLOT_KIND_ROW: _ClassVar[SlotKind]
    SLOT_KIND_COUNTER: _ClassVar[SlotKind]

class ClipKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CLIP_KIND_UNSPECIFIED: _ClassVar[ClipKind]
    CLIP_KIND_VALUE: _ClassVar[ClipKind]
    CLIP_KIND_NORM: _ClassVar[ClipKind]
    CLIP_KIND_GLOBAL_NORM: _ClassVar[ClipKind]
OP_UNSPECIFIED: Op
OP_OPERAND: Op
OP_SCALAR: Op
OP_CONSTANT: Op
OP_NEGATE: Op
OP_ABS: Op
OP_SIGN: Op
OP_SQRT: Op
OP_EXP: Op
OP_LOG: Op
OP_ADD: Op
OP_SUBTRACT: Op
OP_MULTIPLY: Op
OP_DIVIDE: Op
OP_POWER: Op
OP_MINIMUM: Op
OP_MAXIMUM: Op
OP_STORED: Op
OP_LESS: Op
OP_LESS_EQUAL: Op
OP_EQUAL: Op
OP_NOT: Op
OP_AND: Op
OP_OR: Op
OP_WHERE: Op
OP_ROW_SUM: Op
OP_ROW_MEAN: Op
OP_ROW_MAX: Op
SLOT_KIND_UNSPECIFIED: SlotKind
SLOT_KIND_ELEMENT: SlotKind
SLOT_KIND_ROW: SlotKind
SLOT_KIND_COUNTER: SlotKind
CLIP_KIND_UNSPECIFIED: ClipKind
CLIP_KIND_VALUE: ClipKind
CLIP_KIND_NORM: ClipKind
CLIP_KIND_GLOBAL_NORM: ClipKind

class Node(_message.Message):
    __slots__ = ("op", "args", "value")
    OP_FIELD_NUMBER: _ClassVar[int]
    ARGS_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    op: Op
    args: _containers.RepeatedScalarFieldContainer[int]
    value: float
    def __init__(self, op: _Optional[_Union[Op, str]] = ..., args: _Optional[_Iterable[int]] = ..., value: _Optional[float] = ...) -> None: ...

class Slot(_message.Message):
    __slots__ = ("name", "kind", "first_value", "node")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    FIRST_VALUE_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: SlotKind
    first_value: float
    node: int
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[_Union[SlotKind, str]] = ..., first_value: _Optional[float] = ..., node: _Optional[int] = ...) -> None: ...

class Hyperparameter(_message.Message):
    __slots__ = ("name", "values", "is_tuple")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    IS_TUPLE_FIELD_NUMBER: _ClassVar[int]
    name: str
    values: _containers.RepeatedScalarFieldContainer[float]
    is_tuple: bool
    def __init__(self, name: _Optional[str] = ..., values: _Optional[_Iterable[float]] = ..., is_tuple: bool = ...) -> None: ...

class Requirement(_message.Message):
    __slots__ = ("text", "node")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    text: str
    node: int
    def __init__(self, text: _Optional[str] = ..., node: _Optional[int] = ...) -> None: ...

class Rule(_message.Message):
    __slots__ = ("name", "nodes", "weight_node", "slots", "hyperparameters", "settings", "checks", "requirements", "clip", "clip_limit")
    class SettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_NODE_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    HYPERPARAMETERS_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    CHECKS_FIELD_NUMBER: _ClassVar[int]
    REQUIREMENTS_FIELD_NUMBER: _ClassVar[int]
    CLIP_FIELD_NUMBER: _ClassVar[int]
    CLIP_LIMIT_FIELD_NUMBER: _ClassVar[int]
    name: str
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    weight_node: int
    slots: _containers.RepeatedCompositeFieldContainer[Slot]
    hyperparameters: _containers.RepeatedCompositeFieldContainer[Hyperparameter]
    settings: _containers.ScalarMap[str, str]
    checks: _containers.RepeatedCompositeFieldContainer[Node]
    requirements: _containers.RepeatedCompositeFieldContainer[Requirement]
    clip: ClipKind
    clip_limit: float
    def __init__(self, name: _Optional[str] = ..., nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., weight_node: _Optional[int] = ..., slots: _Optional[_Iterable[_Union[Slot, _Mapping]]] = ..., hyperparameters: _Optional[_Iterable[_Union[Hyperparameter, _Mapping]]] = ..., settings: _Optional[_Mapping[str, str]] = ..., checks: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., requirements: _Optional[_Iterable[_Union[Requirement, _Mapping]]] = ..., clip: _Optional[_Union[ClipKind, str]] = ..., clip_limit: _Optional[float] = ...) -> None: ...
