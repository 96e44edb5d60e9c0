"""Each client's last change, which is all that applying a change exactly once takes."""

import collections

from embank_kernels.errors import InvalidArgument, OutcomeUnknown


class ClientNumbers:
    def __init__(self, most: int) -> None:
        self._most = most
        self.last: collections.OrderedDict[int, int] = collections.OrderedDict()  # Idlest first.

    def is_repeat(self, client: int, number: int) -> bool:
        """Whether this change has been applied. Refuses one that must never be."""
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
        while len(self.last) > self._most:
            self.last.popitem(last=False)
