"""All that a shard holds: its tables, its clients' numbers, its history, its lock and its memory."""
