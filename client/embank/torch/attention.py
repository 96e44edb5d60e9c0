"""Attention pooling as a module."""

from typing import Any

from torch import Tensor

from embank.lookups.attention import Attention
from embank.table import Table
from embank.torch.arrays import device_of, to_host
from embank.torch.module import Need, OneTableModule, Plan, Prefetched
from embank_kernels.bags import padding_id
from embank_kernels.checks import as_finite


class AttentionBag(OneTableModule):
    """Each bag's rows, weighted by the softmax of `scale * row @ query[bag]`.

    The default scale is `dim ** -0.5`. `ids` and `offsets` are as for `EmbeddingBag`.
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
        return self._forward(query, ids, offsets)

    def _plan(self, query: Any, ids: Any, offsets: Any = None) -> Plan[Tensor]:
        attention = Attention(
            self.table,
            to_host(query),
            to_host(ids),
            to_host(offsets),
            scale=self.scale,
            padding_idx=self.padding_idx,
        )
        return [Need(attention, device_of(ids), query)], lambda pooled: pooled
