"""A release's client library trains on today's shards, and they recover what it pushed."""

import json
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.harness.needs import REPOSITORY
from tests.harness.processes import Shards
from tests.release import trainer


class Reports(NamedTuple):
    """What trainer.py printed, before the shards were killed and after they had recovered."""

    trained: dict
    resumed: dict


@pytest.fixture(scope="module", params=[1, 3], ids=["1shard", "3shards"])
def reports(request, release, device_name, tmp_path_factory):
    folder = tmp_path_factory.mktemp("old_client")
    flags = [f"--data-dir={folder}/{{shard}}", "--snapshot-after=1GiB", f"--device={device_name}"]
    with Shards(request.param, flags) as shards:
        addresses = ",".join(shards.addresses)
        trained = release.run(trainer.__file__, "train", addresses, folder)
        for shard in range(shards.count):
            shards.kill(shard)
        assert not list(folder.glob("*/snapshot-*")), "recovery must have only the log to go on"
        for shard in range(shards.count):
            shards.start(shard)
        resumed = release.run(trainer.__file__, "resume", addresses, folder)
    return Reports(json.loads(trained), json.loads(resumed))


def test_the_trainer_imports_only_the_releases_code(reports, release):
    for report in reports:
        assert str(release.folder / "client/embank/__init__.py") in report["files"]
        assert all(Path(file).is_relative_to(release.folder) for file in report["files"])


@pytest.mark.parametrize("scenario", trainer.SCENARIOS)
def test_training_agrees_with_a_plain_model(reports, scenario):
    if failure := reports.trained["failures"][scenario]:
        pytest.fail(failure, pytrace=False)


@pytest.mark.parametrize("scenario", trainer.SCENARIOS)
def test_killed_shards_recover_the_pushes_from_their_logs(reports, scenario):
    if failure := reports.resumed["failures"][scenario]:
        pytest.fail(failure, pytrace=False)


def test_todays_source_is_not_on_the_releases_path(release):
    path = release.run("-c", "import sys; print(*sys.path, sep='\\n')").splitlines()
    assert str(release.folder / "server") in path
    assert str(REPOSITORY / "server") not in path
