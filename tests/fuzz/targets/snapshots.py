"""A shard's start on a damaged snapshot, or on a damaged segment or list of segments.

With the checksums left alone, it must refuse unless the file is as it was. With them repaired, it
must refuse, or start and work.
"""

import contextlib
import json
import math

import numpy as np
from google.protobuf.message import DecodeError

from embank_protos.v1 import table_pb2
from tests.fuzz import data_folders
from tests.fuzz.mutations import mutate_bytes, mutate_element, mutate_json, mutate_message

_DTYPES = ("int64", "uint64", "int32", "uint8", "float64", "float32", "bfloat16", "bool", "O", "U1")


def _mutate_section(choices, fields, payload):
    try:
        values = json.loads(fields)
        arrays = {name: _read(layout, payload) for name, layout in values["arrays"].items()}
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
        return [fields, payload]  # After an earlier mutation.
    kind = choices.below(12)
    if kind == 11:
        return [mutate_bytes(choices, fields), payload]
    if kind == 10:
        return [fields, mutate_bytes(choices, payload)]
    if kind > 6 or not arrays:
        return [json.dumps(mutate_json(choices, values)).encode(), payload]
    name = choices.pick(list(arrays))
    if kind == 6:
        values["arrays"][name]["dtype"] = choices.pick(_DTYPES)
        return [json.dumps(values).encode(), payload]
    if kind == 5 and arrays[name].ndim:
        doubled = np.concatenate([arrays[name]] * 2)
        arrays[name] = doubled[: choices.below(len(doubled) + 1)]
    elif kind > 2 and values.get("kind") == "rows" and np.ndim(arrays.get("rows.values")):
        # The form that a snapshot has for rows which a change made it copy early.
        first = np.zeros(1, np.int64)
        mutate_element(choices, first)
        arrays["positions"] = first * choices.below(2) + np.arange(len(arrays["rows.values"]))
        if choices.one_in(2):
            mutate_element(choices, arrays["positions"])
    elif name == "info":
        with contextlib.suppress(DecodeError):
            info = table_pb2.TableInfo.FromString(arrays[name].tobytes())
            mutate_message(choices, info)
            arrays[name] = np.frombuffer(info.SerializeToString(deterministic=True), np.uint8)
    else:
        mutate_element(choices, arrays[name])
    return data_folders.section_frame(values, arrays)


def _read(layout, payload):
    dtype = np.dtype(layout["dtype"])
    if dtype.kind not in "iuf" and dtype.name != "bfloat16":
        raise TypeError(dtype)
    flat = np.frombuffer(payload, dtype, math.prod(layout["shape"]), layout["offset"])
    return flat.reshape(layout["shape"]).copy()


@contextlib.contextmanager
def fuzzer(scratch, outcomes):
    folder = scratch / "data"
    samples = []
    for stored in data_folders.stored_folders("snapshot") + data_folders.stored_folders("segments"):
        with data_folders.start(folder, stored, {}) as shard:
            samples.append((stored, shard.contents()))

    def run(choices):
        stored, contents = choices.pick([samples[0], *samples])
        names = sorted(name for name in stored.files if name.startswith("snapshot"))
        name = choices.pick([*names, "manifest"]) if len(names) > 1 else names[0]
        data = stored.files[name]
        if choices.one_in(8):
            changed = {name: mutate_bytes(choices, data)}
            allowed = [contents] if changed[name] == data else []
        else:
            mutate = data_folders.mutate_manifest if name == "manifest" else _mutate_section
            changed = {name: data_folders.mutate_file(choices, data, mutate)}
            allowed = None
        outcomes[data_folders.outcome_of_start(folder, stored, changed, allowed)] += 1

    yield run
