"""Every backward is the adjoint of its forward, and takes memory by the entry.

The adjoint identity of sparse softmax is in `tests.kernels.sparse.softmax_cases`.
"""

from dataclasses import replace

import numpy as np
import pytest

import embank
import embank_kernels as kernels
from tests.harness.memory import warm_peak_bytes
from tests.kernels.sparse.softmax_cases import as_csr, assert_adjoint

ROWS, DIM, BAGS, BAG_SIZE = 12, 3, 4, 5
MODES = ["sum", "mean", "max"]


def pooled(mode):
    return lambda client, table, ids, _: table.embedding_bag(ids, mode=mode, padding_idx=0)


def candidates(log):
    return lambda client, table, ids, query: table.candidate_softmax(
        query, ids, log=log, scale=0.7, bias=np.cos(ids)
    )


# Each takes a client, a table, 2-D ids, and its other input if it has one.
LOOKUPS = {
    "rows": lambda client, table, ids, _: client.lookup(embank.Rows(table, ids))[0],
    **{mode: pooled(mode) for mode in MODES},
    "weighted": lambda client, table, ids, weights: table.embedding_bag(
        ids, mode="sum", per_sample_weights=weights, padding_idx=0
    ),
    "attention": lambda client, table, ids, query: table.attention_bag(query, ids, padding_idx=0),
    "candidates": candidates(log=False),
    "log candidates": candidates(log=True),
}
WITH_INPUT = ["weighted", "attention", "candidates", "log candidates"]


def other_input(name, rng, ids, dim):
    return rng.standard_normal(ids.shape if name == "weighted" else (len(ids), dim))


def separated(rng):
    """Rows whose elements are so far apart that a small step changes no maximum's winner."""
    return rng.permutation(ROWS * DIM).reshape(ROWS, DIM) / 16 - 1


def dense(ids, rows):
    gradient = np.zeros((ROWS, DIM))
    gradient[ids] = rows
    return gradient


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_lookups_gradients_are_its_adjoints(client, name):
    rng = np.random.default_rng(0)
    run = LOOKUPS[name]
    table = client.create_table("t", rows=ROWS, dim=DIM, dtype="float64", optimizer=None)
    weight, ids = separated(rng), rng.integers(0, ROWS, (BAGS, BAG_SIZE))
    other = other_input(name, rng, ids, DIM)

    def forward(weight=weight, other=other):
        table.write(range(ROWS), weight)
        return run(client, table, ids, other)

    lookup = forward()
    dy = rng.standard_normal(lookup.values.shape)
    if name in WITH_INPUT:
        step = rng.standard_normal(other.shape)
        transposed = lookup.input_gradient(dy)
        assert_adjoint(lambda x: forward(other=x).values, other, step, dy, transposed)
    step = rng.standard_normal(weight.shape)
    transposed = dense(*lookup.gradient(dy).rows())
    assert_adjoint(lambda x: forward(weight=x).values, weight, step, dy, transposed)


def test_a_parameters_gradient_is_its_adjoint(client):
    value, step, dy = np.random.default_rng(1).standard_normal((3, 7, 2, 3))
    parameter = client.create_parameter("p", value, optimizer=embank.optim.SGD(lr=1.0))
    (lookup,) = client.lookup(embank.Rows(parameter))
    client.push(lookup.gradient(dy))
    transposed = value - parameter.read()

    def forward(x):
        parameter.write(x)
        return client.lookup(embank.Rows(parameter))[0].values

    assert_adjoint(forward, value, step, dy, transposed)


@pytest.mark.parametrize(("mode", "weighted"), [*((mode, False) for mode in MODES), ("sum", True)])
def test_the_pooling_kernels_backward_is_its_adjoint(mode, weighted):
    rng = np.random.default_rng(2)
    weight, ids = separated(rng), rng.integers(0, ROWS, (BAGS, BAG_SIZE))
    weights = rng.standard_normal(ids.shape) if weighted else None
    options = {"mode": mode, "per_sample_weights": weights, "padding_idx": 0}
    step, dy = rng.standard_normal(weight.shape), rng.standard_normal((BAGS, DIM))
    transposed = dense(*kernels.embedding_bag_backward(dy, weight, ids, **options))
    assert_adjoint(lambda x: kernels.embedding_bag(x, ids, **options), weight, step, dy, transposed)


def assert_memory_follows_entries(backward, sizes, bytes_per_entry):
    """`backward(entries, size)` makes the work, for an array or table of that size."""
    for entries in (5_000, 20_000):
        small, large = (warm_peak_bytes(backward(entries, size)) for size in sizes)
        assert 4 * entries < large < bytes_per_entry * entries
        assert large < 1.5 * small


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_lookups_backward_takes_memory_by_the_entry(client, name):
    """The larger table has 2**62 ids, so no shard can make anything of its size either."""
    rng = np.random.default_rng(3)
    dim = 128
    sgd = embank.optim.SGD(lr=0.0)
    tables = {
        20_000: client.create_table("small", rows=20_000, dim=dim, optimizer=sgd),
        2**62: client.create_table("large", dim=dim, optimizer=sgd),
    }

    def backward(entries, size):
        ids = rng.integers(0, size, (entries // 50, 50))
        lookup = LOOKUPS[name](client, tables[size], ids, other_input(name, rng, ids, dim))

        def work():
            if name in WITH_INPUT:
                lookup.input_gradient(lookup.values)
            client.push(lookup.gradient(lookup.values))

        return work

    # A gradient of bags stays in bag form, which is less than one float32 row for each entry.
    assert_memory_follows_entries(backward, tables, 4 * dim * (5 if name == "rows" else 1))


@pytest.mark.parametrize("mode", MODES)
def test_the_pooling_kernels_backward_takes_memory_by_the_entry(mode):
    rng = np.random.default_rng(4)
    dim = 8

    def backward(entries, size):
        weight = np.zeros((size, dim), np.float32)
        ids = rng.integers(0, size, (entries // 50, 50))
        dy = np.ones((len(ids), dim), np.float32)
        return lambda: kernels.embedding_bag_backward(dy, weight, ids, mode=mode)

    assert_memory_follows_entries(backward, (100_000, 4_000_000), 200)


@pytest.mark.parametrize("where", ["here", "on a shard"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("kind", [embank.Coo, embank.Csr])
def test_sparse_softmax_backward_takes_memory_by_the_entry(client, kind, axis, where):
    rng = np.random.default_rng(5)
    api = kernels if where == "here" else client

    def backward(entries, size):
        shape = (size if kind is embank.Coo else 100, size)
        indices = np.stack([rng.integers(0, length, entries) for length in shape])
        x = embank.Coo(indices, rng.standard_normal(entries), shape)
        y = api.sparse_softmax(x if kind is embank.Coo else as_csr(x), axis)
        dy = replace(x, indices=indices[:, ::2], values=x.values[::2])
        return lambda: api.sparse_softmax_backward(y, dy, axis)

    assert_memory_follows_entries(backward, (2**20, 2**30), 200)
    assert warm_peak_bytes(backward(5_000, 2**62)) < 200 * 5_000
