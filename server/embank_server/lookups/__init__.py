"""Requests that only read: queries of tables, and the softmax of a caller's own sparse array.

A lookup is checked whole, and then run under the shard's shared lock. Nothing here is logged.
"""
