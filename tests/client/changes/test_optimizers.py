"""Updates on real shards against PyTorch, where each row is its own parameter."""

import ml_dtypes
import numpy as np
import pytest
import torch

import embank
from embank import optim
from embank.init import Constant, Normal
from tests.harness.processes import metric
from tests.harness.reference_optimizers import OPTIMIZERS, RowByRow, exact_gradient

ROWS, DIM = 12, 19
ALL = np.arange(ROWS)
STORAGE = {
    "float32": ("float32", True),
    "float64": ("float64", True),
    "float16": ("float16", True),
    "bfloat16": ("bfloat16", True),
    "float16 alone": ("float16", False),
    "bfloat16 alone": ("bfloat16", False),
}


def make(client, name, options, dtype="float32", master=True, called="items", grad_clip=None):
    """A table, and its model with the same first rows."""
    optimizer = getattr(optim, name)(**options, grad_clip=grad_clip)
    table = client.create_table(
        called, rows=ROWS, dim=DIM, optimizer=optimizer, dtype=dtype, master_weights=master
    )
    real = np.float64 if dtype == "float64" else np.float32
    values = np.random.default_rng(1).normal(0, 0.1, (ROWS, DIM)).astype(dtype).astype(real)
    table.write(ALL, values)
    return table, RowByRow(values, name, **options)


def one_row(client, optimizer, first=0, dim=1, **options):
    """Row 0 is the one to watch; the others are somewhere else to push to."""
    return client.create_table(
        "items", rows=6, dim=dim, optimizer=optimizer, init=Constant(first), **options
    )


def pushes(count, seed=0):
    """With repeated ids. The last row is in none of them."""
    rng = np.random.default_rng(seed)
    return [(rng.integers(0, ROWS - 1, 9), exact_gradient(rng, 9, DIM)) for _ in range(count)]


def assert_agrees(table, model):
    rows, want = table.read(ALL), model.read()
    close = 1e-12 if rows.dtype == np.float64 else 5e-6
    rounding = float(ml_dtypes.finfo(rows.dtype).eps) / 2
    np.testing.assert_allclose(rows.astype(want.dtype), want, rtol=close + rounding, atol=close)
    started = [row for row in ALL if model.optimizer.state.get(model.rows[row])]
    for name, slot in table.state(started).items():
        if name in model.optimizer.state[model.rows[started[0]]]:
            np.testing.assert_allclose(slot, model.slot(name, started), rtol=close, atol=close)
        else:
            assert name == "step"  # PyTorch's SGD tells its first step by having no buffer.


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("case", OPTIMIZERS)
def test_each_row_is_its_own_pytorch_parameter(client, case, storage):
    dtype, master = STORAGE[storage]
    table, model = make(client, *OPTIMIZERS[case], dtype, master)
    for ids, values in pushes(6):
        table.push(ids, values)
        model.push(ids, values)
        if not master:
            assert_agrees(table, model)
            model.write(table.read(ALL))
    assert table.read(ALL).dtype == dtype
    assert_agrees(table, model)


@pytest.mark.parametrize("case", OPTIMIZERS)
def test_a_gradient_is_summed_clipped_negated_and_decayed_in_that_order(client, case):
    name, options = OPTIMIZERS[case]
    options = {**options, "maximize": True, "weight_decay": 0.5}
    if name == "Rprop":  # PyTorch's has no weight decay, so the next test checks that.
        del options["weight_decay"]
    table, model = make(client, name, options, "float64", grad_clip=optim.ClipByValue(1.5))
    for ids, values in pushes(4):
        table.push(ids, values)
        torch.nn.utils.clip_grad_value_(model.backward(ids, values), 1.5)
        model.optimizer.step()
    assert_agrees(table, model)


def test_weight_decay_reaches_rprop_through_the_sign(client):
    table = one_row(client, optim.Rprop(lr=0.1, weight_decay=0.5), first=1, dim=3)
    table.push([0], [[-0.25, -0.5, -0.75]])
    np.testing.assert_array_equal(table.read(0), np.float32([0.9, 1, 1.1]))


@pytest.mark.parametrize("limit", [2.0, 1000.0])
def test_norm_clips_scale_one_table_or_all_that_share_the_norm(client, limit):
    clips = [optim.ClipByGlobalNorm(limit)] * 2 + [optim.ClipByNorm(limit)] * 2 + [None]
    pairs = [
        make(client, "SGD", {"lr": 0.5, "weight_decay": 0.1}, called=f"t{number}", grad_clip=clip)
        for number, clip in enumerate(clips)
    ]
    gradients, touched = [], []
    for seed, (table, model) in enumerate(pairs):
        (first, first_values), (second, second_values) = pushes(2, seed)
        gradients += [table.gradient(first, first_values), table.gradient(second, second_values)]
        touched.append(model.backward([*first, *second], [*first_values, *second_values]))
    client.push(*gradients)
    for rows in (touched[0] + touched[1], touched[2], touched[3]):
        torch.nn.utils.clip_grad_norm_(rows, limit)
    for table, model in pairs:
        model.optimizer.step()
        assert_agrees(table, model)


def test_a_norm_clip_leaves_a_zero_gradient_zero(client):
    table = one_row(client, optim.SGD(lr=1, grad_clip=optim.ClipByNorm(1)), first=2)
    table.push([0], [[0]])
    assert table.read(0) == 2


def test_a_row_whose_gradient_sums_to_zero_is_touched_and_padding_is_not(client):
    table = one_row(client, optim.Adam(weight_decay=0.1), first=1)
    table.push([0, 0], [[1], [-1]])
    client.push(table.embedding_bag([1, 2], [0], padding_idx=2).gradient([[0]]))
    np.testing.assert_array_equal(table.state([0, 1, 2, 3])["step"], [1, 1, 0, 0])
    np.testing.assert_allclose(table.read([0, 1, 2, 3])[:, 0], [0.999, 0.999, 1, 1], rtol=1e-6)


def test_a_rows_gradients_are_summed_in_the_order_given(client):
    table = one_row(client, optim.SGD(lr=1))
    table.push([0, 1, 0, 1, 0, 1], [[1e8], [1e8], [1], [-1e8], [-1e8], [1]])
    np.testing.assert_array_equal(table.read([0, 1]), [[0], [-1]])


def test_equal_pushes_give_bit_equal_rows_on_any_number_of_shards(client, device_name):
    def train(client):
        optimizer = optim.Adam(lr=0.1, weight_decay=0.01, grad_clip=optim.ClipByNorm(3))
        table = client.create_table("items", rows=50, dim=DIM, optimizer=optimizer, init=Normal())
        rng = np.random.default_rng(0)
        for _ in range(5):
            table.push(rng.integers(0, 50, 200), rng.standard_normal((200, DIM)))
        return table.read(np.arange(50))

    with embank.LocalCluster(2, device=device_name) as two, embank.connect(two.addresses) as other:
        np.testing.assert_array_equal(train(client), train(other))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("master", "end"), [(True, 0.99), (False, 1.0)])
def test_only_master_weights_keep_steps_too_small_for_half_precision(client, dtype, master, end):
    table = one_row(client, optim.SGD(lr=1e-4), first=1, dtype=dtype, master_weights=master)
    for _ in range(100):
        table.push([0], [[1]])
    assert table.read(0) == np.array(end).astype(dtype)


def test_half_tables_sum_and_keep_state_in_float32(client):
    table = one_row(client, optim.Adagrad(), dtype="float16", master_weights=False)
    table.push([0, 0], [[2048], [1]])
    np.testing.assert_array_equal(table.state(0)["sum"], np.float32([2049**2]), strict=True)


@pytest.mark.parametrize("wrong", [np.nan, np.inf, -np.inf, 1e39])
def test_a_push_or_write_that_is_not_finite_after_casting_is_refused_whole(client, wrong):
    table = one_row(client, optim.Adagrad())
    values = [[1.0]] * 5 + [[wrong]]
    for call in (
        lambda: table.push(range(6), values),
        lambda: table.write(range(6), values),
        lambda: table.write(range(6), state={"sum": values}),
    ):
        with pytest.raises(embank.InvalidArgument, match="finite"):
            call()
    assert not table.read(range(6)).any()
    assert not table.state(range(6))["sum"].any()


def test_a_write_too_large_for_float16_is_refused(client):
    with pytest.raises(embank.InvalidArgument, match="finite"):
        one_row(client, optim.SGD(), dtype="float16").write([0], [[70_000]])


def rows_skipped(cluster):
    return metric(cluster.metrics_urls, "embank_rows_skipped_total")


@pytest.mark.parametrize(
    ("optimizer", "dtype", "large"),
    [(optim.Adam(lr=1), "float32", 1e30), (optim.SGD(lr=1, momentum=0.5), "float16", 70_000)],
    ids=["state overflows", "served value overflows"],
)
def test_a_row_that_would_not_be_finite_stays_as_it_was(client, cluster, optimizer, dtype, large):
    table = one_row(client, optimizer, dim=2, dtype=dtype)
    before = rows_skipped(cluster)
    table.push([0, 1], [[1, large], [1, 1]])
    assert rows_skipped(cluster) == before + 1
    np.testing.assert_allclose(table.read([0, 1]), [[0, 0], [-1, -1]], rtol=1e-6)
    assert not any(slot.any() for slot in table.state([0]).values())
    table.push([0], [[1, 1]])
    np.testing.assert_array_equal(table.read(0), table.read(1))


def test_a_schedule_keeps_the_state_and_is_ordered_with_pushes(client):
    table, model = make(client, "Adam", {"lr": 0.1})
    for step, (ids, values) in enumerate(pushes(6)):
        changes = {"lr": 0.1 / (step + 1), "betas": (0.9 - step / 10, 0.99), "weight_decay": step}
        table.set_hyperparameters(**changes)
        client.push_async(table.gradient(ids, values))
        model.optimizer.param_groups[0].update(changes)
        model.push(ids, values)
    client.flush()
    assert_agrees(table, model)
    assert table.info().hyperparameters == {**changes, "eps": 1e-8}


def test_a_schedule_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("EMBANK_CACHE_DIR", str(tmp_path))
    with embank.LocalCluster() as cluster, embank.connect(cluster.addresses) as client:
        table = one_row(client, optim.SGD(lr=1))
        table.push([0], [[1]])
        assert table.read(0) == -1
        compiled = set(tmp_path.rglob("*/*"))
        for lr, weight_decay in [(2, 0), (0, 0), (0.5, 1)]:
            table.set_hyperparameters(lr=lr, weight_decay=weight_decay)
            table.push([0], [[1]])
        assert table.read(0) == -2
        assert compiled
        assert set(tmp_path.rglob("*/*")) == compiled


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lr": 0.5, "betas": (0.9, 1)}, r"betas\[1\] < 1"),
        ({"lr": np.nan}, "finite"),
        ({"betas": 0.9}, "2 numbers"),
        ({"amsgrad": True}, "no hyperparameter 'amsgrad'; it has lr, betas"),
    ],
)
def test_a_bad_change_is_refused_whole(client, changes, message):
    table = one_row(client, optim.Adam())
    with pytest.raises(embank.InvalidArgument, match=message):
        table.set_hyperparameters(**changes)
    assert table.info().hyperparameters["lr"] == 1e-3
    table.push([0], [[1]])
    np.testing.assert_allclose(table.read(0), -1e-3, rtol=1e-6)


def test_raising_a_momentum_that_has_no_slot_warns(client):
    with pytest.warns(UserWarning, match="momentum"):
        one_row(client, optim.SGD()).set_hyperparameters(momentum=0.9)


def test_sgd_follows_pytorch_while_its_momentum_is_scheduled_to_zero(client):
    rule, zero = embank.optim.SGD(1.0, 0.5, 0.5), embank.init.Constant(0)
    table = client.create_table("t", rows=1, dim=1, optimizer=rule, init=zero)
    weight = torch.zeros(1)
    reference = torch.optim.SGD([weight], 1.0, 0.5, 0.5)
    for step, momentum in enumerate([0, 0.5, 0, 0.5, 0.25], 1):
        table.set_hyperparameters(momentum=momentum)
        table.push([0], [[step]])
        reference.param_groups[0]["momentum"] = momentum
        weight.grad = torch.tensor([float(step)])
        reference.step()
        assert table.read(0) == weight.numpy()
