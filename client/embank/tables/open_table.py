"""A table or parameter as one client has it open: the object behind a public handle."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from embank.changes.gradient import TableGradient
from embank.rpc.ticket import Ticket
from embank.session import Session, session_for
from embank.sharding.following import following_loads
from embank.sharding.scatter_gather import ShardQuery, ask, entry_values
from embank.sharding.split import Split
from embank.sharding.table_ref import TableRef
from embank.tables.catalog import Catalog
from embank.tables.hyperparameters import change_hyperparameters
from embank_kernels.backends import HOST
from embank_kernels.bags import Batch, as_batch
from embank_kernels.checks import as_floats, as_ids, check_ids
from embank_kernels.dtypes import Array
from embank_kernels.errors import Error, InvalidArgument, NotFound, about
from embank_kernels.gradient import row_term
from embank_kernels.offsets import even_offsets
from embank_kernels.optim.rule import Hyperparameter
from embank_protos.codecs.modes import Mode, decode_mode
from embank_protos.codecs.rules import decode_hyperparameters
from embank_protos.spec import TableSpec
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.v1 import table_pb2


@dataclass(frozen=True)
class TableInfo:
    """A table or a parameter, as it was when `info()` was called.

    Attributes:
        name: Its name.
        rows: How many rows are stored.
        rows_per_shard: The same for each shard, in the order of their numbers.
        dim: The width of a row.
        dtype: The name of the rows' type, such as "float32".
        bytes: The memory that it takes over all shards, with the optimizer's state. Rows behind
            the row cache count only with their addresses.
        optimizer: The optimizer's name, or `None` if it is frozen.
        hyperparameters: The optimizer's current ones, by name.
        update: The update mode.
        storage: Where its rows are kept: "memory", "disk" or "host".
    """

    name: str
    rows: int
    rows_per_shard: list[int]
    dim: int
    dtype: str
    bytes: int
    optimizer: str | None
    hyperparameters: dict[str, Hyperparameter]
    update: Mode
    storage: str = "memory"


class OpenTable:
    """What `Table` and `Parameter` wrap, and what the inner layers take. Thread-safe."""

    def __init__(self, session: Session, ref: TableRef) -> None:
        self.session = session
        self.ref = ref

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.session.ticket, self.ref.as_info().SerializeToString())

    @property
    def spec(self) -> TableSpec:
        """The current spec. A load can replace it."""
        return self.ref.spec

    def info(self) -> TableInfo:
        return following_loads([self.ref], self._describe)

    def set_hyperparameters(self, values: Mapping[str, object]) -> None:
        rule = self.spec.rule
        label = self.spec.label
        if rule is None:
            raise InvalidArgument(f"{label} is frozen, so it has no hyperparameters")
        try:
            changes = rule.typed(values)
        except Error as error:
            raise about(label, error) from None
        # A warning points at the caller of the handle's method.
        change_hyperparameters(self.session, {self.ref: changes}, stacklevel=3)

    def leave(self) -> None:
        queue = self.session.queue

        def send() -> None:
            with queue.turn():
                queue.check_no_backlog()
                queue.leave(self.ref)

        following_loads([self.ref], send)

    def checked_ids(self, ids: ArrayLike, copy: bool = False) -> Array:
        rows = self.ref.spec.rows
        try:
            checked = as_ids("ids", ids, copy=copy, any_id=rows is None)
            survey = HOST.survey(checked.reshape(-1), even_offsets(0, 1))
            check_ids(checked, survey.lowest, survey.highest, rows)
        except Error as error:
            if self.ref.has_other_rows_than(rows):
                return self.checked_ids(ids, copy)
            raise about(self.spec.label, error) from None
        return checked

    def checked_bags(
        self,
        ids: ArrayLike,
        offsets: ArrayLike | None,
        padding_idx: int | None,
        include_last_offset: bool = False,
    ) -> Batch:
        """Check and copy bags. The caller adds the table's name to an error."""
        while True:
            rows = self.ref.spec.rows
            try:
                return as_batch(HOST, ids, offsets, rows, padding_idx, include_last_offset, True)
            except InvalidArgument:
                if not self.ref.has_other_rows_than(rows):
                    raise

    def row_gradient(
        self, ids: Array, name: str, values: ArrayLike, shape: tuple[int, ...]
    ) -> TableGradient:
        try:
            rows = as_floats(name, values, self.spec.compute_type, shape, copy=True)
        except Error as error:
            raise about(self.spec.label, error) from None
        term = row_term(ids, rows.reshape(-1, self.spec.dim))
        return TableGradient(self.ref, (term,), {}, made_for=self.ref.id)

    def push(self, gradient: TableGradient) -> None:
        self.session.queue.push(self.session.prepare_push([gradient]))

    def dots(self, split: Split, *queries: Array) -> list[Array]:
        """For each array of queries, every entry's row times its bag's query. One round trip."""
        asks = [ShardQuery(split, pb.QUERY_KIND_DOT, queries=q) for q in queries]
        return [
            entry_values(answers, split.ids.shape, self.spec.compute_type)
            for answers in ask(self.session, asks)
        ]

    def _describe(self) -> TableInfo:
        infos = [info for info in Catalog(self.session).whole(self.spec.name) if info]
        if len(infos) < self.session.shards or infos[0].id != self.ref.id:
            raise NotFound(f"{self.spec.label} has been dropped")
        return TableInfo(
            name=self.spec.name,
            rows=sum(info.rows for info in infos),
            rows_per_shard=[info.rows for info in infos],
            dim=self.spec.dim,
            dtype=self.spec.dtype.name,
            bytes=sum(info.bytes for info in infos),
            optimizer=self.spec.rule.name if self.spec.rule else None,
            hyperparameters=decode_hyperparameters(infos[0].hyperparameters),
            update=decode_mode(infos[0].mode),
            storage=self.spec.storage,
        )


def _unpickle(ticket: Ticket, info: bytes) -> OpenTable:
    """Saved pickles name this function. It asks no shard, since an error would kill a worker."""
    session = session_for(ticket)
    return OpenTable(session, Catalog(session).ref_of(table_pb2.TableInfo.FromString(info)))
