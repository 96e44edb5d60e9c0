"""Tables of every kind on shard 0 of 2, and valid requests of every kind for them.

The messages are built as the .proto files describe them, without the client's encoders.
"""

import functools

import numpy as np

from embank import optim
from embank_kernels.dtypes import FLOATS, TABLE_TYPES
from embank_kernels.init import Uniform
from embank_kernels.optim.optimizer import trace
from embank_kernels.quantizing import quantize
from embank_protos.codecs.modes import Async, Sync, encode_mode
from embank_protos.codecs.rules import encode_hyperparameters
from embank_protos.codecs.specs import encode_spec
from embank_protos.placement import shards_of
from embank_protos.spec import TableSpec
from embank_protos.v1 import move_pb2, table_pb2
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import CODES

SHARDS = 2
ROWS = 24
TRAINER = 77
SHORT_WAIT = 0.001  # The timeout of Sync steps, since only one request is sent at a time.
OWN_IDS = np.flatnonzero(shards_of(np.arange(ROWS), SHARDS) == 0)
_PAGED = (pb.QUERY_KIND_SCAN, pb.QUERY_KIND_WAITING)
_TRACKING = (pb.QUERY_KIND_ROUND, pb.QUERY_KIND_REMOVED, pb.QUERY_KIND_CHANGED)
_ENDING_SERVICE = (move_pb2.Move.STEP_FREEZE, move_pb2.Move.STEP_RECEIVE)
_POOLED = (pb.QUERY_KIND_ROWS, pb.QUERY_KIND_SUM, pb.QUERY_KIND_MAX)


@functools.cache
def tables():
    """Each table's spec and mode. The last one stays LOADING."""

    def spec(name, optimizer, dtype="float32", dim=3, rows=ROWS, **more):
        rule = optimizer and trace(optimizer)
        return TableSpec(name, dim, rows, TABLE_TYPES[dtype], True, Uniform(-1, 1), 1, rule, **more)

    sgd = optim.SGD(lr=0.5)
    return (
        (spec("dense", sgd), Async()),
        (spec("half", optim.Adam(), "bfloat16", dim=9), Async(2)),
        (spec("open", optim.RowwiseAdagrad(), "float64", rows=None), Async()),
        (spec("bounded", sgd, rows=None, admit_after=2, max_rows=16, expire_after=1e9), Async()),
        (spec("alone", sgd, rows=None), Sync(1, timeout=SHORT_WAIT)),
        (spec("paired", sgd), Sync(2, timeout=SHORT_WAIT)),
        (spec("paired/open", sgd, rows=None, max_rows=16), Sync(2, timeout=SHORT_WAIT)),
        (spec("frozen", None, "float16", shards=1), Async()),
        (spec("coded", None, "int8", rows=None), Async()),
        (spec("stored", sgd, storage="disk"), Async()),
        (spec("stored/open", sgd, rows=None, max_rows=16, storage="disk"), Async()),
        (spec("loading", sgd, rows=None, admit_after=3, max_rows=10), Async()),
    )


class Call:
    """A request and its payload."""

    def __init__(self, request):
        self.request = request
        self.payload = b""
        if hasattr(request, "protocol"):
            request.protocol = 1

    def add(self, field, array):
        field.dtype = CODES[array.dtype]
        field.shape[:] = array.shape
        field.offset = len(self.payload)
        self.payload += array.tobytes() + bytes(-array.nbytes % 16)


class Requests:
    """The tables have the ids from `first_id` on, and the 100 ids from there are this object's."""

    def __init__(self, choices, first_id):
        self._choices = choices
        self._first_id = first_id
        self._random = np.random.default_rng(choices.below(256))
        self.specs = {first_id + n: spec for n, (spec, _) in enumerate(tables())}
        self.modes = {first_id + n: mode for n, (_, mode) in enumerate(tables())}
        self._loading = max(self.specs)
        self.cursors = {}  # For some of the tables, one that the shard has given.

    def setup(self):
        """The changes that create the tables, give them rows, and join all ranks to their steps."""
        for id, spec in self.specs.items():
            yield self._creation(id, spec, self.modes[id])
            if id != self._loading:
                yield _change(set_stage=pb.SetStage(table=id, stage=table_pb2.STAGE_READY))
            if spec.rows is None:
                yield self._write(id, OWN_IDS[:5])
            for rank in range(getattr(self.modes[id], "trainers", 0)):
                yield _change(join_steps=pb.JoinSteps(table=id, rank=rank, trainer=TRAINER))

    def any(self):
        with_arrays = (self.queries, self.batch, self.push, self.push_batch, self.write)
        others = (self.softmax, self.create, self.restore, self.delete, self.delete, self.rename)
        others += (self.small_change, self.small_change, self.move)
        return self._choices.pick((*with_arrays, *with_arrays, *others, self.question))()

    def question(self):
        if self._choices.one_in(4):
            return Call(pb.ProbeRequest(call=1))
        name = self._name(self.specs[self._table()])
        return Call(pb.DescribeRequest(name=name, all_tables=self._choices.one_in(2)))

    def queries(self):
        call = Call(pb.LookupRequest())
        for id in self._tables():
            spec = self.specs[id]
            kind = self._choices.pick(pb.QueryKind.values()[1:])
            query = call.request.queries.add(table=id, kind=kind)
            if kind in _TRACKING and id in self.cursors:
                query.since.CopyFrom(self.cursors[id])
            if kind in _PAGED + _TRACKING:
                query.start = self._choices.below(4)
                query.count = 1 + self._choices.below(20)
                query.with_state = self._choices.one_in(2)
                query.with_times = self._choices.one_in(2)
                continue
            lengths = self._add_bags(call, query.bags)
            if kind == pb.QUERY_KIND_SUM and self._choices.one_in(2):
                call.add(query.weights, self._reals(spec, lengths.sum()))
            if kind == pb.QUERY_KIND_TOP_K:
                query.count = 1 + self._choices.below(20)
                query.metric = self._choices.pick(pb.Metric.values()[1:])
            if kind in (pb.QUERY_KIND_DOT, pb.QUERY_KIND_ATTENTION, pb.QUERY_KIND_TOP_K):
                call.add(query.queries, self._reals(spec, len(lengths), spec.dim))
        return call

    def batch(self):
        call = Call(pb.LookupRequest())
        spans = [(id, self._choices.pick(_POOLED), self._lengths()) for id in self._tables()]
        self._add_batch(call, call.request.batch, spans, [])
        return call

    def push(self):
        call = _change(push=pb.Push(rank=self._choices.below(2), trainer=TRAINER))
        for id in self._tables(trainable=True):
            spec = self.specs[id]
            gradient = call.request.push.gradients.add(table=id, step=self._step(id))
            lengths = self._add_bags(call, gradient.bags)
            call.add(gradient.values, self._reals(spec, len(lengths), spec.dim))
            if self._choices.one_in(3):
                call.add(gradient.weights, self._reals(spec, lengths.sum()))
            if self._choices.one_in(3):
                call.add(gradient.winners, _winners(lengths, spec.dim))
            if self._choices.one_in(3):
                gradient.seen_updates = self._choices.below(4)
        return call

    def push_batch(self):
        call = _change(push_batch=pb.PushBatch(rank=self._choices.below(2), trainer=TRAINER))
        message = call.request.push_batch
        ids = self._tables(trainable=True)
        spans = [(id, self._choices.pick(_POOLED[1:]), self._lengths()) for id in ids]
        seen = [self._choices.below(4) - 1 for _ in ids]
        steps = [-1 if (step := self._step(id)) is None else step for id in ids]
        self._add_batch(call, message.batch, spans, [seen, steps])
        values = b""
        winners = []
        for id, kind, lengths in spans:
            spec = self.specs[id]
            values += self._reals(spec, len(lengths), spec.dim).tobytes()
            values += bytes(-len(values) % 16)
            if kind == pb.QUERY_KIND_MAX:
                winners.append(_winners(lengths, spec.dim).ravel())
        call.add(message.blocks.values, np.frombuffer(values, np.uint8))
        if winners:
            call.add(message.blocks.winners, np.concatenate(winners))
        return call

    def write(self):
        return self._write(self._table(), self._ids(self._choices.below(6)))

    def delete(self):
        call = _change(delete=pb.Delete(table=self._choices.pick(list(self.specs))))
        call.add(call.request.delete.ids, self._ids(self._choices.below(8)))
        return call

    def restore(self):
        call = _change(restore=pb.Restore(table=self._loading))
        message = call.request.restore
        ids = self._ids(self._choices.below(6))
        if self._choices.one_in(2):
            call.add(message.waiting.ids, ids)
            call.add(message.waiting.pushes, np.full(len(ids), 2, np.uint8))
        else:
            self._add_rows(call, message.timed_rows.rows, self._loading, ids)
            call.add(message.timed_rows.update_times, self._random.normal(size=len(ids)))
        return call

    def softmax(self):
        choices = self._choices
        call = Call(pb.SoftmaxRequest(axis=choices.below(4) - 2, log=choices.one_in(2)))
        given = call.request.input
        entries = choices.below(8)
        integer = choices.pick((np.int32, np.int64))
        dense = []
        if choices.one_in(2):
            given.shape[:] = 3, 4
            ends = np.sort(self._random.integers(0, entries + 1, 2))
            call.add(given.indptr, np.array([0, *ends, entries], integer))
            call.add(given.indices, self._random.integers(0, 4, entries).astype(integer))
        else:
            sparse = 1 + choices.below(3)
            dense = [2] * choices.below(3)
            given.shape[:] = [4] * sparse + dense
            call.add(given.indices, self._random.integers(0, 4, (sparse, entries)).astype(integer))
        values = self._random.normal(size=(entries, *dense)).astype(
            choices.pick([*FLOATS.values()])
        )
        call.add(given.values, values)
        if choices.one_in(3):
            call.add(call.request.gradient, values)
        return call

    def create(self):
        old = self._table()
        id = self._first_id + 50 + self._choices.below(8)
        call = self._creation(id, self.specs[old], self.modes[old])
        if self._choices.one_in(3):
            call.request.create_table.replaces = old
        else:
            call.request.create_table.spec.name += "/new"
        return call

    def rename(self):
        """Any step of one of a few renames, so that a tape often has the steps of one in order."""
        old, replaced = self._choices.pick(((0, None), (4, 0), (5, 6)))
        rename = table_pb2.Rename(
            table=self._first_id + old,
            old_name=self._name(self.specs[self._first_id + old]),
            new_id=self._first_id + 60 + old,
            new_name=f"renamed/{self._first_id}",
        )
        if replaced is not None:
            rename.replaces = self._first_id + replaced
            rename.new_name = self._name(self.specs[rename.replaces])
        step = self._choices.pick(table_pb2.RenameTable.Step.values()[1:])
        return _change(rename_table=table_pb2.RenameTable(step=step, rename=rename))

    def move(self):
        """The shard is source 0, which calls nobody. The `logs` fuzzer has a target's changes."""
        if self._choices.one_in(4):
            call = _change(receive=move_pb2.Receive(), to={"move": self._first_id})
            part = call.request.receive.parts.add(table=self._loading)
            call.add(part.removed, self._ids(self._choices.below(6)).astype(np.int64))
            return call
        site = move_pb2.Site(shards=[{"addresses": ["127.0.0.1:1"]}] * SHARDS)
        steps = [step for step in move_pb2.Move.Step.values()[1:] if step not in _ENDING_SERVICE]
        step = self._choices.pick([move_pb2.Move.STEP_BEGIN, *steps])
        return _change(
            move=move_pb2.Move(
                step=step, id=self._first_id, sources=site, targets=site, max_pause=9
            )
        )

    def small_change(self):
        choices = self._choices
        created = self._first_id + 50 + choices.below(8)
        id = choices.pick((self._table(), self._table(), self._loading, created))
        stepped = choices.pick([id for id, mode in self.modes.items() if isinstance(mode, Sync)])
        member = {"table": stepped, "rank": choices.below(2), "trainer": TRAINER}
        rate = pb.SetHyperparameters(table=id, values=encode_hyperparameters({"lr": 0.25}))
        stage = table_pb2.STAGE_DROPPING if choices.one_in(4) else table_pb2.STAGE_READY
        changes = {
            "register": pb.Register(cluster="fuzzed"),
            "set_stage": pb.SetStage(table=id, stage=stage),
            "drop_table": pb.DropTable(table=id),
            "set_mode": pb.SetMode(table=id, mode=encode_mode(self.modes[self._table()])),
            "set_hyperparameters": rate,
            "set_many_hyperparameters": pb.SetManyHyperparameters(tables=[rate]),
            "purge": pb.Purge(forget=["127.0.0.1:1"] * choices.below(2)),
            "expire": pb.Expire(table=id),
            "join_steps": pb.JoinSteps(**member, wait=choices.one_in(2)),
            "leave": pb.Leave(**member),
        }
        kind = choices.pick(list(changes))
        return _change(**{kind: changes[kind]})

    def _creation(self, id, spec, mode):
        message = pb.CreateTable(
            table=id,
            spec=encode_spec(spec),
            stage=table_pb2.STAGE_LOADING,
            mode=encode_mode(mode),
            placement=[0] if spec.shards else [],
        )
        message.spec.name = self._name(spec)
        return _change(create_table=message)

    def _name(self, spec):
        return f"{spec.name}/{self._first_id}"

    def _write(self, id, ids):
        call = _change(write=pb.Write(table=id))
        self._add_rows(call, call.request.write.rows, id, ids)
        return call

    def _add_rows(self, call, rows, id, ids):
        spec = self.specs[id]
        call.add(rows.ids, ids)
        values = self._reals(spec, len(ids), spec.dim)
        is_stored = spec.is_quantized and self._choices.one_in(2)
        call.add(rows.values, quantize(values) if is_stored else values)
        for name, column in spec.slots.items():
            call.add(rows.slots[name], np.ones((len(ids), *column.shape), column.dtype))

    def _table(self):
        return self._choices.pick(list(self.specs)[:-1])

    def _tables(self, trainable=False):
        ids = [id for id in list(self.specs)[:-1] if self.specs[id].rule or not trainable]
        if self._choices.one_in(5):  # Pushed together, they share one barrier.
            return [id for id in ids if self.specs[id].name.startswith("paired")]
        picked = [self._choices.pick(ids) for _ in range(1 + self._choices.below(3))]
        return list(dict.fromkeys(picked)) if trainable else picked

    def _step(self, id):
        return self._choices.pick((0, 0, 1)) if isinstance(self.modes[id], Sync) else None

    def _lengths(self):
        bags = self._choices.below(5)
        if self._choices.one_in(2):
            return np.full(bags, 1 + self._choices.below(3))
        return self._random.integers(0, 4, bags)

    def _ids(self, count):
        return self._random.choice(OWN_IDS, count).astype(self._choices.pick((np.int32, np.int64)))

    def _reals(self, spec, *shape):
        return self._random.normal(size=shape).astype(spec.compute_type)

    def _add_bags(self, call, bags):
        lengths = self._lengths()
        call.add(bags.ids, self._ids(lengths.sum()))
        if _are_equal(lengths):
            bags.bag_size = lengths[0]
        else:
            call.add(bags.offsets, np.cumsum([0, *lengths], dtype=np.int32))
        return lengths

    def _add_batch(self, call, batch, spans, more_lines):
        columns = [(id, kind, len(lengths), lengths.sum()) for id, kind, lengths in spans]
        call.add(batch.spans, np.array([*zip(*columns, strict=True), *more_lines], np.int64))
        lengths = np.concatenate([lengths for _, _, lengths in spans])
        call.add(batch.ids, self._ids(lengths.sum()))
        if not all(_are_equal(lengths) for _, _, lengths in spans):
            call.add(batch.lengths, lengths.astype(self._choices.pick((np.uint8, np.int32))))
        if self._choices.one_in(3):
            real = self._choices.pick((np.float32, np.float64))
            call.add(batch.weights, self._random.normal(size=lengths.sum()).astype(real))


def _change(**change):
    return Call(pb.ChangeRequest(**change))


def _are_equal(lengths):
    return len(set(lengths)) == 1 and lengths[0] > 0


def _winners(lengths, dim):
    """Each bag's last entry."""
    last = np.where(lengths > 0, np.cumsum(lengths) - 1, -1)
    return np.repeat(last[:, None], dim, axis=1).astype(np.int32)
