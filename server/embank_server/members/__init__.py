"""A shard's processes: a leader, at most one standby, and any number of replicas."""
