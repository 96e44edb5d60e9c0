"""`client.load` of a stored checkpoint whose manifest or files are damaged, into real shards.

Checksums are mostly repaired, so that what they guard is parsed. A load that is refused leaves the
tables as they were, and damage that was not hidden in this way is always refused.
"""

import contextlib
import json
import shutil
from pathlib import Path

import xxhash

import embank
from embank.client import session_of
from tests.client.files.contents import contents, files
from tests.fuzz.mutations import mutate_bytes, mutate_json
from tests.fuzz.tensor_files import mutate_tensor_file
from tests.fuzz.verdicts import refusal

_STORED = Path(__file__).parents[2] / "client" / "files"
_MANIFEST = "manifest.embank.json"


def sealed(text):
    """A manifest from the text of a JSON object: its first line has the checksum of the rest."""
    rest = text.removeprefix(b"{")
    return b'{"xxh3_64": "%s",\n%s' % (xxhash.xxh3_64_hexdigest(rest).encode(), rest)


def _listed_files(value):
    if isinstance(value, dict) and "bytes" in value:
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _listed_files(item)


def _with_repaired_damage(choices, stored):
    changed = dict(stored)
    fields = json.loads(stored[_MANIFEST])
    del fields["xxh3_64"]
    kind = choices.below(10)
    if kind < 3:
        entry = choices.pick(list(_listed_files(fields)))
        data = changed[entry["name"]] = mutate_tensor_file(choices, stored[entry["name"]])
        entry.update(bytes=len(data), xxh3_64=xxhash.xxh3_64_hexdigest(data))
    elif kind < 7:
        at = choices.below(len(fields["tables"]))
        for _ in range(choices.pick((1, 1, 2))):
            fields["tables"][at] = mutate_json(choices, fields["tables"][at])
    elif kind < 9:
        fields = mutate_json(choices, fields)
    text = json.dumps(fields).encode()
    if kind == 9:
        text = choices.pick((mutate_bytes(choices, text), b'{"tables": ' + b"[" * 100_000))
    changed[_MANIFEST] = sealed(text)
    return changed


@contextlib.contextmanager
def fuzzer(scratch, outcomes):
    folder = scratch / "checkpoint"
    newest = [*_STORED.glob(f"version_*/{_MANIFEST}"), *_STORED.glob(f"*/delta/{_MANIFEST}")]
    samples = [files(manifest.parent) for manifest in sorted(newest)]
    shutil.copytree(_STORED / "version_4" / "parent", scratch / "parent", dirs_exist_ok=True)
    held = None  # What the cluster holds.

    def run(choices):
        nonlocal held
        stored = choices.pick(samples)
        is_repaired = not choices.one_in(8)
        if is_repaired:
            changed = _with_repaired_damage(choices, stored)
        else:
            name = choices.pick(sorted(stored))
            changed = stored | {name: mutate_bytes(choices, stored[name])}
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for name, data in changed.items():
            (folder / name).write_bytes(data)
        before, held = held or _described(client), None
        try:
            client.load(folder)
        except embank.Error as error:
            outcomes[refusal(error)] += 1
            held = _described(client)
            assert held == before, "a refused load changed the tables"
            return
        outcomes["loaded"] += 1
        assert is_repaired or changed == stored, "damage went unnoticed"
        contents(client)  # Every row can be read.
        for name in sorted({*client.tables(), *client.parameters()} - kept):
            client.drop_table(name)

    with (
        embank.LocalCluster(2, options=["--memory-limit=32MiB"]) as cluster,
        embank.connect(cluster.addresses) as client,
    ):
        client.load(_STORED / "version_1")
        kept = {*client.tables(), *client.parameters()}
        yield run


def _described(client):
    """Each table's id and its counts of writes and updates, which any change to a row alters."""
    return [list(shard.tables) for shard in session_of(client).cluster.describe(all_tables=True)]
