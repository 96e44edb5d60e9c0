"""Tables, parameters, features and clients in pickles, and so in other processes."""

import copy
import io
import multiprocessing
import pickle

import numpy as np
import pytest

import embank
from embank.tables.handle import open_table_of
from tests.harness.counter import COUNTER, IDS, ONES
from tests.harness.processes import Shards

TOKEN = "a-secret-of-the-trainer"


@pytest.fixture
def cluster(clusters):
    return clusters(3)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A shard that needs a token and a client's certificate, and the folder of its files."""
    trustme = pytest.importorskip("trustme")
    folder = tmp_path_factory.mktemp("secrets")
    (folder / "token").write_text(TOKEN)
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(folder / "cert")
    issued.private_key_pem.write_to_path(folder / "key")
    flags = ["--token-file=~/token", "--tls-cert=~/cert", "--tls-key=~/key", "--tls-client-ca=~/ca"]
    with Shards(1, flags, env={"HOME": str(folder)}) as shards:
        yield shards, folder


def secured_client(guarded, monkeypatch, **more):
    shards, folder = guarded
    with monkeypatch.context() as patch:
        patch.chdir(folder)  # The worker starts in another folder.
        patch.setenv("HOME", str(folder))
        tls = embank.TLS("~/ca", "cert", "key")
        return embank.connect(shards.addresses, token=TOKEN, tls=tls, **more)


def saved(cluster, make, **settings):
    """A pickle whose client is gone, so that loading it is as in another process."""
    with embank.connect(cluster.addresses, **settings) as client:
        return pickle.dumps(make(client))


class Rows:
    """A data set that looks its items up."""

    def __init__(self, table, bias):
        self.table = table
        self.bias = bias

    def __len__(self):
        return 4

    def __getitem__(self, index):
        is_shared = open_table_of(self.table).session is open_table_of(self.bias).session
        return float(self.table.read([index]).item() + self.bias.read().item()), is_shared


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_data_loaders_worker_connects_again(guarded, monkeypatch, method):
    data = pytest.importorskip("torch.utils.data")
    with secured_client(guarded, monkeypatch, namespace=method) as client:
        table = client.create_table("t", **COUNTER)
        table.write(IDS, IDS[:, None])
        rows = Rows(table, client.create_parameter("bias", [0.5], optimizer=None))
        loader = data.DataLoader(rows, None, num_workers=1, multiprocessing_context=method)
        assert list(loader) == [[index + 0.5, True] for index in range(4)]


def test_a_saved_pickle_holds_no_secret_and_takes_the_token_from_the_variable(guarded, monkeypatch):
    torch = pytest.importorskip("torch")
    with secured_client(guarded, monkeypatch) as client:
        table = client.create_table("t", **COUNTER)
        table.write([1], [[7]])
        everything = [table, embank.Features({"f": table}), client]
        file = io.BytesIO()
        torch.save(everything, file)
        pickles = [pickle.dumps(everything, protocol) for protocol in (2, 5)]
    line_of_the_key = (guarded[1] / "key").read_bytes().splitlines()[1]
    for data in (file.getvalue(), *pickles):
        assert TOKEN.encode() not in data
        assert line_of_the_key not in data

    table, _, client = pickle.loads(pickles[0])
    with client, pytest.raises(embank.Unauthenticated, match=r"\$EMBANK_TOKEN"):
        table.read([1])
    monkeypatch.setenv("EMBANK_TOKEN", TOKEN)
    table, _, client = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    with client:
        assert table.read([1]).item() == 7


def test_in_its_own_process_a_pickled_table_belongs_to_the_same_client(client, cluster):
    with embank.connect(cluster.addresses, rank=0) as trainer:
        table = trainer.create_table("t", **COUNTER, update=embank.Sync(1))
        trainer.push(pickle.loads(pickle.dumps(table)).gradient(IDS, ONES))
        table.push(IDS, ONES)
        assert (table.read(IDS) == -2).all()


def test_features_and_tables_pickled_apart_work_together(client, cluster):
    with embank.connect(cluster.addresses) as own:
        placed = own.create_table("placed", dim=2, optimizer=embank.optim.SGD(1.0), shards=1)
        counter = own.create_table("counter", **COUNTER)
        counter.write(IDS, IDS[:, None])
        tables = {"a": placed, "b": counter}
        features = embank.Features(tables, mode={"a": "sum", "b": "mean"}, padding_idx={"b": 0})
        first = placed.read([5])[0]
        pickles = [pickle.dumps(each) for each in (features, counter, own)]
    features, counter, own = map(pickle.loads, pickles)
    with own:
        found = features.lookup([5, 0, 1, 3], [[1], [3]])
        assert found.values.tolist() == [[*first, 2]]
        own.push(found.gradient(np.ones((1, 3))), counter.gradient([1], [[1]]))
    assert client.table("counter").read([0, 1, 3])[:, 0].tolist() == [0, -0.5, 2.5]
    np.testing.assert_array_equal(client.table("placed").read([5])[0], first - 1)


def push_in_a_worker(table):
    table.push(IDS, ONES)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_does_not_take_its_trainers_rank(guarded, monkeypatch, method):
    monkeypatch.setenv("RANK", "0")
    with secured_client(guarded, monkeypatch, namespace=f"rank/{method}") as trainer:
        table = trainer.create_table("t", **COUNTER, update=embank.Sync(1))
        table.push(IDS, ONES)
        with (
            multiprocessing.get_context(method).Pool(1) as pool,
            pytest.raises(embank.InvalidArgument, match="came from a pickle, which has no rank"),
        ):
            pool.apply_async(push_in_a_worker, [table]).get(120)
        table.push(IDS, ONES)
        assert (table.read(IDS) == -2).all()


def test_a_pickled_table_follows_a_load_but_not_a_new_table_of_its_name(client, cluster, tmp_path):
    data = saved(cluster, lambda own: (own.create_table("t", **COUNTER), own))
    client.table("t").write(IDS, ONES)
    client.save(tmp_path)
    client.load(tmp_path)
    table, own = pickle.loads(data)
    with own:
        assert (table.read(IDS) == 1).all()
    client.drop_table("t")
    client.create_table("t", **COUNTER)
    table, own = pickle.loads(data)
    with own, pytest.raises(embank.NotFound, match='table "t" has been dropped'):
        table.read(IDS)


def test_unpickling_needs_no_shard_and_first_use_tells_of_another_cluster():
    with Shards(1) as shards:
        data = saved(shards, lambda own: own.create_table("t", **COUNTER))
        shards.kill(0)
        table = pickle.loads(data)
        assert (table.name, table.dim) == ("t", 1)
        shards.start(0)
        with pytest.raises(embank.NotFound, match="pickled on another cluster"):
            table.read(IDS)


def test_a_deep_copy_is_refused_since_it_would_share_the_rows(client):
    table = client.create_table("t", **COUNTER)
    for each in (table, client, embank.Features({"f": table})):
        with pytest.raises(TypeError, match="cannot make a deep copy"):
            copy.deepcopy(each)
    client.push(copy.copy(table).gradient(IDS, ONES))
    assert (table.read(IDS) == -1).all()


def test_closing_an_unpickled_client_leaves_the_original_open(client):
    table = client.create_table("t", **COUNTER)
    with pickle.loads(pickle.dumps(client)) as unpickled:
        pushed = unpickled.push_async(table.gradient(IDS, ONES))
    assert pushed.done()
    copy.copy(client).close()
    assert (table.read(IDS) == -1).all()


def test_the_last_unpickled_client_to_close_disconnects(client, cluster):
    with embank.connect(cluster.addresses) as original:
        data = pickle.dumps(original)
    first, second = pickle.loads(data), pickle.loads(data)
    first.close()
    assert second.tables() == []
    second.close()
    with pytest.raises(embank.Unavailable, match="closed"):
        second.tables()
