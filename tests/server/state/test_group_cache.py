"""Grouping ahead of a push saves work and changes no result."""

import numpy as np
import pytest

from embank_server.state import group_cache
from embank_server.state.group_cache import GroupCache

IDS, OFFSETS = np.array([7, 3, 7, 5] * 10), np.array([0, 1, 40])


@pytest.fixture
def groupings(monkeypatch):
    calls, group = [], group_cache.HOST.group
    monkeypatch.setattr(group_cache.HOST, "group", lambda *args: (calls.append(1), group(*args))[1])
    return calls


def bags_by_id(groups):
    spans = zip(groups.ids, groups.starts, groups.starts[1:], strict=False)
    return {id: groups.bags[start:stop].tolist() for id, start, stop in spans}


@pytest.mark.parametrize(
    ("table", "ids", "offsets", "grouped_again"),
    [
        (1, IDS, OFFSETS, False),
        (2, IDS, OFFSETS, True),
        (1, np.r_[5, IDS[1:]], OFFSETS, True),
        (1, np.r_[IDS[:-1], 3], OFFSETS, True),
        (1, IDS, np.array([0, 2, 40]), True),
        (1, IDS[:-1], np.array([0, 1, 39]), True),
    ],
)
def test_only_the_same_bags_are_not_grouped_again(groupings, table, ids, offsets, grouped_again):
    ahead, expected = GroupCache(), {}
    ahead.expect([(1, IDS, OFFSETS)])
    for id, bag in zip(ids, np.repeat([0, 1], np.diff(offsets)), strict=True):
        expected.setdefault(id, []).append(bag)
    assert bags_by_id(ahead.group(table, ids.copy(), offsets.copy())) == expected
    assert len(groupings) == 1 + grouped_again


def test_lookups_that_no_push_follows_are_rarely_grouped_until_one_does(groupings):
    ahead = GroupCache()
    for _ in range(1000):
        ahead.expect([(1, IDS, OFFSETS)])
    assert len(groupings) < 25
    for step in range(100):
        ahead.expect([(1, IDS + step + 1, OFFSETS)])
        groupings.clear()
        ahead.group(1, IDS + step + 1, OFFSETS)
        assert step <= 65 or not groupings


def test_a_lookup_too_large_to_keep_is_not_grouped(groupings):
    GroupCache().expect([(1, np.zeros(1 << 20, np.int64), np.array([0, 1 << 20]))])
    assert not groupings
