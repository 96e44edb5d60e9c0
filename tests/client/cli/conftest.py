"""These tests share a cluster that they only watch."""

from tests.harness.watched_cluster import client, cluster  # noqa: F401
