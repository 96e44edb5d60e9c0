"""Attention pooling as a module."""

from typing import Any

from torch import Tensor

from embank.lookups.attention import Attention
from embank.table import Table
from embank.torch import nested
from embank.torch.arrays import device_of, to_host
from embank.torch.module import Need, OneTableModule, Plan, Prefetched
from embank_kernels.bags import padding_id
from embank_kernels.checks import as_finite


class AttentionBag(OneTableModule):
    """Sums each bag's rows, weighted by the softmax of `scale * row @ query[bag]`.

    Args:
        table: The table that holds the rows.
        scale: The factor of the scores. `None` is `dim ** -0.5`.
        padding_idx: An id that is left out of the bags. A negative one counts from the end of a
            table with `rows`.

    Raises:
        InvalidArgument: `table` is not a `Table`, or `scale` or `padding_idx` is out of range.
    """

    def __init__(
        self, table: Table, *, scale: float | None = None, padding_idx: int | None = None
    ) -> None:
        super().__init__(table)
        rows = self._open_table.spec.rows
        self.scale = None if scale is None else as_finite("scale", scale)
        self.padding_idx = None if padding_idx is None else padding_id(padding_idx, rows)

    def forward(
        self, query: Tensor | Prefetched, ids: Tensor | None = None, offsets: Tensor | None = None
    ) -> Tensor:
        """Pool rows by attention.

        Args:
            query: One vector for each bag, shaped `(bags, dim)`. It may require a gradient. Or the
                result of `prefetch`, alone.
            ids: Integers, 1-D with `offsets`, or 2-D or jagged with one bag in each line.
            offsets: Where each bag starts in 1-D `ids`. `None` with 2-D `ids`.

        Returns:
            A tensor shaped `(bags, dim)`, in the table's type and on the device of `ids`.

        Raises:
            InvalidArgument: An id is outside a table with `rows`, an argument has a wrong type or
                shape, or a prefetched lookup is used twice or by another module.
        """
        return self._forward(query, ids, offsets)

    def _plan(self, query: Any, ids: Any, offsets: Any = None) -> Plan[Tensor]:
        if nested.is_nested(ids):
            ids, offsets, _ = nested.flat_bags(ids, offsets, None, include_last_offset=False)
        attention = Attention(
            self.table,
            to_host(query),
            to_host(ids),
            to_host(offsets),
            scale=self.scale,
            padding_idx=self.padding_idx,
        )
        return [Need(attention, device_of(ids), query)], lambda pooled: pooled
