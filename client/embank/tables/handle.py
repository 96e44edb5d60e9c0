"""The public methods that `Table` and `Parameter` share, over an `OpenTable`."""

from collections.abc import Sequence

from embank.session import Session
from embank.sharding.table_ref import TableRef
from embank.tables.open_table import OpenTable, TableInfo


class Handle:
    """The base of `Table` and `Parameter`. Thread-safe."""

    def __init__(self, session: Session, ref: TableRef) -> None:
        self._table = OpenTable(session, ref)

    def __repr__(self) -> str:
        return f"<embank {self._ref.spec.label}>"

    @property
    def name(self) -> str:
        """The name that it was created with, without the client's namespace."""
        return self._ref.spec.name

    @property
    def _ref(self) -> TableRef:
        return self._table.ref

    def info(self) -> TableInfo:
        """Ask the shards for its size and its current settings.

        Returns:
            A `TableInfo`, which does not follow later changes.

        Raises:
            NotFound: It has been dropped.
            DataLoss: A shard has lost it.
        """
        return self._table.info()

    def set_hyperparameters(self, **values: float | Sequence[float]) -> None:
        """Change the optimizer's hyperparameters, between this client's earlier and later pushes.

        The optimizer's state is kept, and nothing is compiled again. Changing one that the
        optimizer reads only at creation gives a warning.

        Args:
            **values: New values for the optimizer's fields that are floats or tuples of floats,
                such as `lr=0.05`.

        Raises:
            InvalidArgument: It is frozen, a name is unknown, or the optimizer refuses a value.
            NotFound: It has been dropped.
            Error: An earlier push is unfinished. Nothing was sent.
        """
        self._table.set_hyperparameters(values)

    def leave(self) -> None:
        """Under `Sync`, let the other ranks go on without this one.

        When all have left, all are members again. This rank's next push or leave waits for that.

        Raises:
            InvalidArgument: The update mode is not `Sync`, or this client has no valid rank.
            PermissionDenied: Another trainer has taken this rank.
            NotFound: It has been dropped.
            Error: An earlier push is unfinished. Nothing was sent.
        """
        self._table.leave()


def open_table_of(handle: Handle) -> OpenTable:
    """Unwrap a `Table` or a `Parameter`."""
    return handle._table  # noqa: SLF001
