"""A second `CreateTable` with one id must describe the table as the first did."""

import pytest

import embank
from embank import optim
from embank_kernels.dtypes import FLOAT32
from embank_kernels.init import Constant
from embank_kernels.optim.optimizer import trace
from embank_protos.codecs.modes import encode_mode
from embank_protos.codecs.specs import encode_spec
from embank_protos.spec import TableSpec
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.v1 import table_pb2
from tests.server.disk.driving import Driven

SYNC, ASYNC = encode_mode(embank.Sync(2)), encode_mode(embank.Async())


@pytest.fixture(scope="module")
def local():
    with embank.LocalCluster(1) as local:
        yield local


@pytest.fixture
def shard(local, request):
    with embank.connect(local.addresses) as client:
        yield Shard(client, request.session.items.index(request.node) + 1)


def spec(name, dim=2, lr=1.0):
    return encode_spec(TableSpec(name, dim, 8, FLOAT32, True, Constant(0), 1, trace(optim.SGD(lr))))


class Shard:
    """Changes to one table, without the client's catalog."""

    def __init__(self, client, id):
        self._session, self.id = client._session, id

    def send(self, **change):
        return self._session.change_each(pb.ChangeRequest(**change), [0])[0]

    def create(self, dim=2, lr=1.0, **fields):
        fields = {"table": self.id, "stage": table_pb2.STAGE_CREATING, **fields}
        message = pb.CreateTable(spec=spec(f"t{self.id}", dim, lr), **fields)
        return self.send(create_table=message).table

    def make_ready(self):
        self.send(set_stage=pb.SetStage(table=self.id, stage=table_pb2.STAGE_READY))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"dim": 3}, "dim is 2, not 3"),
        ({"lr": 0.5}, "lr is 1.0, not 0.5"),
        ({"lineage": 0}, r"lineage is 99, not \d+"),
        ({"stage": table_pb2.STAGE_LOADING}, "stage is STAGE_CREATING, not STAGE_LOADING"),
        ({"mode": None}, r"mode is Sync\(trainers=2.*, not Async"),
        ({"mode": encode_mode(embank.Sync(3))}, r"not Sync\(trainers=3"),
    ],
)
def test_another_description_is_refused_and_changes_nothing(shard, other, message):
    first = {"lineage": 99, "mode": SYNC}
    created = shard.create(**first)
    with pytest.raises(embank.InvalidArgument, match=message):
        shard.create(**first | other)
    assert shard.create(**first) == created


def test_a_ready_table_refuses_what_it_can_tell_apart(shard):
    shard.create()
    shard.make_ready()
    for other, message in (({"dim": 3}, "dim"), ({"lineage": 99}, "99"), ({"mode": SYNC}, "mode")):
        with pytest.raises(embank.InvalidArgument, match=message):
            shard.create(**other)


def test_defaults_equal_what_they_stand_for(shard):
    assert shard.create() == shard.create(lineage=shard.id, mode=ASYNC)


def test_a_slow_creator_may_bring_the_mode_from_before_a_change(shard):
    shard.create(mode=ASYNC)
    shard.make_ready()
    shard.send(set_mode=pb.SetMode(table=shard.id, mode=SYNC))
    assert shard.create(mode=ASYNC).mode == SYNC


def test_a_rival_for_the_name_is_told_the_winner(shard):
    assert shard.create() == shard.create(table=2**40, dim=3, mode=SYNC)


def test_a_log_that_holds_such_a_request_replays(tmp_path):
    with Driven(tmp_path) as before:
        before.create(1)
        before.create(1, dim=3, mode=embank.Sync(2))
        before.push(1, [0])
        contents = before.contents()
    with Driven(tmp_path) as after:
        assert after.contents() == contents
