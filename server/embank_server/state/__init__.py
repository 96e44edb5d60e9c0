"""What a shard holds in memory, which changes alter and lookups read.

`state` gathers it: the tables, each client's last number for deduplication, the epochs that reveal
lost data, the locks, and the accounting of memory. `record` is the interface to the log.
"""
