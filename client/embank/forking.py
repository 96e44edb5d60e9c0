"""Turns on gRPC's fork support, which it reads once, when it is imported.

Without it gRPC does not work in a forked child, such as a DataLoader's worker. `session.py` has the
client's own part in a fork.
"""

import os

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "1")
