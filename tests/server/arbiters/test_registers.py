"""What members rely on, asked of each kind of arbiter."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from embank_kernels.errors import Unavailable
from embank_server.arbiters import Entry
from tests.harness.arbiters import KINDS

PATIENCE = 30
NO_RECORD = Entry("", None)


@pytest.fixture(params=KINDS)
def place(request, arbiters):
    return arbiters(request.param).place()


def store(arbiter, text):
    assert arbiter.swap(arbiter.read(PATIENCE).version, text, PATIENCE) is True
    return arbiter.read(PATIENCE)


@pytest.mark.parametrize("text", ["", '{"term": 1}', 'a\r\n"\\ é \U0001f600\x00 ', "x" * 2047])
def test_another_member_reads_the_text_that_was_stored(place, text):
    assert place.open().read(PATIENCE) == NO_RECORD
    entry = store(place.open(), text)
    assert entry.text == text
    assert entry.version
    assert place.open().read(PATIENCE) == entry


def test_only_the_current_version_is_swapped(place):
    arbiter = place.open()
    first, second = store(arbiter, "first"), store(arbiter, "second")
    assert arbiter.swap("", "as if there were none", PATIENCE) is False
    assert arbiter.swap(first.version, "stale", PATIENCE) is False
    assert arbiter.read(PATIENCE) == second


def test_storing_the_same_text_again_fences_the_old_version(place):
    arbiter = place.open()
    first, second = store(arbiter, "same"), store(arbiter, "same")
    assert first.version != second.version
    assert arbiter.swap(first.version, "stale", PATIENCE) is False


def test_a_version_does_not_outlive_a_deletion(place):
    arbiter = place.open()
    before = store(arbiter, "same")
    place.delete()
    assert arbiter.swap(before.version, "stale", PATIENCE) is False
    assert arbiter.read(PATIENCE) == NO_RECORD
    after = store(arbiter, "same")
    assert after.version != before.version
    assert arbiter.swap(before.version, "stale", PATIENCE) is False
    assert arbiter.read(PATIENCE) == after


def test_each_shard_and_prefix_has_its_own_record(place):
    other = place.server.place()
    store(place.open(1), "one")
    store(place.open(10), "ten")
    assert [place.read(shard) for shard in (0, 1, 10)] == [None, "one", "ten"]
    assert other.read(1) is None


def test_racing_members_lose_no_increment_and_never_read_backwards(place):
    def increment(arbiter):
        won = []
        while len(won) < 8:
            entry = arbiter.read(PATIENCE)
            number = int(entry.text or 0)
            assert number >= max(won, default=0)
            if arbiter.swap(entry.version, str(number + 1), PATIENCE):
                won.append(number + 1)
        return won

    members = [place.open() for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        won = [number for numbers in threads.map(increment, members) for number in numbers]
    assert sorted(won) == list(range(1, 33))
    assert place.read() == "32"


def test_an_outage_is_unavailable_and_the_record_outlasts_it(place):
    arbiter = place.open()
    entry = store(arbiter, "kept")
    with place.server.stopped():
        with pytest.raises(Unavailable, match=place.prefix):
            arbiter.read(PATIENCE)
        with pytest.raises(Unavailable, match=place.prefix):
            arbiter.swap(entry.version, "lost", PATIENCE)
    assert arbiter.read(PATIENCE) == entry
    assert arbiter.swap(entry.version, "next", PATIENCE) is True
