"""A Sync step that is summed in pieces gives the bits of one that is summed whole."""

import numpy as np
import pytest

from embank import optim
from embank_kernels.gradient import row_term
from embank_protos.codecs.modes import Sync
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import PayloadWriter
from embank_server.changes import step_end
from tests.harness.raw_calls import encode_term
from tests.server.disk.driving import Driven

RANKS = 5
# Each table's options, and how many ids a rank pushes. The last three share a piece or two.
TABLES = {
    1: ({"rows": 400, "dim": 7, "dtype": "bfloat16"}, 150),
    2: ({"rows": None, "dim": 3}, 150),
    3: ({"rows": None, "dim": 2, "admit_after": 2}, 150),
    4: ({"rows": None, "dim": 4, "max_rows": 380, "dtype": "float64"}, 60),
    5: ({"rows": 400, "dim": 2}, 8),
    6: ({"rows": None, "dim": 2, "admit_after": 2}, 8),
    7: ({"rows": None, "dim": 5}, 8),
}


def train(shard, reduce):
    rng = np.random.default_rng(0)
    for id, (options, _) in TABLES.items():
        shard.create(id, optimizer=optim.Adam(lr=0.1), mode=Sync(RANKS, reduce), **options)
        for rank in range(RANKS):
            shard.join_steps(id, rank)
    for step in range(4):
        for rank in rng.permutation(RANKS - (step == 3)).tolist():
            push, payload = pb.Push(rank=rank, trainer=100 + rank), PayloadWriter()
            for id, (options, count) in TABLES.items():
                spec = shard.state.tables[id].spec
                ids = rng.integers(options["rows"] or 600, size=count)
                values = rng.standard_normal((count, spec.dim)).astype(spec.compute_type)
                gradient = push.gradients.add(table=id, step=step)
                encode_term(gradient, payload, row_term(ids, values))
            shard.send(payload, push=push)
    for id in TABLES:
        shard.send(leave=pb.Leave(table=id, rank=RANKS - 1, trainer=99 + RANKS))


def outcome(shard):
    with shard.state.device.call():
        tables = shard.state.all_tables()
        order = [table.index.stored(0, table.index.capacity)[0].tolist() for table in tables]
    tables = shard.contents()["tables"]
    for table in tables:
        del table["steps"]["opened"]  # A time.
    return tables, order


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_pieces_give_the_same_rows_counts_and_log(tmp_path, device_name, monkeypatch, reduce):
    with Driven(tmp_path / "whole", device_name) as whole:
        train(whole, reduce)
    monkeypatch.setattr(step_end, "_PIECE_BYTES", 16_000)
    cut, original = [], step_end._InPieces._apply_cut_table
    monkeypatch.setattr(
        step_end._InPieces, "_apply_cut_table", lambda *given: cut.append(original(*given))
    )
    with Driven(tmp_path / "pieces", device_name, max_bytes_in_flight=16_000) as pieces:
        train(pieces, reduce)
    assert len(cut) == 4 * 4
    assert outcome(pieces) == outcome(whole)
    for own, other in zip(pieces.state.all_tables(), whole.state.all_tables(), strict=True):
        assert own.counts == other.counts
        assert (own.stats.recent() is None) == (other.stats.recent() is None)
    assert whole.state.tables[4].counts.rows_evicted > 0
    with Driven(tmp_path / "whole", device_name, max_bytes_in_flight=16_000) as replayed:
        assert outcome(replayed) == outcome(whole)
