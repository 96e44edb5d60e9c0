"""Tables and what they should hold, as dicts that compare."""

import numpy as np
import xxhash


def rows_of(table):
    rows = {}
    for ids, values in table.scan():
        rows.update(zip(ids.tolist(), values.astype(float).tolist(), strict=True))
    return rows


def with_hashes(words, rows):
    ids = [int.from_bytes(xxhash.xxh3_64_digest(word.encode()), signed=True) for word in words]
    return with_ids(ids, rows)


def with_ids(ids, rows):
    return dict(zip(map(int, ids), np.asarray(rows, float).tolist(), strict=True))
