"""Grouping ahead of a push saves work and changes no result."""

import numpy as np
import pytest

from embank_kernels.cpu.batched import grouping
from embank_kernels.cpu.batched.joining import spans_of
from embank_server.state.group_cache import GroupCache, Lookahead

IDS, OFFSETS = np.array([7, 3, 7, 5] * 10), np.array([0, 1, 40])


@pytest.fixture
def groupings(monkeypatch):
    """Gains an item with each grouping."""

    def counted(*arguments):
        calls.append(1)
        return group(*arguments)

    calls = []
    group = grouping.group
    monkeypatch.setattr(grouping, "group", counted)
    return calls


def spans(ids=IDS, offsets=OFFSETS):
    return spans_of([ids.copy()], [offsets.copy()])


def look_up(stream, bags):
    if expected := stream.expect(bags):
        expected.prepare()


def bags_by_id(groups):
    ranges = zip(groups.ids, groups.starts, groups.starts[1:], strict=False)
    return {id: groups.bags[start:stop].tolist() for id, start, stop in ranges}


@pytest.mark.parametrize(
    ("ids", "offsets", "grouped_again"),
    [
        (IDS, OFFSETS, False),
        (np.r_[5, IDS[1:]], OFFSETS, True),
        (np.r_[IDS[:-2], 3, IDS[-1]], OFFSETS, True),
        (np.r_[IDS[:-1], 3], OFFSETS, True),
        (IDS, np.array([0, 2, 40]), True),
        (IDS[:-1], np.array([0, 1, 39]), True),
    ],
)
def test_only_the_same_bags_are_not_grouped_again(groupings, ids, offsets, grouped_again):
    cache, expected = GroupCache(), {}
    look_up(Lookahead(cache), spans())
    for id, bag in zip(ids, np.repeat([0, 1], np.diff(offsets)), strict=True):
        expected.setdefault(id, []).append(bag)
    assert bags_by_id(cache.group(spans(ids, offsets))) == expected
    assert len(groupings) == 1 + grouped_again


def test_the_same_bags_in_other_spans_are_grouped_again(groupings):
    cache = GroupCache()
    look_up(Lookahead(cache), spans())
    split = spans_of([IDS[:1], IDS[1:]], [np.array([0, 1]), np.array([0, 39])])
    assert cache.group(split).ids.tolist() == [7, 3, 7, 5]
    assert len(groupings) == 2


def test_a_push_with_weights_needs_groups_that_have_their_entries():
    cache = GroupCache()
    look_up(Lookahead(cache), spans())
    groups = cache.group(spans(), with_entries=True)
    assert IDS[groups.entries].tolist() == np.repeat([7, 3, 5], [20, 10, 10]).tolist()


def test_every_trainer_has_its_own_lookups_grouped(groupings):
    cache = GroupCache()
    trainers, evaluator = [Lookahead(cache) for _ in range(16)], Lookahead(cache)
    for step in range(0, 1000, 100):
        for number, trainer in enumerate(trainers):
            look_up(trainer, spans(IDS + step + 2 * number))
            look_up(trainer, spans(IDS + step + 2 * number + 1))
            look_up(evaluator, spans(-IDS - number))
        groupings.clear()
        for number in range(2 * len(trainers)):
            cache.group(spans(IDS + step + number))
        assert not groupings


def test_lookups_that_no_push_follows_are_rarely_grouped_until_one_does(groupings):
    cache = GroupCache()
    stream = Lookahead(cache)
    for _ in range(1000):
        look_up(stream, spans())
    assert len(groupings) < 25
    for step in range(100):
        look_up(stream, spans(IDS + step + 1))
        groupings.clear()
        cache.group(spans(IDS + step + 1))
        assert step <= 65 or not groupings


def test_a_lookup_too_large_to_keep_is_not_grouped(groupings):
    look_up(Lookahead(GroupCache()), spans(np.zeros(1 << 21, np.int64), np.array([0, 1 << 21])))
    assert not groupings


def test_the_oldest_lookup_makes_room_and_a_closed_stream_keeps_nothing(groupings):
    cache, size = GroupCache(), 900_000
    streams = [Lookahead(cache) for _ in range(3)]
    batches = [spans(np.full(size, number), np.array([0, size])) for number in range(3)]
    for stream, batch in zip(streams, batches, strict=True):
        look_up(stream, batch)
    streams[1].close()
    grouped_again = []
    for batch in batches:
        groupings.clear()
        cache.group(batch)
        grouped_again.append(bool(groupings))
    assert grouped_again == [True, True, False]
