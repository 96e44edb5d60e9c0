"""One shard's part of one table: its rows, its index from ids to positions, and its `Sync` steps.

Nothing here takes a lock or writes the log. Callers in `changes` and `lookups` do.
"""
