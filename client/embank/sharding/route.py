"""How the bags of many tables travel: as bags or as distinct rows, and to which shards."""

from embank.sharding.table_list import TableList
from embank_kernels.cpu.batched import deduplicating, packing, splitting
from embank_kernels.dtypes import Array
from embank_kernels.types import Spans


class Route:
    """A batch deduplicated, split by shard and packed. A lookup's push reuses its route.

    Attributes:
        form: Which spans travel as their distinct rows, or `None` if none does.
        travelling: The spans as they are sent.
        parts: What each shard gets of those.
        packed: The same in the form of the wire.
    """

    def __init__(self, tables: TableList, spans: Spans, row_limits: Array | None) -> None:
        """A span travels as rows if it has fewer distinct ids than its limit."""
        self.tables = tables
        self.spans = spans
        self.row_limits = row_limits
        self.form = None if row_limits is None else deduplicating.deduplicate(spans, row_limits)
        self.travelling = self.form.spans if self.form else spans
        self.parts = splitting.split(self.travelling, tables.placements)
        self.packed = [packing.pack(part.spans) for part in self.parts]

    @classmethod
    def shortest(cls, tables: TableList, spans: Spans) -> "Route":
        """The one that moves the fewest bytes."""
        limits = deduplicating.row_limits(spans, tables.formats, tables.placements.counts)
        return cls(tables, spans, limits)
