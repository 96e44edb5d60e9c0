"""All that a shard holds: its tables, its clients' numbers, history, lock and memory."""
