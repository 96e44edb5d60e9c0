"""Mutations of a safetensors file."""

import json

from tests.fuzz.mutations import mutate_bytes, mutate_json

_CODES = ("F32", "F64", "F16", "BF16", "F8_E4M3", "I64", "I32", "U64", "U8", "BOOL", "F4", "C64")
_ODD_SHAPES = ([], [0], [0, 2], [2, 0], [0, 2**62], [2**62, 0], [2**64, 0], [0] * 70)


def mutate_tensor_file(choices, data):
    """Mostly of the header's JSON, whose length is then repaired."""
    end = 8 + int.from_bytes(data[:8], "little")
    try:
        header = json.loads(data[8:end])
        tensor = header[choices.pick(list(header))]
        shape = list(tensor["shape"])
    except (ValueError, TypeError, LookupError, RecursionError):  # After an earlier mutation.
        return mutate_bytes(choices, data)
    body = data[end:]
    match choices.below(10):
        case 9:
            return mutate_bytes(choices, data)
        case 8:
            body = mutate_bytes(choices, body)
        case 7:
            tensor["dtype"] = choices.pick(_CODES)
        case 6:
            tensor["shape"] = choices.pick((shape[::-1], [*shape, 1], [1, *shape]))
        case 5:  # Tensors without elements, which any offsets seem to suit.
            for other in header.values() if choices.one_in(2) else [tensor]:
                if isinstance(other, dict) and "shape" in other:
                    other.update(shape=choices.pick(_ODD_SHAPES), data_offsets=[0, 0])
            body = choices.pick((body, b""))
        case _:
            header = mutate_json(choices, header)
    text = json.dumps(header).encode()
    if choices.one_in(16):
        text = choices.pick((mutate_bytes(choices, text), b"[" * 100_000))
    return len(text).to_bytes(8, "little") + text + body
