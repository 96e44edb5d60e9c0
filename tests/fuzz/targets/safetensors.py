"""`embank import` of a damaged safetensors file, into a real shard.

A file that is refused leaves the tables as they were. One that is imported gives the rows that the
safetensors library finds in it. The header is also read alone, as a checkpoint's are.
"""

import contextlib
import io

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

import embank
from embank.client import session_of
from embank.files.interchange import formats  # noqa: F401  Atheris sees only what is imported now.
from embank.files.interchange.importing import import_rows
from embank.files.interchange.options import Options
from embank.files.safetensors_header import Header
from tests.fuzz.tensor_files import mutate_tensor_file
from tests.fuzz.verdicts import refusal

_ROWS = np.arange(8.0).reshape(4, 2)
_IDS = np.array([3, 0, 2, 1])
_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "U64": "<u8"}
_TYPES |= {"BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn, "U8": "u1"}


def _samples():
    """Files, each with the key of its rows."""
    tensors = (
        ({"weight": _ROWS.astype(np.float32)}, "weight"),
        ({"weight": _ROWS.astype(np.float16), "ids": _IDS}, "weight"),
        ({"emb": _ROWS, "bias": np.ones(2, np.float32), "none": np.ones((0, 2))}, "emb"),
    )
    return [(safetensors.numpy.save(arrays, {"format": "np"}), key) for arrays, key in tensors]


def _check_header(data):
    """A tensor that `Header` finds must lie within the file."""
    try:
        header = Header(io.BytesIO(data), len(data))
    except ValueError:
        return
    for key in header.keys:
        try:
            tensor, start = header.find(key)
        except ValueError:
            continue
        assert 8 <= start <= start + tensor.bytes <= len(data)


def _check_imported(table, data, key):
    arrays = {
        name: np.frombuffer(tensor["data"], _TYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for name, tensor in safetensors.deserialize(data)
        if name in (key, "ids")
    }
    rows = arrays[key].reshape(len(arrays[key]), table.info().dim)
    ids = arrays.get("ids", np.arange(len(rows))).reshape(-1)
    for id, row in dict(zip(map(int, ids), rows, strict=True)).items():
        assert np.array_equal(table.read([id])[0].astype(float), row.astype(float))


@contextlib.contextmanager
def fuzzer(scratch, outcomes):
    path = scratch / "rows.safetensors"
    samples = _samples()

    def run(choices):
        data, key = choices.pick(samples)
        name = choices.pick(("old", "new"))
        for _ in range(choices.pick((1, 1, 2, 3))):
            data = mutate_tensor_file(choices, data)
        _check_header(data)
        path.write_bytes(data)
        try:
            import_rows(session_of(client), name, path, Options(key=key))
        except embank.Error as error:
            outcomes[refusal(error)] += 1
            assert client.tables() == ["old"]
            assert (old.read(_IDS) == -1).all(), "a refused import changed rows"
            return
        outcomes["imported"] += 1
        try:
            _check_imported(client.table(name), data, key)
        finally:
            if name == "new":
                client.drop_table(name)
            old.write(_IDS, np.full((4, 2), -1.0))

    with (
        embank.LocalCluster(options=["--memory-limit=32MiB"]) as cluster,
        embank.connect(cluster.addresses) as client,
    ):
        old = client.create_table("old", rows=4, dim=2, optimizer=None, dtype="float64")
        old.write(_IDS, np.full((4, 2), -1.0))
        yield run
