"""What a cluster or a folder holds, in a form that compares bit by bit."""

import json

import numpy as np


def contents(client):
    found = {}
    for name in client.tables():
        table = client.table(name)
        ids = np.sort(np.concatenate([np.empty(0, np.int64), *(ids for ids, _ in table.scan())]))
        found[name] = _bits(table, ids=ids, rows=table.read(ids), **table.state(ids))
    for name in client.parameters():
        parameter = client.parameter(name)
        found[name] = _bits(parameter, value=parameter.read(), **parameter.state())
    return found


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def manifest_of(folder):
    return json.loads((folder / "manifest.embank.json").read_text())


def _bits(handle, **arrays):
    info = handle.info()
    bits = {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}
    return info.optimizer, info.hyperparameters, info.update, bits
