"""These tests share a cluster that they only watch, and a kube-apiserver."""

from tests.harness.arbiters import arbiters  # noqa: F401
from tests.harness.release import release  # noqa: F401
from tests.harness.watched_cluster import client, cluster  # noqa: F401
