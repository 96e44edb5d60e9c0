"""Calls to shards: connections, streams, deadlines and resending.

It knows shards by their number, and nothing of tables. A call that breaks off is sent again
unchanged, which is safe because lookups change nothing and changes are numbered.
"""
