"""The `tables` argument of `save` and `load`."""

from collections.abc import Iterable

from embank.session import Session
from embank.tables.handle import Handle, open_table_of
from embank_kernels.errors import InvalidArgument
from embank_protos.spec import check_name


def chosen_names(session: Session, tables: Iterable[str | Handle]) -> list[str]:
    if isinstance(tables, str | bytes) or not isinstance(tables, Iterable):
        raise InvalidArgument(f"tables is {tables!r}, but must be a list of names, or None for all")
    names = [_name_of(session, table) if isinstance(table, Handle) else table for table in tables]
    for name in names:
        check_name(name)
    return sorted(set(names))


def _name_of(session: Session, table: Handle) -> str:
    """A handle's name. One of another namespace is refused: here it names another table."""
    theirs = open_table_of(table).session.settings.namespace
    ours = session.settings.namespace
    if theirs != ours:
        raise InvalidArgument(
            f'"{table.name}" was opened{theirs.where or " without a namespace"}, but this client '
            f"works{ours.where or ' without one'}; pass a name, or a table of this client"
        )
    return table.name
