"""One shard's part of one table: its rows, its index from ids to positions, and its `Sync` steps.

`table` ties the parts together. `index` and `hash_index` map an id to a *position*, and `storage`
has the row at each position. For a disk or host table that is `cached_storage`: a cache on the
device over a `backing`, which is `disk_rows` or `host_rows`.

Nothing here writes the log, and the shard's locks belong to the callers in `changes` and `lookups`.
A method that runs *in a turn* needs `State.changing`, the lock that serialises changes. Lookups go
on during a turn, until the exclusive lock is taken too.
"""
