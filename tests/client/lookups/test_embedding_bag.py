"""Lookups and their gradients through real shards, against PyTorch."""

import numpy as np
import pytest
import torch

import embank

SGD = embank.optim.SGD(lr=1.0)


def filled(client, weight, name="t", **options):
    rows, dim = np.shape(weight)
    table = client.create_table(name, rows=rows, dim=dim, optimizer=SGD, **options)
    table.write(np.arange(rows), weight)
    return table


def random_batch(rng, rows, mode, bags, longest):
    options = {"mode": mode}
    if rng.random() < 0.25:
        ids, offsets = rng.integers(0, rows, (bags, rng.integers(1, longest + 1))), None
    else:
        sizes = rng.integers(0, longest + 1, bags)
        ids, offsets = rng.integers(0, rows, sizes.sum()), np.cumsum([0, *sizes])
        options["include_last_offset"] = bool(rng.random() < 0.5)
        offsets = offsets if options["include_last_offset"] else offsets[:-1]
    if rng.random() < 0.4:
        options["padding_idx"] = int(rng.integers(-rows, rows))
    weights = rng.standard_normal(ids.shape) if mode == "sum" and rng.random() < 0.5 else None
    return ids, offsets, weights, options


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize(
    ("rows", "dim", "bags", "longest"),
    # In the last, distinct rows travel in place of bags.
    [(7, 1, 5, 4), (50, 19, 12, 9), (1000, 70, 40, 30), (60, 32, 1500, 2)],
)
def test_lookups_and_gradients_match_pytorch(client, mode, rows, dim, bags, longest):
    rng = np.random.default_rng([rows, len(mode), ord(mode[1])])
    weight = rng.standard_normal((rows, dim))
    table = filled(client, weight, dtype="float64")
    for _ in range(12):
        ids, offsets, weights, options = random_batch(rng, rows, mode, bags, longest)
        reference = torch.tensor(weight, requires_grad=True)
        factors = None if weights is None else torch.tensor(weights, requires_grad=True)
        starts = None if offsets is None else torch.tensor(offsets)
        expected = torch.nn.functional.embedding_bag(
            torch.tensor(ids), reference, starts, per_sample_weights=factors, **options
        )
        grad = rng.standard_normal(expected.shape)
        expected.backward(torch.tensor(grad))

        lookup = table.embedding_bag(ids, offsets, per_sample_weights=weights, **options)
        np.testing.assert_allclose(lookup.values, expected.detach(), atol=1e-10)
        if weights is not None:
            np.testing.assert_allclose(lookup.input_gradient(grad), factors.grad, atol=1e-10)
        touched, sums = lookup.gradient(grad).rows()
        padding = options.get("padding_idx")
        assert touched.tolist() == sorted(
            set(ids.flat) - {None if padding is None else padding % rows}
        )
        np.testing.assert_allclose(sums, reference.grad[touched], atol=1e-10)
        client.push(lookup.gradient(grad))
        np.testing.assert_allclose(
            table.read(range(rows)), weight - reference.grad.numpy(), atol=1e-9
        )
        table.write(np.arange(rows), weight)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_lookups_return_the_tables_type_and_sum_in_float32(client, dtype, mode):
    table = filled(client, np.arange(40.0).reshape(20, 2), dtype=dtype)
    ids = np.arange(1024).reshape(1, -1) % 20
    values = table.embedding_bag(ids, mode=mode).values
    exact = getattr(np, mode)(np.arange(40.0).reshape(20, 2)[ids], axis=1)
    assert values.dtype.name == dtype
    assert values.flags.writeable
    np.testing.assert_array_equal(values, exact.astype(values.dtype))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_empty_bags_and_bags_of_padding_give_zeros_and_no_gradient(client, mode):
    table = filled(client, [[1.0], [2.0], [4.0], [8.0]])
    lookup = table.embedding_bag([0, 1, 2], [0, 1, 1, 3, 3], mode=mode)
    assert lookup.values[:, 0].tolist() == [1, 0, {"sum": 6, "mean": 3, "max": 4}[mode], 0, 0]
    padded = table.embedding_bag([[3, 3], [3, 1]], mode=mode, padding_idx=-1)
    assert padded.values.tolist() == [[0], [2]]
    ids, rows = padded.gradient([[5], [7]]).rows()
    assert (ids.tolist(), rows.tolist()) == ([1], [[7]])


def test_no_bags_give_no_rows(client):
    table = filled(client, np.ones((4, 3)))
    for lookup in (table.embedding_bag([], []), table.embedding_bag(np.empty((0, 5), int))):
        assert lookup.values.shape == (0, 3)
        client.push(lookup.gradient(np.empty((0, 3))))
    assert table.embedding_bag([], [0, 0]).values.tolist() == [[0] * 3] * 2
    assert (table.read(range(4)) == 1).all()


def test_the_earliest_id_wins_a_tie_and_a_maximum_may_be_negative(client):
    table = filled(client, np.full((9, 2), -3.0))
    for first in range(9):
        lookup = table.embedding_bag([np.roll(np.arange(9), -first)], mode="max")
        assert lookup.values.tolist() == [[-3, -3]]
        ids, rows = lookup.gradient([[1, 2]]).rows()
        assert ids[rows.any(axis=1)].tolist() == [first]


def test_max_sends_the_gradient_to_the_row_that_won_at_lookup_time(client):
    table = filled(client, [[1.0, 9.0], [5.0, 2.0], [0.0, 0.0]])
    lookup = table.embedding_bag([[0, 1, 2]], mode="max")
    table.write([2], [[100, 100]])
    client.push(lookup.gradient([[1, 1]]) + table.gradient([2, 0], [[1, 1], [1, 1]]))
    assert table.read([0, 1, 2]).tolist() == [[0, 7], [4, 2], [99, 99]]


def test_any_integer_type_and_layout_is_taken(client):
    table = filled(client, np.arange(10.0)[:, None])
    ids = np.array([1, 0, 2, 0, 7, 0], ">u2")[::2]
    ids.flags.writeable = False
    offsets = np.array([0, 2], np.int8)
    assert table.embedding_bag(ids, offsets, mode="sum").values.tolist() == [[3], [7]]
    two_d = table.embedding_bag(torch.tensor([[1, 2]]), mode="sum", include_last_offset=True)
    assert two_d.values.tolist() == [[3]]


def test_a_lookup_and_its_gradient_keep_their_own_arrays(client):
    table = filled(client, np.zeros((4, 1)))
    ids = np.array([0, 1])
    weights = np.ones(2, np.float32)
    grad = np.ones((1, 1), np.float32)
    offsets = np.array([0, 2])
    lookup = table.embedding_bag(
        ids, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )
    ids[:], weights[:], offsets[:] = 3, 9, 0
    gradient = lookup.gradient(grad)
    grad[:] = 9
    client.push(gradient)
    assert table.read(range(4))[:, 0].tolist() == [-1, -1, 0, 0]


def test_one_lookup_and_one_push_serve_many_tables(client):
    a, b = filled(client, np.arange(8.0).reshape(4, 2), "a"), filled(client, np.ones((9, 1)), "b")
    bags, rows, again = client.lookup(
        embank.Bags(a, [[0, 3]], mode="sum"), embank.Rows(b, [[8, 8, 1]]), embank.Rows(a, 3)
    )
    assert (bags.values.tolist(), rows.values.shape, again.values.tolist()) == (
        [[6, 8]],
        (1, 3, 1),
        [6, 7],
    )
    client.push(bags.gradient([[1, 1]]), rows.gradient(rows.values), again.gradient([1, 2]))
    assert a.read([0, 3]).tolist() == [[-1, 0], [4, 4]]
    assert b.read([8, 1, 0]).tolist() == [[-1], [0], [1]]
    assert client.lookup() == []


def test_gradients_add_and_coalesce(client):
    table, other = filled(client, np.zeros((5, 1))), filled(client, np.zeros((5, 1)), "other")
    total = sum(table.gradient([4, step], [[1], [2]]) for step in range(3))
    for gradient in (total, total.coalesce()):
        ids, rows = gradient.rows()
        assert (ids.tolist(), rows[:, 0].tolist()) == ([0, 1, 2, 4], [2, 2, 2, 3])
    with pytest.raises(embank.InvalidArgument, match="another table"):
        total + other.gradient([0], [[1]])


@pytest.mark.parametrize(
    ("ids", "offsets", "options", "message"),
    [
        ([0, 10], [0], {}, r"ids\[1\] is 10, but the table has rows 0 to 9"),
        ([[0, 1], [-1, 2]], None, {}, r"ids\[1, 0\] is -1"),
        ([0, 1.5], [0], {}, r"ids\[1\] is 1.5, but ids must be integers"),
        (np.array([0.0, 1.0]), [0], {}, r"ids\[0\] is 0.0, but ids must be integers"),
        ([True], [0], {}, r"ids\[0\] is True"),
        (["a"], [0], {}, r"ids\[0\] is 'a'"),
        (np.array([1, 2**63], np.uint64), [0], {}, r"ids\[1\] is 9223372036854775808"),
        ([1, 2**70], [0], {}, rf"ids\[1\] is {2**70}"),
        ([[1], [1, 2]], None, {}, "ids cannot be read as an array"),
        ([0, 1], [1], {}, r"offsets\[0\] is 1, but must be 0"),
        ([0, 1, 2], [0, 2, 1], {}, r"offsets\[2\] is 1 after 2"),
        ([0, 1], [0, 3], {}, r"offsets\[1\] is 3, but there are only 2 ids"),
        ([0, 1], [0, 0.5], {}, r"offsets\[1\] is 0.5"),
        ([0, 1], None, {}, "need offsets"),
        ([0, 1], [], {}, "2 ids, but no offsets"),
        ([[0, 1]], [0], {}, "offsets must be None"),
        ([0, 1], [0, 1], {"include_last_offset": True}, r"offsets\[1\] is 1, .* number of ids, 2"),
        ([0, 1], [0], {"mode": "median"}, "sum, mean, max"),
        ([0, 1], [0], {"per_sample_weights": [1, 1]}, 'needs mode "sum"'),
        ([0, 1], [0], {"mode": "sum", "per_sample_weights": [1]}, r"shape \(1,\), .* \(2,\)"),
        ([0, 1], [0], {"padding_idx": 10}, "padding_idx is 10"),
    ],
)
def test_a_bad_batch_is_refused_with_its_position_and_value(client, ids, offsets, options, message):
    table = client.create_table("items", rows=10, dim=2, optimizer=SGD)
    with pytest.raises(embank.InvalidArgument, match=f'^table "items": .*{message}'):
        table.embedding_bag(ids, offsets, **options)


def test_a_bad_push_changes_no_row_of_any_table(client):
    good, bad = filled(client, np.ones((9, 2)), "good"), filled(client, np.ones((9, 2)), "bad")
    frozen = client.create_table("frozen", rows=9, dim=2, optimizer=None)
    ids, ones = np.arange(9), np.ones((9, 2))
    weighted = bad.embedding_bag([[0, 1]], mode="sum", per_sample_weights=[[1, np.inf]])
    for make, message in [
        (lambda: bad.gradient(ids, np.where(ids[:, None] == 8, np.nan, ones)), r"\[8, 0\] is nan"),
        (lambda: bad.gradient(ids, ones * 1e39), "is inf as float32"),
        (lambda: bad.gradient(ids + 1, ones), r"ids\[8\] is 9"),
        (lambda: bad.gradient(ids, ones[:, :1]), r"shape \(9, 1\), but must have shape \(9, 2\)"),
        (lambda: bad.gradient(ids, ones * 1j), "real numbers"),
        (lambda: weighted.gradient(ones), r"grad_output has shape \(9, 2\)"),
        (lambda: weighted.gradient(ones[:1]), r"weights\[1\] is inf"),
        (lambda: frozen.gradient(ids, ones), "frozen"),
        (lambda: weighted, "push takes gradients"),
    ]:
        with pytest.raises(embank.InvalidArgument, match=message):
            client.push(good.gradient(ids, ones), make())
    assert (good.read(ids) == 1).all()
    assert (bad.read(ids) == 1).all()
    good.push(ids, ones)
    assert not good.read(ids).any()


def test_equal_pushes_give_bit_equal_rows_on_any_number_of_shards(clusters):
    results = []
    for shards in (1, 3):
        rng = np.random.default_rng(0)
        with embank.connect(clusters(shards).addresses) as client:
            table = client.create_table("t", rows=500, dim=24, optimizer=embank.optim.Adam(lr=0.1))
            for bags, size in [(64, 20), (3000, 1)] * 3:
                ids = rng.zipf(1.3, (bags, size)) % 500
                client.push(table.embedding_bag(ids).gradient(rng.standard_normal((bags, 24))))
            results.append(table.read(range(500)).tobytes())
            client.drop_table("t")
    assert results[0] == results[1]
