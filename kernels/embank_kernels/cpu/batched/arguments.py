"""`Spans`, `Blocks` and `SpanGroups` as the arguments of a kernel, which takes their fields."""

from collections.abc import Iterator

from embank_kernels.cpu.rows import Weights
from embank_kernels.dtypes import INT32, INT64, UINT8
from embank_kernels.jit.builder import Builder, Pointer
from embank_kernels.jit.functions import larger, smaller
from embank_kernels.jit.values import Value, select


class SpansIn:
    def __init__(self, k: Builder) -> None:
        self.ids = k.array(INT64)
        self.offsets = k.array(INT64)
        self.first_bags, self.first_entries = k.array(INT64), k.array(INT64)

    def bags(self, span: Value) -> Value:
        return self.first_bags[span + 1] - self.first_bags[span]

    def entries(self, span: Value) -> Value:
        return self.first_entries[span + 1] - self.first_entries[span]


class BlocksIn:
    def __init__(self, k: Builder, span_count: Value) -> None:
        self._values = k.array(UINT8)
        self._winners = k.array(INT32)
        self._places = k.array(INT64)
        self._span_count = span_count

    def values(self, span: Value) -> Pointer:
        return self._values + self._places[span]

    def has_winners(self, span: Value) -> Value:
        return self._places[self._span_count + span] >= 0

    def winners(self, span: Value) -> Pointer:
        return self._winners + self._places[self._span_count + span]

    def shares(self, span: Value, weights: Weights, origin: Value) -> tuple[Pointer | Value, ...]:
        """What the kernels of `sums` take of a span, whose first entry is `origin`."""
        winners = select(self.has_winners(span), self.winners(span).address, 0)
        return self.values(span), *weights.starting_at(origin), winners


class GroupsIn:
    def __init__(self, k: Builder) -> None:
        self.ids, self.starts, self.entries, self.bags = (k.array(INT64) for _ in range(4))
        self.first_groups = k.array(INT64)

    def origin(self, span: Value) -> Value:
        """The first entry of a span."""
        return self.starts[self.first_groups[span]]

    def of(self, span: Value) -> tuple[Pointer | Value, ...]:
        """The arguments that `GroupSum` takes for one span's groups."""
        return self.starts, self.entries, self.bags, self.origin(span + 1)


def overlaps(
    k: Builder, bounds: Pointer, span_count: Value, first: Value, last: Value
) -> Iterator[tuple[Value, Value, Value]]:
    """Loop over the spans that have any of the items from `first` to `last`: one thread's share.

    Yields each span, and the range of those items that it has.
    """
    for span in k.range(span_count):
        start, stop = larger(first, bounds[span]), smaller(last, bounds[span + 1])
        with k.when(start < stop):
            yield span, start, stop
