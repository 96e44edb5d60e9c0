"""Tables of int8 in checkpoints and in other programs' files."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import embank
from tests.client.files.contents import contents, manifest_of
from tests.harness.int8_model import assert_within_half_a_step, decoded
from tests.kernels.device_cases import assert_same

VERSION_5 = Path(__file__).with_name("version_5")
ROWS, DIM = 300, 19
IDS = np.arange(ROWS)
VALUES = np.random.default_rng(0).standard_normal((ROWS, DIM), np.float32)
VALUES[::3] *= 2.0**-135  # Quantizing such rows a second time would change some of them.


def create(client, name="t", dtype="int8", **options):
    return client.create_table(name, dim=DIM, optimizer=None, dtype=dtype, **options)


def saved_rows(folder):
    """The stored rows of a checkpoint's only table, in the order of their ids."""
    manifest = manifest_of(folder)
    assert manifest["version"] == 5
    (table,) = manifest["tables"]
    chunks = [safetensors.numpy.load_file(folder / chunk["name"]) for chunk in table["chunks"]]
    ids, rows = (np.concatenate([chunk[key] for chunk in chunks]) for key in ("ids", "weight"))
    return rows[ids.argsort()]


@pytest.mark.parametrize("options", [{"rows": ROWS}, {}, {"max_rows": 3 * ROWS}], ids=str)
def test_a_checkpoint_and_its_delta_keep_the_bytes_on_other_shards(
    client, small, tmp_path, options
):
    table = create(client, **options)
    table.write(IDS, VALUES)
    client.save(tmp_path / "first", track=True)
    assert_same(decoded(saved_rows(tmp_path / "first")), table.read(IDS))
    table.write(IDS[:40], VALUES[40:80])
    table.delete(IDS[-9:])
    client.save(tmp_path / "delta", since=tmp_path / "first")
    client.save(tmp_path / "whole")
    small.load(tmp_path / "delta")
    assert contents(small) == contents(client)
    small.save(tmp_path / "again")
    assert_same(saved_rows(tmp_path / "again"), saved_rows(tmp_path / "whole"))


def test_version_5_loads_with_its_tables_of_int8_and_on_disk(clusters):
    """Never write it again. Both were given `start`, and "cold" then had one push of ones."""
    start = np.array([[0.5, -1.0, 0.3], [2.0, 2.0, 2.0], [-0.125, 4.0, 1e-3]], np.float32)
    with embank.connect(clusters(1, "disk").addresses) as client:
        assert client.load(VERSION_5) == b"step 5"
        coded, cold = client.table("coded"), client.table("cold")
        try:
            assert (coded.info().dtype, cold.info().storage) == ("int8", "disk")
            assert_within_half_a_step(coded.read([-(2**63), 7, 2**63 - 1]), start)
            cold.push([0, 1, 2], np.ones((3, 3)))  # SGD(lr=0.5, momentum=0.5)
            assert_same(cold.read([0, 1, 2]), start - 0.5 - 0.75)
        finally:
            client.drop_table("coded")
            client.drop_table("cold")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rows_only_quantizes_a_trained_table_once(client, small, tmp_path, dtype):
    trained = client.create_table("t", dim=DIM, optimizer=embank.optim.Adam(), dtype=dtype)
    trained.write(IDS, VALUES)
    client.save(tmp_path / "trained")
    served = create(small, rows=ROWS)
    small.load(tmp_path / "trained", rows_only=True)
    read = served.read(IDS)
    assert_within_half_a_step(read, VALUES)

    small.save(tmp_path / "served")
    client.drop_table("t")
    copies = {"t": create(client), "floats": create(client, "floats", "float32")}
    for name, copy in copies.items():
        client.load(tmp_path / "served", rows_only=True, rename={"t": name})
        assert_same(copy.read(IDS), read)


def test_rows_only_writes_nothing_if_a_row_is_too_wide(client, small, tmp_path):
    values = VALUES.copy()
    values[-1, :2] = -3e38, 3e38
    create(client, dtype="float32").write(IDS, values)
    client.save(tmp_path)
    served = create(small)
    with pytest.raises(embank.InvalidArgument, match="a row of an int8 table may span at most"):
        small.load(tmp_path, rows_only=True)
    assert served.info().rows == 0


def test_import_quantizes_into_a_new_table_or_one_that_exists(client, command, tmp_path):
    path = tmp_path / "rows.npy"
    np.save(path, VALUES)
    create(client, "exists", rows=ROWS)
    tables = [client.import_table("exists", path), client.import_table("new", path, dtype="int8")]
    command(client, "import", "by_command", path, "--dtype", "int8")
    for table in *tables, client.table("by_command"):
        assert table.info().dtype == "int8"
        assert_within_half_a_step(table.read(IDS), VALUES)
    with pytest.raises(embank.InvalidArgument, match=r'is float16, but table "new" exists as int8'):
        client.import_table("new", path, dtype="float16")


def test_text_is_read_in_the_precision_of_the_type_asked_for(client, tmp_path):
    path = tmp_path / "rows.vec"
    path.write_text("1 2\nword 0.1 0.2\n")
    table = client.import_table("t", path, dtype="float64")
    assert table.read(embank.hash_ids(["word"])).tolist() == [[0.1, 0.2]]


@pytest.mark.parametrize("rows", [ROWS, None])
def test_export_writes_the_values_read_as_floats(client, command, tmp_path, rows):
    table = create(client, rows=rows)
    table.write(IDS, VALUES)
    table.export(tmp_path / "all.npz")
    command(client, "export", "t", tmp_path / "since.npz", "--since", "none")
    for name in ("all.npz", "since.npz"):
        with np.load(tmp_path / name) as arrays:
            assert_same(arrays["weight"], table.read(arrays.get("ids", IDS)))
            assert len(arrays["weight"]) == ROWS
    with pytest.raises(embank.InvalidArgument, match="dtype is 'int8', but must be one of float32"):
        table.export(tmp_path / "codes.npz", dtype="int8")
