"""What members ask of an arbiter."""

from typing import NamedTuple, Protocol


class Entry(NamedTuple):
    """What a register held when it was read."""

    version: str  # Never that of an earlier entry, also after a deletion. Empty if `text` is None.
    text: str | None  # None if there is no record.


class Arbiter(Protocol):
    """One shard's register. Reads and swaps are linearizable, and come from one thread at a time.

    Both raise `Unavailable` if they get no answer within `timeout` seconds, or a refusal. A swap
    may then have been made, or be made later.
    """

    label: str  # For messages. It holds no secret.

    def read(self, timeout: float) -> Entry: ...

    def swap(self, version: str, text: str, timeout: float) -> bool:
        """Store the text if the register has this version. False means that it was not stored."""
