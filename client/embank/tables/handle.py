"""The public methods that `Table` and `Parameter` share, over an `OpenTable`."""

from typing import Any

from embank.session import Session
from embank.sharding.table_ref import TableRef
from embank.tables.open_table import OpenTable, TableInfo


class Handle:
    """Thread-safe."""

    def __init__(self, session: Session, ref: TableRef) -> None:
        self._table = OpenTable(session, ref)

    def __repr__(self) -> str:
        return f"<embank {self._ref.spec.label}>"

    @property
    def name(self) -> str:
        return self._ref.spec.name

    @property
    def _ref(self) -> TableRef:
        return self._table.ref

    def info(self) -> TableInfo:
        """Ask the shards about it."""
        return self._table.info()

    def set_hyperparameters(self, **values: Any) -> None:
        """Change the optimizer's float fields, after this client's earlier pushes.

        The optimizer's state is kept, and nothing is compiled again.
        """
        self._table.set_hyperparameters(values)

    def leave(self) -> None:
        """Under `Sync`, let the other ranks go on without this one.

        When all have left, all are members again. This rank's next push or leave waits for that.
        """
        self._table.leave()


def open_table_of(handle: Handle) -> OpenTable:
    """Unwrap a `Table` or a `Parameter`."""
    return handle._table  # noqa: SLF001
