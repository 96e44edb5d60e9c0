"""Every limit. A request that would pass one is refused before it takes any memory."""

from embank_kernels.errors import ResourceExhausted

MAX_DIM = 65_536
MAX_NAME = 128
MAX_TABLES = 4_096
MAX_SHARDS = 65_536
MAX_TRAINERS = 65_536
MAX_ADMIT_AFTER = 255
MAX_QUERIES = 65_536  # in one lookup
MAX_ARRAY_DIMENSIONS = 32
# Of a counter that a snapshot or a move brings. It goes on rising, and must stay within int64.
MAX_COUNTER = 2**62

MAX_NODES = 1_000
MAX_SLOTS = 16
MAX_HYPERPARAMETERS = 256  # numbers, in all
MAX_RULE_BYTES = 128 << 10

MAX_MESSAGE_BYTES = 16 << 20
# The payload in one message. With its other fields, the message fits gRPC's default 4 MiB limit.
FRAME_BYTES = (4 << 20) - (256 << 10)
# A longer payload is cut into pieces that fit the window of `wire/grpc_options.py`. The next one
# then arrives while the shard copies the last.
PIECE_BYTES = (2 << 20) - (128 << 10)
MAX_FAILURE_TEXT = 2_000  # gRPC turns a much longer status into another error.


def size_text(size: float) -> str:
    """A number of bytes for people, such as `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} PiB"


def check_call_bytes(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise ResourceExhausted(
            f"{what} would take {size_text(size)} on one shard, but the limit is "
            f"{size_text(limit)} (--max-call-bytes); send smaller batches"
        )
