"""Requests that only read: queries of tables, and the softmax of a caller's own sparse array.

A lookup is checked whole, and then run under the shard's shared lock, which a top-k scan takes for
one piece at a time. Nothing here is logged.
"""
