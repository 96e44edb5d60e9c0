"""A process's place among those of its shard, as the metrics read it."""

from dataclasses import dataclass


@dataclass
class MemberCounts:
    """Since the process started."""

    takeovers: int = 0
    standby_drops: int = 0
    full_copies: int = 0
    arbiter_up: bool = False  # Whether it answered the last call.
