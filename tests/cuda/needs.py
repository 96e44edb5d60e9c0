"""Tools that a developer's machine may lack, but CI may not."""

import os

import pytest


def need(missing):
    (pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip)(f"needs {missing}")
