"""Today's code has the names, arguments, flags and metrics of every release."""

from pathlib import Path

import pytest

from tests.harness.needs import REPOSITORY
from tests.harness.release import COMMITS
from tests.release import interface
from tests.release.comparison import breaks

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def today():
    return interface.listing(REPOSITORY, inherited=True)


@pytest.mark.parametrize("version", COMMITS)
def test_the_interface_of_a_release_still_stands(version, today):
    released = interface.from_text((HERE / version / "interface.txt").read_text())
    broken = breaks(released, today)
    assert not broken, "\n".join([f"programs written against {version} would break:", *broken])


def test_every_release_has_a_schema_for_buf_breaking():
    assert {path.parent.name for path in HERE.glob("*/schema.binpb")} == set(COMMITS)
