import contextlib
import itertools

import pytest

from tests.harness.processes import Shards


@pytest.fixture
def start(tmp_path, device_name):
    """Starts so many shards, each with a data folder."""
    numbers = itertools.count()
    with contextlib.ExitStack() as running:

        def start(count, *flags):
            folder = tmp_path / f"cluster-{next(numbers)}"
            flags = [f"--data-dir={folder}/{{shard}}", f"--device={device_name}", *flags]
            shards = running.enter_context(Shards(count, ["--memory-limit=512MiB", *flags]))
            shards.folder = folder
            return shards

        yield start
