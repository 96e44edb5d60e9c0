"""`Bits`, against a Python set."""

import numpy as np

from embank_kernels.cpu.bits import Bits


def test_it_follows_a_set():
    rng = np.random.default_rng(0)
    bits, model = Bits(), set()
    for turn in range(1, 200):
        added = rng.integers(-1, 8 * turn, rng.integers(40))
        bits.add(added)
        model |= set(added.tolist()) - {-1}
        count = rng.integers(1, 30)
        lowest = bits.lowest(count, start=rng.integers(min(model, default=0) + 1))
        assert lowest.tolist() == sorted(model)[:count]
        if len(lowest):
            bits.discard_lowest(lowest)
        model -= set(lowest.tolist())
        assert np.flatnonzero(bits.has(np.arange(4000))).tolist() == sorted(model)


def test_draining_stamps_just_its_positions_and_empties_it():
    bits, stamps = Bits(), np.ones(200, np.int32)
    bits.add(np.array([0, 63, 64, 199]))
    bits.drain(stamps, 7)
    assert stamps.tolist() == [7 if at in (0, 63, 64, 199) else 1 for at in range(200)]
    assert not len(bits.lowest(1))
