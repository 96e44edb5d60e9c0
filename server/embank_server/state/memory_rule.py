"""The one rule for a shard's resident memory. docs/operations.md gives it to users.

    resident <= limit + allowance + OWN_BYTES + trainers * BYTES_A_TRAINER

`limit` is `--memory-limit`, which counts tables and held gradients. The allowance is for calls in
progress, which may also borrow what the tables leave of the limit. Where the machine has less than
the sum, calls get what is left, but never under `LEAST_ALLOWANCE`.
"""

from dataclasses import dataclass

# The interpreter and its libraries, compiling, the cache of grouped ids, and a snapshot's pieces.
OWN_BYTES = 256 << 20
# For each stream, what gRPC receives before the shard can say no, and a call too small to count.
BYTES_A_STREAM = 5 << 20
BYTES_A_TRAINER = 2 * BYTES_A_STREAM  # One for lookups, and one for changes.
# Enough for the client's pieces of `read`, `write` and `save`, so these work on a full shard.
LEAST_ALLOWANCE = 128 << 20
_LIMITS_TO_AN_ALLOWANCE = 8


@dataclass(frozen=True)
class MemoryRule:
    limit: int
    bytes_in_flight: int
    host_bytes: int  # Of the machine, or of the process's control group.
    gpu_bytes: int | None = None  # Set if the tables are on a GPU.

    @property
    def allowance(self) -> int:
        """Requests and the work on them may each fill `--max-bytes-in-flight`."""
        share = self.limit // _LIMITS_TO_AN_ALLOWANCE
        return max(2 * self.bytes_in_flight, share, LEAST_ALLOWANCE)

    def room_for_calls(self, in_tables: int, streams: int, excess: int = 0) -> int:
        """What all calls in progress may take together.

        `excess` is what the process has on the host beyond its own term and its tables there.
        """
        allowed = self.limit + self.allowance - in_tables
        on_host = self.host_bytes - OWN_BYTES - streams * BYTES_A_STREAM
        if self.gpu_bytes is None:
            room = min(allowed, on_host - in_tables) - excess
        else:  # A call's arrays lie on both.
            room = min(allowed, on_host - excess, self.gpu_bytes - OWN_BYTES - in_tables)
        return max(room, LEAST_ALLOWANCE)

    def most_resident(self, streams: int) -> int:
        most = self.limit + self.allowance + OWN_BYTES + streams * BYTES_A_STREAM
        return min(most, self.host_bytes)

    def most_trainers(self) -> int:
        """How many the machine has memory for beside full tables. It may be negative."""
        in_tables = self.limit if self.gpu_bytes is None else 0
        return (self.host_bytes - in_tables - OWN_BYTES - LEAST_ALLOWANCE) // BYTES_A_TRAINER
