"""A shard's data folder: a write-ahead log, snapshots that replace it, and recovery from both.

A change is appended to the log before it is applied, so the last snapshot and the logs after it
always give the shard's state. `durability` runs this. `folder` says which files count, `frames` is
the checksummed form of them all, and `sections` is what a snapshot holds. docs/storage.md specifies
the formats.
"""
