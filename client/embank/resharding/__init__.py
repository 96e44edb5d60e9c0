"""Moving a cluster's tables to another set of shards while training goes on: `embank reshard`.

`mover` takes a move through the steps that move.proto lists. `room` checks the targets and places
the tables, `copier` keeps the targets' tables like the sources', and a `pump` for each source
carries its rows. `steering` slows pushes and holds Sync steps back as `levelling` tells it,
`comparison` says whether the sources stand alike, and `ending` settles any move.

Rows are shipped, and not the log: each shard decides admission, eviction and staleness for itself,
so a log that was split anew would replay differently.

Invariants:

1. At most one set of shards answers.
2. Each row has one old owner, whose frozen client numbers settle whether it got a push.
3. At the commit, each row of the targets equals its source.
"""
