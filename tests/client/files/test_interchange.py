import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import embank
from embank.files.interchange.importing import import_rows
from embank.files.interchange.options import Options
from tests.client.files.contents import contents, files

ROWS = np.random.default_rng(0).integers(-64, 64, (11, 3)) / 16  # Exact in every float type.
IDS = np.array([2**63 - 1, -(2**63), *range(-4, 5)])
FLOATS = ["float16", "bfloat16", "float32", "float64"]


@pytest.fixture(autouse=True)
def _files_take_several_pieces(monkeypatch, request):
    if "minilm" not in request.node.name:
        monkeypatch.setattr("embank.files.interchange.importing._PIECE_ELEMENTS", 24)


def write(path, **arrays):
    if path.suffix == ".npy":
        np.save(path, arrays["weight"])
    elif path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    else:
        safetensors.numpy.save_file(arrays, path)
    return path


def read(path):
    if path.suffix == ".safetensors":
        return safetensors.numpy.load_file(path)
    if path.suffix == ".npy":
        return {"weight": np.load(path)}
    with np.load(path) as archive:
        return dict(archive)


@pytest.mark.parametrize("suffix", [".npy", ".npz"])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<f2", ">f2", "<f4", ">f4", "<f8", ">f8", "g", "bfloat16"])
def test_numpy_files_import_in_any_layout(client, command, tmp_path, suffix, order, dtype):
    path = write(tmp_path / f"t{suffix}", weight=ROWS.astype(dtype, order=order))
    assert "11 rows" in command(client, "import", "t", path)
    name = "float64" if dtype == "g" else np.dtype(dtype).name
    table = client.create_table("t", rows=11, dim=3, optimizer=None, dtype=name, exist_ok=True)
    np.testing.assert_array_equal(table.read(np.arange(11)).astype(float), ROWS)


@pytest.mark.parametrize("dtype", [*FLOATS, "float8_e4m3fn", "float8_e5m2"])
def test_pytorch_s_safetensors_import(client, command, tmp_path, dtype):
    weight, path = torch.tensor(ROWS).to(getattr(torch, dtype)), tmp_path / "t.safetensors"
    safetensors.torch.save_file(
        {"a": torch.ones(3, dtype=torch.bool), "b": weight}, path, {"k": ""}
    )
    command(client, "import", "t", path, "--key", "b")
    rows = client.table("t").read(np.arange(11))
    assert rows.dtype.name == (dtype if dtype in FLOATS else "float16")
    np.testing.assert_array_equal(rows.astype(float), weight.double())


@pytest.mark.parametrize("suffix", [".safetensors", ".npy", ".npz"])
@pytest.mark.parametrize("stored", FLOATS)
def test_export_gives_the_rows_in_any_type(client, tmp_path, suffix, stored):
    table = client.create_table("t", rows=11, dim=3, optimizer=embank.optim.SGD(), dtype=stored)
    table.write(np.arange(11), ROWS)
    default = "float32" if stored == "bfloat16" and suffix != ".safetensors" else stored
    for dtype in (None, *FLOATS):
        table.export(tmp_path / f"t{suffix}", dtype=dtype)
        ((key, weight),) = read(tmp_path / f"t{suffix}").items()
        if dtype == "bfloat16":
            weight = weight.view(ml_dtypes.bfloat16)
        assert (key, weight.dtype.name) == ("weight", dtype or default)
        np.testing.assert_array_equal(weight.astype(float), ROWS)
    assert list(files(tmp_path)) == [f"t{suffix}"]


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
@pytest.mark.parametrize("count", [0, 11])
def test_a_table_without_rows_travels_with_its_ids(client, small, command, tmp_path, suffix, count):
    path = tmp_path / f"t{suffix}"
    client.create_table("t", dim=3, optimizer=None).write(IDS[:count], ROWS[:count])
    command(client, "export", "t", path)
    arrays = read(path)
    found = sorted(zip(arrays["ids"].tolist(), arrays["weight"].tolist(), strict=True))
    assert found == sorted(zip(IDS[:count].tolist(), ROWS[:count].tolist(), strict=True))
    command(small, "import", "t", path)
    assert contents(small) == contents(client)


@pytest.mark.parametrize("rows", [20, None])
def test_import_fills_a_table_and_leaves_the_rest(client, command, tmp_path, rows):
    table = client.create_table("t", rows=rows, dim=3, optimizer=embank.optim.Adagrad())
    table.push([2, 19], np.ones((2, 3)))
    other = table.read(19)
    path = write(tmp_path / "t.npz", vectors=ROWS[:3], ids=np.array([5, 2, 5], ">u2"))
    command(client, "import", "t", path)
    np.testing.assert_array_equal(table.read([2, 5, 19]), [ROWS[1], ROWS[2], other])
    assert table.state(2)["sum"].tolist() == [1, 1, 1]


def ending_in(value):
    return np.concatenate([ROWS[:-1], [[0, value, 0]]])


@pytest.mark.parametrize(
    ("name", "arrays", "options", "message"),
    [
        ("t.npz", {"a": ROWS, "b": ROWS}, [], r"--key must pick .*\n  a .*\n  b "),
        ("t.safetensors", {"a": ROWS, "b": ROWS}, ["--key=c"], r"'c'; .*\n  a .*\n  b "),
        ("t.npy", {"weight": ROWS}, ["--key=c"], "no keys"),
        ("t.npy", {"weight": ROWS[None]}, [], r"\(1, 11, 3\) of float64"),
        ("t.npy", {"weight": ROWS.astype(int)}, [], "of int64, but"),
        ("t.npy", {"weight": ROWS.astype(complex)}, [], "of complex128, but"),
        ("t.npy", {"weight": ROWS[:5]}, [], r"needs \(11, 3\)"),
        ("t.npy", {"weight": ROWS[:, :2]}, [], r"needs \(11, 3\)"),
        ("t.npy", {"weight": ending_in(np.nan)}, [], r"from row 8: .*\[2, 1\] is nan"),
        ("t.npy", {"weight": ending_in(1e6)}, [], "inf as float16"),
        ("t.npy", {"weight": ROWS.astype(object)}, [], "never unpickled"),
        ("t.npz", {"weight": ROWS, "ids": IDS.astype(object)}, [], "never unpickled"),
        ("t.npz", {"weight": ROWS, "ids": np.arange(1, 12)}, [], "rows 0 to 10"),
        ("t.npz", {"weight": ROWS, "ids": np.arange(10)}, [], r"must be \(11,\) of integers"),
        ("t.npz", {"weight": ROWS, "ids": np.full(11, 2**63, "u8")}, [], "fit in int64"),
    ],
)
def test_a_refused_import_changes_nothing(
    client, command, tmp_path, name, arrays, options, message
):
    client.create_table("t", rows=11, dim=3, optimizer=None, dtype="float16")
    before = contents(client)
    with pytest.raises(embank.InvalidArgument, match=message):
        command(client, "import", "t", write(tmp_path / name, **arrays), *options)
    assert contents(client) == before


@pytest.mark.parametrize("suffix", [".safetensors", ".npy", ".npz"])
def test_a_cut_or_missing_file_makes_no_table(client, command, tmp_path, suffix):
    path = tmp_path / f"t{suffix}"
    with pytest.raises(embank.NotFound, match=path.name):
        command(client, "import", "t", path)
    data = write(path, weight=ROWS).read_bytes()
    for size in (0, 5, 30, len(data) - 1):
        path.write_bytes(data[:size])
        with pytest.raises(embank.DataLoss, match=path.name):
            command(client, "import", "t", path)
    assert client.tables() == []


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_flipped_bit_in_an_npz_is_found_before_any_write(client, command, tmp_path, order):
    table = client.create_table("t", rows=400, dim=3, optimizer=None, init=embank.init.Constant(0))
    np.savez(path := tmp_path / "t.npz", weight=np.ones((400, 3), order=order))
    data = bytearray(path.read_bytes())
    data[9000] ^= 1
    path.write_bytes(data)
    with pytest.raises(embank.DataLoss, match="CRC"):
        command(client, "import", "t", path)
    assert not table.read(np.arange(400)).any()


def test_an_interrupted_import_makes_no_usable_table_and_can_be_run_again(
    client, command, tmp_path
):
    def interrupt(activity, done, total):
        if activity == "importing" and done:
            raise KeyboardInterrupt

    path = write(tmp_path / "t.npy", weight=ROWS)
    with pytest.raises(KeyboardInterrupt):
        import_rows(client._session, "t", path, Options(), interrupt)
    assert client.tables() == []
    command(client, "import", "t", path, "--timeout=2")
    np.testing.assert_array_equal(client.table("t").read(np.arange(11)), ROWS)


def test_an_import_that_does_not_fit_makes_no_table(small, command, tmp_path):
    small.create_table("full", rows=11_000, dim=1024, optimizer=None, init=embank.init.Constant(0))
    path = write(tmp_path / "t.npy", weight=np.zeros((30, 65_536), np.float32))
    with pytest.raises(embank.ResourceExhausted, match=r'importing table "t" .*--memory-limit'):
        command(small, "import", "t", path)
    assert small.tables() == ["full"]


def test_an_import_that_would_evict_rows_is_refused(client, command, tmp_path):
    table = client.create_table("t", dim=3, optimizer=None, max_rows=8)
    with pytest.raises(embank.ResourceExhausted, match="max_rows=8"):
        command(client, "import", "t", write(tmp_path / "t.npy", weight=ROWS))
    assert table.info().rows == 0


def test_a_failed_export_leaves_the_former_file(client, tmp_path):
    table = client.create_table("t", rows=11, dim=3, optimizer=None)
    table.write(np.arange(11), ending_in(1e6))
    (tmp_path / "t.npz").write_text("former")
    with pytest.raises(embank.InvalidArgument, match=r"row 10 holds 1000000.0, .* float16"):
        table.export(tmp_path / "t.npz", dtype="float16")
    with pytest.raises(embank.InvalidArgument, match="its ids must go with it"):
        client.create_table("any", dim=1, optimizer=None).export(tmp_path / "any.npy")
    with pytest.raises(embank.NotFound, match="absent"):
        table.export(tmp_path / "absent" / "t.npy")
    assert files(tmp_path) == {"t.npz": b"former"}


def test_minilm_s_word_embeddings_import_pool_and_export_unchanged(client, command, tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    model, key = "sentence-transformers/all-MiniLM-L6-v2", "embeddings.word_embeddings.weight"
    try:
        path = hub.hf_hub_download(model, "model.safetensors")
    except Exception as error:  # Which kinds depends on the version of the hub's HTTP library.
        pytest.skip(f"{model} cannot be downloaded: {error}")
    with pytest.raises(embank.InvalidArgument, match=key):
        command(client, "import", "words", path)
    command(client, "import", "words", path, "--key", key)
    with safetensors.safe_open(path, "pt") as file:
        weight = file.get_tensor(key)
    ids = np.random.default_rng(0).integers(len(weight), size=(32, 24))
    for mode in ("sum", "mean", "max"):
        expected = torch.nn.functional.embedding_bag(torch.tensor(ids), weight, mode=mode)
        pooled = client.table("words").embedding_bag(ids, mode=mode).values
        np.testing.assert_allclose(pooled, expected, rtol=1e-5, atol=1e-6)
    command(client, "export", "words", tmp_path / "words.safetensors")
    assert read(tmp_path / "words.safetensors")["weight"].tobytes() == weight.numpy().tobytes()
