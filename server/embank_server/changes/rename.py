"""Giving a table another name."""

from embank_kernels.errors import InvalidArgument
from embank_server.changes.base import Change


class RenameTable(Change):
    def check(self) -> None:
        raise InvalidArgument("this shard cannot rename tables")
