"""A shard's data folder: its log and snapshots. docs/storage.md specifies the formats."""
