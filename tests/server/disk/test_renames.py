"""A shard's data folder holds a rename at each of its steps."""

import contextlib
import queue
import threading
import weakref

import numpy as np
import pytest

import embank
from embank_protos.codecs.chunks import Chunk, encode_chunk
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.v1.table_pb2 import Rename, RenameTable
from embank_protos.wire.framing import parse
from embank_protos.wire.payload import PayloadWriter
from embank_server.changes import change_for
from embank_server.disk import snapshot
from tests.server.disk.driving import DENSE, STEPPED, fill

NEW_ID = 50
RENAME = Rename(
    table=STEPPED, old_name=f"t{STEPPED}", new_id=NEW_ID, new_name=f"t{DENSE}", replaces=DENSE
)
STEPS = [
    {"rename_table": RenameTable(step=RenameTable.STEP_BEGIN, rename=RENAME)},
    {"rename_table": RenameTable(step=RenameTable.STEP_SWITCH, rename=RENAME)},
    {"drop_table": pb.DropTable(table=DENSE)},
]


@pytest.mark.parametrize("has_snapshot", [False, True])
@pytest.mark.parametrize("done", [1, 2, 3])
def test_a_restart_goes_on_from_any_step(start, done, has_snapshot):
    with start() as first:
        fill(first)
        rows = first.read(STEPPED, range(8))
        for step in STEPS[:done]:
            first.send(**step)
        if has_snapshot:
            first.disk.snapshot()
        before = first.contents()
    with start() as second:
        assert second.contents() == before
        for step in STEPS[1:]:  # As any client would finish it.
            second.send(**step)
        assert second.state.named(f"t{DENSE}").id == NEW_ID
        assert second.read(NEW_ID, range(8)) == rows
        assert not {DENSE, STEPPED} & second.state.tables.keys()


def test_a_snapshot_that_a_rename_overtakes_holds_its_own_moment(start, monkeypatch):
    monkeypatch.setattr(snapshot, "_PIECE_BYTES", 64)
    catch_up, steps = snapshot.Snapshot._catch_up, STEPS.copy()

    def go_on(running):
        if steps:
            first.send(**steps.pop(0))
        if NEW_ID in first.state.tables:
            first.write(NEW_ID, [len(steps)], 5.0)
        catch_up(running)

    with start() as first:
        fill(first)
        monkeypatch.setattr(snapshot.Snapshot, "_catch_up", go_on)
        first.disk.snapshot()
        assert not steps
        before = first.contents()
    with start() as second:
        assert second.contents() == before


def test_neither_the_drop_nor_the_last_lookup_frees_a_replaced_table(start):
    freed_by = queue.Queue()
    with start() as shard:
        fill(shard)
        in_a_lookup = shard.state.tables[DENSE]
        weakref.finalize(in_a_lookup.storage, lambda: freed_by.put(threading.current_thread()))
        for step in STEPS:
            shard.send(**step)
        assert freed_by.empty()
        del in_a_lookup
        assert freed_by.get(timeout=60) is not threading.current_thread()


@pytest.mark.parametrize("kind", ["write", "delete"])
def test_a_change_that_was_prepared_before_the_switch_is_refused(start, kind):
    """The log could not replay it, since it names the old id."""
    request, payload = pb.ChangeRequest(**{kind: {"table": STEPPED}}), PayloadWriter()
    if kind == "write":
        encode_chunk(request.write.rows, payload, Chunk(np.arange(1), np.ones((1, 2), "f4"), {}))
    else:
        payload.add(request.delete.ids, np.arange(1))
    request, arrays = parse(pb.ChangeRequest, payload.whole(request))
    with start() as shard, contextlib.ExitStack() as cleanup:
        fill(shard)
        change = change_for(shard.state, request)
        change.prepare(arrays, cleanup)
        shard.send(**STEPS[1])
        with pytest.raises(embank.NotFound):
            change.check()


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"new_id": 0}, embank.InvalidArgument),
        ({"new_name": "a b"}, embank.InvalidArgument),
        ({"new_name": "t2", "replaces": 2}, embank.InvalidArgument),  # It is bfloat16.
        ({"new_id": DENSE}, embank.AlreadyExists),
        ({"replaces": 0}, embank.AlreadyExists),
        ({"old_name": "other"}, embank.NotFound),
        ({"new_name": "t5", "replaces": 5}, embank.NotFound),  # It is being loaded.
    ],
)
def test_a_step_that_does_not_fit_changes_nothing(start, fields, kind):
    rename = Rename()
    rename.CopyFrom(RENAME)
    for name, value in fields.items():
        setattr(rename, name, value)
    with start() as shard:
        fill(shard)
        before = shard.contents()
        for step in (RenameTable.STEP_BEGIN, RenameTable.STEP_SWITCH):
            with pytest.raises(kind):
                shard.send(rename_table=RenameTable(step=step, rename=rename))
        assert shard.contents() == before
