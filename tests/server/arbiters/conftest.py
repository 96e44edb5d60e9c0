"""These tests share the arbiters' servers."""

from tests.harness.arbiters import arbiters  # noqa: F401
