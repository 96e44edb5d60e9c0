"""What `Features` works out once: which span each feature joins, and where its columns lie."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embank.lookups.pooling import PoolingMode
from embank.session import Session
from embank.sharding.table_list import TableList
from embank.sharding.table_ref import TableRef
from embank_kernels.bags import padding_id
from embank_kernels.cpu.addresses import address_of
from embank_kernels.cpu.batched.features import FeatureOrder
from embank_kernels.cpu.batched.outputs import Outputs
from embank_kernels.dtypes import BOOL, FLOAT32, FLOAT64, INT64, Array
from embank_kernels.errors import Error, NotFound, about
from embank_kernels.offsets import even_offsets, running_totals
from embank_kernels.types import SpanKind

_BAND = 64  # Bags. See `Outputs.band`.


class Feature(NamedTuple):
    name: str
    table: TableRef
    mode: PoolingMode
    padding_idx: int | None

    @property
    def label(self) -> str:
        return f"feature {self.name!r}, of {self.table.spec.label}"


class FeaturePlan:
    """The layout of some features, valid for as long as `generation` is `TableRef.generation`.

    Features that share a table share a span, so that a push has one gradient for it; those that
    take the maximum have a second. Frozen tables come last, so that a push has the first spans.
    """

    def __init__(self, session: Session, features: Sequence[Feature]) -> None:
        self.features = features
        generation = TableRef.generation
        members: dict[tuple[TableRef, SpanKind], list[int]] = {}
        for number, feature in enumerate(features):
            kind = SpanKind.MAX if feature.mode == "max" else SpanKind.SUM
            members.setdefault((feature.table, kind), []).append(number)
        spans = sorted(members, key=lambda span: span[0].spec.rule is None)
        numbers = [number for span in spans for number in members[span]]
        ordered = [features[number] for number in numbers]

        self.tables = session.table_lists.of(tuple(table for table, _ in spans))
        self.generation = generation
        self.kinds = np.array([kind for _, kind in spans], INT64)
        trained = tuple(table for table, _ in spans if table.spec.rule)
        self.trained_tables = session.table_lists.of(trained)
        self.trained_features = sum(len(members[span]) for span in spans[: len(trained)])

        paddings = [_padding(feature) for feature in ordered]
        self.order = FeatureOrder(
            numbers=np.array(numbers, INT64),
            spans=np.repeat(np.arange(len(spans)), [len(members[span]) for span in spans]),
            rows=np.array([feature.table.spec.rows or 0 for feature in ordered], INT64),
            is_padded=np.array([padding is not None for padding in paddings], INT64),
            padding_ids=np.array([padding or 0 for padding in paddings], INT64),
        )
        self.takes_weights = np.array([feature.mode == "sum" for feature in ordered], BOOL)

        specs = [feature.table.spec for feature in features]
        self.dtype = FLOAT64 if any(spec.dtype == FLOAT64 for spec in specs) else FLOAT32
        starts = running_totals([spec.dim for spec in specs])
        self.width = int(starts[-1])
        bounds = zip(features, starts[:-1].tolist(), starts[1:].tolist(), strict=True)
        self.columns = {feature.name: slice(start, stop) for feature, start, stop in bounds}
        self._means = np.array([feature.mode == "mean" for feature in ordered], BOOL)
        self._starts = starts[numbers] * self.dtype.itemsize
        self._strides = np.full(len(features), self.width * self.dtype.itemsize, INT64)

    def tables_now(self, session: Session) -> TableList:
        """The tables after a load or a move. It raises if a checked batch no longer suits them."""
        tables = session.table_lists.of(self.tables.refs)
        for ref, id in zip(tables.refs, self.tables.ids, strict=True):
            ref.check_not_replaced(id)
        for old, new in zip(self.tables.specs, tables.specs, strict=True):
            if (old.dim, old.rows, old.dtype) != (new.dim, new.rows, new.dtype):
                raise NotFound(
                    f"a load has replaced {old.label} by an unlike one; look it up again"
                )
        return tables

    def outputs(self, array: Array, count: int) -> Outputs:
        """Where the first `count` features, in span order, lie in a `(batch, width)` array."""
        spans = self.order.spans[:count]
        first_bags = even_offsets(count, len(array))
        places = (self._starts, self._strides, address_of(array))
        return Outputs(spans, self._means, first_bags, *places, _BAND if count > 1 else 0)


def _padding(feature: Feature) -> int | None:
    if feature.padding_idx is None:
        return None
    try:
        return padding_id(feature.padding_idx, feature.table.spec.rows)
    except Error as error:
        raise about(feature.label, error) from None
