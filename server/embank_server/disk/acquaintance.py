"""The file `members` of a data folder: its lineage, its term, and the replicas that it knows.

Only a folder that has had a peer or a replica has one, and a shard without those never reads more
than whether it was paired.
"""

import threading
from collections.abc import Callable

from google.protobuf import json_format

from embank_protos.v1 import members_pb2 as pb
from embank_server.disk.folder import Folder
from embank_server.disk.frames import damaged

_NAME = "members"
_KIND = b"EMBKMEM\n"


class Acquaintance:
    """Thread-safe. `known` is replaced, and never changed in place."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self.known = pb.Acquaintance()
        if (text := folder.read_small(_NAME, _KIND)) is not None:
            try:
                json_format.Parse(text, self.known, ignore_unknown_fields=True)
            except (json_format.ParseError, ValueError) as error:
                raise damaged(
                    folder.path / _NAME, f"it is not what it should be: {error}"
                ) from None

    def update(self, change: Callable[[pb.Acquaintance], None]) -> None:
        """Let `change` edit a copy of `known`, and store and sync that. Raises `OSError`."""
        with self._lock:
            changed = pb.Acquaintance()
            changed.CopyFrom(self.known)
            change(changed)
            if changed != self.known:
                text = json_format.MessageToJson(changed, indent=None)
                self._folder.write_small(_NAME, _KIND, text.encode())
                self.known = changed

    def set(self, **values: int | bool) -> None:
        def change(known: pb.Acquaintance) -> None:
            for name, value in values.items():
                setattr(known, name, value)

        self.update(change)
