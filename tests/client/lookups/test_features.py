"""`Features` through real shards, against PyTorch and against one query a table."""

import numpy as np
import pytest

import embank
from embank import optim
from embank.init import Constant
from tests.harness.feature_models import Mix, TorchModel


@pytest.mark.parametrize("seed", range(12))
def test_values_and_updates_follow_pytorch(client, seed):
    mix = Mix(seed)
    tables, features = mix.open(client)
    model = TorchModel(mix, tables)
    for _ in range(5):
        numbers, lengths, weights = batch = mix.batch()
        grad = mix.grad_output(lengths)
        found = features.lookup(*mix.arguments(*batch))
        values, of_weights = model.step(numbers, lengths, weights, grad)
        np.testing.assert_allclose(found.values, values, rtol=1e-4, atol=1e-4)
        if weights:
            np.testing.assert_allclose(found.input_gradient(grad), of_weights, rtol=1e-4, atol=1e-3)
        client.push(found.gradient(grad))
    for case in mix.tables:
        expected = model.weight(case.name).detach()
        rows = tables[case.name].read(case.ids(range(case.rows)))
        np.testing.assert_allclose(rows, expected, rtol=1e-4, atol=1e-4, err_msg=str(case))
    assert found.values.dtype == np.result_type(*(case.dtype for case in mix.tables))


def train(cluster, seed, step, **options):
    mix = Mix(seed, dtypes=("float32", "float64", "float16", "bfloat16"))
    with embank.connect(cluster.addresses, rank=0) as client:
        tables, features = mix.open(client, **options)
        try:
            for _ in range(4):
                batch = mix.batch()
                grad = mix.rng.standard_normal(mix.grad_output(batch[1]).shape).astype(np.float32)
                step(client, mix, tables, features, batch, grad)
            return mix.contents(tables)
        finally:
            for name in tables:
                client.drop_table(name)


def by_features(client, mix, tables, features, batch, grad):
    client.push(features.lookup(*mix.arguments(*batch)).gradient(grad))


def by_bags(client, mix, tables, features, batch, grad):
    """In the order of the spans, where the features of a table that take a maximum go together."""
    numbers, lengths, weights = batch
    kinds = [(case.table.name, case.mode == "max") for case in mix.features]
    gradients = []
    for place in sorted(range(len(kinds)), key=lambda place: kinds.index(kinds[place])):
        case = mix.features[place]
        bags = tables[case.table.name].embedding_bag(
            case.table.ids(numbers[place]),
            np.r_[0, lengths[place].cumsum()],
            mode=case.mode,
            per_sample_weights=weights[place] if weights and case.mode == "sum" else None,
            padding_idx=None if case.padding is None else int(case.table.ids(case.padding)),
            include_last_offset=True,
        )
        if case.table.rule:
            gradients.append(bags.gradient(grad[:, features.columns[case.name]]))
    client.push(*gradients)


@pytest.mark.parametrize("seed", range(100, 110))
def test_equal_pushes_give_equal_bits_on_any_number_of_shards_and_by_any_call(clusters, seed):
    expected = train(clusters(1), seed, by_features)
    assert train(clusters(3), seed, by_features) == expected
    assert train(clusters(3), seed, by_bags) == expected


@pytest.fixture
def two(client):
    options = {"rows": 10, "optimizer": optim.SGD(lr=1), "init": Constant(0)}
    tables = {
        name: client.create_table(name, dim=dim, **options) for name, dim in (("a", 1), ("b", 2))
    }
    tables["a"].write(range(10), np.arange(10)[:, None])
    tables["b"].write(range(10), np.arange(10)[:, None] * [10, 100])
    return tables


def test_each_layout_of_the_ids_gives_the_same_result(two):
    features = embank.Features(two)
    ids = np.array([[[1, 2], [3, 4]], [[5, 6], [7, 0]]])
    expected = [[3, 110, 1100], [7, 70, 700]]
    for arguments in (
        (ids,),
        (ids.astype(np.uint8).tolist(),),
        (np.asfortranarray(ids),),
        (ids.ravel(), [[2, 2], [2, 2]]),
        (ids.ravel().astype(np.int32), np.full(4, 2, np.int32)),
    ):
        assert features.lookup(*arguments).values.tolist() == expected
        assert features.lookup_async(*arguments).result().values.tolist() == expected
    assert features.lookup([[1, 2], [3, 4]]).values.tolist() == [[1, 30, 300], [2, 40, 400]]
    assert features.lookup(np.empty((2, 3, 0), int)).values.tolist() == [[0, 0, 0]] * 3


def test_a_feature_is_a_view_of_its_columns(two):
    features = embank.Features(two)
    found = features.lookup([[1, 2], [3, 4]])
    assert features.columns == {"a": slice(0, 1), "b": slice(1, 3)}
    assert list(found) == ["a", "b"]
    found["b"][0] = -1
    assert found.values.tolist() == [[1, -1, -1], [2, 40, 400]]


def test_the_callers_arrays_may_change_once_a_call_has_returned(client, two):
    ids = np.array([[1], [2]])
    weights = np.array([[2.0], [3.0]], np.float32)
    grad = np.ones((1, 3))
    future = embank.Features(two).lookup_async(ids, weights=weights)
    ids[:], weights[:] = 0, 0
    found = future.result()
    assert found.values.tolist() == [[2, 60, 600]]
    gradient = found.gradient(grad)
    grad[:], found.values[:] = 9, 9
    client.push(gradient)
    assert (two["a"].read(1).tolist(), two["b"].read(2).tolist()) == ([-1], [17, 197])


def test_gradients_of_any_kind_make_one_update_of_each_table(client):
    table = client.create_table("t", rows=4, dim=1, optimizer=optim.Rprop(lr=1), init=Constant(0))
    other = client.create_table("u", rows=4, dim=1, optimizer=optim.SGD(lr=1), init=Constant(0))
    found = embank.Features({"x": table, "y": other, "z": table}).lookup([[0], [0], [0]])
    total = sum([found.gradient([[1, 2, 1]]), found.gradient([[1, 4, 1]])])
    client.push_async(
        table.gradient([0], [[-3]]), total, table.gradient([0, 1], [[-2], [1]])
    ).result()
    assert table.read([0, 1]).tolist() == [[1], [-1]]
    assert table.state([0])["prev"] == -1
    assert other.read(0) == -6


def test_a_stale_gradient_is_dropped_for_its_own_table_alone(client):
    options = {"rows": 9, "dim": 1, "optimizer": optim.SGD(lr=1), "init": Constant(0)}
    tables = {n: client.create_table(n, update=embank.Async(0), **options) for n in "ab"}
    found = embank.Features(tables).lookup([range(9), range(9)])
    tables["a"].push(range(9), np.full((9, 1), 10))
    client.push(found.gradient(np.ones((9, 2))))
    assert [table.read(range(9)).ravel().tolist() for table in tables.values()] == [
        [-10] * 9,
        [-1] * 9,
    ]


def test_a_clip_by_global_norm_spans_the_features(client):
    rule = optim.SGD(lr=1, grad_clip=optim.ClipByGlobalNorm(1))
    options = {"rows": 2, "dim": 1, "init": Constant(0), "dtype": "float64"}
    tables = {name: client.create_table(name, optimizer=rule, **options) for name in "ab"}
    tables["c"] = client.create_table("c", optimizer=optim.SGD(lr=1), **options)
    client.push(
        embank.Features(tables).lookup(np.zeros((3, 2), int)).gradient([[1, 2, 5], [2, 2, 5]])
    )
    assert [table.read(0).item() for table in tables.values()] == pytest.approx([-0.6, -0.8, -10])


def test_features_go_on_after_a_load_and_stop_after_a_drop(client, cluster, two, tmp_path):
    features = embank.Features(two)
    client.save(tmp_path)
    gradient = features.lookup([[1], [1]]).gradient([[1, 1, 1]])
    client.push(gradient)
    with embank.connect(cluster.addresses) as other:
        other.load(tmp_path)
        assert features.lookup([[1], [1]]).values.tolist() == [[1, 10, 100]]
        other.load(tmp_path)
        client.push(gradient)
        assert features.lookup([[1], [1]]).values.tolist() == [[0, 9, 99]]
        other.drop_table("b")
    with pytest.raises(embank.NotFound, match='table "b" has been dropped'):
        features.lookup([[1], [1]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1], [10]],), r"feature 'b', of table \"b\": ids\[1, 0\] is 10, .* rows 0 to 9"),
        (([1, -1, 2], [0, 2, 1, 0]), r"feature 'a', .*ids\[1\] is -1"),
        (([1, 2], [[1, 2], [-1, 0]]), r"feature 'b', .*lengths\[1, 0\] is -1"),
        (([1, 2], [1, 2]), "lengths add up to 3, but there are 2 ids"),
        (([1, 2], [2**63 - 1, 2**63 - 1, 2, 2]), "lengths add up to 18446744073709551618"),
        (([1, 2], [1, 1, 0]), r"lengths has shape \(3,\)"),
        (([1, 2], [[1, 1]]), r"lengths has shape \(1, 2\)"),
        (([[1], [2]], [1, 1]), "with lengths it must be 1-D"),
        (([1, 2],), r"without lengths it must have shape \(2, batch\)"),
        (([[1, 2]],), r"ids has shape \(1, 2\)"),
        (([[1.5], [2]],), "must be integers"),
        (([[1], [2]], None, [1, 1]), r"weights has shape \(2,\)"),
        (([[1], [2]], None, [[2], [3]]), r"feature 'b', .*weights\[1, 0\] is 3.0, but must be 1"),
    ],
)
def test_a_wrong_batch_is_refused_with_its_feature(two, arguments, message):
    features = embank.Features(two, mode={"a": "sum", "b": "mean"})
    for lookup in (features.lookup, features.lookup_async):
        with pytest.raises(embank.InvalidArgument, match=message):
            lookup(*arguments)


def test_wrong_features_are_refused_by_name(client, cluster, two):
    parameter = client.create_parameter("p", [1.0], optimizer=None)
    with embank.connect(cluster.addresses) as other:
        for tables, options, message in (
            ({}, {}, "must map features to tables"),
            (list(two.values()), {}, "must map features to tables"),
            ({"p": parameter}, {}, "feature 'p': .* must be a Table"),
            (two | {"c": other.table("a")}, {}, "feature 'c': .* another client"),
            (two, {"mode": "median"}, "feature 'a': mode is 'median'"),
            (two, {"mode": {"a": "sum"}}, "feature 'b': mode lacks it"),
            (two, {"padding_idx": {"c": 0}}, "padding_idx names 'c'"),
            (two, {"padding_idx": {"b": 10}}, "feature 'b', .*padding_idx is 10"),
        ):
            with pytest.raises(embank.InvalidArgument, match=message):
                embank.Features(tables, **options)


@pytest.mark.parametrize(
    ("weight", "grad", "message"),
    [
        (None, [[1, 1, np.nan]], r'table "b": gradient\[0, 1\] is nan'),
        (None, [[1e39, 1, 1]], r'table "a": gradient\[0, 0\] is inf'),
        (np.inf, [[1, 1, 1]], r"table \"b\": the gradient's weights\[0\] is inf"),
        (None, [[1, 1]], r"grad_output has shape \(1, 2\)"),
    ],
)
def test_a_wrong_gradient_changes_nothing(client, two, weight, grad, message):
    features = embank.Features(two)
    found = features.lookup([[1], [1]], weights=weight and [[1], [weight]])
    with pytest.raises(embank.InvalidArgument, match=message):
        client.push(found.gradient(grad))
    assert features.lookup([[1], [1]]).values.tolist() == [[1, 10, 100]]


def test_a_sum_that_overflows_skips_its_row_alone(client):
    options = {"rows": 2, "dim": 16, "optimizer": optim.SGD(lr=1), "init": Constant(0)}
    tables = {name: client.create_table(name, **options) for name in "ab"}
    ids, grad = np.tile([0, 1], (2, 1024)), np.ones((2048, 32), np.float32)
    grad[::2, 0] = 3e38
    client.push(embank.Features(tables).lookup(ids).gradient(grad))
    assert tables["a"].read([0, 1])[:, 1].tolist() == [0, -1024]
    assert tables["b"].read([0, 1])[:, 1].tolist() == [-1024, -1024]
