"""The `rename` and `table_options` arguments of `load`, which change what the manifest says.

All else in a table's spec stays as it was saved, the seed too, so an id without a row reads the
same under the new name.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from embank.files.checkpoint.manifest import SavedTable
from embank_kernels.errors import InvalidArgument, about
from embank_protos.spec import check_name


class Overrides:
    """Making one checks what can be checked without the checkpoint."""

    def __init__(
        self,
        rename: Mapping[str, str] | None,
        table_options: Mapping[str, Any] | None,
        rows_only: bool,
    ) -> None:
        self.rename = _as_dict("rename", rename, "saved names to new ones")
        self.options = _as_dict("table_options", table_options, "options to their values")
        for name in (*self.rename, *self.rename.values()):
            try:
                check_name(name)
            except InvalidArgument as error:
                raise about("rename", error) from None
        for key in self.options:
            if key not in ("shards", "storage"):
                raise InvalidArgument(
                    f'table_options has {key!r}, but a load can override only "shards" and '
                    '"storage". They hold for every table that is loaded, and `tables` picks those'
                )
        if self.options and rows_only:
            raise InvalidArgument(
                f"table_options is {self.options}, but rows_only keeps the tables as they were "
                "created; pass only one of the two"
            )

    def apply(self, tables: list[SavedTable]) -> list[SavedTable]:
        """The tables that were chosen, as they are to be loaded."""
        chosen = {table.spec.name for table in tables}
        for old, new in self.rename.items():
            if old not in chosen:
                raise InvalidArgument(
                    f'rename maps "{old}" to "{new}", but `tables` leaves "{old}" out; '
                    "list it there by its saved name, or do not rename it"
                )
        sources: dict[str, str] = {}
        for old in sorted(chosen):
            new = self.rename.get(old, old)
            if sources.setdefault(new, old) != old:
                raise InvalidArgument(
                    f'rename would load both "{sources[new]}" and "{old}" as "{new}"; '
                    "give one of them another name, or leave it out of `tables`"
                )
        return [self._changed(table) for table in tables]

    def _changed(self, table: SavedTable) -> SavedTable:
        spec = table.spec
        options = self.options if spec.parameter_shape is None else {}
        try:
            spec = dataclasses.replace(spec, name=self.rename.get(spec.name, spec.name), **options)
        except InvalidArgument as error:
            raise about("table_options", error) from None
        return dataclasses.replace(table, spec=spec)


def _as_dict(name: str, given: Mapping[str, Any] | None, what: str) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise InvalidArgument(f"{name} is {given!r}, but must map {what}, or be None")
    return dict(given or {})
