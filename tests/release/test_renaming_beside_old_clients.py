"""Release 0.1 follows a rename only to a table in which no late push can land."""

import os
import subprocess

import numpy as np
import pytest

import embank
from embank.init import Constant
from tests.harness.held_renames import FIRST_SWITCHED, rename_and_die

# It runs each line that it is given, and prints the value or the error.
EVALUATOR = """
import sys, embank
client = embank.connect(sys.argv[1], timeout=float(sys.argv[2]))
ids = list(range(12))
table = client.table("served")
found = table.embedding_bag([ids])
print(flush=True)
for line in sys.stdin:
    try:
        print(eval(line), flush=True)
    except embank.Error as error:
        print(type(error).__name__, flush=True)
"""


@pytest.fixture
def cluster(clusters):
    return clusters(3)


def create(client, name, value, optimizer):
    return client.create_table(name, rows=12, dim=2, optimizer=optimizer, init=Constant(value))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_old_client_never_pushes_into_the_other_table(release, cluster, client, is_frozen):
    table = create(client, "served", 1, embank.optim.SGD())
    create(client, "trained", 2, None if is_frozen else embank.optim.SGD())
    command = [*release.python, "-c", EVALUATOR, ",".join(cluster.addresses), "6"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | release.env, **pipes) as old:

        def ask(line):
            print(line, file=old.stdin, flush=True)
            return old.stdout.readline().strip()

        old.stdout.readline()
        rename_and_die(client, "trained", "served", FIRST_SWITCHED)
        assert ask("table.read(ids).mean()") == "1.0"
        assert ask("client.drop_table('served')") == "InvalidArgument"
        if is_frozen:  # It waits, as for a load, and sees no loss of data.
            assert ask("client.table('served')") == "NotFound"
        client.rename_table("trained", "served", replace=True)
        assert ask("table.read(ids).mean()") == ("2.0" if is_frozen else "NotFound")
        assert ask("client.table('served').read(ids).mean()") == "2.0"
        refusal = "InvalidArgument" if is_frozen else "NotFound"
        assert ask("client.push(found.gradient([[1, 1]]))") == refusal
        old.stdin.close()
    assert np.unique(table.read(range(12))).tolist() == [2]
