"""Release 0.1.0's library meets the table "placed", which is on only some shards.

    python placed_client.py ADDRESSES CHECKPOINT

It opens the tables "spread" and "moved", prints a line, and waits for one while a load puts "moved"
on one shard. It then prints JSON: what each call returned, or its error.
"""

import json
import sys

import numpy as np

import embank


def outcome(call):
    try:
        return call()
    except embank.Error as error:
        return f"{type(error).__name__}: {error}"


def main(addresses, checkpoint):
    ids, ones = np.arange(12), np.ones((12, 2))
    client = embank.connect(addresses)
    spread, moved = client.table("spread"), client.table("moved")
    print(flush=True)
    input()

    def forged():
        """A handle that has the table's id, which a listing gives, and routes over all shards."""
        (listed,) = (
            info
            for info in client._session.cluster.describe(all_tables=True)[0].tables
            if info.spec.name == "placed"
        )
        table = client.create_table("stand_in", rows=12, dim=2, optimizer=embank.optim.SGD())
        table._binding.id = listed.id
        return table

    def push_beside_spread(table):
        try:
            client.push(spread.gradient(ids, ones), table.gradient(ids, ones))
        except embank.Error as error:
            error.abandon()
            raise

    refused = {
        "open": lambda: client.table("placed"),
        "create": lambda: client.create_table("placed", rows=12, dim=2, optimizer=None),
        "drop": lambda: client.drop_table("placed"),
        "save": lambda: client.save(f"{checkpoint}-old"),
        "read after a load": lambda: moved.read(ids),
        "write after a load": lambda: moved.write(ids, ones),
        "lookup by id": lambda: forged().embedding_bag([ids]),
        "state by id": lambda: forged().state(ids),
        "scan by id": lambda: list(forged().scan()),
        "write by id": lambda: forged().write(ids, ones),
        "push by id": lambda: push_beside_spread(forged()),
    }
    report = {"refused": {name: outcome(call) for name, call in refused.items()}}
    spread.push(ids, ones)
    client.table("wide").push(ids, ones)
    report["tables"] = client.tables()
    report["load"] = outcome(lambda: client.load(checkpoint))
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
