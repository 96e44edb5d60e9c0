"""Everything that changes the shards, in one order for each client, and exactly once.

A push is prepared in `push`, waits its turn in `queue`, and is numbered and sent by `delivery`.
"""
