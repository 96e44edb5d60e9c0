"""Release 0.1 cannot read int8, and is told so wherever it meets such a table."""

import json
import os
import subprocess

import pytest

import embank
from embank.init import Constant

SCRIPT = """
import json, sys, embank
from typer.testing import CliRunner
from embank.cli.app import app

def outcome(call):
    try:
        return repr(call())
    except embank.Error as error:
        return f"{type(error).__name__}: {error}"

addresses, checkpoint = sys.argv[1:]
client = embank.connect(addresses)
loaded = client.table("loaded")
print(flush=True)
input()
calls = {
    "open": lambda: client.table("coded"),
    "create": lambda: client.create_table("coded", dim=2, optimizer=None),
    "read after a load": lambda: loaded.read([0]),
    "pool after a load": lambda: loaded.embedding_bag([[0]]).values,
    "write after a load": lambda: loaded.write([0], [[1, 2]]),
    "save": lambda: client.save(checkpoint + "-old"),
}
print(json.dumps({
    "refused": {name: outcome(call) for name, call in calls.items()},
    "load": outcome(lambda: client.load(checkpoint)),
    "tables": client.tables(),
    "plain": client.table("plain").read([0]).tolist(),
    "status": CliRunner().invoke(app, ["status", "--addresses", addresses]).output,
}))
"""


def test_the_old_client_is_refused_for_int8_tables_alone(release, clusters, tmp_path):
    addresses = clusters(1).addresses
    with embank.connect(addresses) as client:

        def create(name, dtype):
            return client.create_table(name, dim=2, optimizer=None, dtype=dtype, init=Constant(3))

        create("coded", "int8")
        client.save(tmp_path, tables=["coded"])
        create("loaded", "float32")
        create("plain", "float32")
        command = [*release.python, "-c", SCRIPT, addresses[0], tmp_path]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        try:
            with subprocess.Popen(command, env=os.environ | release.env, **pipes) as old:
                old.stdout.readline()
                with pytest.warns(match="load replaces"):
                    client.load(tmp_path, rename={"coded": "loaded"})
                report = json.loads(old.communicate("\n", timeout=240)[0])
        finally:
            for name in client.tables():
                client.drop_table(name)
    for call, error in report["refused"].items():
        assert error.startswith("InvalidArgument"), call
        assert "has dtype int8, which a client of protocol 0, such as embank 0.1" in error, call
    assert "has format version 5, but this embank reads up to 1" in report["load"]
    assert (report["tables"], report["plain"]) == (["coded", "loaded", "plain"], [[3, 3]])
    assert "2 uint8" in report["status"]
