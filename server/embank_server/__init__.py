"""One shard of an embank cluster. Its interface is the command `embank-server`.

A request enters at `rpc`. `lookups` answers those that read, and `shard` commits `changes`, which
`disk` logs. Both work on the `state`, which holds the `tables`.
"""
