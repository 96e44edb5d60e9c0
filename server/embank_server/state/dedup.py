"""Applying each change exactly once, by remembering each client's last number.

A client registers for a random id, numbers its changes to this shard in rising order, and has one
in flight at a time. When a connection breaks it cannot know whether the change arrived, so it sends
it again with the same number. One integer for each client is therefore enough:

- A number above the last is a new change, and is applied.
- The last number is a retry. It is answered, and not applied again.
- A lower number is a delayed copy of a change that the client has moved past, and is refused.

Invariant: a number is recorded under the same hold of the shard's lock that applies its change, and
both are in one log record. So they cannot disagree, even after a crash. A refused change does not
use its number.

The answer to a `Delete` cannot be worked out again, so its count is kept with its number.

At most `--max-clients` are remembered, and the least recently active is evicted. Its next change
gets `OutcomeUnknown`, because the shard can no longer tell a retry from a new change.
"""

import collections

from embank_kernels.errors import InvalidArgument, OutcomeUnknown


class ClientNumbers:
    def __init__(self, most: int) -> None:
        self._most = most
        # Each client's last applied number, least recently active first.
        self.last: collections.OrderedDict[int, int] = collections.OrderedDict()
        # The number and the count, of each client whose last change was answered with one.
        self.counts: dict[int, tuple[int, int]] = {}

    def is_repeat(self, client: int, number: int) -> bool:
        """Whether this change has been applied. Raises for an old number or an unknown client."""
        if not client or not number:
            raise InvalidArgument("a change needs a `client` from Register, and a `number` from 1")
        last = self.last.get(client)
        if last is None:
            raise OutcomeUnknown(
                "outcome unknown: the shard has forgotten this client (--max-clients), so it "
                "cannot tell whether it applied this call before, and will not apply it now"
            )
        if number < last:
            raise InvalidArgument(f"change {number} comes after change {last} of the same client")
        return number == last

    def record(self, client: int, number: int) -> None:
        self.last[client] = number
        self.last.move_to_end(client)
        if client in self.counts and self.counts[client][0] != number:
            del self.counts[client]
        while len(self.last) > self._most:
            forgotten, _ = self.last.popitem(last=False)
            self.counts.pop(forgotten, None)

    def keep_count(self, client: int, number: int, count: int) -> None:
        """Remember a delete's answer. Call within `apply`, so that every repeat finds it."""
        self.counts[client] = number, count

    def count_of(self, client: int, number: int) -> int:
        """The answer that a repeated delete got the first time."""
        kept_for, count = self.counts.get(client, (0, 0))
        if kept_for != number:
            raise OutcomeUnknown(
                f"change {number} of this client was applied, but the shard has no count for it: "
                "it was another kind of change, or the client has been forgotten (--max-clients)"
            )
        return count
