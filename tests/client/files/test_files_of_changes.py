"""`embank export --since`, and `embank import` of what it writes."""

import numpy as np
import pytest
import safetensors.numpy
from typer.testing import CliRunner

import embank
from embank.cli.app import app
from embank.tables import bulk
from tests.client.files.imported import rows_of

parquet = pytest.importorskip("pyarrow.parquet")
SUFFIXES = [".safetensors", ".npz", ".parquet"]


@pytest.fixture
def run(two_shards):
    """Like `command`, but gives standard output alone, where an export prints its cursor."""

    def run(*arguments):
        environment = {"EMBANK_ADDRESSES": ",".join(two_shards.addresses)}
        result = CliRunner().invoke(app, [*map(str, arguments)], env=environment)
        if result.exception:
            raise result.exception
        return result.stdout.strip()

    return run


def filled(client, name="t", **options):
    table = client.create_table(name, dim=2, optimizer=embank.optim.SGD(lr=1.0), **options)
    table.write(np.arange(10), np.arange(20).reshape(10, 2))
    return table


def as_its_library_reads(path):
    """The rows by id, the deleted ids, `full` and the cursor."""
    if path.suffix == ".parquet":
        table = parquet.read_table(path)
        lines, marks = table.to_pylist(), table.schema.metadata
        rows = {line["ids"]: line["weight"] for line in lines if not line["deleted"]}
        deleted = [line["ids"] for line in lines if line["deleted"] and line["weight"] is None]
        return rows, deleted, marks[b"full"] == b"true", marks[b"cursor"].decode()
    if path.suffix == ".npz":
        arrays = dict(np.load(path))
        full, cursor = arrays["full"].item(), arrays["cursor"].item()
    else:
        arrays = safetensors.numpy.load_file(path)
        marks = safetensors.safe_open(path, "numpy").metadata()
        full, cursor = marks["full"] == "true", marks["cursor"]
    rows = dict(zip(arrays["ids"].tolist(), arrays["weight"].tolist(), strict=True))
    return rows, arrays["deleted"].tolist(), full, cursor


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_file_holds_the_rows_the_deleted_ids_full_and_the_cursor(client, run, tmp_path, suffix):
    table, path = filled(client), tmp_path / f"changes{suffix}"
    first = run("export", "t", path, "--since", "none")
    assert as_its_library_reads(path) == (rows_of(table), [], True, first)
    table.push([3], [[1, 1]])
    table.write([-7], [[5, 5]])
    table.delete([4, 8])
    second = run("export", "t", path, "--since", first)
    assert as_its_library_reads(path) == ({3: [5, 6], -7: [5, 5]}, [4, 8], False, second)
    third = run("export", "t", path, "--since", second)
    assert as_its_library_reads(path) == ({}, [], False, third)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("options", [{}, {"rows": 12, "dtype": "float16"}, {"max_rows": 12}])
def test_importing_each_file_in_turn_keeps_a_copy_equal(client, run, tmp_path, suffix, options):
    table = filled(client, **options)
    path = tmp_path / f"changes{suffix}"
    cursor = ""
    if "max_rows" in options:  # The copy is full too, so new rows need the room of evicted ones.
        client.create_table("copy", dim=2, optimizer=None, **options)

    def replace():
        filled(client, "other", **options).delete([1, 2])
        client.rename_table("other", "t", replace=True)

    changes = [
        lambda: None,
        lambda: table.push([3, 11], np.ones((2, 2))),
        lambda: table.delete([4, 5]),
        lambda: [table.write([id % options.get("rows", 99)], [[id, 0]]) for id in range(20, 40)],
        lambda: None,
        replace,
    ]
    for change in changes:
        change()
        cursor = run("export", "t", path, "--since", cursor)
        assert run("import", "copy", path).startswith('applied a file of changes to table "copy"')
        assert rows_of(client.table("copy")) == rows_of(table)
    assert client.table("copy").info().dtype == options.get("dtype", "float32")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_of_some_rows_never_passes_for_a_table(client, run, tmp_path, suffix):
    table, path = filled(client), tmp_path / f"changes{suffix}"
    cursor = run("export", "t", path, "--since", "none")
    table.write([1], [[9, 9]])
    table.delete([9])
    run("export", "t", path, "--since", cursor)
    path = path.rename(tmp_path / "without_suffix")
    with pytest.raises(embank.InvalidArgument, match="only the changes since a cursor"):
        client.import_table("copy", path)
    with pytest.raises(embank.InvalidArgument, match="does not apply to a file of changes"):
        client.import_table("copy", path, ids="none")
    small = client.create_table(
        "small", rows=5, dim=2, optimizer=None, init=embank.init.Constant(0)
    )
    with pytest.raises(embank.InvalidArgument, match=r"deleted ids.*rows 0 to 4"):
        client.import_table("small", path)
    assert client.tables() == ["small", "t"]
    assert not small.read(range(5)).any()


def test_what_cannot_hold_changes_is_refused(client, run, tmp_path):
    filled(client, rows=10)
    for arguments, advice in [
        (["t.npy", "--since", "none"], "no place for the deleted ids"),
        (["t.vec.gz", "--since", "none"], "no place for the deleted ids"),
        (["t.parquet", "--since", "none", "--vocab", "words.txt"], "leave --vocab out"),
        (["t.npz", "--since", "yesterday"], "--since is 'yesterday', but must be the whole cursor"),
    ]:
        with pytest.raises(embank.InvalidArgument, match=advice):
            run("export", "t", tmp_path / arguments[0], *arguments[1:])
    assert not list(tmp_path.iterdir())


def test_another_programs_column_named_deleted_deletes_nothing(client, tmp_path):
    table = filled(client)
    np.savez(tmp_path / "t.npz", ids=[20], weight=np.ones((1, 2)), deleted=[1])
    client.import_table("t", tmp_path / "t.npz")
    assert table.info().rows == 11


def test_a_plain_export_has_a_row_once_that_is_deleted_and_stored_meanwhile(
    client, tmp_path, monkeypatch
):
    table = filled(client, shards=1)
    scan = bulk.scan

    def move_the_first_row(session, ref, most_rows, with_state):
        chunks = scan(session, ref, 2, with_state)
        yield (first := next(chunks))
        table.delete(first.ids[:1])
        table.write([50], [[0, 0]])  # It takes that row's place.
        table.write(first.ids[:1], [[-1, -1]])
        yield from chunks

    monkeypatch.setattr(bulk, "scan", move_the_first_row)
    table.export(tmp_path / "t.npz")
    arrays = np.load(tmp_path / "t.npz")
    assert sorted(arrays["ids"]) == list(range(10))
    assert [-1, -1] in arrays["weight"].tolist()
