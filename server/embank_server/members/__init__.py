"""A shard's processes: a leader, at most one standby, and any number of replicas.

The leader streams its own files (`feed`), and a follower logs and applies each record (`follower`).
No answer leaves before the standby has logged what it rests on (`gate`). An arbiter holds the
record of who leads (`register`), which changes only by compare-and-swap: the leader adds and drops
its standby (`leader`), and a member that does not lead may swap itself in (`candidate`).

A process has one `role.Role` for life: `sole`, `paired` or `replica`.

Invariants:

1. Every change that was answered is in the log of every process in the record.
2. A drop and a take-over swap the same version, so one wins. No change's safety rests on a clock.
   That of lookups does: the leader's lease ends before its standby may take over.
3. Only a member outside the record discards data, and only once the replacement is synced.
"""
