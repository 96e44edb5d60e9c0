"""A cluster of real server processes on this machine.

`process` runs one shard, `shards` gives each its flags and ends them together, `supervisor` starts
again those that die, `roles` tells which member of a pair leads, and `cluster` is the public
face.
"""

from embank.local.cluster import LocalCluster

__all__ = ["LocalCluster"]
