"""Two clusters of different sizes, to move rows between."""

import contextlib

import pytest
from typer.testing import CliRunner

import embank
from embank.cli.app import app


@pytest.fixture(scope="package")
def two_shards(device_name):
    with embank.LocalCluster(2, device=device_name) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def three_shards(device_name):
    """Small calls make many chunks of a small table, and 16 MiB is soon full."""
    options = ["--max-call-bytes=256KiB", "--memory-limit=16MiB"]
    with embank.LocalCluster(3, device=device_name, options=options) as cluster:
        yield cluster


@contextlib.contextmanager
def _tidy_client(cluster):
    with embank.connect(cluster.addresses, timeout=20) as client:
        yield client
        for info in client._session.cluster.describe(all_tables=True)[0].tables:
            client.drop_table(info.spec.name)


@pytest.fixture
def client(two_shards):
    with _tidy_client(two_shards) as client:
        yield client


@pytest.fixture
def small(three_shards):
    with _tidy_client(three_shards) as client:
        yield client


@pytest.fixture
def command():
    """Runs `embank ARGUMENTS` on a client's cluster, in this process, and raises its error."""

    def run(client, *arguments):
        env = {"EMBANK_ADDRESSES": ",".join(client._session.settings.addresses)}
        result = CliRunner().invoke(app, list(map(str, arguments)), env=env, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return run
