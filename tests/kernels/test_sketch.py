import numpy as np
import pytest

from embank_kernels.cpu.sketch import SIZE, sketch
from embank_kernels.gradient import row_term
from embank_kernels.types import Term


def test_a_small_table_keeps_its_norm_with_weights_and_winners():
    random = np.random.default_rng(0)
    ids, offsets = random.integers(0, 50, 12), np.array([0, 5, 5, 12])
    values, weights = random.normal(size=(3, 7)), random.normal(size=12)
    winners = np.stack([random.integers(0, 5, 7), np.full(7, -1), random.integers(5, 12, 7)])
    dense = np.zeros((50, 7))
    for bag, column in np.argwhere(winners >= 0):
        entry = winners[bag, column]
        dense[ids[entry], column] += values[bag, column] * weights[entry]
    term = Term(ids, offsets, values, weights, winners.astype(np.int32))
    assert np.linalg.norm(sketch(term, 50)) == pytest.approx(np.linalg.norm(dense))


@pytest.mark.parametrize("dim", [1, 48, 5000])
@pytest.mark.parametrize("is_constant", [False, True])
def test_the_mean_of_many_ranks_sketches_has_the_norm_of_their_mean(dim, is_constant):
    random, errors = np.random.default_rng(1), []
    for _ in range(10):
        ranks, rows = 16, 500
        names = random.integers(-(2**63), 2**63, rows)
        dense, mean = np.zeros((rows, dim)), np.zeros(SIZE)
        for _ in range(ranks):
            ids = random.choice(rows, 20, replace=False)
            values = np.ones((20, dim)) if is_constant else random.normal(size=(20, dim))
            dense[ids] += values / ranks
            mean += sketch(row_term(names[ids], values.astype(np.float32)), None) / ranks
        errors.append(np.linalg.norm(mean) / np.linalg.norm(dense) - 1)
    assert np.sqrt(np.mean(np.square(errors))) < 0.02
