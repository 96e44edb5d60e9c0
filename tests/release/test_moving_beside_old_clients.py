"""A release's client cannot follow a move. It stops, and its error has the new addresses."""

import subprocess

import embank
from tests.harness.moves import move
from tests.harness.processes import Shards

PROGRAM = """
import sys, embank
client = embank.connect(sys.argv[1])
zeros = embank.init.Constant(0)
table = client.create_table("t", dim=1, optimizer=embank.optim.SGD(1.0), init=zeros)
table.push([1], [[1]])
print(flush=True)
input()
for call in (
    lambda: table.read([1]), lambda: table.push([1], [[1]]), lambda: embank.connect(sys.argv[1])
):
    try:
        call()
    except embank.Error as error:
        print(error)
embank.connect(sys.argv[2]).table("t").push([1], [[1]])
"""


def test_it_stops_with_the_new_addresses_and_goes_on_there(release, tmp_path):
    with (
        Shards(1, [f"--data-dir={tmp_path}/old"]) as old,
        Shards(2, [f"--data-dir={tmp_path}/new-{{shard}}"]) as new,
    ):
        there = ",".join(new.addresses)
        command = [*release.python, "-c", PROGRAM, old.addresses[0], there]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=release.env, text=True, **pipes) as trainer:
            trainer.stdout.readline()
            move(old, new)
            errors = trainer.communicate("\n", 60)[0].splitlines()
        assert [f"has moved to {there}" in error for error in errors] == [True] * 3
        with embank.connect(there) as client:
            assert client.table("t").read([1]) == -2
