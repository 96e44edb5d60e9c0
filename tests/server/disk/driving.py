"""A shard in the test's own process, driven by hand, and a plain view of all that it holds."""

import numpy as np

from embank import optim
from embank_kernels.backends import open_device
from embank_kernels.dtypes import TABLE_TYPES
from embank_kernels.gradient import row_term
from embank_kernels.init import Constant
from embank_kernels.optim.optimizer import trace
from embank_protos.codecs.chunks import Chunk, encode_chunk
from embank_protos.codecs.modes import Async, Sync, encode_mode
from embank_protos.codecs.rules import encode_hyperparameters
from embank_protos.codecs.specs import encode_spec
from embank_protos.spec import TableSpec
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.v1 import table_pb2
from embank_protos.wire.framing import parse
from embank_protos.wire.payload import PayloadWriter
from embank_server.config import Config
from embank_server.disk.durability import Durability
from embank_server.shard import Shard
from embank_server.state.state import State
from tests.harness.raw_calls import encode_term

SGD, ZERO = optim.SGD(lr=1.0), Constant(0.0)


class Driven:
    """Takes snapshots only when told to. Leaving its `with` block is like a kill."""

    def __init__(self, folder, device="cpu", **flags):
        config = Config(data_dir=folder, **flags)
        self.shard = Shard(State(config, open_device(device)))
        self.state, self.counts = self.shard.state, self.shard.disk_counts
        self.disk = Durability(self.shard, folder, lambda: False)
        self.client, self.number = 0, 0
        self.protocol = 0
        self.move = 0  # The move that its changes are part of.

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.disk.close(snapshot=False)

    def register(self, cluster=""):
        request = pb.ChangeRequest(register=pb.Register(cluster=cluster))
        self.shard.change(request, memoryview(b""))
        self.client, self.number = request.client, 0

    def send(self, payload=None, **change):
        """Returns whether it was a repeat."""
        if not self.client:
            self.register()
        request = pb.ChangeRequest(client=self.client, number=self.number + 1, **change)
        request.protocol = self.protocol
        if self.move:
            request.to.move = self.move
        frame = (payload or PayloadWriter()).whole(request)
        self.last_change, repeated = self.shard.change(*parse(pb.ChangeRequest, frame))
        self.number += 1
        return repeated

    def create(self, id, rows=8, dim=2, optimizer=SGD, mode=None, ready=True, **more):
        dtype, rule = TABLE_TYPES[more.pop("dtype", "float32")], optimizer and trace(optimizer)
        spec = encode_spec(TableSpec(f"t{id}", dim, rows, dtype, True, ZERO, 1, rule, **more))
        stage, mode = table_pb2.STAGE_LOADING, encode_mode(mode or Async())
        self.send(
            create_table=pb.CreateTable(table=id, lineage=id + 1, spec=spec, stage=stage, mode=mode)
        )
        if ready:
            self.send(set_stage=pb.SetStage(table=id, stage=table_pb2.STAGE_READY))

    def push(self, id, ids, value=1.0, rank=0, step=None):
        ids, spec = np.asarray(ids, np.int64), self.state.tables[id].spec
        term = row_term(ids, np.full((len(ids), spec.dim), value, spec.compute_type))
        gradient, payload = pb.Gradient(table=id, step=step), PayloadWriter()
        encode_term(gradient, payload, term)
        return self.send(payload, push=pb.Push(gradients=[gradient], rank=rank, trainer=100 + rank))

    def write(self, id, ids, value):
        ids, spec = np.asarray(ids, np.int64), self.state.tables[id].spec
        message, payload = pb.Write(table=id), PayloadWriter()
        values = np.full((len(ids), spec.dim), value, spec.compute_type)
        encode_chunk(message.rows, payload, Chunk(ids, values, {}))
        self.send(payload, write=message)

    def delete(self, id, ids):
        """Returns the count that the shard answers with."""
        message, payload = pb.Delete(table=id), PayloadWriter()
        payload.add(message.ids, np.asarray(ids, np.int64))
        self.send(payload, delete=message)
        response = pb.ChangeResponse()
        self.last_change.answer(response, lambda: None)
        return response.deleted

    def join_steps(self, id, rank):
        """As the trainer whose pushes `push` sends for that rank."""
        self.send(join_steps=pb.JoinSteps(table=id, rank=rank, trainer=100 + rank))

    def drop(self, id):
        self.send(drop_table=pb.DropTable(table=id))

    def set(self, id, **values):
        message = pb.SetHyperparameters(table=id, values=encode_hyperparameters(values))
        self.send(set_hyperparameters=message)

    def read(self, id, ids):
        """The first column of the rows."""
        with self.state.device.call():
            chunk = self.state.tables[id].read(np.asarray(ids, np.int64), slots=False)
        return chunk.values[:, 0].astype(float).tolist()

    def contents(self):
        state = self.state
        with state.device.call():
            tables = [_table_contents(table) for table in state.all_tables()]
        return {
            "cluster": state.cluster,
            "tables": tables,
            "dropped": list(state.dropped),
            "clients": list(state.clients.last.items()),
            "counts": dict(state.clients.counts),
            "history": (state.history.mark, list(state.history.ends.items())),
        }

    def contents_without_sizes(self):
        """A restart frees the room of ids that have stopped waiting, so a table may shrink."""
        contents = self.contents()
        for table in contents["tables"]:
            table["info"].ClearField("bytes")
        return contents


def _table_contents(table):
    ids, positions = table.index.stored(0, table.index.capacity)
    order = np.argsort(ids)
    exact = table.storage.read(ids[order], positions[order], True, True)
    served = table.storage.read(ids[order], positions[order], False, False)
    arrays = [exact.ids, exact.values, served.values, *exact.slots.values()]
    contents = {"info": table.info(), "scalars": table.scalars.tolist()}
    contents["positions"] = positions[order].tolist()
    contents["rows"] = [array.tobytes() for array in arrays]
    if steps := table.steps:
        unstored = ("held", "progress", "cohort")
        contents["steps"] = {k: v for k, v in vars(steps).items() if k not in unstored}
        contents["held"] = {
            rank: [[a.tolist() for a in held.rows_of(table.span_in_steps)] for held in queue]
            for rank, queue in steps.held.items()
        }
    return contents


DENSE, HALF, OPEN, STEPPED, LOADING, DROPPED = range(1, 7)


def fill(shard):
    """A little of everything that a shard can hold."""
    shard.register("blue")
    shard.create(DENSE, optimizer=optim.Rprop(lr=0.125, etas=(0.5, 1.5)))
    shard.create(HALF, optimizer=optim.Adam(lr=0.25), dtype="bfloat16", mode=Async(3))
    shard.create(OPEN, rows=None, admit_after=2, max_rows=3, expire_after=1e9)
    shard.create(STEPPED, mode=Sync(3, reduce="sum"))
    shard.create(LOADING, optimizer=None, dtype="float64", ready=False)
    shard.create(DROPPED)
    shard.drop(DROPPED)
    shard.register()
    shard.push(DENSE, [1, 2])
    shard.set(DENSE, etas=(0.5, 2.0))
    shard.push(HALF, [3])
    shard.write(LOADING, [4], 7.0)
    for id, value in ((-5, 10.0), (2**40, 20.0), (9, 30.0)):
        shard.write(OPEN, [id], value)
    shard.push(OPEN, [-5, 77])  # 2**40 is now the next to be evicted, and 77 has been seen once.
    for rank in range(3):
        shard.join_steps(STEPPED, rank)
    shard.send(leave=pb.Leave(table=STEPPED, rank=2, trainer=102))
    for rank, step in ((0, 0), (1, 0), (0, 1), (0, 2)):
        shard.push(STEPPED, [0], 2.0**step, rank, step)


def go_on(shard):
    """Changes whose outcome depends on all that `fill` left."""
    shard.push(DENSE, [1])
    shard.push(OPEN, [77])
    shard.push(STEPPED, [0], 8.0, rank=1, step=1)


def check_went_on(shard):
    assert shard.state.cluster == "blue"
    assert shard.read(DENSE, [0, 1, 2]) == [0, -0.125 - 0.25, -0.125]
    assert shard.read(HALF, [0, 3]) == [0, -0.25]
    assert shard.read(OPEN, [-5, 2**40, 9, 77]) == [9, 0, 30, -1]
    assert shard.read(STEPPED, [0]) == [-(1 + 1) - (2 + 8)]
    assert shard.read(LOADING, [4]) == [7]
    assert shard.state.tables[STEPPED].steps.next_step(0) == 3
    assert list(shard.state.dropped) == [DROPPED]
