"""Where the two members of a shard keep the record of who leads: one register for each shard."""
