"""Which changes a shard's data includes, so that clients notice when it has lost some."""

from embank_kernels.errors import DataLoss
from embank_protos.v1 import shard_pb2 as pb

_MOST_EPOCHS = 10_000


class Epochs:
    def __init__(self) -> None:
        self.mark = (0, 0)  # The epoch and position of the last change.
        self.ends: dict[int, int] = {}  # The last position of each epoch, oldest first.

    def advance(self, epoch: int) -> None:
        position = self.ends[epoch] = self.mark[1] + 1
        self.mark = (epoch, position)
        if len(self.ends) > _MOST_EPOCHS:
            del self.ends[next(iter(self.ends))]

    def check(self, seen: pb.Mark) -> None:
        if seen.position > self.ends.get(seen.epoch, 0):
            raise DataLoss(
                f"the shard lacks changes that it had applied (up to number {seen.position}): it "
                "came back empty or from old data. Connect again, then load a checkpoint or drop "
                "the tables; start shards with --data-dir to keep their data"
            )
