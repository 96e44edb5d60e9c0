"""What the fuzzers of `embank import` share: a shard, and the check that a refusal is harmless."""

import contextlib

import numpy as np

import embank
from embank.client import session_of
from embank.files.interchange import formats  # noqa: F401  Atheris sees only what is imported now.
from embank.files.interchange.importing import import_rows
from tests.client.files.imported import rows_of
from tests.fuzz.verdicts import Unclear, refusal

_OLD_IDS = [3, 0, *embank.hash_ids(["cat"]).tolist()]


@contextlib.contextmanager
def importer(outcomes):
    """Yields a function that imports a file and gives its rows by id, or `None` if refused."""

    def run(choices, path, options):
        name = choices.pick(("new", "old"))
        try:
            imported = import_rows(session_of(client), name, path, options)
        except embank.Error as error:
            outcomes[refusal(error)] += 1
            if not str(error).replace("\n", "").isprintable():
                raise Unclear("a file's text garbles the message", ascii(str(error))) from error
            assert client.tables() == ["old"]
            assert rows_of(old) == before, "a refused import changed rows"
            return None
        outcomes["imported"] += 1
        rows = rows_of(client.table(name))
        client.drop_table(name)
        if name == "old":
            create_old()
        rows = {id: row for id, row in rows.items() if name == "new" or row != before.get(id)}
        assert len(rows) <= imported.rows
        return rows

    def create_old():
        nonlocal old
        old = client.create_table("old", dim=2, optimizer=None)
        old.write(_OLD_IDS, np.full((len(_OLD_IDS), 2), -77.0))

    with (
        embank.LocalCluster(options=["--memory-limit=32MiB"]) as cluster,
        embank.connect(cluster.addresses) as client,
    ):
        old = None
        create_old()
        before = rows_of(old)
        yield run
