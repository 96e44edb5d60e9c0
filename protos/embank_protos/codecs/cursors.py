"""A point in the changes of one shard's part of a table."""

from typing import NamedTuple

from embank_protos.v1 import shard_pb2 as pb


class Cursor(NamedTuple):
    """The default is one that no shard knows."""

    tracker: int = 0  # Random for each tracker, and so for each table and process.
    round: int = 0
    removed: int = 0  # How many ids had been removed.


def encode_cursor(cursor: Cursor) -> pb.Cursor:
    return pb.Cursor(tracker=cursor.tracker, round=cursor.round, removed=cursor.removed)


def decode_cursor(message: pb.Cursor) -> Cursor:
    return Cursor(message.tracker, message.round, message.removed)
