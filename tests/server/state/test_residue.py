"""What the shard does about resident memory that nothing counts."""

import pytest

from embank_server import process
from embank_server.state import residue
from embank_server.state.memory import Memory
from embank_server.state.memory_rule import MemoryRule

MIB = 1 << 20


@pytest.fixture
def shard(monkeypatch):
    """Full tables of 1,000 MiB, so the rule allows 1,768."""

    class Shard:
        own = freed = ends = 0
        memory = Memory(MemoryRule(1000 * MIB, 256 * MIB, 2**40), lambda: 1000 * MIB)
        watcher = residue.Residue(memory)

    def resident():
        return (1000 + Shard.own + Shard.freed + Shard.ends) * MIB

    monkeypatch.setattr(process, "resident_bytes", resident)
    monkeypatch.setattr(process, "trim_freed_buffers", lambda: setattr(Shard, "freed", 0))
    monkeypatch.setattr(residue, "trim_ends", lambda: setattr(Shard, "ends", 0))
    return Shard


def test_freed_buffers_and_ends_are_kept_until_the_bound_is_near(shard):
    shard.own, shard.freed, shard.ends = 120, 300, 200
    shard.watcher.look()
    assert (shard.freed, shard.ends) == (300, 200)
    shard.freed = 400
    shard.watcher.look()
    assert (shard.freed, shard.ends, shard.memory.calls.excess) == (0, 0, 0)


def test_what_cannot_be_given_back_is_taken_from_calls_while_it_lasts(shard):
    shard.own, shard.freed = 456, 300
    shard.watcher.look()
    assert shard.memory.calls.usual_bytes() == (512 - 200) * MIB // 2
    shard.own = 120
    shard.watcher.look()
    assert shard.memory.calls.usual_bytes() == 512 * MIB // 2


def test_freed_buffers_go_back_after_a_burst_of_calls(shard, monkeypatch):
    monkeypatch.setattr(residue, "_IDLE_SECONDS", -1)
    shard.freed = 300
    shard.memory.calls.admissions += 1
    shard.watcher.look()
    assert shard.freed == 300
    shard.watcher.look()
    assert shard.freed == 0
