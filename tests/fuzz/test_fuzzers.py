"""Each fuzzer for a few seconds, on tapes from a fixed seed. `make fuzz` runs them for long."""

import random
import re
import subprocess
import sys

import pytest

from embank_protos.v1 import shard_pb2 as pb
from tests.fuzz.campaign import REPOSITORY, TARGETS
from tests.fuzz.choices import Choices
from tests.fuzz.valid_requests import Requests

# The number of tapes, and outcomes which show that inputs get both past the checks and refused.
RUNS = {
    "messages": (800, ["OK", "InvalidArgument"]),
    "answers": (80, ["OK", "InvalidArgument"]),
    "requests": (6, ["OK", "INVALID_ARGUMENT"]),
    "rules": (60, ["ran and compared", "InvalidArgument"]),
    "http2": (800, ["OK", "broken"]),
    "logs": (80, ["started", "DataLoss"]),
    "snapshots": (80, ["started", "DataLoss"]),
    "manifests": (50, ["loaded", "DataLoss"]),
    "safetensors": (200, ["imported", "DataLoss"]),
    "text_files": (100, ["imported", "InvalidArgument", "DataLoss"]),
    "array_files": (50, ["imported", "DataLoss"]),
}


def outcomes_of(name, *flags):
    command = [sys.executable, "-m", "tests.fuzz", name, "--seed=1", *flags]
    run = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return re.fullmatch(rf"{name} +\d+ +[\d,]+ +0  (.*)", run.stdout.splitlines()[-1])[1]


@pytest.mark.parametrize("name", TARGETS)
def test_seeded_tapes_find_no_fault(name):
    tapes, expected = RUNS[name]
    outcomes = outcomes_of(name, f"--tapes={tapes}")
    assert [outcome for outcome in expected if outcome not in outcomes] == []


def test_atheris_drives_a_fuzzer():
    pytest.importorskip("atheris")
    assert "OK" in outcomes_of("http2", "--seconds=0.5")


def test_every_kind_of_change_and_query_is_fuzzed():
    requests = Requests(Choices(random.Random(0).randbytes(50_000)), first_id=1)
    changes = set()
    queries = set()
    for _ in range(1500):
        request = requests.any().request
        if isinstance(request, pb.ChangeRequest):
            changes.add(request.WhichOneof("change"))
        elif isinstance(request, pb.LookupRequest):
            queries.update(query.kind for query in request.queries)
    kinds = pb.ChangeRequest.DESCRIPTOR.oneofs_by_name["change"].fields
    assert changes == {kind.name for kind in kinds}
    assert queries == set(pb.QueryKind.values()) - {pb.QUERY_KIND_UNSPECIFIED}
