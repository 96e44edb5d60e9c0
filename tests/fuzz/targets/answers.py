"""The shards' answers as the client reads them.

A relay stands in front of each of two real shards, and mutates one answer to a call of the public
interface. The call must return arrays of the usual shapes, or raise an embank error.
"""

import contextlib
import functools
import threading

import numpy as np
from google.protobuf.message import DecodeError

import embank
from embank_protos.v1 import shard_pb2 as pb
from tests.fuzz.mutations import mutate_bytes, mutate_call, mutate_message
from tests.fuzz.relay import relay
from tests.fuzz.verdicts import refusal

_IDS = np.array([[1, 2, 3], [4, 4, 9], [0, 7, 5]])
_DIM = 3


class _Damage:
    """Mutates one of the answers that pass, whichever relay it passes."""

    def __init__(self):
        self._lock = threading.Lock()
        self._choices = None
        self.has_failure = False  # Whether the mutated answer said that the call failed.

    def plan(self, choices):
        self._shard = choices.below(2)
        self._answers_to_skip = choices.pick((0, 0, 0, 1, 2))
        self._choices = choices
        self.has_failure = False

    def cancel(self):
        with self._lock:
            self._choices = None

    def apply(self, shard, kind, frame):
        with self._lock:
            if self._choices is None or shard != self._shard or kind is pb.ProbeResponse:
                return frame
            self._answers_to_skip -= 1
            if self._answers_to_skip >= 0:
                return frame
            choices, self._choices = self._choices, None
            frame = _mutated(choices, kind.FromString(frame))
            with contextlib.suppress(DecodeError):
                fields = kind.FromString(frame).ListFields()
                self.has_failure = any(field.name == "failure" for field, _ in fields)
            return frame


def _mutated(choices, response):
    for _ in range(choices.pick((1, 1, 2))):
        if hasattr(response, "payload"):
            response.payload = mutate_call(choices, response, response.payload)
        else:
            mutate_message(choices, response)
    frame = response.SerializeToString(deterministic=True)
    return mutate_bytes(choices, frame) if choices.one_in(12) else frame


def _calls(client, addresses, folder):
    """Functions that each use the client, and return arrays whose shapes no answer may change."""
    adam = embank.optim.Adam()
    dense = client.create_table("dense", rows=10, dim=_DIM, optimizer=adam)
    bounds = {"admit_after": 2, "max_rows": 100}
    any_id = client.create_table("open", dim=_DIM, optimizer=adam, dtype="bfloat16", **bounds)
    placed = client.create_table("placed", rows=10, dim=_DIM, optimizer=adam, shards=1)
    bias = client.create_parameter("bias", np.zeros((2, 300), np.float32), optimizer=adam)
    any_id.write([1, 2, 3, 4], np.ones((4, _DIM)))
    features = embank.Features({"a": dense, "b": any_id, "c": placed}, mode="max")
    query = np.ones((3, _DIM), np.float32)
    sparse = embank.Coo(np.array([[1, 0, 1], [2, 1, 0]]), np.ones(3), (2, 3))

    def trained(found):
        gradient = found.gradient(np.ones_like(found.values))
        if isinstance(gradient, embank.Gradient):
            gradient.rows()
        client.push(gradient)
        return [found.values]

    def scanned(table):
        for ids, values in table.scan(batch_rows=3):
            assert values.shape == (len(ids), _DIM)
        return []

    def followed(table):
        table.delete([8])
        changes = table.changes(cursors[table])
        for ids, values in changes:
            assert values.shape == (len(ids), _DIM)
        assert isinstance(changes.cursor, str)
        return [changes.deleted[:0]]

    def looked_at(*_):
        return []

    cursors = {}
    for table in (dense, any_id, placed):
        changes = table.changes()
        list(changes)
        cursors[table] = changes.cursor
        table.write([8], np.ones((1, _DIM)))

    calls = [
        lambda: trained(features.lookup(np.stack([_IDS] * 3))),
        lambda: looked_at(client.save(folder, tables=["open"])),
        lambda: looked_at(embank.connect(addresses).close()),
        lambda: [bias.read(), *bias.state().values()],
        lambda: [client.sparse_softmax(sparse).values[:0]],
        lambda: looked_at(client.tables(), client.parameters(), client.parameter("bias").info()),
    ]
    for table in (dense, any_id, placed):
        calls += [
            lambda table=table: trained(table.embedding_bag(_IDS, mode="mean")),
            lambda table=table: trained(table.embedding_bag(_IDS, mode="max")),
            lambda table=table: trained(table.attention_bag(query, _IDS)),
            lambda table=table: [table.attention_bag(query, _IDS).input_gradient(query)],
            lambda table=table: [table.candidate_softmax(query, _IDS).values],
            lambda table=table: [table.read(_IDS), table.contains(_IDS)],
            lambda table=table: list(table.state(_IDS).values()),
            lambda table=table: scanned(table),
            lambda table=table: followed(table),
            lambda table=table: looked_at(client.table(table.name).info()),
        ]
    return calls


def _forms(arrays):
    return [(array.dtype, array.shape) for array in arrays]


class _Target:
    def __init__(self, addresses, damage, scratch, outcomes):
        self._scratch = scratch
        self._addresses = addresses
        self._damage = damage
        self._outcomes = outcomes
        self._connect()
        self._expected = [_forms(call()) for call in self._calls]

    def _connect(self):
        self.client = embank.connect(self._addresses)
        self._calls = _calls(self.client, self._addresses, self._scratch)

    def run(self, choices):
        number = choices.below(len(self._calls))
        self._damage.plan(choices)
        try:
            arrays = self._calls[number]()
        except Exception as error:
            self._damage.cancel()
            self._recover(error)
            if not isinstance(error, embank.Error):
                raise
            # The client passes on what a shard says, be it INTERNAL or nothing.
            self._outcomes["failure" if self._damage.has_failure else refusal(error)] += 1
        else:
            self._damage.cancel()
            assert _forms(arrays) == self._expected[number]
            self._outcomes["OK"] += 1

    def _recover(self, error):
        """Start anew if the client has believed something that makes further calls fail."""
        with contextlib.suppress(embank.Error, AttributeError):
            error.abandon()
        if not isinstance(error, embank.InvalidArgument):
            with contextlib.suppress(embank.Error):
                self.client.close()
            self._connect()


@contextlib.contextmanager
def fuzzer(scratch, outcomes):
    damage = _Damage()
    with embank.LocalCluster(2) as cluster, contextlib.ExitStack() as relays:
        addresses = [
            relays.enter_context(relay(address, functools.partial(damage.apply, shard)))
            for shard, address in enumerate(cluster.addresses)
        ]
        target = _Target(addresses, damage, scratch, outcomes)
        yield target.run
        target.client.close()
