"""The `tables` argument of `save` and `load`."""

from collections.abc import Iterable

from embank.tables.handle import Handle
from embank_kernels.errors import InvalidArgument
from embank_protos.spec import check_name


def chosen_names(tables: Iterable[str | Handle]) -> list[str]:
    if isinstance(tables, str | bytes) or not isinstance(tables, Iterable):
        raise InvalidArgument(f"tables is {tables!r}, but must be a list of names, or None for all")
    names = [table.name if isinstance(table, Handle) else table for table in tables]
    for name in names:
        check_name(name)
    return sorted(set(names))
