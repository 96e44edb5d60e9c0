"""`attention_bag` and `candidate_softmax` against the dense PyTorch formula on gathered rows."""

import itertools
import math

import numpy as np
import pytest
import torch

import embank
from embank_kernels.dtypes import FLOATS, compute_type
from embank_protos.wire.payload import PayloadReader
from tests.kernels.sparse.softmax_cases import INF, NAN, assert_close, both_forms

ROWS, DIM = 30, 5
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def filled(client, weight, dtype="float64", rows=True):
    table = client.create_table(
        "items",
        rows=len(weight) if rows else None,
        dim=np.shape(weight)[1],
        dtype=dtype,
        optimizer=embank.optim.SGD(lr=1.0),
    )
    table.write(np.arange(len(weight)), weight)
    return table


def random_bags(rng):
    """Ids with repeats, and the bounds of bags that are empty, short and long."""
    bounds = np.cumsum([0, *rng.choice([0, 1, 2, 7, 40], rng.integers(2, 8)), 3, 0])
    return rng.integers(0, ROWS, bounds[-1]), bounds


def leaves(*arrays):
    return [torch.tensor(np.asarray(array, float), requires_grad=True) for array in arrays]


def dense_attention(weight, query, ids, bounds, scale, padding=None):
    bags = [[i for i in ids[a:b] if i != padding] for a, b in itertools.pairwise(bounds)]
    rows = [weight[torch.tensor(bag, dtype=torch.int64)] for bag in bags]
    return torch.stack([(scale * r @ q).softmax(0) @ r for r, q in zip(rows, query, strict=True)])


def dense_candidates(weight, query, ids, bounds, scale, bias, log):
    scores = [
        scale * weight[ids[a:b]] @ q + torch.tensor(bias[a:b])
        for (a, b), q in zip(itertools.pairwise(bounds), query, strict=True)
    ]
    return torch.cat([bag.log_softmax(0) if log else bag.softmax(0) for bag in scores])


def assert_follows(lookup, expected, inputs, touched, dtype, rng):
    assert_close(lookup.values, expected.detach().numpy(), dtype)
    dy = rng.standard_normal(lookup.values.shape)
    d_weight, d_query = torch.autograd.grad(expected, inputs, torch.tensor(dy))
    ids, rows = lookup.gradient(dy).rows()
    assert ids.tolist() == sorted(touched)
    computed_as = compute_type(FLOATS[dtype]).name
    assert_close(rows, d_weight[ids].numpy(), computed_as)
    assert_close(lookup.input_gradient(dy), d_query.numpy(), computed_as)


@pytest.mark.parametrize("dtype", FLOATS)
def test_attention_and_its_gradients_match_torch(client, dtype):
    rng = np.random.default_rng(0)
    table = filled(client, rng.standard_normal((ROWS, DIM)), dtype)
    for scale, padding in itertools.product([None, 0.5, -1, 0], [None, 3, -1]):
        ids, bounds = random_bags(rng)
        query = rng.standard_normal((len(bounds) - 1, DIM), np.float32)
        lookup = table.attention_bag(query, ids, bounds[:-1], scale=scale, padding_idx=padding)
        inputs = leaves(table.read(range(ROWS)), query)
        scale = DIM**-0.5 if scale is None else scale
        padding = padding and padding % ROWS
        expected = dense_attention(*inputs, ids, bounds, scale, padding)
        assert_follows(lookup, expected, inputs, set(ids) - {padding}, dtype, rng)


@both_forms
@pytest.mark.parametrize("dtype", FLOATS)
def test_candidate_softmax_and_its_gradients_match_torch(client, dtype, log):
    rng = np.random.default_rng(1)
    table = filled(client, rng.standard_normal((ROWS, DIM)), dtype)
    for scale, biased in itertools.product([1.0, 0.5, -0.25], [False, True, True]):
        ids, bounds = random_bags(rng)
        query = rng.standard_normal((len(bounds) - 1, DIM), np.float32)
        removed = (rng.random(len(ids)) < 0.3) & ~np.isin(np.arange(len(ids)), bounds)
        bias = np.where(removed, -INF, rng.standard_normal(len(ids))) if biased else None
        lookup = table.candidate_softmax(query, ids, bounds[:-1], log=log, scale=scale, bias=bias)
        inputs = leaves(table.read(range(ROWS)), query)
        bias = bias if biased else np.zeros(len(ids))
        expected = dense_candidates(*inputs, ids, bounds, scale, bias, log)
        assert_follows(lookup, expected, inputs, set(ids), dtype, rng)


@pytest.mark.parametrize("rows", [True, False], ids=["rows", "any ids"])
def test_one_push_applies_the_gradients_of_both_lookups(client, rows):
    rng = np.random.default_rng(2)
    weight, query = rng.standard_normal((ROWS, DIM)), rng.standard_normal((4, DIM))
    table = filled(client, weight, rows=rows)
    ids = rng.integers(0, ROWS, (4, 6))
    lookups = client.lookup(
        embank.Attention(table, query, ids), embank.Candidates(table, query, ids, log=True)
    )
    assert [lookup.values.shape for lookup in lookups] == [(4, DIM), ids.shape]
    client.push(*(lookup.gradient(lookup.values) for lookup in lookups))

    inputs = leaves(weight, query)
    bags = (ids.reshape(-1), range(0, 25, 6))
    pooled = dense_attention(*inputs, *bags, DIM**-0.5)
    scores = dense_candidates(*inputs, *bags, 1.0, np.zeros(ids.size), True)
    ((pooled.square().sum() + scores.square().sum()) / 2).backward()
    assert_close(table.read(range(ROWS)), weight - inputs[0].grad.numpy())


def test_each_occurrence_of_an_id_is_its_own_entry(client):
    table = filled(client, [[3.0], [0.0]])
    assert_close(table.attention_bag([[0]], [[0, 1, 0]]).values, [[2]])
    assert_close(table.candidate_softmax([[0]], [[0, 1, 0]]).values, [[1 / 3] * 3])


@pytest.mark.parametrize("bags", [0, 2])
def test_empty_bags_give_zeros_and_no_gradient(client, bags):
    table = filled(client, np.ones((ROWS, DIM)))
    query = np.ones((bags, DIM))
    padding = np.full((bags, 2), 4)
    for lookup, shape in [
        (table.attention_bag(query, [], [0] * bags), query.shape),
        (table.attention_bag(query, padding, padding_idx=4), query.shape),
        (table.candidate_softmax(query, [], [0] * bags), (0,)),
        (table.candidate_softmax(query, padding[:, :0]), (bags, 0)),
    ]:
        assert_close(lookup.values, np.zeros(shape))
        assert_close(lookup.input_gradient(np.ones(shape)), np.zeros(query.shape))
        assert lookup.gradient(np.ones(shape)).rows()[0].size == 0
        client.push(lookup.gradient(np.ones(shape)))


@pytest.mark.parametrize("score", [1e4, -1e4, 1e30])
def test_large_scores_neither_overflow_nor_spoil_the_merge(client, score):
    """Ids 0 to 2 lie on three shards, and tie."""
    table = filled(client, [[1, 0], [1, 3], [1, 9]], "float32")
    assert_close(
        table.attention_bag([[score, 0]], [[0, 1, 2]], scale=1).values, [[1, 4]], "float32"
    )
    assert_close(table.candidate_softmax([[score, 0]], [[0, 1]]).values, [[0.5, 0.5]], "float32")


def test_a_shard_whose_scores_all_vanish_adds_nothing(client):
    table = filled(client, [[-1e30, 1], [0, 2], [0, 4]], "float32")
    assert_close(table.attention_bag([[1e30, 0]], [[0, 1, 2]]).values, [[0, 3]], "float32")


@pytest.mark.parametrize("wrong", [NAN, INF, -INF])
def test_a_value_that_is_not_finite_spoils_its_bag_alone(client, wrong):
    table = filled(client, [[1.0], [1.0], [1.0]])
    ids = [[0, 1], [1, 2]]
    assert_close(table.attention_bag([[wrong], [1]], ids).values, [[NAN], [1]])
    expected = [[NAN, NAN], [0.5, 0.5]]
    assert_close(table.candidate_softmax([[wrong], [1]], ids).values, expected)
    lookup = table.candidate_softmax([[1], [1]], ids, bias=[[wrong, wrong], [0, 0]])
    assert_close(lookup.values, expected)
    with pytest.raises(embank.InvalidArgument, match="must be finite"):
        client.push(lookup.gradient(np.ones((2, 2))))
    assert table.read([0, 1, 2]).tolist() == [[1], [1], [1]]


def test_a_log_probability_below_half_precision_is_minus_infinity(client):
    table = filled(client, [[0.0], [1.0]], "float16")
    assert table.candidate_softmax([[1e6]], [[0, 1]], log=True).values.tolist() == [[-INF, 0]]


@pytest.mark.parametrize("method", ["attention_bag", "candidate_softmax"])
def test_the_caller_may_reuse_its_arrays_and_the_result(client, method):
    rng = np.random.default_rng(3)
    table = filled(client, rng.standard_normal((ROWS, DIM)))
    query, ids = rng.standard_normal((2, DIM)), rng.integers(0, ROWS, (2, DIM))
    dy = rng.standard_normal((2, DIM))
    options = {"scale": 1.0}
    kept = getattr(table, method)(query.copy(), ids.copy(), **options)
    reused = getattr(table, method)(query, ids, **options)
    query[:] = ids[:] = reused.values[:] = 0
    assert_close(reused.input_gradient(dy), kept.input_gradient(dy))
    assert_close(reused.gradient(dy).rows()[1], kept.gradient(dy).rows()[1])


@pytest.mark.parametrize("method", ["attention_bag", "candidate_softmax"])
def test_rows_do_not_cross_the_network(client, method, monkeypatch):
    dim = 256
    entries = 3_000
    received = []
    table = client.create_table("items", rows=entries, dim=dim, optimizer=None)
    make = PayloadReader.__init__

    def counting(reader, payload, *limit):
        received.append(len(payload))
        make(reader, payload, *limit)

    monkeypatch.setattr(PayloadReader, "__init__", counting)
    lookup = getattr(table, method)(np.ones((2, dim)), np.arange(entries).reshape(2, -1))
    lookup.gradient(lookup.values)
    lookup.input_gradient(lookup.values)
    assert 0 < sum(received) < entries * dim * 4 / 20


@pytest.mark.parametrize("method", ["attention_bag", "candidate_softmax"])
def test_bad_arguments_are_refused(client, method):
    lookup = getattr(filled(client, np.ones((4, 2))), method)
    good = {"query": np.ones((1, 2)), "ids": [[0, 1, 2]]}
    cases = [
        ({"query": np.ones(2)}, r"query has shape \(2,\), but must have shape \(1, 2\)"),
        ({"query": np.ones((2, 2))}, r"query has shape \(2, 2\)"),
        ({"query": [["a", "b"]]}, "query has type <U1"),
        ({"ids": [[0, 4]]}, r"ids\[0, 1\] is 4, but the table has rows 0 to 3"),
        ({"ids": [[-1]]}, r"ids\[0, 0\] is -1"),
        ({"ids": [[0.5]]}, r"ids\[0, 0\] is 0.5"),
        ({"ids": [0, 1]}, "1-D ids need offsets"),
        ({"ids": [0, 1], "offsets": [1]}, r"offsets\[0\] is 1"),
        ({"scale": math.nan}, "scale is nan"),
    ]
    if method == "attention_bag":
        cases += [({"padding_idx": 4}, "padding_idx is 4")]
    else:
        cases += [
            ({"bias": np.ones(3)}, r"bias has shape \(3,\), but must have shape \(1, 3\)"),
            ({"scale": None}, "scale is None"),
            ({"log": "no"}, "log is 'no'"),
        ]
    for change, message in cases:
        with pytest.raises(embank.InvalidArgument, match=f'^table "items": {message}'):
            lookup(**good | change)
    for backward in (lookup(**good).gradient, lookup(**good).input_gradient):
        with pytest.raises(embank.InvalidArgument, match=r"grad_output has shape \(1, 5\)"):
            backward(np.ones((1, 5)))
