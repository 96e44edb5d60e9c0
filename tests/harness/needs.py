"""Programs and data sets that a machine may lack."""

import os
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
_DATA = REPOSITORY.parent / "shared" / "data"


def need(missing):
    """Skips the test. CI sets $REQUIRE_PROGRAMS, which fails it instead."""
    end = pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip
    end(f"needs {missing}")


def data_file(name):
    if not (_DATA / name).exists():
        pytest.skip(f"needs {_DATA / name}, which is not part of the repository")
    return _DATA / name


def needs_torch(version, why):
    """Marks a test that `make test-torch` skips on older versions."""
    import torch

    return pytest.mark.skipif(
        torch.__version__ < version, reason=f"before PyTorch {version}, {why}"
    )
