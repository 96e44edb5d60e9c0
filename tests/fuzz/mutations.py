"""Small changes to bytes, to arrays, to protobuf messages and to JSON."""

import copy
import math

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field

from embank_protos.v1 import arrays_pb2
from embank_protos.wire.payload import DTYPES

_BITS_AND_SIGN = {
    Field.CPPTYPE_INT32: (32, True),
    Field.CPPTYPE_INT64: (64, True),
    Field.CPPTYPE_UINT32: (32, False),
    Field.CPPTYPE_UINT64: (64, False),
}
# The fuzzers set the payload themselves, and the padding has no meaning.
_LEFT_ALONE = ("payload", "padding")
_JSON_VALUES = (None, True, "", "1", [], {}, [[]], [0], {"": 0}, 0.5, 1.0, 10**400, "\ud800")


def mutate_bytes(choices, data):
    data = bytearray(data)
    at = choices.below(len(data) + 1)
    size = choices.pick((1, 2, 4, 8, 16, 64))
    match choices.below(8):
        case 0 | 1 if at < len(data):
            data[at] ^= 1 << choices.below(8)
        case 2:
            size = min(size, 8)
            old = int.from_bytes(data[at : at + size], "little")
            data[at : at + size] = (choices.integer(old) % 256**size).to_bytes(size, "little")
        case 3:
            del data[at:]
        case 4:
            del data[at : at + size]
        case 5:
            start = choices.below(len(data))
            data[at:at] = data[start : start + size]
        case 6:
            data[at:] = bytes(len(data) - at)
        case _:
            data[at:at] = choices.bytes(min(size, 8))
    return bytes(data)


def mutate_element(choices, array):
    """In place."""
    if not array.size:
        return
    flat = array.reshape(-1)
    at = choices.below(len(flat))
    if choices.one_in(4):
        flat[at] = flat[choices.below(len(flat))]
    elif array.dtype.kind in "iu":
        flat[at] = _wrapped(
            choices.integer(int(flat[at])), 8 * array.itemsize, array.dtype.kind == "i"
        )
    else:
        with np.errstate(all="ignore"):
            flat[at] = np.float64(choices.real()).astype(array.dtype)


def mutate_call(choices, message, payload):
    """Change a request or a response in place, or a value in its arrays. Returns the payload."""
    kind = choices.below(8)
    if kind < 3 and payload:
        payload = bytearray(payload)
        if arrays := list(_arrays_in(message, payload)):
            mutate_element(choices, choices.pick(arrays))
        return bytes(payload)
    if kind == 3 and payload:
        return mutate_bytes(choices, payload)
    mutate_message(choices, message)
    return payload


def mutate_message(choices, message):
    """Change one field in place, at any depth, so that the message is still valid protobuf."""
    fields = [field for field in message.DESCRIPTOR.fields if field.name not in _LEFT_ALONE]
    present = [field for field, _ in message.ListFields() if field.name not in _LEFT_ALONE]
    inner = [field for field in present if field.message_type]
    field = choices.pick(choices.pick((inner, inner, present, fields)) or fields)
    value = getattr(message, field.name)
    if choices.one_in(12):
        message.ClearField(field.name)
    elif field.message_type and field.message_type.GetOptions().map_entry:
        _mutate_map(choices, value)
    elif hasattr(value, "append"):
        _mutate_repeated(choices, field, value)
    elif field.message_type:
        mutate_message(choices, value)
    else:
        setattr(message, field.name, _scalar(choices, field, value))


def mutate_json(choices, value):
    """A changed copy. It shares the parts that did not change."""
    if isinstance(value, dict | list) and value and not choices.one_in(12):
        value = copy.copy(value)
        keys = list(value) if isinstance(value, dict) else range(len(value))
        key = choices.pick(keys)
        match choices.below(16):
            case 15:
                del value[key]
            case 14 if isinstance(value, dict):
                value[choices.text(key)] = value[key]
            case 14:
                value.insert(key, value[key])
            case 13:
                value[key] = value[choices.pick(keys)]
            case _:
                value[key] = mutate_json(choices, value[key])
        return value
    if choices.one_in(3):
        return choices.pick(_JSON_VALUES)
    if isinstance(value, str):
        # Protobuf's JSON has 64-bit integers as strings.
        return str(choices.integer(int(value))) if value.isdecimal() else choices.text(value)
    return choices.integer(value) if isinstance(value, int) else choices.real()


def _mutate_map(choices, entries):
    key = choices.pick(sorted(entries) or [""])
    if choices.one_in(3):
        key = choices.text(key)
    if isinstance(entries[key], str):
        entries[key] = choices.text(entries[key])
    else:
        mutate_message(choices, entries[key])


def _mutate_repeated(choices, field, items):
    at = choices.below(len(items))
    kind = choices.below(8)
    if not items and field.message_type:
        mutate_message(choices, items.add())
    elif not items:
        items.append(_scalar(choices, field, "" if field.type == field.TYPE_STRING else 0))
    elif kind == 7:
        del items[at]
    elif kind == 6:
        items.extend([items[at]] * choices.pick((1, 1, 2, 40)))
    elif field.message_type:
        mutate_message(choices, items[at])
    else:
        items[at] = _scalar(choices, field, items[at])


def _scalar(choices, field, old):
    if field.cpp_type in _BITS_AND_SIGN:
        return _wrapped(choices.integer(old), *_BITS_AND_SIGN[field.cpp_type])
    if field.enum_type:
        return choices.below(len(field.enum_type.values) + 2) - 1
    if isinstance(old, bool):
        return not old
    if isinstance(old, bytes):
        return mutate_bytes(choices, old)
    if isinstance(old, str):
        return choices.text(old)
    return float(choices.below(10)) if choices.one_in(3) else choices.real()


def _wrapped(number, bits, signed):
    shift = 2 ** (bits - 1) if signed else 0
    return (number + shift) % 2**bits - shift


def _arrays_in(message, payload):
    """Flat, writable views of the arrays that a message describes, if they are within bounds."""
    if isinstance(message, arrays_pb2.Array):
        count = math.prod(message.shape)
        dtype = DTYPES.get(message.dtype)
        if dtype is not None and count and message.offset + count * dtype.itemsize <= len(payload):
            yield np.frombuffer(payload, dtype, count, message.offset)
        return
    for field, value in message.ListFields():
        if not field.message_type:
            continue
        if field.message_type.GetOptions().map_entry:
            items = [value[key] for key in sorted(value) if not isinstance(value[key], str)]
        else:
            items = value if hasattr(value, "append") else [value]
        for item in items:
            yield from _arrays_in(item, payload)
