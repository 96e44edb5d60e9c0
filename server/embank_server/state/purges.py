"""What a `Purge` asks of the data folder, and of the shard's other members."""

from collections.abc import Callable, Sequence

from embank_server.state.claims import StillWanted

# Given a purge's position, the replicas to forget, and a function that raises if the caller has
# gone. It returns when the files that it answers for begin after that position.
Wait = Callable[[int, Sequence[str], StillWanted], None]


class Purges:
    def __init__(self) -> None:
        self.due = 0  # The position of the last purge. A snapshot must replace all before it.
        self.is_unfinished = False  # Whether the last snapshot has had to leave one undone.
        self.waits: list[Wait] = []

    def wait(self, position: int, forget: Sequence[str], still_wanted: StillWanted) -> None:
        """Return once the folder and every follower have carried out the purge at this position."""
        for wait in self.waits:
            wait(position, forget, still_wanted)
