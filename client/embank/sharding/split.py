"""One table's bags split by the shard that owns each id, for the calls that take one at a time."""

import functools
from typing import NamedTuple

from embank.sharding.table_ref import TableRef
from embank_kernels.backends import HOST
from embank_kernels.cpu.batched import splitting
from embank_kernels.cpu.batched.joining import spans_of
from embank_kernels.dtypes import Array
from embank_kernels.offsets import even_offsets
from embank_protos.codecs.gradients import WireBags, shorten


class Part(NamedTuple):
    """One shard's entries, in their order, in just the bags that have any."""

    shard: int
    bags: WireBags
    entries: Array | None  # Their numbers in the whole batch. `None` stands for the whole batch.
    bag_numbers: Array | None

    @property
    def selection(self) -> Array | slice:
        """What selects its entries from an array that has a line for each entry of the batch."""
        return slice(None) if self.entries is None else self.entries

    def of_entries(self, array: Array) -> Array:
        return array if self.entries is None else array[self.entries]

    def of_bags(self, array: Array) -> Array:
        return array if self.bag_numbers is None else HOST.gather(array, self.bag_numbers)


class Split:
    """Bags with their parts, which are cached until the table comes to lie on other shards."""

    def __init__(self, table: TableRef, ids: Array, offsets: Array | None = None) -> None:
        """`offsets=None` stands for bags of one."""
        self.table = table
        self.ids = ids
        self._offsets = even_offsets(len(ids), 1) if offsets is None else offsets
        self._known: tuple[tuple[int, ...], list[Part]] = (), []

    def parts(self) -> list[Part]:
        """A part for each shard that owns any of the ids."""
        known = self._known
        shards = self.table.shards
        if known[0] != shards:
            parts = splitting.split(spans_of([self.ids], [self._offsets]), _placements(shards))
            own = [Part(shard, shorten(*spans[:2]), *numbers) for shard, spans, *numbers in parts]
            known = self._known = shards, own
        return known[1]


@functools.lru_cache(maxsize=256)
def _placements(shards: tuple[int, ...]) -> splitting.Placements:
    return splitting.Placements([shards])
