"""Which tables are asked to give up spare room on a GPU."""

from types import SimpleNamespace

import embank
from embank_server.state.spare_room import SpareRoom


def test_a_table_without_spare_room_is_not_shrunk_when_another_cannot_be():
    def refuse(table):
        asked.append(table.name)
        raise embank.ResourceExhausted("there is no memory for the copy")

    asked = []
    sizes = {"cached": 0, "small": 100, "large": 200}
    tables = [SimpleNamespace(name=name, spare_bytes=size) for name, size in sizes.items()]
    SpareRoom().fit(tables, 50, refuse)
    assert asked == ["large", "small"]
