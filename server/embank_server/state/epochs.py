"""Which changes a shard's data includes, so that clients notice when it has lost some.

A change's position is its number in the shard's history, from 1. Each start of leading draws a
random epoch, and the pair (epoch, position) is a mark. Every answer carries the shard's latest
mark, and every request repeats the highest that its client has seen.

A position alone would not do: a shard that restarts from old data soon reaches the same positions
again, with other changes. Those have a new epoch, and the shard remembers where each epoch ended.

Invariant: the data includes the change at a mark if and only if its position is at most the end of
its epoch. An unknown epoch ends at 0, so a shard that came back empty fails the test too. The ends
are restored from the snapshot and the log. Only the latest `_MOST_EPOCHS` are kept, and a mark from
before those is reported as a loss.
"""

from typing import NamedTuple

from embank_kernels.errors import DataLoss
from embank_protos.v1 import shard_pb2 as pb

_MOST_EPOCHS = 10_000


class Mark(NamedTuple):
    """A point in a shard's history."""

    epoch: int
    position: int


class Epochs:
    def __init__(self) -> None:
        self.mark = Mark(0, 0)  # Of the last change.
        self.ends: dict[int, int] = {}  # The last position of each epoch, oldest first.

    def advance(self, epoch: int) -> None:
        """Count one more change, made in this epoch."""
        position = self.mark.position + 1
        self.ends[epoch] = position
        self.mark = Mark(epoch, position)
        if len(self.ends) > _MOST_EPOCHS:
            del self.ends[next(iter(self.ends))]

    def mark_at(self, position: int) -> pb.Mark:
        """The mark of that change, or of the last if it is yet to come. Safe without the lock."""
        epoch, last = self.mark
        position = min(position, last)
        ends = list(self.ends.items())
        epoch = next((earlier for earlier, end in ends if end >= position), epoch)
        return pb.Mark(epoch=epoch, position=position)

    def includes(self, mark: pb.Mark) -> bool:
        return mark.position <= self.ends.get(mark.epoch, 0)

    def check(self, seen: pb.Mark) -> None:
        """Raise `DataLoss` unless the data includes the change that a client has seen."""
        if seen.position > self.ends.get(seen.epoch, 0):
            raise DataLoss(
                f"the shard lacks changes that it had applied (up to number {seen.position}): it "
                "came back empty or from old data. Connect again, then load a checkpoint or drop "
                "the tables; start shards with --data-dir to keep their data"
            )
