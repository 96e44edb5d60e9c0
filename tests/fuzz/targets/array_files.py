"""`embank import` of damaged NumPy, PyTorch and Parquet files and model folders, into a real shard.

A file that is refused leaves the tables as they were. Zip members are mostly damaged inside a sound
archive, so that checksums do not stop them.
"""

import contextlib
import io
import json
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import safetensors.numpy
import torch

from embank.files.interchange.options import Options
from tests.fuzz.imports import importer
from tests.fuzz.mutations import mutate_bytes, mutate_json

_ROWS = np.arange(6, dtype=np.float32).reshape(3, 2) / 2
_IDS = [3, 0, 2]
_INDEX = {"weight_map": {"weight": "1.safetensors", "ids": "2.safetensors"}}
_PANDAS = {"index_columns": [{"kind": "range", "name": "ids", "start": 5, "stop": 8, "step": 1}]}
_OPTIONS = (*[Options()] * 4, Options(ids="none"), Options(text=True), Options(key="weight"))


def _written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def _parquet(columns, metadata=None):
    table = pyarrow.table(columns, metadata=metadata)
    return _written(lambda file: pyarrow.parquet.write_table(table, file, compression="none"))


def _samples():
    state = {"ids": _IDS, "weight": torch.tensor(_ROWS), "more": [{"step": torch.ones(())}]}
    return (
        _written(lambda file: np.save(file, np.asfortranarray(_ROWS))),
        _written(lambda file: np.savez(file, weight=_ROWS, ids=["a", "b", "cat"])),
        _written(lambda file: torch.save(state, file)),
        _parquet({"ids": _IDS, "weight": _ROWS.tolist()}),
        _parquet({"word": ["a", "b", "cat"], "e0": _ROWS[:, 0], "e1": _ROWS[:, 1]}),
    )


def _mutate_member(choices, data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = choices.pick([*members, *list(members)[:1] * 4])
    members[name] = mutate_bytes(choices, members[name])

    def write(file):
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)

    return _written(write)


@contextlib.contextmanager
def fuzzer(scratch, outcomes):
    samples = _samples()
    (folder := scratch / "model").mkdir()
    safetensors.numpy.save_file({"weight": _ROWS}, folder / "1.safetensors")
    safetensors.numpy.save_file({"ids": np.array(_IDS)}, folder / "2.safetensors")

    def run(choices):
        path = scratch / "rows"
        path.unlink(missing_ok=True)  # PyTorch may still have the former file mapped.
        data = choices.pick(samples)
        match choices.below(8):
            case 7:
                path = folder
                index = json.dumps(mutate_json(choices, _INDEX))
                (folder / "model.safetensors.index.json").write_text(index)
            case 6:
                metadata = {"pandas": json.dumps(mutate_json(choices, _PANDAS))}
                path.write_bytes(_parquet({"weight": _ROWS.tolist()}, metadata))
            case 2 | 3 | 4 | 5 if data.startswith(b"PK"):
                path.write_bytes(_mutate_member(choices, data))
            case _:
                path.write_bytes(mutate_bytes(choices, data))
        try_import(choices, path, choices.pick(_OPTIONS))

    with importer(outcomes) as try_import:
        yield run
