"""Frames whose checksums are right and whose content is wrong."""

import json
import math
import struct

import numpy as np
import pytest

import embank
from embank_protos.v1 import table_pb2
from embank_server.disk.frames import Frame
from embank_server.disk.sections import decode_section
from tests.fuzz import data_folders
from tests.fuzz.data_folders import HEAD_BYTES, HEADER_BYTES, join_file, split_file
from tests.server.disk.driving import DENSE, OPEN, STEPPED

LOG = data_folders.stored_folders("log")[0]
SNAPSHOT = data_folders.stored_folders("snapshot")[0]


def refusal(folder, stored, kind, edit):
    name = stored.name_of(kind)
    head, frames = split_file(stored.files[name])
    edit(frames)
    with pytest.raises(embank.DataLoss, match=f"{name} is damaged") as refused:
        data_folders.start(folder, stored, {name: join_file(head, frames)})
    return str(refused.value)


def section_of(frame):
    return decode_section(Frame(frame[0], memoryview(frame[1])))


def place_of(frames, kind, table=None):
    for place, section in enumerate(map(section_of, frames)):
        id = section.values.get("table")
        if section.kind == "table":
            id = table_pb2.TableInfo.FromString(section.arrays["info"].tobytes()).id
        if (section.kind, id) == (kind, table):
            return place
    raise LookupError(kind)


def setting(kind, table, changes):
    """An edit of one section. It gets a value, an array, or a function of the old array."""

    def edit(frames):
        place = place_of(frames, kind, table)
        _, values, arrays = section_of(frames[place])
        for name, new in changes.items():
            if callable(new):
                arrays[name] = new(arrays[name])
            elif isinstance(new, np.ndarray):
                arrays[name] = new
            else:
                values[name] = new
        frames[place] = data_folders.section_frame({"kind": kind, **values}, arrays)

    return edit


def info_with(**fields):
    def changed(array):
        info = table_pb2.TableInfo.FromString(array.tobytes())
        for name, value in fields.items():
            info.ClearField(name)
            info.MergeFrom(table_pb2.TableInfo(**{name: value}))
        return np.frombuffer(info.SerializeToString(), np.uint8)

    return changed


@pytest.mark.parametrize(
    ("kind", "table", "changes", "message"),
    [
        ("shard", None, {"time": math.nan}, "time is nan"),
        ("shard", None, {"position": "7"}, "position is '7', but must be an integer"),
        ("table", DENSE, {"info": np.full(3, 255, np.uint8)}, "info is not a valid TableInfo"),
        ("table", DENSE, {"info": info_with(stage=9)}, "stage is 9"),
        ("table", DENSE, {"info": info_with(updates=2**63)}, f"updates is {2**63}"),
        ("table", DENSE, {"info": info_with(hyperparameters=[])}, "'etas' is missing"),
        ("table", DENSE, {"index.capacity": np.array([9])}, "capacity is 9, but must be from 8"),
        ("table", OPEN, {"index.capacity": np.array([2**40])}, f"capacity is {2**40}"),
        ("table", OPEN, {"index.count": np.array([2])}, "has 3 rows, but its count is 2"),
        ("rows", DENSE, {"start": 2**40}, f"start is {2**40}, but must be from 0 to 0"),
        ("rows", DENSE, {"positions": np.arange(8) << 30}, "must rise, and be from 0 to 7"),
        ("rows", DENSE, {"positions": np.zeros(8, np.int64)}, "must rise"),
        ("rows", DENSE, {"rows.values": lambda old: old[:7]}, "must be (8, 2) of float32"),
        ("rows", DENSE, {"table": 99}, "table is 99"),
        ("rows", OPEN, {"rows.ids": np.array([5, 5, 6])}, "has two rows for one id"),
        ("rows", OPEN, {"rows.update_times": np.full(3, math.nan)}, "update_times must be"),
        ("steps", STEPPED, {"left": np.array([3])}, "a rank is 3, but must be from 0 to 2"),
        ("steps", STEPPED, {"table": DENSE}, "has no steps"),
        ("steps", STEPPED, {"left": np.array([1, 2])}, "an open step that waits for no rank"),
        ("held", STEPPED, {"rank": 1}, "an open step that waits for no rank"),
        ("held", STEPPED, {"ids": np.array([2**40])}, f"{2**40}"),
        ("held", STEPPED, {"rows": np.ones((1, 1), np.float32)}, "must be (1, 2) of float32"),
    ],
)
def test_a_section_that_makes_no_sense_stops_the_start(folder, kind, table, changes, message):
    assert message in refusal(folder, SNAPSHOT, "snapshot", setting(kind, table, changes))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda frames: frames.pop(0), "'table' may not follow the head"),
        (lambda frames: frames.append(frames[-1]), "'end' may not follow end"),
        (lambda frames: frames.insert(1, frames[1]), "the name or the id of an earlier table"),
        (lambda frames: frames.insert(-1, frames[-2]), "some of these positions before"),
        (lambda frames: frames.pop(place_of(frames, "rows", DENSE)), "without position 0"),
        (lambda frames: frames.insert(1, [b"[", b""]), "not a JSON object"),
        (lambda frames: frames.insert(1, [b'{"kind":"x","arrays":{}}', b""]), "its kind is 'x'"),
    ],
)
def test_a_missing_repeated_or_foreign_section_stops_the_start(folder, edit, message):
    assert message in refusal(folder, SNAPSHOT, "snapshot", edit)


@pytest.mark.parametrize(
    ("kind", "table", "changes", "message"),
    [
        ("shard", None, {"counts": np.ones(2, np.uint64)}, "must be (any, 2) of uint64"),
        ("rows", 1, {"rows.holes": np.ones(3, np.uint8)}, "must be (4) of uint8"),
        ("rows", 1, {"rows.holes": np.ones(4, np.uint8)}, "more rows and holes than 4 positions"),
        ("table", 1, {"index.count": np.array([1])}, "has 2 rows, but its count is 1"),
    ],
)
def test_holes_that_make_no_sense_stop_the_start(start, folder, kind, table, changes, message):
    with start() as shard:
        shard.create(1, rows=None)
        shard.write(1, [5, 6, 7, 8], 1.0)
        shard.delete(1, [7])
        assert shard.disk.snapshot()
    files = {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "lock"}
    stored = data_folders.Stored(files, {})
    assert message in refusal(folder, stored, "snapshot", setting(kind, table, changes))


@pytest.mark.parametrize("wrong", [{"offset": -16}, {"offset": 1}, {"shape": [2**40, 2]}])
def test_an_array_outside_its_payload_stops_the_start(folder, wrong):
    def edit(frames):
        fields = json.loads(frames[0][0])
        fields["arrays"]["clients"] |= wrong
        frames[0][0] = json.dumps(fields).encode()

    assert "must be aligned and lie within" in refusal(folder, SNAPSHOT, "snapshot", edit)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fields: fields[:10], "not a mark, a time and a ChangeRequest"),
        (lambda fields: fields + b"\xff", "not a mark, a time and a ChangeRequest"),
        (lambda fields: fields[:16] + struct.pack("<d", math.inf) + fields[24:], "time is inf"),
    ],
)
def test_a_record_that_makes_no_sense_is_named_by_the_byte_to_cut_at(folder, change, message):
    def edit(frames):
        frames[1][0] = change(frames[1][0])

    first = split_file(LOG.files[LOG.name_of("log")])[1][0]
    said = refusal(folder, LOG, "log", edit)
    assert f"the frame at byte {HEAD_BYTES + HEADER_BYTES + sum(map(len, first))} " in said
    assert message in said
