"""Modules that stand in for `torch.nn.Embedding` and `torch.nn.EmbeddingBag`."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from embank.client import Client
from embank.lookups.pooling import Bags, Rows
from embank.table import Table
from embank.torch.arrays import device_of, to_host
from embank.torch.module import Need, OneTableModule, Plan, Prefetched, TableModule
from embank.torch.weights import table_of, weight_of
from embank_kernels.bags import check_mode, padding_id
from embank_kernels.errors import Error, InvalidArgument, about
from embank_kernels.optim.optimizer import Optimizer
from embank_protos.codecs.modes import Mode

Features = Mapping[str, Sequence[Tensor | None] | Tensor]


class _RowsModule(OneTableModule):
    def __init__(self, table: Table, padding_idx: int | None) -> None:
        super().__init__(table)
        rows = self._open_table.spec.rows
        self.padding_idx = None if padding_idx is None else padding_id(padding_idx, rows)

    @property
    def num_embeddings(self) -> int | None:
        """`None` for a table that takes any id."""
        return self._open_table.spec.rows

    @property
    def embedding_dim(self) -> int:
        return self.table.dim


class EmbeddingBag(_RowsModule):
    """`torch.nn.EmbeddingBag` on a table."""

    def __init__(
        self,
        table: Table,
        *,
        mode: str = "mean",
        padding_idx: int | None = None,
        include_last_offset: bool = False,
    ) -> None:
        super().__init__(table, padding_idx)
        check_mode(mode, weighted=False)
        self.mode, self.include_last_offset = mode, include_last_offset

    @classmethod
    def from_torch(
        cls,
        module: torch.nn.EmbeddingBag,
        client: Client,
        name: str,
        *,
        optimizer: Optimizer | None,
        update: Mode | None = None,
        exist_ok: bool = True,
    ) -> Self:
        """A module with the settings of `module`, on a table that starts with its weights.

        Every trainer may call this at once, and the first one's weights win. An equal table that
        exists already keeps its rows, so a restarted trainer does not undo the training.
        """
        table = table_of(module, torch.nn.EmbeddingBag, client, name, optimizer, update, exist_ok)
        return cls(
            table,
            mode=module.mode,
            padding_idx=module.padding_idx,
            include_last_offset=module.include_last_offset,
        ).requires_grad_(module.weight.requires_grad)

    def to_torch(self) -> torch.nn.EmbeddingBag:
        """A module on the CPU with these settings and a copy of the table's rows."""
        module: torch.nn.EmbeddingBag = torch.nn.EmbeddingBag.from_pretrained(
            weight_of(self.table),
            freeze=not self._requires_grad,
            mode=self.mode,
            padding_idx=self.padding_idx,
            include_last_offset=self.include_last_offset,
        )
        return module

    def forward(
        self,
        input: Tensor | Prefetched,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        return self._forward(input, offsets, per_sample_weights)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def _plan(
        self, input: Any, offsets: Any = None, per_sample_weights: Any = None
    ) -> Plan[Tensor]:
        bags = Bags(
            self.table,
            to_host(input),
            to_host(offsets),
            mode=self.mode,
            per_sample_weights=to_host(per_sample_weights),
            padding_idx=self.padding_idx,
            include_last_offset=self.include_last_offset,
        )
        return [Need(bags, device_of(input), per_sample_weights)], lambda pooled: pooled


class Embedding(_RowsModule):
    """`torch.nn.Embedding` on a table. It gives zeros at padding, whatever that row holds."""

    def __init__(self, table: Table, *, padding_idx: int | None = None) -> None:
        super().__init__(table, padding_idx)

    @classmethod
    def from_torch(
        cls,
        module: torch.nn.Embedding,
        client: Client,
        name: str,
        *,
        optimizer: Optimizer | None,
        update: Mode | None = None,
        exist_ok: bool = True,
    ) -> Self:
        """As `EmbeddingBag.from_torch`."""
        table = table_of(module, torch.nn.Embedding, client, name, optimizer, update, exist_ok)
        moved = cls(table, padding_idx=module.padding_idx)
        return moved.requires_grad_(module.weight.requires_grad)

    def to_torch(self) -> torch.nn.Embedding:
        """A module on the CPU with a copy of the table's rows, and zeros in that of padding."""
        weight = weight_of(self.table)
        if self.padding_idx is not None:
            weight[self.padding_idx] = 0
        module: torch.nn.Embedding = torch.nn.Embedding.from_pretrained(  # type: ignore[no-untyped-call]
            weight, freeze=not self._requires_grad, padding_idx=self.padding_idx
        )
        return module

    def forward(self, input: Tensor | Prefetched) -> Tensor:
        return self._forward(input)

    def _plan(self, input: Any) -> Plan[Tensor]:
        table, device = self.table, device_of(input)
        if self.padding_idx is None:
            return [Need(Rows(table, to_host(input)), device)], lambda rows: rows
        ids = self._open_table.checked_ids(to_host(input))
        shape = (*ids.shape, table.dim)
        bags = Bags(table, ids.reshape(-1, 1), mode="sum", padding_idx=self.padding_idx)
        return [Need(bags, device)], lambda rows: rows.reshape(shape)


class EmbeddingBagCollection(TableModule[dict[str, Tensor]]):
    """An `EmbeddingBag` for each feature, all in one round trip. Features may share a table.

    It is called with `{feature: (ids, offsets)}` or `{feature: (ids, offsets, weights)}`, for any
    of its features, and returns `{feature: pooled}`. 2-D ids may stand alone.
    """

    def __init__(self, tables: Mapping[str, Table], *, mode: str = "sum") -> None:
        if not isinstance(tables, Mapping) or not tables:
            raise InvalidArgument(f"tables is {tables!r}, but must map features to tables")
        super().__init__(tables.values())
        check_mode(mode, weighted=False)
        self.mode, self._features = mode, list(tables)
        for collector in self._collectors:
            self._session.check_own(collector.open_table.ref)

    @property
    def tables(self) -> dict[str, Table]:
        """By feature."""
        pairs = zip(self._features, self._collectors, strict=True)
        return {feature: collector.table for feature, collector in pairs}

    def forward(self, features: Features | Prefetched) -> dict[str, Tensor]:
        return self._forward(features)

    def extra_repr(self) -> str:
        names = {feature: table.name for feature, table in self.tables.items()}
        return f"{names}, mode={self.mode!r}"

    def _plan(self, features: Features) -> Plan[dict[str, Tensor]]:
        if not isinstance(features, Mapping):
            raise InvalidArgument(
                f"features is a {type(features).__name__}, but must be a dict of (ids, offsets)"
            )
        tables, names, needs = self.tables, list(features), []
        for name, given in features.items():
            try:
                if name not in tables:
                    raise InvalidArgument(f"it is not one of {', '.join(map(repr, tables))}")
                needs.append(self._need(tables[name], given))
            except Error as error:
                raise about(f"feature {name!r}", error) from None
        return needs, lambda *pooled: dict(zip(names, pooled, strict=True))

    def _need(self, table: Table, given: object) -> Need:
        parts = [given] if isinstance(given, Tensor) else given
        if not isinstance(parts, tuple | list) or not 1 <= len(parts) <= 3:
            raise InvalidArgument("it must be (ids, offsets) or (ids, offsets, weights)")
        ids, offsets, weights = (*parts, None, None)[:3]
        bags = Bags(
            table,
            to_host(ids),
            to_host(offsets),
            mode=self.mode,
            per_sample_weights=to_host(weights),
        )
        return Need(bags, device_of(ids), weights)
