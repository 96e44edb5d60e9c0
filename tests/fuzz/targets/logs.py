"""A shard's start on a damaged log, or a damaged manifest of its folder.

With the checksums left alone, it must refuse or hold just the changes before the damage. With them
repaired, it must refuse, or start and work.
"""

import contextlib
import struct

from google.protobuf.message import DecodeError

from embank_protos.v1 import shard_pb2 as pb
from tests.fuzz import data_folders
from tests.fuzz.mutations import mutate_bytes, mutate_call

_STAMP = struct.Struct("<QQd")  # epoch, position, time


def _mutate_record(choices, fields, payload):
    try:
        epoch, position, time = _STAMP.unpack_from(fields)
        request = pb.ChangeRequest.FromString(fields[_STAMP.size :])
    except (struct.error, DecodeError):  # After an earlier mutation.
        return [fields, payload]
    match choices.below(12):
        case 11:
            return [mutate_bytes(choices, fields), payload]
        case 10:
            epoch = choices.integer(epoch) % 2**64
        case 9:
            position = choices.integer(position) % 2**64
        case 8:
            time = choices.real()
        case _:
            payload = mutate_call(choices, request, payload)
    stamp = _STAMP.pack(epoch, position, time)
    return [stamp + request.SerializeToString(deterministic=True), payload]


def _whole_frames(original, damaged):
    """How many frames precede the damage."""
    _, frames = data_folders.split_file(original)
    end = data_folders.HEAD_BYTES
    for count, (fields, payload) in enumerate(frames):
        end += data_folders.HEADER_BYTES + len(fields) + len(payload)
        if damaged[:end] != original[:end]:
            return count
    return len(frames)


def _history(folder, stored):
    """What the shard holds after each number of the log's changes."""
    name = stored.name_of("log")
    head, frames = data_folders.split_file(stored.files[name])
    history = []
    for count in range(len(frames) + 1):
        shorter = data_folders.join_file(head, frames[:count])
        with data_folders.start(folder, stored, {name: shorter}) as shard:
            history.append(shard.contents())
    return history


@contextlib.contextmanager
def fuzzer(scratch, outcomes):
    folder = scratch / "data"
    samples = [(stored, _history(folder, stored)) for stored in data_folders.stored_folders("log")]

    def run(choices):
        stored, history = choices.pick([samples[0], *samples])
        name = "manifest" if choices.one_in(8) else stored.name_of("log")
        data = stored.files[name]
        if choices.one_in(4):
            changed = {name: mutate_bytes(choices, data)}
            allowed = [history[-1 if name == "manifest" else _whole_frames(data, changed[name])]]
        else:
            mutate = data_folders.mutate_manifest if name == "manifest" else _mutate_record
            changed = {name: data_folders.mutate_file(choices, data, mutate)}
            allowed = None
        outcomes[data_folders.outcome_of_start(folder, stored, changed, allowed)] += 1

    yield run
