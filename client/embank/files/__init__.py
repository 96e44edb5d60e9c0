"""Tables to and from the caller's disk: checkpoints, and other programs' formats.

Rows stream through the client, so no request ever names a path on a server.
"""
