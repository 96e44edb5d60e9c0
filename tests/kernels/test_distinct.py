"""The hash tables that find a batch's distinct ids, and their salt."""

import subprocess
import sys

import numpy as np
import pytest

from embank_kernels.cpu import group
from embank_kernels.cpu.batched import grouping
from embank_kernels.dtypes import INT32, INT64, UINT64
from embank_kernels.jit.functions import GOLDEN

COUNT, BITS = 4000, 14
SALTS = np.random.default_rng(0).integers(0, 2**64, 100, UINT64).tolist()


def colliding_under(salt):
    """Ids that all have slot 0 as their home, from running the hash backwards."""
    inverse = np.uint64(pow(GOLDEN, -1, 2**64))
    mixed = np.arange(COUNT, dtype=UINT64) * inverse
    rotated = (mixed << np.uint64(32)) | (mixed >> np.uint64(32))
    return ((rotated * inverse) ^ np.uint64(salt)).view(INT64)


def longest_run(slots):
    """The most consecutive slots in use, which bounds the steps of a search."""
    return np.diff(np.flatnonzero(np.concatenate(([0], slots, [0])) == 0)).max() - 1


def filled_slots(ids, salt):
    slots, unique = np.zeros(1 << BITS, INT32), np.empty(COUNT + 1, INT64)
    group.distinct_kernel(False)(ids, COUNT, slots, BITS, salt, unique, np.empty(COUNT, INT64))
    return slots


def test_ids_that_collide_under_one_salt_spread_under_others():
    ids = colliding_under(0)
    assert longest_run(filled_slots(ids, 0)) == COUNT
    assert max(longest_run(filled_slots(ids, salt)) for salt in SALTS) < 40


@pytest.mark.parametrize("shift", [0, 8, 16, 24, 32, 40, 52])
def test_ids_with_a_pattern_spread_under_every_salt(shift):
    ids = np.arange(COUNT) << shift
    assert max(longest_run(filled_slots(ids, salt)) for salt in SALTS) < 40


def one_span(ids):
    found = grouping.distinct(ids, np.array([0, len(ids)]))
    return found.ids, found.places


@pytest.mark.parametrize("distinct", [group.distinct, one_span])
@pytest.mark.parametrize("salt", SALTS[:2])
def test_the_salt_chooses_the_slots_but_not_the_result(monkeypatch, distinct, salt):
    arrays = []

    class WatchedNumPy:
        def __getattr__(self, name):
            def watched(*args):
                arrays.append(getattr(np, name)(*args))
                return arrays[-1]

            return watched

    ids = colliding_under(SALTS[0])[np.random.default_rng(0).integers(0, 500, COUNT)]
    monkeypatch.setattr(group, "SALT", salt)
    for module in (group, grouping):
        monkeypatch.setattr(module, "np", WatchedNumPy())
    unique, places = distinct(ids)
    assert unique.tolist() == list(dict.fromkeys(ids.tolist()))
    assert np.array_equal(unique[places], ids)
    (slots,) = (array for array in arrays if array.dtype == INT32)
    assert (longest_run(slots) == len(unique)) == (salt == SALTS[0])


def test_each_process_has_its_own_salt():
    script = "from embank_kernels.cpu.group import SALT; print(SALT)"
    other = int(subprocess.check_output([sys.executable, "-c", script]))
    assert other != group.SALT
