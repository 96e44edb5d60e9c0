"""gRPC works in a forked child, such as a DataLoader's worker, only if told before it loads."""

import os

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "1")
