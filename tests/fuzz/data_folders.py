"""The stored data folders of each format version, damaged, and a shard's start on one.

Files are taken apart and put together as docs/storage.md describes them.
"""

import contextlib
import json
import shutil
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

import embank
from embank_protos.v1 import table_pb2
from tests.fuzz.mutations import mutate_bytes, mutate_json
from tests.fuzz.verdicts import Unclear, refusal
from tests.server.disk.driving import Driven

_STORED = Path(__file__).parents[1] / "server" / "disk"
_MEMORY_LIMIT = 32 << 20
HEAD_BYTES = 40
HEADER_BYTES = 32


class Stored(NamedTuple):
    files: dict  # Their bytes, by name.
    flags: dict

    def name_of(self, kind):
        return min(name for name in self.files if name.startswith(kind))


def stored_folders(kind):
    """Those whose data is in a "log", in a "snapshot", or in "segments" too."""
    folders = []
    for folder in sorted(_STORED.glob(f"version*/{kind}")):
        parts = sorted(folder.glob("shard-*")) or [folder]
        for shard, part in enumerate(parts):
            folders.append(Stored(_read(part), {"shard": shard, "shards": len(parts)}))
    return folders


def split_file(data):
    """The head without its checksum, and each frame as a list of its fields and its payload."""
    frames = []
    at = HEAD_BYTES
    while at < len(data):
        fields, payload = struct.unpack_from("<QQ", data, at)
        at += HEADER_BYTES
        frames.append([data[at : at + fields], data[at + fields : at + fields + payload]])
        at += fields + payload
    return data[: HEAD_BYTES - 8], frames


def join_file(head, frames, wrong_sizes=None):
    """With valid checksums. `wrong_sizes` gives the headers of some frames other sizes."""
    seed = xxhash.xxh3_64_intdigest(head[:8] + struct.pack("<Q", 1) + head[16:])
    data = head + struct.pack("<Q", xxhash.xxh3_64_intdigest(head))
    for number, (fields, payload) in enumerate(frames):
        sizes = (wrong_sizes or {}).get(number, (len(fields), len(payload)))
        header = struct.pack("<QQQ", *sizes, xxhash.xxh3_64_intdigest(fields + payload))
        checksum = xxhash.xxh3_64_intdigest(header, (seed + len(data)) % 2**64)
        data += header + struct.pack("<Q", checksum) + fields + payload
    return data


def section_frame(values, arrays):
    """The fields and the payload of a snapshot's frame."""
    layouts = {}
    payload = b""
    for name, array in arrays.items():
        layouts[name] = {"dtype": array.dtype.name, "shape": array.shape, "offset": len(payload)}
        payload += array.tobytes() + bytes(-array.nbytes % 16)
    return [json.dumps({**values, "arrays": layouts}).encode(), payload]


def mutate_file(choices, data, mutate_frame):
    """Change some frames or the head, and repair the checksums."""
    head, frames = split_file(data)
    wrong_sizes = {}
    for _ in range(choices.pick((1, 1, 2, 3))):
        at = choices.below(len(frames))
        match choices.below(20):
            case 19 if len(frames) > 1:
                del frames[at]
            case 18:
                frames.insert(choices.below(len(frames)), list(frames[at]))
            case 17:
                frames.insert(choices.below(len(frames)), frames.pop(at))
            case 16:
                wrong_sizes[at] = [choices.integer(len(part)) % 2**64 for part in frames[at]]
            case 15:
                start = 8 * choices.below(4)
                number = choices.integer(int.from_bytes(head[start : start + 8], "little"))
                head = head[:start] + struct.pack("<Q", number % 2**64) + head[start + 8 :]
            case _:
                frames[at] = mutate_frame(choices, *frames[at])
    return join_file(head, frames, wrong_sizes)


def mutate_manifest(choices, fields, payload):
    if not choices.one_in(4):
        with contextlib.suppress(ValueError):  # After an earlier mutation.
            return [json.dumps(mutate_json(choices, json.loads(fields))).encode(), payload]
    return [mutate_bytes(choices, fields), payload]


def start(folder, stored, changed_files):
    """A shard on the stored folder with these files replaced. A refusal must change no file."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    files = stored.files | changed_files
    for name, data in files.items():
        (folder / name).write_bytes(data)
    try:
        return _open(folder, stored)
    except embank.Error as error:
        if str(folder) not in str(error):
            raise Unclear("the error names no file") from error
        assert _read(folder) == files, "a start that was refused changed the folder"
        raise


def outcome_of_start(folder, stored, changed_files, allowed_contents=None):
    """A shard that starts must work. With checksums unrepaired, it must hold what is allowed."""
    try:
        shard = start(folder, stored, changed_files)
    except embank.Error as error:
        if allowed_contents is not None and "cannot be applied" in str(error):
            raise Unclear("damage got past the checksums") from error
        return refusal(error)
    with shard:
        if allowed_contents is not None:
            assert shard.contents() in allowed_contents, "damage changed the data unnoticed"
            return "started"
        _use(shard)
        try:
            contents = shard.contents()
        except embank.DataLoss as error:  # A disk table's addresses are checked as they are read.
            if str(folder / "rows-") not in str(error):
                raise
            return "started, with a lost row"
        assert shard.disk.snapshot(), "the shard started, but cannot take a snapshot"
    with _open(folder, stored) as shard:
        assert shard.contents() == contents, "the data differs after another restart"
    return "started"


def _open(folder, stored):
    return Driven(folder, memory_limit=_MEMORY_LIMIT, **stored.flags)


def _read(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "lock"}


def _use(shard):
    """Changes that run kernels over whatever the folder put in the tables' indexes."""
    for table in shard.state.all_tables():
        if table.stage != table_pb2.STAGE_READY or table.spec.dim > 1000:
            continue
        ids, _ = table.index.stored(0, min(table.index.capacity, 100))
        assert len(set(ids.tolist())) == len(ids), "the table holds an id twice"
        steps = table.steps
        changes = [(shard.write, table.id, ids[:1], 1.0)]
        for some in (ids[:2], np.array([77]), np.array([77, 1234])):
            changes.append((shard.push, table.id, some, 1.0))
        for rank in sorted(steps.owners) if steps else ():
            changes.append((shard.push, table.id, ids[:2], 1.0, rank, steps.next_step(rank)))
        for change, *arguments in changes:
            try:
                change(*arguments)
            except embank.Error as error:
                refusal(error)
