"""Which calls get memory, which wait and which are refused."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from embank_kernels.errors import ResourceExhausted, Unavailable
from embank_server.state.call_memory import Crowded
from embank_server.state.claims import Claim
from embank_server.state.memory import Memory
from embank_server.state.memory_rule import MemoryRule
from tests.harness.waiting import eventually

MIB = 1 << 20


class Shard:
    """A limit of 100 MiB and the least allowance, 128 MiB. Each call has a thread."""

    def __init__(self, stack):
        self.in_tables = 0
        self.memory = Memory(MemoryRule(100 * MIB, 40 * MIB, 2**40), lambda: self.in_tables)
        self.calls = self.memory.calls
        self._stack = stack

    def call(self):
        call = Call(self.calls)
        self._stack.callback(call.end)
        return call

    def until_waiting(self, count):
        eventually(lambda: self.calls.waiting == count, f"{count} calls in the queues")


class Call:
    def __init__(self, calls):
        self._calls = calls
        self._thread, self._stack = ThreadPoolExecutor(1), contextlib.ExitStack()
        self.has_gone, self.was_hung_up = False, threading.Event()
        self.claim = Claim(self._still_wanted, self.was_hung_up.set)
        self.run(self._stack.enter_context, calls.serving(self.claim)).result()

    def _still_wanted(self):
        if self.has_gone:
            raise Unavailable("gone")

    def run(self, *work):
        return self._thread.submit(*work)

    def receive(self, mib):
        return self.run(self._calls.receive, self.claim, mib * MIB)

    def work(self, *mibs):
        return self.patiently(lambda: [self._calls.take(mib * MIB) for mib in mibs])

    def patiently(self, work):
        return self.run(self._calls.patiently, self.claim, work)

    def release(self):
        self.run(self._calls.release, self.claim).result()

    def stall(self, seconds):
        self.claim.wire = (time.monotonic() - seconds,) * 2

    def crawl(self):
        """On the wire for long, with each message in good time."""
        self.claim.wire = (time.monotonic() - 10, time.monotonic() + 600)

    def end(self):
        self.has_gone = True
        self.run(self._stack.close).result()
        self._thread.shutdown()


@pytest.fixture
def shard():
    with contextlib.ExitStack() as stack:
        shard = Shard(stack)
        yield shard
    assert (shard.calls.bytes, shard.calls.streams, shard.calls.waiting) == (0, 0, 0)


@pytest.mark.parametrize("take", [Call.receive, Call.work])
def test_calls_wait_in_order_and_one_above_the_limit_runs_alone(shard, take):
    first, large, small = shard.call(), shard.call(), shard.call()
    take(first, 30).result()
    large_turn = take(large, 60)
    shard.until_waiting(1)
    small_turn = take(small, 5)  # It would fit beside the first.
    shard.until_waiting(2)
    first.release()
    large_turn.result()
    assert (shard.calls.bytes, small_turn.done()) == (60 * MIB, False)
    large.release()
    small_turn.result()
    assert shard.calls.bytes == 5 * MIB


def test_a_small_call_never_waits(shard):
    shard.call().work(60).result()
    shard.call().work(1).result()
    assert shard.calls.bytes == 60 * MIB


def test_a_call_that_needs_more_than_it_got_lets_go_and_is_next(shard):
    growing, other, later = shard.call(), shard.call(), shard.call()
    other.work(20).result()
    growing.work(10).result()
    later_turn = later.work(15)
    shard.until_waiting(1)
    growing.claim.in_use = 0
    growing_turn = growing.work(10, 25)
    shard.until_waiting(2)
    assert shard.calls.bytes == 20 * MIB
    other.release()
    growing_turn.result()
    assert (shard.calls.bytes, later_turn.done()) == (35 * MIB, False)


def test_a_call_may_borrow_what_tables_leave_and_is_refused_beyond(shard):
    call = shard.call()
    call.receive(128).result()
    call.work(100).result()
    call.release()
    shard.in_tables = 90 * MIB
    with pytest.raises(ResourceExhausted, match=r"needs 139 MiB .* only 138 MiB .*--memory-limit"):
        call.receive(139).result()
    call.receive(100).result()
    with pytest.raises(ResourceExhausted, match="needs 139 MiB"):
        call.work(39).result()


def test_a_table_waits_for_borrowed_memory_and_then_has_it(shard):
    def create():
        with shard.memory.reserve(80 * MIB, "a table"):
            return shard.memory.used

    borrower, creator = shard.call(), shard.call()
    borrower.work(200).result()
    with pytest.raises(Crowded):
        creator.run(create).result()
    created = creator.patiently(create)
    shard.until_waiting(1)
    borrower.release()
    assert created.result() == 80 * MIB


def test_a_call_is_refused_rows_that_would_take_the_memory_it_has_borrowed(shard):
    def push():
        shard.calls.take(200 * MIB)
        shard.memory.require(50 * MIB, "adding rows")

    with pytest.raises(ResourceExhausted, match="adding rows needs 50 MiB, and the call needs 200"):
        shard.call().patiently(push).result()


def test_large_work_keeps_its_place_while_the_requests_that_hold_its_room_drain(shard):
    pushing, large, later = shard.call(), shard.call(), shard.call()
    pushing.receive(20).result()
    large_turn = large.work(220)
    eventually(lambda: large.claim.lacks_room, "the large call to lack room")
    later_turn = later.receive(10)
    shard.until_waiting(2)
    pushing.work(5).result()
    pushing.release()
    large_turn.result()
    assert not later_turn.done()
    large.release()
    later_turn.result()


def test_of_two_calls_that_hold_each_other_s_room_the_later_is_sent_again(shard):
    first, second = shard.call(), shard.call()
    first.receive(20).result()
    second.receive(20).result()
    first_turn = first.work(200)
    shard.until_waiting(1)
    with pytest.raises(Unavailable, match="other calls hold the memory"):
        second.work(200).result()
    second.release()
    first_turn.result()


@pytest.mark.parametrize("take", [Call.receive, Call.work])
def test_others_go_past_slow_calls_but_not_past_any_number(shard, take):
    for _ in range(3):
        slow = shard.call()
        take(slow, 40).result()
        slow.crawl()
    take(shard.call(), 2)
    shard.until_waiting(1)
    assert shard.calls.bytes == 120 * MIB


@pytest.mark.parametrize("take", [Call.receive, Call.work])
def test_others_go_past_a_stalled_call_and_end_it_only_for_its_room(shard, take):
    stalled, other, large = shard.call(), shard.call(), shard.call()
    take(stalled, 120).result()
    stalled.stall(10)
    take(other, 30).result()
    other.release()
    assert not stalled.was_hung_up.is_set()
    large_turn = take(large, 120)
    assert stalled.was_hung_up.wait(60)
    assert not large_turn.done()
    stalled.release()
    large_turn.result()


def test_a_caller_that_has_gone_leaves_the_queue(shard):
    shard.call().work(40).result()
    gone = shard.call()
    turn = gone.work(10)
    gone.has_gone = True
    with pytest.raises(Unavailable, match="gone"):
        turn.result()


def test_recovery_is_not_limited(shard):
    shard.calls.take(2**40)
    assert shard.calls.bytes == 0


@pytest.mark.parametrize(
    ("host", "gpu", "tables", "streams", "room"),
    [
        (65536, None, 0, 0, 3200 + 512),
        (65536, None, 3200, 0, 512),
        (4096, None, 3200, 40, 4096 - 3200 - 256 - 40 * 5),
        (4096, None, 3200, 4000, 128),
        (1024, 4096, 0, 0, 1024 - 256),
        (65536, 3800, 3200, 40, 3800 - 3200 - 256),
    ],
)
def test_calls_get_the_allowance_or_what_the_machine_has_left(host, gpu, tables, streams, room):
    rule = MemoryRule(3200 * MIB, 256 * MIB, host * MIB, gpu and gpu * MIB)
    assert rule.room_for_calls(tables * MIB, streams) == room * MIB
