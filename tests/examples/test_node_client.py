"""The client in examples/node follows the .proto comments, so testing it tests them."""

import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import embank
from tests.deploy.programs import program
from tests.harness.needs import REPOSITORY, need
from tests.harness.processes import Shards, metric
from tests.harness.proxy import Proxy
from tests.harness.waiting import eventually

EXAMPLE = REPOSITORY / "examples" / "node"
SPEC = {"name": "t", "dim": 1, "dtype": "D_TYPE_FLOAT32"}
EACH = [[id] for id in range(8)]


@pytest.fixture
def cluster(clusters):
    return clusters(2)


@pytest.fixture
def node():
    path = program("node")
    if not (EXAMPLE / "node_modules" / "@grpc" / "grpc-js").is_dir():
        need("the packages of examples/node; .ci/install-programs or `npm ci` installs them")
    return path


@pytest.fixture
def call(node):
    """Calls a function of node_driver.mjs, and raises its error."""
    command = [node, Path(__file__).with_name("node_driver.mjs")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:

        def call(*request):
            print(json.dumps(request), file=run.stdin, flush=True)
            outcome = json.loads(run.stdout.readline())
            if "error" in outcome:
                raise RuntimeError(outcome["error"])
            return outcome["value"]

        yield call
        run.kill()


def test_the_example_trains_a_table_that_python_reads(node, client, cluster):
    command = [node, EXAMPLE / "main.js", *reversed(cluster.addresses)]
    env = {name: value for name, value in os.environ.items() if name != "EMBANK_TOKEN"}
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    assert result.returncode == 0, result.stderr
    said = dict(line.split(": ") for line in result.stdout.splitlines())
    gradient = np.arange(8192 * 256).reshape(8192, 256)
    assert {what: json.loads(value) for what, value in said.items()} == {
        "shards that knew the push as a repeat": 2,
        "sums": [-2.5, 0, -2, -1],
        "maxima": [-0.5, 0, -0.5, -1],
        "frames of a large push": 6,
        "frames of a large answer": 10,
        "sum of its numbers": -0.5 * gradient.sum(),
    }
    table = client.table("node-example")
    assert table.read([1, 2, 3, -(2**63), 2**63 - 1])[:, 0].tolist() == [-0.5, -1, -1, -0.5, -0.5]
    np.testing.assert_array_equal(table.read(1000 + np.arange(8192)), -0.5 * gradient)


def test_it_routes_the_test_vectors_of_the_comments(call):
    text = (REPOSITORY / "protos/embank_protos/v1/table.proto").read_text()
    vectors = re.findall(r"^//   (-?\d+): (\d), (\d), (\d)$", text, re.MULTILINE)
    ids, *columns = zip(*vectors, strict=True)
    assert len(ids) == 8
    for shards, column in zip((2, 3, 8), columns, strict=True):
        assert call("shardsOf", ids, shards) == list(map(int, column))


@pytest.mark.parametrize("shards", [None, 1])
def test_it_pools_a_table_of_python_as_numpy_does(call, client, cluster, shards):
    client.create_table("first", rows=1, dim=1, optimizer=None, shards=1)  # "t" avoids its shard.
    init = embank.init.Uniform(-2, -1)
    table = client.create_table("t", rows=50, dim=3, optimizer=None, init=init, shards=shards)
    rng = np.random.default_rng(0)
    bags = [rng.integers(0, 50, length).tolist() for length in [1, 2, 3, 9] * 5]
    call("connect", cluster.addresses)
    call("open", "t")
    for name, pool in (("sum", np.sum), ("max", np.max)):
        expected = np.ravel([pool(table.read(bag), axis=0) for bag in bags])
        np.testing.assert_allclose(call(name, bags), expected, rtol=1e-6)


def test_a_push_whose_answer_is_lost_is_applied_once(call, client, cluster):
    with Proxy(cluster.addresses[1]) as proxy:
        call("connect", [cluster.addresses[0], proxy.address])
        call("create", SPEC)
        proxy.drop_next_answer()
        call("push", EACH, [1] * 8)
        assert (proxy.dropped_answers, call("repeats")) == (1, [0, 1])
    assert (client.table("t").read(np.arange(8)) == -1).all()


def test_it_needs_the_token_waits_out_a_wrong_shard_and_notices_a_loss(call, tmp_path):
    for name in ("writer", "reader"):
        (tmp_path / name).write_text(name)
    flags = [f"--token-file={tmp_path}/writer", f"--read-token-file={tmp_path}/reader"]
    with Shards(2, flags) as shards, Proxy(shards.addresses[1]) as proxy:
        addresses = [shards.addresses[0], proxy.address]
        with pytest.raises(RuntimeError, match="UNAUTHENTICATED"):
            call("connect", addresses, "wrong")
        call("connect", addresses, "reader")
        with pytest.raises(RuntimeError, match="PERMISSION_DENIED"):
            call("create", SPEC)
        call("connect", addresses, "writer")
        call("create", SPEC)

        def lead_to(shard):
            host, port = shards.addresses[shard].rsplit(":", 1)
            proxy._target = host, int(port)
            proxy.cut()

        def refusals():
            calls = "embank_rpc_duration_seconds_count"
            return metric(shards.metrics_urls[:1], calls, code="UNAVAILABLE")

        lead_to(0)
        with ThreadPoolExecutor(1) as thread:
            pushed = thread.submit(call, "push", EACH, [1] * 8)
            eventually(refusals, "shard 0 to refuse a request for shard 1", 30)
            lead_to(1)
            pushed.result()
        assert call("sum", EACH) == [-1] * 8

        shards.kill(1)
        shards.start(1)
        with pytest.raises(RuntimeError, match="DATA_LOSS"):
            call("sum", EACH)
