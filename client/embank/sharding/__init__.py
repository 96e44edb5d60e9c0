"""From a table's ids to the shards that own them, and from their answers back to one result."""
