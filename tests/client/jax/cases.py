"""`embank.jax` on real shards, against models in pure JAX. `test_jax.py` runs these."""

import re
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embank
import embank.jax
from embank import init, optim
from tests.harness.needs import REPOSITORY

pytestmark = pytest.mark.filterwarnings("error")

ROWS, LR = 10, 0.5
ALL = np.arange(ROWS)
# Each feature's table and mode.
FEATURES = {"user": ("users", "sum"), "liked": ("movies", "mean"), "seen": ("movies", "max")}
LENGTHS = np.array([[2, 1, 0, 3], [1, 0, 4, 2], [3, 2, 1, 0]])
IDS = np.array([1, 1, 4, 0, 9, 2, 5, 3, 3, 7, 8, 1, 0, 2, 6, 4, 9, 5, 7])


@pytest.fixture
def cluster(clusters):
    return clusters(2)


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


def make(client, dtype="float32", rows=ROWS):
    options = {"rows": rows, "dtype": dtype, "init": init.Normal(), "optimizer": optim.SGD(lr=LR)}
    tables = {
        "users": client.create_table("users", dim=3, **options),
        "movies": client.create_table("movies", dim=5, **options),
    }
    modes = {name: mode for name, (_, mode) in FEATURES.items()}
    by_feature = {name: tables[table] for name, (table, _) in FEATURES.items()}
    return tables, embank.Features(by_feature, mode=modes)


def read(tables, dtype=np.float32):
    return {name: table.read(ALL).astype(dtype) for name, table in tables.items()}


def pool(rows, weights):
    """What a lookup of `IDS` gives, in pure JAX."""
    bags = iter(np.split(np.arange(len(IDS)), LENGTHS.cumsum()[:-1]))
    columns = []
    for (table, mode), sizes in zip(FEATURES.values(), LENGTHS, strict=True):
        pooled = []
        for size, entries in zip(sizes, bags, strict=False):
            found = rows[table][IDS[entries]]
            if mode == "sum":
                found = found * weights[entries, None]
            pooled.append(getattr(found, mode)(axis=0) if size else found.sum(axis=0))
        columns.append(jnp.stack(pooled))
    return jnp.hstack(columns)


def loss_of(pooled):
    return jnp.sum(jnp.tanh(pooled @ jnp.linspace(-1, 1, pooled.shape[1])) ** 2)


def assert_trains_as_pure_jax(client, dtype, tolerance):
    tables, features = make(client, dtype)
    rows, weights = read(tables, dtype), np.ones(len(IDS), dtype)
    weights[:6] = [0.5, 2, -1, 0.25, 3, 1.5]
    reference = jax.jit(jax.grad(lambda *inputs: loss_of(pool(*inputs)), argnums=(0, 1)))
    for _ in range(3):
        pooled, backward = embank.jax.lookup(features, IDS, LENGTHS, jnp.asarray(weights))
        assert isinstance(pooled, jax.Array)
        assert pooled.dtype == dtype
        np.testing.assert_allclose(pooled, jax.jit(pool)(rows, weights), atol=tolerance)
        cotangent = jax.jit(jax.grad(loss_of))(pooled)
        d_rows, d_weights = reference(rows, weights)
        found = backward.input_gradient(cotangent)
        assert isinstance(found, jax.Array)
        np.testing.assert_allclose(found, d_weights, atol=tolerance)
        client.push(backward(cotangent))
        rows = {name: rows[name] - LR * d_rows[name] for name in rows}
    for name, values in read(tables, dtype).items():
        np.testing.assert_allclose(values, rows[name], atol=tolerance)


def test_rows_and_weights_train_as_in_pure_jax(client):
    assert_trains_as_pure_jax(client, "float32", 2e-5)


def test_with_x64_float64_tables_keep_their_precision(client, x64):
    assert_trains_as_pure_jax(client, "float64", 1e-12)


def test_without_x64_float64_tables_are_rounded_but_never_silently(client):
    tables, features = make(client, "float64")
    exact, before = features.lookup(IDS, LENGTHS).values, read(tables, np.float64)
    with pytest.warns(UserWarning, match="float64.*jax_enable_x64") as caught:
        warned, _ = embank.jax.lookup(features, IDS, LENGTHS)
    assert caught[0].filename == __file__
    asked, backward = embank.jax.lookup(features, IDS, LENGTHS, dtype=jnp.float32)
    for pooled in (warned, asked):
        np.testing.assert_array_equal(np.asarray(pooled), exact.astype(np.float32), strict=True)
    client.push(backward(jnp.full_like(asked, 2.0**-40)))
    assert tables["users"].read(4)[0] == before["users"][4, 0] - LR * 2.0**-40
    with pytest.raises(embank.InvalidArgument, match=r"dtype is float64.*jax_enable_x64"):
        embank.jax.lookup(features, IDS, LENGTHS, dtype="float64")


def test_bfloat16_tables_results_and_cotangents_train_as_in_pure_jax(client):
    tables, features = make(client, "bfloat16")
    for table in tables.values():
        table.write(ALL, table.read(ALL))  # A master copy starts with more digits than are served.
    rows, ones = read(tables), np.ones(len(IDS), np.float32)
    expected, pull_back = jax.vjp(jax.jit(lambda rows: pool(rows, ones)), rows)
    wide, _ = embank.jax.lookup(features, IDS, LENGTHS)
    assert wide.dtype == jnp.float32
    np.testing.assert_allclose(wide, expected, atol=1e-6)

    pooled, backward = embank.jax.lookup(features, IDS, LENGTHS, dtype=jnp.bfloat16)
    assert pooled.dtype == jnp.bfloat16
    assert (pooled == wide.astype(jnp.bfloat16)).all()
    cotangent = jax.jit(jax.grad(loss_of))(pooled)
    assert cotangent.dtype == jnp.bfloat16
    client.push(backward(cotangent))
    (d_rows,) = pull_back(cotangent.astype(jnp.float32))
    for name, values in read(tables).items():
        np.testing.assert_allclose(values, rows[name] - LR * d_rows[name], rtol=2**-8, atol=1e-6)


@pytest.fixture
def hashed(client):
    table = client.create_table("hashed", dim=1, init=init.Constant(0), optimizer=optim.SGD(lr=1))
    return table, embank.Features({"word": table})


def assert_64_bit_ids_keep_their_rows(client, hashed, as_array):
    table, features = hashed
    ids = np.array([5, 2**32 + 5, -(2**62) + 5])  # The same in their low 32 bits.
    _, backward = embank.jax.lookup(features, as_array(ids[None]))
    client.push(backward(jnp.array([[1.0], [2.0], [3.0]])))
    assert table.read(ids).tolist() == [[-1], [-2], [-3]]
    assert embank.jax.lookup(features, as_array(ids[None]))[0].tolist() == [[-1], [-2], [-3]]


@pytest.mark.parametrize("as_array", [np.asarray, np.ndarray.tolist])
def test_64_bit_ids_never_pass_through_jax(client, hashed, as_array):
    assert_64_bit_ids_keep_their_rows(client, hashed, as_array)


def test_with_x64_a_jax_array_holds_64_bit_ids(client, hashed, x64):
    assert_64_bit_ids_keep_their_rows(client, hashed, jnp.asarray)


def test_ids_that_jax_may_have_cut_get_a_warning(client, hashed):
    cut = jnp.asarray(np.array([[2**32 + 5]]))
    assert cut == 5
    for ids in (cut, [cut[0]]):
        with pytest.warns(UserWarning, match="feature 'word'.*64-bit ids.*keep ids in NumPy"):
            embank.jax.lookup(hashed[1], ids)

    _, features = make(client)  # Its ids fit in 32 bits.
    pooled, _ = embank.jax.lookup(features, jnp.asarray(IDS), jnp.asarray(LENGTHS))
    np.testing.assert_array_equal(pooled, features.lookup(IDS, LENGTHS).values)


TRANSFORMATIONS = {
    "jit": jax.jit,
    "vmap": jax.vmap,
    "grad": jax.grad,
    "checkpoint": jax.checkpoint,
    "scan": lambda function: lambda xs: jax.lax.map(function, xs),
}


@pytest.mark.parametrize("transform", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_calls_under_a_transformation_are_refused_with_traced_or_constant_input(hashed, transform):
    _, features = hashed
    pooled, backward = embank.jax.lookup(features, [[1]], weights=[[2.0]])
    calls = [
        lambda x: embank.jax.lookup(features, x.astype(int).reshape(1, 1)),
        lambda x: embank.jax.lookup(features, [[1]], weights=x.reshape(1, 1)),
        lambda x: embank.jax.lookup(features, [[1]]),
        lambda x: backward(x.reshape(1, 1)),
        lambda x: backward(pooled),
        lambda x: backward.input_gradient(x.reshape(1, 1)),
    ]
    for call in calls:
        with pytest.raises(embank.InvalidArgument, match=r"under jit, grad.*cannot be traced"):
            transform(call)(jnp.ones(1))


def test_another_thread_may_look_up_while_this_one_traces(hashed):
    def trace(x):
        with ThreadPoolExecutor() as threads:
            pooled, _ = threads.submit(embank.jax.lookup, hashed[1], [[1]]).result()
        return x + pooled

    assert jax.jit(trace)(3.0) == 3


def test_the_result_goes_to_a_sharding_and_may_be_donated(client):
    tables, features = make(client)
    mesh = jax.sharding.Mesh(jax.devices()[:2], ["batch"])
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("batch"))
    pooled, backward = embank.jax.lookup(features, IDS, LENGTHS, device=sharding)
    assert pooled.sharding == sharding
    before = tables["users"].read(4)  # The whole of one bag.
    gradient = backward(jax.jit(lambda pooled: 3 * pooled, donate_argnums=0)(pooled))
    client.push_async(gradient).result()
    np.testing.assert_allclose(tables["users"].read(4), before - LR * 3 * before, rtol=1e-6)


def test_wrong_arguments_are_named(hashed):
    table, features = hashed
    with pytest.raises(embank.InvalidArgument, match=r"features is .*must be an embank\.Features"):
        embank.jax.lookup(table, [[1]])
    with pytest.raises(embank.InvalidArgument, match="dtype is"):
        embank.jax.lookup(features, [[1]], dtype=jnp.int32)
    pooled, backward = embank.jax.lookup(features, [[1, 2]])
    with pytest.raises(embank.InvalidArgument, match=r"cotangent has shape \(1, 2\)"):
        backward(pooled.T)


def test_a_local_cluster_starts_without_a_fork_that_jax_warns_of():
    jnp.ones(1).block_until_ready()
    with embank.LocalCluster(1) as cluster, embank.connect(cluster.addresses) as client:
        assert client.tables() == []


def test_the_manuals_example_learns(client):
    names = {"client": client}
    page = (REPOSITORY / "docs" / "jax.md").read_text()
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(compile(example, "jax.md", "exec"), names)
    assert names["loss"] < 0.01


def test_an_int8_table_gives_float32(client):
    table = client.create_table("t", rows=ROWS, dim=3, optimizer=None, dtype=jnp.int8)
    values, _ = embank.jax.lookup(embank.Features({"t": table}), ALL.reshape(1, -1, 2))
    assert values.dtype == jnp.float32
    np.testing.assert_allclose(values, table.read(ALL).reshape(-1, 2, 3).sum(1), atol=1e-7)
